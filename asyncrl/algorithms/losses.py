"""Losses and their targets, as pure functions. Unless it says otherwise, a tensor is (B,)."""

from torch import Tensor
from torch.nn.functional import mse_loss


def ppo_loss(ratios: Tensor, advantages: Tensor, clip: Tensor | float) -> Tensor:
    """The clipped surrogate objective (Schulman et al., 2017, equation 7), negated.

    Where `clamp(ratio, 1 - clip, 1 + clip) * A` is the smaller term, it is `A + clip * |A|`.
    """
    return -(ratios * advantages).clamp(max=advantages + clip * advantages.abs()).mean()


def policy_gradient_loss(log_probs: Tensor, advantages: Tensor) -> Tensor:
    return -(log_probs * advantages).mean()


def squared_error(values: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
    """The mean, over any shape. `weights` correct for prioritised sampling (Schaul et al., 2016)."""
    if weights is None:
        return mse_loss(values, targets)
    return (weights * (values - targets).square()).mean()


def double_q_targets(rewards: Tensor, discounts: Tensor, next_q: Tensor, next_target_q: Tensor) -> Tensor:
    """The online network picks the next action, and the target evaluates it (van Hasselt et al., 2016).

    Both Q-values are (B, actions). A discount is gamma to the power of the steps, or 0 after termination.
    """
    best_actions = next_q.argmax(1, keepdim=True)
    return rewards + discounts * next_target_q.gather(1, best_actions)[:, 0]


def soft_values(q_values: Tensor, log_probs: Tensor, temperature: Tensor | float) -> Tensor:
    """The lowest of (B, critics) Q-values, with the bonus for entropy (Haarnoja et al., 2018, equation 3).

    SAC's critics bootstrap from this, and its actor maximises it.
    """
    return q_values.amin(1) - temperature * log_probs


def temperature_loss(log_temperature: Tensor, entropy: Tensor, target_entropy: float) -> Tensor:
    """Raises the temperature while the entropy is below its target, and lowers it while above."""
    return log_temperature * (entropy.detach() - target_entropy)
