"""Every setting. The docstrings are the text of `--help` and of the config reference."""

from itertools import pairwise
from typing import Annotated, Any, ClassVar, Literal, Self

from msgspec import Meta, field
from msgspec.structs import replace

from asyncrl.config.section import EnvName, Section, merge
from asyncrl.errors import ConfigError

DEFAULT_ENV_STEPS = 1_000_000

Count = Annotated[int, Meta(ge=1)]
Natural = Annotated[int, Meta(ge=0)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Positive = Annotated[float, Meta(gt=0)]
Weight = Annotated[float, Meta(ge=0, le=1000)]
Reward = Annotated[float, Meta(ge=-1e30, le=1e30)]
Schedule = Fraction | Annotated[tuple[tuple[Natural, Fraction], ...], Meta(min_length=1)]
"""A constant, or `(env_steps, value)` points with straight lines between them."""


class PPO(Section, frozen=True, kw_only=True):
    """Proximal policy optimisation. A schedule is a number, or [[env_steps, value], ...] to interpolate."""

    path = "algorithm"
    name: ClassVar[str] = "ppo"

    batch_steps: Count = 2048
    """Env steps per update, however many envs there are."""
    minibatch_size: Count | None = None
    """Steps per gradient step. Default: 256, or the whole batch if that is smaller."""
    epochs: Count | None = None
    """Passes over each batch. Default: 10, or 4 with image observations."""
    learning_rate: Schedule | None = None
    """Adam's step size. Default: 0.001, or 0.00025 with image observations."""
    anneal: bool = True
    """Lower a constant learning rate in a straight line, to zero at stop.env_steps if that is set."""
    gamma: Fraction = 0.99
    """The discount per step."""
    gae_lambda: Fraction = 0.95
    """How far advantages look ahead: 0 trusts the value function, 1 trusts the rewards."""
    clip: Schedule = 0.2
    """How far one update may move an action's probability ratio from 1."""
    entropy_coef: Schedule | None = None
    """The weight of the bonus for exploring. Default: 0, or 0.01 with image observations."""
    value_coef: Weight = 0.5
    """The weight of the value loss."""
    max_grad_norm: Positive = 0.5
    """Longer gradients are scaled down to this length."""
    clip_rewards: bool | None = None
    """Learn from rewards clipped to [-1, 1]; reported returns stay unclipped. Default: only for Atari."""
    max_policy_lag: Natural = 1
    """Updates allowed between acting and learning. 0 is strictly on-policy; 1 overlaps the two."""

    def check(self) -> None:
        if self.minibatch_size is not None and self.minibatch_size > self.batch_steps:
            raise ConfigError(
                f"algorithm.minibatch_size = {self.minibatch_size}: "
                f"expected at most algorithm.batch_steps ({self.batch_steps})"
            )
        for name in ("learning_rate", "clip", "entropy_coef"):
            points = getattr(self, name)
            if isinstance(points, tuple) and any(a[0] >= b[0] for a, b in pairwise(points)):
                raise ConfigError(f"algorithm.{name} = {points}: the steps of a schedule must increase")

    def resolved(self, *, images: bool, atari: bool) -> Self:
        """A copy with the defaults that depend on the env filled in."""
        defaults = {
            "minibatch_size": min(256, self.batch_steps),
            "epochs": 4 if images else 10,
            "learning_rate": 2.5e-4 if images else 1e-3,
            "entropy_coef": 0.01 if images else 0.0,
            "clip_rewards": atari,
        }
        return replace(self, **{key: value for key, value in defaults.items() if getattr(self, key) is None})


class Model(Section, frozen=True, kw_only=True):
    """The networks. Images go through a CNN, and everything else is flattened."""

    path = "model"

    hidden: tuple[Count, ...] | None = None
    """Layer widths of the policy MLP and of the value MLP. Default: [64, 64], or [] after a CNN alone."""
    activation: Literal["tanh", "relu", "elu", "silu"] = "tanh"
    """The activation of the MLPs."""
    initial_std: Annotated[float, Meta(gt=0, le=1000)] = 0.5
    """The deviation of continuous actions at the start, in units of half their range."""
    normalize_observations: bool = True
    """Scale Box observations by their running mean and deviation. Images are scaled by their bounds."""

    def resolved(self, *, only_images: bool) -> Self:
        """A copy with the defaults that depend on the env filled in."""
        return replace(self, hidden=() if only_images else (64, 64)) if self.hidden is None else self


class Runners(Section, frozen=True, kw_only=True):
    """Where and how experience is collected."""

    path = "runners"

    num_env_runners: Count = 1
    """Runner tasks. Each acts for its share of the envs."""
    num_envs: Annotated[int, Meta(ge=1, le=65536)] = 16
    """Sub-envs in total, over all runners."""
    env_mode: Literal["auto", "process", "task", "inline"] = "auto"
    """Where sub-envs live: in host processes, as tasks (async envs), or inline (for pdb and
    unpicklable envs). auto is task for async envs, else process."""
    envs_per_host: Count | None = None
    """Sub-envs in each host process. Default: chosen by timing the first env."""
    placement: Literal["task"] = "task"
    """Where runners live."""
    queue_steps: Count | None = None
    """The most steps that wait for the learner. Default: all that max_policy_lag allows."""
    queue_mb: Positive = 512.0
    """The most megabytes that wait for the learner."""

    def check(self) -> None:
        if self.num_env_runners > self.num_envs:
            raise ConfigError(
                f"runners.num_env_runners = {self.num_env_runners}: "
                f"expected at most runners.num_envs ({self.num_envs})"
            )


class Faults(Section, frozen=True, kw_only=True):
    """What happens when an env raises, hangs, dies or returns bad data."""

    path = "faults"

    restart_envs: bool = True
    """Rebuild a faulty env and go on. If false, the first fault ends the run."""
    step_timeout_s: Positive = 60.0
    """The deadline of one step() or close() call."""
    reset_timeout_s: Positive = 120.0
    """The deadline of one reset() call."""
    start_timeout_s: Positive = 300.0
    """The deadline for building one env."""
    interrupted_episodes: Literal["keep", "drop", "terminate"] = "keep"
    """keep trains on the good steps as if truncated; drop discards those not yet sent to the learner;
    terminate ends the episode at the failed step, with the penalty as its reward."""
    penalty: Reward = -1.0
    """The reward of a failed step, where interrupted_episodes is terminate."""
    outage_s: Positive = 3600.0
    """How long to retry an env that worked earlier and now keeps failing, before retiring it."""
    recycle_episodes: Count | None = None
    """Rebuild each env after this many episodes, to contain a leak. Default: never."""


class Evaluation(Section, frozen=True, kw_only=True):
    """Episodes played with frozen weights, on envs of their own, beside the training."""

    path = "evaluation"

    interval_steps: Natural | None = None
    """Env steps between evaluations; 0 switches them off. Default: paced to take 5% of the time."""
    num_envs: Annotated[int, Meta(ge=1, le=65536)] | None = None
    """Sub-envs for evaluation. Default: one for each episode, up to runners.num_envs; 1 if counting steps."""
    duration: Count = 10
    """The length of one evaluation."""
    duration_unit: Literal["episodes", "steps"] = "episodes"
    """What the duration counts."""
    timeout_s: Positive = 120.0
    """The deadline of one evaluation, building its envs included."""
    greedy: bool = True
    """Take the most likely actions, rather than sampling them."""
    parallel: bool = True
    """Go on training meanwhile. If false, training waits for each evaluation."""
    env: EnvName | None = None
    """Another env with the same spaces. Default: the training env."""
    env_config: dict[str, Any] = field(default_factory=dict)
    """Merged over the training env's env_config, unless evaluation has an env of its own."""


class Checkpoint(Section, frozen=True, kw_only=True):
    """Saving the run, so that training into the same folder continues it."""

    path = "checkpoint"

    interval_s: Positive = 60.0
    """Time between checkpoints. There is also one at the start and at every orderly end."""
    keep: Annotated[int, Meta(ge=2)] = 3
    """How many of the newest to keep, besides the best."""


class Stop(Section, frozen=True, kw_only=True):
    """When to stop: at the first rule that is met. With no rule, after 1,000,000 env steps."""

    path = "stop"

    env_steps: Count | None = None
    """Training steps, summed over resumes, and rounded up to a whole batch."""
    seconds: Positive | None = None
    """Time spent training since this launch, pauses left out."""
    episode_return: Reward | None = None
    """The mean return of the last 20 training episodes, once 20 have finished."""
    eval_return: Reward | None = None
    """The mean return of a complete evaluation."""

    def resolved(self) -> Self:
        """A copy that has at least one rule."""
        return replace(self, env_steps=DEFAULT_ENV_STEPS) if self == Stop() else self


class Config(Section, frozen=True, kw_only=True):
    """One run. Only `env` is required. In Python, a section is its Struct or a plain dict.

    Building a Config checks it, and raises `ConfigError` for an unknown key or a bad value.
    """

    env: EnvName
    """A gymnasium id, "module:Id-v0", "module:factory" or "file.py:factory"; in Python, any callable."""
    env_config: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for an id or a factory; the items of the EnvContext."""
    seed: Natural = 0
    """The root of every random stream."""
    run_dir: Annotated[str, Meta(min_length=1)] | None = None
    """The run folder. If it holds a checkpoint, that run continues. Default: a new folder under ./runs."""
    device: Annotated[str, Meta(pattern=r"^(auto|cpu|cuda(:\d+)?)$", title="auto, cpu, cuda or cuda:N")] = (
        "auto"
    )
    """Where the learner runs. auto is CUDA if present, else the CPU."""
    deterministic: bool = False
    """The same seed gives the same weights. Envs then step together, with no policy lag, which is slower."""
    tensorboard: bool = True
    """Write TensorBoard files in the run folder."""
    algorithm: PPO = field(default_factory=PPO)
    model: Model = field(default_factory=Model)
    runners: Runners = field(default_factory=Runners)
    faults: Faults = field(default_factory=Faults)
    evaluation: Evaluation = field(default_factory=Evaluation)
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    stop: Stop = field(default_factory=Stop)

    def for_evaluation(self) -> Self:
        """The config of the evaluator's runner: its own env and number of envs, with no step left out."""
        settings = self.evaluation
        usual = min(settings.duration, self.runners.num_envs) if settings.duration_unit == "episodes" else 1
        return replace(
            self,
            env=settings.env or self.env,
            env_config=merge({} if settings.env else self.env_config, settings.env_config),
            runners=replace(self.runners, num_env_runners=1, num_envs=settings.num_envs or usual),
            faults=replace(self.faults, interrupted_episodes="keep"),
        )

    def check(self) -> None:
        if self.stop.eval_return is not None and self.evaluation.interval_steps == 0:
            raise ConfigError(
                "stop.eval_return needs evaluation, which evaluation.interval_steps = 0 switches off"
            )
