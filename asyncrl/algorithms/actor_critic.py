"""What PPO and IMPALA share: rating a batch, dealing it into minibatches, and the rest of the loss."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from asyncrl.actors.thread import check_cancelled
from asyncrl.algorithms.algorithm import Algorithm, Setup
from asyncrl.algorithms.batch import Batch, rows_at_once, select, split
from asyncrl.algorithms.devices import send
from asyncrl.algorithms.schedules import value_at
from asyncrl.episodes.chunks import MASKS
from asyncrl.errors import ConfigError
from asyncrl.policies.layers import Tensors
from asyncrl.policies.memory import CONTINUES
from asyncrl.policies.own_modules import as_when_acting
from asyncrl.seeding import derive_seed

_LEAST_MINIBATCH, _MOST_MINIBATCHES = 256, 64


class ActorCritic(Algorithm):
    normalizes_rewards = normalizes_minibatches = True

    def __init__(self, setup: Setup) -> None:
        if not hasattr(setup.policy.network, "critic"):
            raise ConfigError(
                f"model.network must return (outputs, values) for {setup.config.algorithm.name}"
            )
        super().__init__(setup)
        self._entropy_coef = torch.zeros_like(
            self.optimizer.learning_rate
        )  # so that a captured step sees it change
        model = self.policy.design.model
        self._run_steps = model.sequence_steps if model.memory else 1

    def scale_values(self, factor: float) -> None:
        self.policy.network.critic.scale_values(factor)

    def policy_loss(self, log_probs: Tensor, minibatch: Tensors) -> tuple[Tensor, Tensors]:
        """The loss for these log-probabilities of the minibatch's samples, and what else to report."""
        raise NotImplementedError

    def rate(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """For each step: the policy's masked outputs, the value before it, and the value after it."""
        pieces, count = [], len(next(iter(batch.inputs.values())))
        most_rows = max(self._minibatch_size(batch), rows_at_once(batch.inputs))
        for piece in batch.input_parts(torch.arange(count, device=self.device), most_rows):
            check_cancelled()
            with as_when_acting(self.own_modules):
                pieces.append(self.policy.network.with_critic(piece))
        outputs, critic_outputs = map(torch.cat, zip(*pieces, strict=True))
        values = self.policy.network.critic.values(critic_outputs)
        return (
            self.policy.distribution.masked(outputs[batch.rows], batch.masks),
            values[batch.rows],
            values[batch.rows + 1],
        )

    def epochs(self, batch: Batch, steps: Tensors, count: int, env_steps: int) -> list[Tensors]:
        """Train `count` times on each row of `steps`, and return the last epoch's results."""
        self._entropy_coef.fill_(value_at(self.settings.entropy_coef, env_steps))
        steps = steps | batch.samples | ({} if batch.masks is None else {MASKS: batch.masks})
        shuffler = torch.Generator().manual_seed(derive_seed(self.setup.seed, env_steps))
        for _ in range(count):
            results = [
                self.gradient_step(minibatch) for minibatch in self._minibatches(batch, steps, shuffler)
            ]
        return results

    def _minibatch_size(self, batch: Batch) -> int:
        """It is unset where many agents may act at once."""
        size: int = self.settings.minibatch_size or max(
            _LEAST_MINIBATCH, math.ceil(len(batch.rows) / _MOST_MINIBATCHES)
        )
        return size

    def _minibatches(self, batch: Batch, steps: Tensors, shuffler: torch.Generator) -> Iterator[Tensors]:
        """With memory, runs of consecutive steps stay together."""
        count, run = len(batch.rows), self._run_steps
        order = torch.randperm(count // run, generator=shuffler)
        if run > 1:
            order = torch.cat(
                [
                    (order[:, None] * run + torch.arange(run)).flatten(),
                    torch.arange(count - count % run, count),
                ]
            )
        order = send(order, self.device)
        rows = batch.rows[order]
        shuffled = select(steps, order)
        if run > 1:
            shuffled[CONTINUES] = rows == rows.roll(1) + 1
        size = self._minibatch_size(batch)
        for inputs, rest in zip(batch.input_parts(rows, size), split(shuffled, size), strict=True):
            yield inputs | rest

    def step(self, minibatch: Tensors) -> Tensors:
        distribution = self.policy.distribution
        outputs, critic_outputs = self.policy.network.with_critic(minibatch)
        outputs = distribution.masked(outputs, minibatch.get(MASKS))
        policy_loss, extras = self.policy_loss(distribution.log_prob(outputs, minibatch), minibatch)
        value_loss = mse_loss(critic_outputs, minibatch["value_targets"])
        loss = torch.add(policy_loss, value_loss, alpha=self.settings.value_coef)
        if self.settings.entropy_coef != 0:
            loss = loss - self._entropy_coef * distribution.entropy(outputs).mean()
        grad_norm = self.optimizer.minimize(loss)
        return {
            "policy_loss": policy_loss.detach(),
            "value_loss": value_loss.detach(),
            "grad_norm": grad_norm,
            **extras,
        }


def standardized(advantages: Tensor) -> Tensor:
    return ((advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)).float()


def explained_variance(values: Tensor, returns: Tensor) -> Tensor:
    return 1 - (returns - values).var(correction=0) / returns.var(correction=0)
