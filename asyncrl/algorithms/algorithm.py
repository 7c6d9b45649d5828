"""What every algorithm is given, and what the learner asks of it."""

from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any, ClassVar

import torch
from msgspec import Struct
from msgspec.structs import replace

from asyncrl.algorithms.batch import Batch
from asyncrl.algorithms.graphs import GradientStep
from asyncrl.algorithms.optimizer import Optimizer
from asyncrl.algorithms.reward_scale import RewardScale
from asyncrl.algorithms.schedules import annealed, value_at
from asyncrl.config import AlgorithmSettings, Config
from asyncrl.episodes.chunks import Chunks
from asyncrl.events import Event
from asyncrl.policies.layers import Tensors
from asyncrl.policies.own_modules import own_modules
from asyncrl.policies.policy import Policy


class Setup(Struct, frozen=True):
    config: Config
    """With the defaults that depend on the env filled in."""
    policy: Policy
    """Its network is on `device` already."""
    device: torch.device
    seed: int
    env_steps: int
    """Above 0 after a resume. Mix it into a seed whose stream should not repeat."""
    emit: Callable[[Event], None]
    spare: Executor | None = None
    """A second thread, where the learner is on a CPU that has a core for it."""


class Algorithm:
    """Trains one policy, in the learner's thread. To write your own, subclass this and define `update`."""

    Settings: ClassVar[type[AlgorithmSettings]] = AlgorithmSettings
    """The keys of the `[algorithm]` table."""
    settings: Any
    normalizes_rewards: ClassVar[bool] = False
    """Whether its rewards are divided by their running scale. Outliers are limited either way."""
    normalizes_minibatches: ClassVar[bool] = False
    """Whether it reads only through `Batch.input_parts`, so that a large batch need not be held twice."""

    def __init__(self, setup: Setup) -> None:
        self.setup, self.policy, self.device = setup, setup.policy, setup.device
        self.settings = setup.config.algorithm
        self.optimizer = Optimizer(
            [*self.policy.network.parameters(), *self.policy.distribution.parameters()],
            self.settings.max_grad_norm,
        )
        self.gradient_step = GradientStep(self.step, setup.device, setup.emit)
        """Calls `step`, as a CUDA graph on a GPU."""
        self.own_modules = own_modules(self.policy.network)
        has_unit = self.normalizes_rewards and self.policy.design.measures_scales
        self.reward_scale = RewardScale(has_unit=has_unit)
        until = setup.config.stop.env_steps if self.settings.anneal else None
        self._learning_rate = annealed(self.settings.learning_rate, until)

    @property
    def wants_every_core(self) -> bool:
        """On a CPU: whether the envs will mostly be waiting for the learner, whose work is arithmetic."""
        return self.policy.is_large

    @property
    def optimizers(self) -> list[Optimizer]:
        """Each attribute that is one. They are all watched for gradients that are not finite."""
        return [value for value in vars(self).values() if isinstance(value, Optimizer)]

    def update(self, batch: Batch, env_steps: int) -> Tensors:
        """Train on a batch, and return metrics as scalar tensors. `env_steps` came before the batch."""
        raise NotImplementedError

    def step(self, minibatch: Tensors) -> Tensors:
        """One gradient step, which must not wait for the device, and reads all that changes from tensors."""
        raise NotImplementedError

    def state(self) -> Tensors:
        """All that a checkpoint needs besides the policy: the live tensors, to copy from or into."""
        return self.optimizer.state()

    def prepare_to_act(self, env_steps: int) -> None:
        """Called before each snapshot of the policy goes to the runners."""

    def scale_values(self, factor: float) -> None:
        """With `normalizes_rewards`: the unit has grown, so multiply all learned values by `factor`."""

    def learn(self, chunks: Chunks, env_steps: int, new_steps: int) -> tuple[int, Tensors]:
        """Take in the experience of `new_steps` env steps. Return the updates made, and their metrics."""
        self.optimizer.learning_rate.fill_(value_at(self._learning_rate, env_steps))
        self._measure_rewards(chunks, env_steps)
        updates, metrics = self._learn(chunks, env_steps, new_steps)
        if self.normalizes_rewards:
            metrics["reward_scale"] = torch.tensor(self.reward_scale.unit, dtype=torch.float64)
        return updates, metrics | {"learning_rate": self.optimizer.learning_rate}

    def _learn(self, chunks: Chunks, env_steps: int, new_steps: int) -> tuple[int, Tensors]:
        statistics = self.policy.statistics()  # from before this batch, unless it is the first
        self._report(self.policy.learn(chunks))
        batch = Batch.from_chunks(
            replace(chunks, rewards=self.reward_scale.apply(chunks.rewards)), self.device
        )
        batch = batch.normalized(
            statistics or self.policy.statistics(), may_defer=self.normalizes_minibatches
        )
        return 1, self.update(batch, env_steps)

    def _measure_rewards(self, chunks: Chunks, env_steps: int) -> None:
        scale = self.reward_scale
        has_values = scale.is_known and env_steps > getattr(self.settings, "warmup_steps", 0)
        unit = scale.unit
        self._report(scale.learn(chunks))
        # A fall is gradual, or it corrects a unit that was wrong. Neither calls for larger values.
        if has_values and scale.unit > unit:
            self.scale_values(unit / scale.unit)

    def _report(self, events: list[Event]) -> None:
        for event in events:
            self.setup.emit(event)


def mean_of(results: list[Tensors]) -> Tensors:
    """The mean of each metric over some gradient steps."""
    return {name: torch.stack([result[name] for result in results]).mean() for name in results[0]}
