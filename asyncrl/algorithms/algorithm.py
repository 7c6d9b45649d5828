"""What every algorithm is given, and what the learner asks of it."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

import numpy as np
import torch
from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor

from asyncrl.algorithms.batch import Batch
from asyncrl.algorithms.registry import Registry
from asyncrl.algorithms.reward_scale import RewardScale
from asyncrl.compute.compiler import Compiler
from asyncrl.compute.cuda_graphs import Capturer
from asyncrl.compute.executor import Executor, as_metrics
from asyncrl.compute.optimizer import Optimizer
from asyncrl.compute.tensors import Tensors
from asyncrl.config import AlgorithmSettings, Config
from asyncrl.config.values import Schedule
from asyncrl.episodes.chunks import Chunks
from asyncrl.errors import ConfigError
from asyncrl.events import Event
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
    compiler: Compiler | None = None
    """For steps on a CPU. The policies of a run share it."""


class _GradientSteps:
    """Not a property, so that a subclass may still have an attribute of this name."""

    def __get__(self, algorithm: "Algorithm", _: type) -> int:
        return algorithm.step_executor.steps


class Algorithm:
    """Trains one policy, in the learner's thread. To write your own, subclass this and define `update`.

    As in a torch module, assigning an attribute registers it, if it is a module, a parameter or an optimiser.
    It is then on the learner's device, is saved and restored, and is checked for non-finite gradients.
    """

    Settings: ClassVar[type[AlgorithmSettings]] = AlgorithmSettings
    """The keys of the `[algorithm]` table."""
    settings: Any
    normalizes_rewards: ClassVar[bool] = False
    """Whether its rewards are divided by their running scale. Outliers are limited either way."""
    normalizes_minibatches: ClassVar[bool] = False
    """Whether it reads only through `Batch.input_stacks`, so that a large batch need not be held twice."""
    gradient_steps = _GradientSteps()
    """The calls of `gradient_step` so far, over all launches."""

    def __init__(self, setup: Setup) -> None:
        policy, settings = setup.policy, setup.config.algorithm
        self.setup, self.policy, self.device, self.settings = setup, policy, setup.device, settings
        self.is_built_in = settings.is_built_in and policy.is_built_in
        compiles = self.is_built_in if settings.compile == "auto" else settings.compile
        backend = Capturer(self.device, setup.emit) if self.device.type == "cuda" else setup.compiler
        is_all_arithmetic = settings.compile == "auto" and self.device.type == "cpu" and policy.is_large
        self.step_executor = Executor(backend if compiles and not is_all_arithmetic else None)
        has_unit = self.normalizes_rewards and policy.policy_spec.measures_scales
        self.reward_scale = RewardScale(has_unit=has_unit)
        self._schedules: list[tuple[Schedule, Tensor]] = []
        self.learning_rate = self.scheduled(setup.config.learning_rate_schedule)
        self.part_registry = Registry(policy.network, setup.device)
        self.optimizer = self.new_optimizer([*policy.network.parameters(), *policy.distribution.parameters()])

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if "part_registry" in vars(self):
            self.part_registry.add(name, value)

    def update(self, batch: Batch, env_steps: int) -> Tensors:
        """Train on a batch, and return metrics as scalars. `env_steps` came before the batch."""
        raise ConfigError(f"{type(self).__name__} must define `update`")

    def loss(self, minibatch: Tensors) -> tuple[Tensor, Tensors]:
        """What the default `step` minimises, and metrics. It changes nothing."""
        raise ConfigError(f"{type(self).__name__} must define `loss` or `step`")

    def step(self, minibatch: Tensors) -> Tensors:
        """One gradient step. Define this in place of `loss` if there are several optimisers, or a target."""
        if not isinstance(result := self.loss(minibatch), tuple):
            raise ConfigError(f"{type(self).__name__}.loss must return the loss and a dict of metrics")
        loss, metrics = result
        return metrics | {"grad_norm": self.optimizer.minimize(loss)}

    def state(self) -> Tensors:
        """The live tensors to save and restore, besides the policy and all that is registered."""
        return {}

    def prepare_to_act(self, env_steps: int) -> None:
        """Called before each snapshot of the policy goes to the runners."""

    def scale_values(self, factor: float) -> None:
        """With `normalizes_rewards`: the unit has grown, so multiply all learned values by `factor`."""

    def gradient_step(self, minibatch: Tensors) -> Tensors:
        """Run `step`, as `algorithm.compile` says."""
        return self.step_executor.run(self.step, minibatch)

    def new_optimizer(self, parameters: Iterable[Tensor], max_grad_norm: float | None = None) -> Optimizer:
        """Adam, on the schedule of `algorithm.learning_rate`, which clips to `algorithm.max_grad_norm`."""
        return Optimizer(parameters, self.learning_rate, max_grad_norm or self.settings.max_grad_norm)

    def scheduled(self, schedule: Schedule) -> Tensor:
        """A scalar that is set for each batch. It is a tensor so that a compiled step sees it change."""
        value = torch.tensor(value_at(schedule, self.setup.env_steps)).to(self.device, torch.float32)
        self._schedules.append((schedule, value))
        return value

    def eval_mode(self) -> AbstractContextManager[None]:
        """Puts the network and the registered modules in eval mode."""
        has_modes = not self.is_built_in or self.policy.has_batch_norm
        return self.part_registry.eval_mode() if has_modes else nullcontext()

    @property
    def wants_every_core(self) -> bool:
        """On a CPU: whether the envs will mostly be waiting for the learner, whose work is arithmetic."""
        return self.policy.is_large

    def learn(self, chunks: Chunks, env_steps: int, new_steps: int) -> tuple[int, Tensors]:
        """Take in the experience of `new_steps` env steps. Return the updates made, and their metrics."""
        for schedule, value in self._schedules:
            value.fill_(value_at(schedule, env_steps))
        self._measure_rewards(chunks, env_steps)
        updates, metrics = self._learn(chunks, env_steps, new_steps)
        if self.normalizes_rewards:
            metrics["reward_scale"] = torch.tensor(self.reward_scale.unit, dtype=torch.float64)
        learning_rate = self.part_registry.torch_learning_rate(default=self.learning_rate)
        return updates, {"learning_rate": learning_rate} | metrics

    def _learn(self, chunks: Chunks, env_steps: int, new_steps: int) -> tuple[int, Tensors]:
        statistics = self.policy.statistics()  # from before this batch, unless it is the first
        self._report(self.policy.learn(chunks))
        chunks = replace(chunks, rewards=self.reward_scale.apply(chunks.rewards))
        batch = Batch.from_chunks(chunks, self.device)
        statistics = statistics or self.policy.statistics()
        batch = batch.normalized(statistics, may_defer=self.normalizes_minibatches)
        return 1, as_metrics(self.update(batch, env_steps))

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


class MetricMeans:
    """Each metric's mean over the gradient steps that gave it, in memory that does not grow with them."""

    def __init__(self) -> None:
        self._sums: dict[str, tuple[Tensor | float, int]] = {}

    def add(self, results: list[Tensors]) -> "MetricMeans":
        by_name = defaultdict(list)
        for name, value in (item for result in results for item in result.items()):
            by_name[name].append(value)
        for name, values in by_name.items():
            total, count = self._sums.get(name, (0.0, 0))
            self._sums[name] = total + torch.stack(values).float().mean() * len(values), count + len(values)
        return self

    def read(self) -> Tensors:
        return {name: torch.as_tensor(total / count) for name, (total, count) in self._sums.items()}


def value_at(schedule: Schedule, env_steps: int) -> float:
    """A constant's value, or a point on the lines through a schedule, which stays level beyond its ends."""
    if isinstance(schedule, tuple):
        steps, values = zip(*schedule, strict=True)
        return float(np.interp(env_steps, steps, values))
    return schedule
