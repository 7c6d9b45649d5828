"""What PPO and IMPALA share: evaluating a batch, shuffling it into minibatches, and most of the loss."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from asyncrl.actors.thread import check_cancelled
from asyncrl.algorithms.algorithm import Algorithm, Setup
from asyncrl.algorithms.batch import Batch, rows_at_once, select
from asyncrl.algorithms.losses import squared_error
from asyncrl.compute.tensors import Tensors, send, unstacked
from asyncrl.episodes.chunks import MASKS
from asyncrl.errors import ConfigError
from asyncrl.policies.lstm import CONTINUES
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
        self._entropy_coef = self.scheduled(self.settings.entropy_coef)

    def policy_loss(self, log_probs: Tensor, minibatch: Tensors) -> tuple[Tensor, Tensors]:
        """The loss for these log-probabilities of the minibatch's samples, and metrics."""
        raise NotImplementedError

    def loss(self, minibatch: Tensors) -> tuple[Tensor, Tensors]:
        distribution = self.policy.distribution
        outputs, normalized_values = self.policy.network(minibatch, with_values=True)
        outputs = distribution.masked(outputs, minibatch.get(MASKS))
        policy_loss, metrics = self.policy_loss(distribution.log_prob(outputs, minibatch), minibatch)
        value_loss = squared_error(normalized_values, minibatch["value_targets"])
        loss = policy_loss.add(value_loss, alpha=self.settings.value_coef)
        if self.settings.entropy_coef != 0:
            loss = loss - self._entropy_coef * distribution.entropy(outputs).mean()
        return loss, metrics | {"policy_loss": policy_loss, "value_loss": value_loss}

    def scale_values(self, factor: float) -> None:
        self.policy.network.critic.scale_values(factor)

    def evaluate(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """For each step: the policy's masked outputs, the value before it, and the value after it."""
        network, parts = self.policy.network, []
        every_row = torch.arange(len(next(iter(batch.inputs.values()))), device=self.device)
        most_rows = max(self._minibatch_size(batch), rows_at_once(batch.inputs))
        with self.eval_mode():
            for stack in batch.input_stacks(every_row, most_rows, {}):
                check_cancelled()
                parts += [network(inputs, with_values=True) for inputs in unstacked(stack)]
        outputs, normalized_values = map(torch.cat, zip(*parts, strict=True))
        values = network.critic.values(normalized_values)
        outputs = self.policy.distribution.masked(outputs[batch.rows], batch.masks)
        return outputs, values[batch.rows], values[batch.rows + 1]

    def train_epochs(self, batch: Batch, steps: Tensors, epochs: int, env_steps: int) -> list[Tensors]:
        """Train on each row of `steps` once an epoch, and return the last epoch's metrics."""
        steps = steps | batch.samples | ({} if batch.masks is None else {MASKS: batch.masks})
        random = torch.Generator().manual_seed(derive_seed(self.setup.seed, env_steps))
        for _ in range(epochs):
            results = []
            for minibatches in self._shuffled(batch, steps, random):
                results += self.step_executor.run_each(self.step, minibatches)
        return results

    def _minibatch_size(self, batch: Batch) -> int:
        """It is unset where many agents may act at once. A round size stays the same as they come and go."""
        multiple = math.ceil(len(batch.rows) / (_MOST_MINIBATCHES * _LEAST_MINIBATCH))
        return self.settings.minibatch_size or multiple * _LEAST_MINIBATCH

    def _shuffled(self, batch: Batch, steps: Tensors, random: torch.Generator) -> Iterator[Tensors]:
        """Stacks of minibatches. For a recurrent policy, sequences of consecutive steps stay together."""
        model, count = self.policy.policy_spec.model, len(batch.rows)
        length = model.sequence_steps if model.memory else 1
        order = torch.randperm(count // length, generator=random)
        if length > 1:
            sequences = order[:, None] * length + torch.arange(length)
            order = torch.cat([sequences.flatten(), torch.arange(sequences.numel(), count)])
        order = send(order, self.device)
        rows, steps = batch.rows[order], select(steps, order)
        if length > 1:
            steps[CONTINUES] = rows == rows.roll(1) + 1
        return batch.input_stacks(rows, self._minibatch_size(batch), steps)


def standardized(advantages: Tensor) -> Tensor:
    return ((advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)).float()


def explained_variance(values: Tensor, returns: Tensor) -> Tensor:
    return 1 - (returns - values).var(correction=0) / returns.var(correction=0)
