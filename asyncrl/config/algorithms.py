"""The settings of each algorithm. The docstrings are the text of `--help` and of the config reference."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Annotated, Any, ClassVar, Literal, Self

from msgspec import Meta
from msgspec.structs import asdict, replace

from asyncrl.config.imports import load
from asyncrl.config.section import Section
from asyncrl.config.values import Count, Fraction, Natural, Part, Positive, Schedule, Text, Weight
from asyncrl.errors import ConfigError

FEW_AGENTS = 8
"""With more in each env step, defaults keep the work of an update from growing with them."""


class AlgorithmSettings(Section, frozen=True, kw_only=True):
    """What every algorithm has. A schedule is a number, or [[env_steps, value], ...] to interpolate."""

    path = "algorithm"
    head: ClassVar[Any] = "stochastic"
    """What the policy's network puts out: one of `policies.heads`, or your own, named as any other part."""
    usual: ClassVar[Mapping[str, tuple[Any, Any]]] = {"learning_rate": (1e-3, 2.5e-4), "noise_steps": (1, 1)}
    """Defaults that depend on the env: without image observations, and with them."""
    least_batch_steps: ClassVar[int] = 2048
    batch_steps_per_env: ClassVar[int] = 32
    """Advantages look ahead only within a batch, so each env needs a stretch of it."""

    name: Part = None
    """ppo, impala, dqn, sac or bc; or your own Algorithm class."""
    batch_steps: Count | None = None
    """Env steps for each batch, over all envs. Default: 2048 for ppo and 512 for impala, or 32
    for each env if that is more; 512 for dqn and 64 for sac, or 1 for each env; 2048 for bc. Fewer where
    over 8 agents act at once."""
    learning_rate: Schedule | None = None
    """Adam's step size."""
    anneal: bool = True
    """Lower a constant learning rate in a straight line, to zero at stop.env_steps if that is set."""
    gamma: Fraction = 0.99
    """The discount per step."""
    max_grad_norm: Positive = 0.5
    """Gradients with a larger norm are scaled down to this one."""
    clip_rewards: bool | None = None
    """Learn from rewards clipped to [-1, 1]; reported returns stay unclipped. Default: only for Atari."""
    noise_steps: Annotated[int, Meta(ge=1, le=10_000)] | None = None
    """The most steps for which an env keeps the noise that it explores with. 1 gives new noise each step."""
    max_policy_lag: Natural = 1
    """Batches allowed between acting and learning. 0 is strictly on-policy; 1 overlaps the two."""
    compile: bool | Literal["auto"] = "auto"
    """Compile gradient steps on a CPU, and replay them as CUDA graphs on a GPU. auto does where that saves
    time, unless a step runs code of your own."""

    @classmethod
    def variant(cls, values: dict[str, Any]) -> "type[AlgorithmSettings]":
        name = values.setdefault("name", "ppo")
        if isinstance(name, str) and name.strip().lower() in ALGORITHMS:
            values["name"] = name.strip().lower()
        found = load("algorithm.name", values["name"], ALGORITHMS)
        settings = found if found in ALGORITHMS.values() else getattr(found, "Settings", None)
        if not (isinstance(settings, type) and issubclass(settings, AlgorithmSettings)):
            raise ConfigError(f"algorithm.name = {name!r:.80}: expected a subclass of asyncrl.Algorithm")
        return settings

    @property
    def is_built_in(self) -> bool:
        return isinstance(self.name, str) and self.name.lower() in ALGORITHMS

    def algorithm_class(self) -> Any:
        """This imports torch. A built-in one is named like its settings, in a module called `name`."""
        name = (
            f"asyncrl.algorithms.{self.name.lower()}:{self.name.upper()}" if self.is_built_in else self.name
        )
        return load("algorithm.name", name)

    @property
    def plays_back(self) -> bool:
        """Whether it learns from a recording, with no training env."""
        return getattr(self, "recording", None) is not None

    @property
    def steps_in_batch(self) -> int:
        """`batch_steps`, of settings that have been resolved."""
        assert self.batch_steps is not None
        return self.batch_steps

    def batch_steps_for(self, envs: int, agents: int = 1) -> int:
        """`agents` is how many act in each env step."""
        least = self.least_batch_steps * FEW_AGENTS // max(agents, FEW_AGENTS)
        return self.batch_steps or max(least, self.batch_steps_per_env * envs, 1)

    def check_minibatch(self, batch_steps: int) -> None:
        if (size := getattr(self, "minibatch_size", None)) is not None and size > batch_steps:
            raise ConfigError(
                f"algorithm.minibatch_size = {size}: expected at most algorithm.batch_steps ({batch_steps})"
            )

    def check(self) -> None:
        if self.batch_steps is not None:
            self.check_minibatch(self.batch_steps)
        for name in {"learning_rate", "clip", "entropy_coef", "epsilon"} & set(self.__struct_fields__):
            points = getattr(self, name)
            if isinstance(points, tuple) and any(a[0] >= b[0] for a, b in pairwise(points)):
                raise ConfigError(f"algorithm.{name} = {points}: the steps of a schedule must increase")

    def defaults(self, *, images: bool) -> dict[str, Any]:
        return {key: pair[images] for key, pair in self.usual.items()}

    def model_defaults(self, *, images: bool) -> dict[str, Any]:
        """Those of `[model]` that go before the head's. The settings must be resolved."""
        return {"normalization": "none"}

    def resolved(self, *, images: bool, atari: bool, envs: int = 1, agents: int = 1) -> Self:
        """A copy with the defaults that depend on the env filled in."""
        defaults = self.defaults(images=images) | {"clip_rewards": atari}
        defaults["batch_steps"] = self.batch_steps_for(envs, agents)
        if self.batch_steps is None:
            defaults["batch_steps"] = max(defaults["batch_steps"], getattr(self, "minibatch_size", 0) or 0)
        if "minibatch_size" in defaults:
            defaults["minibatch_size"] = min(defaults["minibatch_size"], defaults["batch_steps"])
        given = asdict(self)
        return replace(self, **{key: value for key, value in defaults.items() if given[key] is None})


class _ActorCritic(AlgorithmSettings, frozen=True, kw_only=True):
    minibatch_size: Count | None = None
    """Steps per gradient step, up to the whole batch. The default grows where over 8 agents act at once."""
    entropy_coef: Schedule | None = None
    """The weight of the bonus for exploring. In self-play without images, its default is 0.1."""
    value_coef: Weight = 0.5
    """The weight of the value loss."""


class PPO(_ActorCritic, frozen=True, kw_only=True):
    """Proximal policy optimisation."""

    usual: ClassVar = {
        **AlgorithmSettings.usual,
        "minibatch_size": (256, 256),
        "epochs": (10, 4),
        "entropy_coef": (0.0, 0.01),
    }

    name: Part = "ppo"
    epochs: Count | None = None
    """Passes over each batch."""
    gae_lambda: Fraction = 0.95
    """How far advantages look ahead: 0 trusts the value function, 1 trusts the rewards."""
    clip: Schedule = 0.2
    """How far one update may move an action's probability ratio from 1."""


class IMPALA(_ActorCritic, frozen=True, kw_only=True):
    """An actor-critic that corrects for policy lag with V-trace, and uses each step once."""

    usual: ClassVar = {
        **AlgorithmSettings.usual,
        "minibatch_size": (256, 512),
        "learning_rate": (1e-3, 5e-4),
        "entropy_coef": (0.005, 0.01),
    }
    least_batch_steps: ClassVar = 512

    name: Part = "impala"
    max_policy_lag: Natural = 2
    max_rho: Positive = 1.0
    """The cap on the importance weight of each step's own error."""
    max_trace: Positive = 1.0
    """The cap on the importance weights that carry errors back to earlier steps."""
    trace_lambda: Fraction = 0.95
    """How far targets look ahead: 0 trusts the value function, 1 trusts the rewards."""


class ReplaySettings(AlgorithmSettings, frozen=True, kw_only=True):
    """What every algorithm that learns from a replay buffer has."""

    usual: ClassVar[Mapping[str, tuple[Any, Any]]] = {
        **AlgorithmSettings.usual,
        "learning_rate": (1e-3, 1e-4),
        "warmup_steps": (1000, 20_000),
        "buffer_steps": (1_000_000, 100_000),
        "batch_size": (256, 256),
        "updates_per_step": (1.0, 1.0),
        "n_step": (1, 1),
    }
    least_batch_steps: ClassVar[int] = 128
    batch_steps_per_env: ClassVar[int] = 1

    anneal: bool = False
    max_grad_norm: Positive = 10.0
    batch_size: Annotated[int, Meta(ge=1, le=65536)] | None = None
    """Transitions per gradient step."""
    updates_per_step: Annotated[float, Meta(gt=0, le=1000)] | None = None
    """Gradient steps for each env step. Whichever side is faster waits for the other."""
    warmup_steps: Natural | None = None
    """Env steps of random actions before the first gradient step."""
    buffer_steps: Count | None = None
    """The transitions that the replay buffer holds."""
    n_step: Annotated[int, Meta(ge=1, le=1000)] | None = None
    """Rewards that are summed before bootstrapping."""
    priority_exponent: Fraction = 0.0
    """Above 0, transitions with larger errors are sampled more often. 0.6 is usual."""
    recording: Text | None = None
    """Learn from this file of episodes, over and over. `env` is then only for evaluation."""
    allow_torn: bool = False
    """Use the whole episodes of a recording that was cut short, instead of refusing it."""


class DQN(ReplaySettings, frozen=True, kw_only=True):
    """Deep Q-learning: double, dueling and n-step."""

    head: ClassVar[Any] = "q"
    usual: ClassVar = {
        **ReplaySettings.usual,
        "buffer_steps": (100_000, 100_000),
        "epsilon": (((0, 1.0), (15_000, 0.02)), ((0, 1.0), (250_000, 0.01))),
        "target_interval": (128, 2000),
        "batch_size": (128, 128),
        "updates_per_step": (0.25, 0.25),
        "n_step": (3, 3),
    }
    least_batch_steps: ClassVar = 512

    name: Part = "dqn"
    anneal: bool = True
    epsilon: Schedule | None = None
    """The share of actions that are random, after the warm-up."""
    target_interval: Count | None = None
    """Gradient steps between copies to the target network, give or take 15."""

    def model_defaults(self, *, images: bool) -> dict[str, Any]:
        return {"normalization": "none"} if images else {"normalization": "layer", "hidden": (128, 128)}


class SAC(ReplaySettings, frozen=True, kw_only=True):
    """Soft actor-critic, with twin critics and a learned temperature."""

    head: ClassVar[Any] = "squashed"
    usual: ClassVar = {
        **ReplaySettings.usual,
        "warmup_steps": (5000, 20_000),
        "atoms": (1, 1),
        "full_size": (False, False),
    }
    least_batch_steps: ClassVar = 64

    name: Part = "sac"
    max_grad_norm: Positive = 1000.0
    atoms: Annotated[int, Meta(ge=1, le=1001)] | None = None
    """The returns that each critic gives a probability for. 1 is a plain value."""
    full_size: bool | None = None
    """For a GPU or a very slow env: critics twice as wide as the actor. The defaults are then 101 atoms,
    four layers of 256, and two updates for each step at a learning rate of 0.0003."""
    tau: Annotated[float, Meta(gt=0, le=1)] = 0.01
    """The share of the way that the target critics move at each gradient step."""
    initial_temperature: Annotated[float, Meta(gt=0, le=1000)] = 0.2
    """The weight of entropy at the start, against rewards whose root mean square is 1."""
    target_entropy: Annotated[float, Meta(ge=-1e6, le=1e6)] | None = None
    """The entropy that the temperature aims for. Default: minus the number of action dimensions."""

    def defaults(self, *, images: bool) -> dict[str, Any]:
        full = {"atoms": 101, "updates_per_step": 2, "learning_rate": 3e-4} if self.full_size else {}
        return super().defaults(images=images) | full

    def model_defaults(self, *, images: bool) -> dict[str, Any]:
        hidden = (256,) * 4 if self.full_size else None
        return {"normalization": "none" if self.atoms == 1 else "batch", "hidden": hidden}


class BC(ReplaySettings, frozen=True, kw_only=True):
    """Behaviour cloning: the policy learns to take the actions of algorithm.recording."""

    usual: ClassVar = {**ReplaySettings.usual, "warmup_steps": (0, 0), "updates_per_step": (0.02, 0.02)}
    least_batch_steps: ClassVar = 2048

    name: Part = "bc"
    anneal: bool = True

    def check(self) -> None:
        super().check()
        if self.recording is None:
            raise ConfigError("algorithm.recording is required for bc: make one with `asyncrl eval --record`")


ALGORITHMS: dict[str, type[AlgorithmSettings]] = {s.__name__.lower(): s for s in (PPO, IMPALA, DQN, SAC, BC)}
