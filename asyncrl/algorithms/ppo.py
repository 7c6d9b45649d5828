"""Proximal policy optimisation (Schulman et al., 2017), corrected for policy lag.

The steps of a batch may come from weights that are an update or so old. So the objective is the
decoupled one of Hilton et al. (2021): the ratio is clipped around the *proximal* policy, which is
the learner's when the update begins, and each step is weighted by how much likelier that policy is to
take its action than the one that did. With no lag the weight is 1, and this is plain PPO.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from asyncrl.actors.thread import check_cancelled
from asyncrl.algorithms.batch import Batch, select, split
from asyncrl.algorithms.devices import send
from asyncrl.algorithms.estimators import gae
from asyncrl.algorithms.graphs import GradientStep
from asyncrl.algorithms.optimizer import Optimizer
from asyncrl.algorithms.schedules import annealed, value_at
from asyncrl.config import Config
from asyncrl.policies.encoders import Tensors
from asyncrl.policies.policy import Policy
from asyncrl.seeding import derive_seed

_LARGEST_LAG_WEIGHT = 4.0
_ROWS_AT_ONCE = 1024


class PPO:
    def __init__(
        self, config: Config, policy: Policy, device: torch.device, seed: int, warn: Callable[[str], None]
    ) -> None:
        """`config` must be resolved, and the policy's network already on `device`."""
        self._settings = settings = config.algorithm
        assert settings.learning_rate is not None and settings.entropy_coef is not None
        assert settings.epochs is not None and settings.minibatch_size is not None
        self._policy, self._device = policy, device
        self._epochs, self._minibatch_size = settings.epochs, settings.minibatch_size
        self._seed = seed
        self.optimizer = Optimizer(policy.parameters(), settings.max_grad_norm)
        self.gradient_step = GradientStep(self._gradient_step, device, warn)

        self._learning_rate = annealed(
            settings.learning_rate, config.stop.env_steps if settings.anneal else None
        )
        self._entropy_schedule = settings.entropy_coef
        # A tensor, so that a captured step sees it change.
        self._entropy_coef = torch.zeros_like(self.optimizer.learning_rate)

    def state(self) -> Tensors:
        """All that a checkpoint needs besides the policy: the live tensors, to copy from or into."""
        return self.optimizer.state()

    def update(self, batch: Batch, env_steps: int) -> Tensors:
        """Train on each step of the batch once an epoch, and return metrics. `env_steps` came before it."""
        self.optimizer.learning_rate.fill_(value_at(self._learning_rate, env_steps))
        self._entropy_coef.fill_(value_at(self._entropy_schedule, env_steps))
        clip = value_at(self._settings.clip, env_steps)
        steps, metrics = self.prepare(batch, clip)
        shuffler = torch.Generator().manual_seed(derive_seed(self._seed, env_steps))

        for _ in range(self._epochs):
            order = send(torch.randperm(len(batch.rows), generator=shuffler), self._device)
            shuffled = select(batch.inputs, batch.rows[order]) | select(steps, order)
            results = [self.gradient_step(minibatch) for minibatch in split(shuffled, self._minibatch_size)]

        ratios = torch.cat([result.pop("ratios") for result in results])
        return metrics | {
            **{name: torch.stack([result[name] for result in results]).mean() for name in results[0]},
            "approx_kl": (ratios - 1 - ratios.log()).mean(),
            "clip_fraction": ((ratios - 1).abs() > clip).float().mean(),
            "learning_rate": self.optimizer.learning_rate,
        }

    @torch.no_grad()
    def prepare(self, batch: Batch, clip: float) -> tuple[Tensors, Tensors]:
        """What the loss needs for each step, and the metrics of the policy before the update."""
        distribution, critic = self._policy.distribution, self._policy.network.critic
        outputs, critic_outputs = self._forward_all(batch.inputs)
        outputs, values = distribution.masked(outputs[batch.rows], batch.masks), critic.values(critic_outputs)
        advantages = gae(
            rewards=batch.rewards,
            discounts=(~batch.is_terminal).double() * self._settings.gamma,
            values=values[batch.rows],
            next_values=values[batch.rows + 1],
            is_last=batch.is_last,
            gae_lambda=self._settings.gae_lambda,
        )
        returns = advantages + values[batch.rows]
        spread = advantages.std(correction=0)

        proximal = distribution.log_prob(outputs, batch.samples)
        lag_weights = (proximal - batch.behaviour_log_probs).exp().clamp(max=_LARGEST_LAG_WEIGHT)
        advantages = ((advantages - advantages.mean()) / (spread + 1e-8)).float() * lag_weights
        steps = batch.samples | {
            "proximal_log_probs": proximal,
            "advantages": advantages,
            # min(ratio * A, clamp(ratio, 1 - clip, 1 + clip) * A) is ratio * A, capped at this.
            "largest_gains": advantages + clip * advantages.abs(),
            "value_targets": critic.targets(returns),
        }
        if batch.masks is not None:
            steps["masks"] = batch.masks
        explained_variance = 1 - spread.square() / returns.var(correction=0)
        return steps, {
            "entropy": distribution.entropy(outputs).mean(),
            "explained_variance": explained_variance,
        }

    def _forward_all(self, inputs: Tensors) -> tuple[Tensor, Tensor]:
        pieces = []
        for piece in split(inputs, max(self._minibatch_size, _ROWS_AT_ONCE)):
            check_cancelled()
            pieces.append(self._policy.network.with_critic(piece))
        outputs, critic_outputs = zip(*pieces, strict=True)
        return torch.cat(outputs), torch.cat(critic_outputs)

    def _gradient_step(self, minibatch: Tensors) -> Tensors:
        distribution = self._policy.distribution
        outputs, critic_outputs = self._policy.network.with_critic(minibatch)
        outputs = distribution.masked(outputs, minibatch.get("masks"))

        ratios = (distribution.log_prob(outputs, minibatch) - minibatch["proximal_log_probs"]).exp()
        policy_loss = -(ratios * minibatch["advantages"]).clamp(max=minibatch["largest_gains"]).mean()
        value_loss = mse_loss(critic_outputs, minibatch["value_targets"])
        loss = torch.add(policy_loss, value_loss, alpha=self._settings.value_coef)
        if self._entropy_schedule != 0:
            loss = loss - self._entropy_coef * distribution.entropy(outputs).mean()

        grad_norm = self.optimizer.minimize(loss)
        return {
            "policy_loss": policy_loss.detach(),
            "value_loss": value_loss.detach(),
            "grad_norm": grad_norm,
            "ratios": ratios.detach(),
        }
