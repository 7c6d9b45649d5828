"""Proximal policy optimisation (Schulman et al., 2017), corrected for policy lag.

The steps of a batch may come from weights that are an update or so old. So the objective is the
decoupled one of Hilton et al. (2021): the ratio is clipped around the *proximal* policy, which is
the learner's when the update begins, and each step is weighted by how much likelier that policy is to
take its action than the one that did. With no lag the weight is 1, and this is plain PPO.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from asyncrl.actors.thread import check_cancelled
from asyncrl.algorithms.batch import Batch, select
from asyncrl.algorithms.devices import send
from asyncrl.algorithms.estimators import gae
from asyncrl.algorithms.graphs import GradientStep
from asyncrl.algorithms.optimizer import Optimizer
from asyncrl.algorithms.schedules import annealed, value_at
from asyncrl.config import Config
from asyncrl.policies.encoders import Tensors
from asyncrl.policies.policy import Policy

_LARGEST_LAG_WEIGHT = 4.0
_LARGE_NET_ROWS = 512
_STEP_METRICS = ("policy_loss", "value_loss", "entropy", "approx_kl", "clip_fraction", "grad_norm")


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
        self._shuffler = torch.Generator().manual_seed(seed)
        self.optimizer = Optimizer(policy.parameters(), settings.max_grad_norm)
        self.gradient_step = GradientStep(self._gradient_step, device, warn)

        # Scheduled values live in tensors, so that a captured step sees them change.
        self._clip, self._entropy_coef = torch.zeros((), device=device), torch.zeros((), device=device)
        learning_rate = annealed(settings.learning_rate, config.stop.env_steps if settings.anneal else None)
        self._schedules = [
            (self.optimizer.learning_rate, learning_rate),
            (self._clip, settings.clip),
            (self._entropy_coef, settings.entropy_coef),
        ]

    def update(self, batch: Batch, env_steps: int) -> dict[str, Tensor]:
        """Train on each step of the batch once an epoch. `env_steps` were trained on before it."""
        for tensor, schedule in self._schedules:
            tensor.fill_(value_at(schedule, env_steps))
        steps, explained_variance = self.prepare(batch)

        count = len(batch.rows)
        results = []
        for _ in range(self._epochs):
            order = send(torch.randperm(count, generator=self._shuffler), self._device)
            for chosen in order.tensor_split(math.ceil(count / self._minibatch_size)):
                inputs = select(batch.inputs, batch.rows.index_select(0, chosen))
                results.append(self.gradient_step(inputs | select(steps, chosen)))

        metrics = dict(zip(_STEP_METRICS, torch.stack(results).mean(0), strict=True))
        return metrics | {
            "explained_variance": explained_variance,
            "learning_rate": self.optimizer.learning_rate,
        }

    @torch.no_grad()
    def prepare(self, batch: Batch) -> tuple[Tensors, Tensor]:
        """What the loss needs for each step, and how much of the returns' variance the values explain."""
        settings, critic = self._settings, self._policy.network.critic
        outputs, critic_outputs = self._forward_all(batch.inputs)
        values = critic.values(critic_outputs)
        advantages = gae(
            rewards=batch.rewards,
            discounts=(~batch.is_terminal).double() * settings.gamma,
            values=values[batch.rows],
            next_values=values[batch.rows + 1],
            is_last=batch.is_last,
            gae_lambda=settings.gae_lambda,
        )
        returns = advantages + values[batch.rows]
        spread = advantages.std(correction=0)

        proximal, _ = self._policy.distribution.evaluate(outputs[batch.rows], batch.masks, batch.samples)
        lag_weights = (proximal - batch.behaviour_log_probs).exp().clamp(max=_LARGEST_LAG_WEIGHT)
        steps = batch.samples | {
            "proximal_log_probs": proximal,
            "advantages": ((advantages - advantages.mean()) / (spread + 1e-8)).float() * lag_weights,
            "value_targets": critic.targets(returns),
        }
        if batch.masks is not None:
            steps["masks"] = batch.masks
        return steps, 1 - spread.square() / returns.var(correction=0)

    def _forward_all(self, inputs: Tensors) -> tuple[Tensor, Tensor]:
        """A large net takes the observations in pieces, which bounds the memory."""
        rows = len(next(iter(inputs.values())))
        piece = max(self._minibatch_size, _LARGE_NET_ROWS) if self._policy.is_large else rows
        pieces = []
        for start in range(0, rows, piece):
            check_cancelled()
            pieces.append(
                self._policy.network.with_critic({k: v[start : start + piece] for k, v in inputs.items()})
            )
        outputs, critic_outputs = zip(*pieces, strict=True)
        return torch.cat(outputs), torch.cat(critic_outputs)

    def _gradient_step(self, minibatch: Tensors) -> Tensor:
        outputs, critic_outputs = self._policy.network.with_critic(minibatch)
        log_probs, entropies = self._policy.distribution.evaluate(outputs, minibatch.get("masks"), minibatch)

        log_ratios = log_probs - minibatch["proximal_log_probs"]
        ratios, advantages = log_ratios.exp(), minibatch["advantages"]
        clipped = ratios.detach().clamp(1 - self._clip, 1 + self._clip)
        policy_loss = (
            -torch.where(clipped * advantages < ratios * advantages, clipped, ratios).mul(advantages).mean()
        )
        value_loss = mse_loss(critic_outputs, minibatch["value_targets"])
        entropy = entropies.mean()

        loss = policy_loss + self._settings.value_coef * value_loss - self._entropy_coef * entropy
        grad_norm = self.optimizer.minimize(loss)
        with torch.no_grad():
            approx_kl = (ratios - 1 - log_ratios).mean()
            clip_fraction = (clipped != ratios).float().mean()
            return torch.stack([policy_loss, value_loss, entropy, approx_kl, clip_fraction, grad_norm])
