"""Return and advantage estimators, as pure functions over steps laid end to end."""

import torch
from torch import Tensor


def discounted_sums(terms: Tensor, discounts: Tensor) -> Tensor:
    """Solve `sums[t] = terms[t] + discounts[t] * sums[t + 1]`, with nothing after the last step.

    All are (S,). Each pass doubles the steps covered, so it takes log2(S) passes and no host sync.
    """
    sums, discounts, reach = terms.clone(), discounts.clone(), 1
    while reach < len(sums):
        sums[:-reach] += discounts[:-reach] * sums[reach:]
        discounts[:-reach] = discounts[:-reach] * discounts[reach:]
        reach *= 2
    return sums


def gae(
    rewards: Tensor,
    discounts: Tensor,
    values: Tensor,
    next_values: Tensor,
    is_last: Tensor,
    gae_lambda: float,
) -> Tensor:
    """Generalised advantage estimates (Schulman et al., 2016). All tensors are (S,).

    `discounts` is gamma, or 0 where the episode terminated. `next_values` is the value of the true next
    observation. `is_last` marks each chunk's last step, beyond which the estimate only bootstraps.
    """
    errors = rewards + discounts * next_values - values
    return discounted_sums(errors, torch.where(is_last, 0.0, gae_lambda * discounts))


def vtrace(
    rewards: Tensor,
    discounts: Tensor,
    values: Tensor,
    next_values: Tensor,
    is_last: Tensor,
    ratios: Tensor,
    *,
    max_rho: float = 1.0,
    max_trace: float = 1.0,
    trace_lambda: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """V-trace value targets and policy advantages (Espeholt et al., 2018). The tensors are those of `gae`.

    `ratios` is each action's probability now, over its probability when it was taken.
    """
    rhos, traces = ratios.clamp(max=max_rho), trace_lambda * ratios.clamp(max=max_trace)
    errors = rewards + discounts * next_values - values
    corrections = discounted_sums(rhos * errors, torch.where(is_last, 0.0, discounts * traces))
    next_corrections = torch.where(is_last, 0.0, trace_lambda * corrections.roll(-1))
    return values + corrections, rhos * (errors + discounts * next_corrections)
