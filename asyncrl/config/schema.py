"""Every setting. The docstrings are the text of `--help` and of the config reference."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from msgspec import Meta, field
from msgspec.structs import replace

from asyncrl.config.algorithms import PPO, AlgorithmSettings, ReplaySettings
from asyncrl.config.section import Section, check_depth, merge
from asyncrl.config.values import Count, EnvName, Natural, Part, Parts, Positive, Reward, Schedule, Text
from asyncrl.errors import ConfigError

DEFAULT_ENV_STEPS = 1_000_000
_SELF_PLAY_ENTROPY = 0.1


class Model(Section, frozen=True, kw_only=True):
    """The networks. Images go through a CNN, and everything else is flattened."""

    path = "model"

    hidden: tuple[Count, ...] | None = None
    """Layer widths of each MLP. Default: [64, 64], or [] after a CNN alone. For dqn without images it is
    [128, 128]. For sac it is [256, 256], unless an observation and an action have 6 numbers or fewer
    between them."""
    activation: Literal["tanh", "relu", "elu", "silu"] | None = None
    """The activation of the MLPs. Default: tanh, or relu for dqn and sac."""
    normalization: Literal["batch", "layer", "none"] | None = None
    """What follows each hidden layer of the MLPs. Default: none; but layer for dqn without images, and
    batch for sac with more than 1 atom."""
    initial_std: Annotated[float, Meta(gt=0, le=1000)] = 0.5
    """The deviation of continuous actions at the start, in units of half their range. sac does not use it."""
    normalize_observations: bool = True
    """End connectors.env_to_policy with normalize, unless it is in that list already."""
    memory: Literal["lstm"] | None = None
    """Carry a state through each episode. For ppo and impala."""
    memory_size: Annotated[int, Meta(ge=1, le=8192)] = 64
    """The width of the LSTM."""
    sequence_steps: Annotated[int, Meta(ge=1, le=1024)] = 8
    """How many steps gradients flow back through the LSTM. Its state is carried further."""
    encoder: Part = None
    """Your own torch module from observations to features, built from the observation space."""
    network: Part = None
    """Your own whole network, built from the observation space and the number of outputs."""

    def check(self) -> None:
        if self.network is not None and (self.encoder is not None or self.memory):
            raise ConfigError("model.network is the whole network: leave out model.encoder and model.memory")


class Connectors(Section, frozen=True, kw_only=True):
    """Ordered pipelines. An item is a name, or a table of a name and its arguments."""

    path = "connectors"

    env_to_policy: Parts = ()
    """For each observation, once. Built in: normalize, frame_stack, previous_action, previous_reward."""
    policy_to_env: Parts = ()
    """For each action, before it is scaled and clipped to its space."""
    to_learner: Parts = ()
    """For the rewards that are trained on. Built in: scale_rewards, clip_rewards."""


class MultiAgent(Section, frozen=True, kw_only=True):
    """Which policy plays which agent of a PettingZoo env."""

    path = "multi_agent"

    policy_mapping: Annotated[Any, Meta(title="a name or a table")] = "by_spaces"
    """by_spaces, per_agent, a table from agent names (* is a wildcard) to policy names, or a function of
    the agent's name and the episode's id."""
    frozen: dict[str, Text] = field(default_factory=dict)
    """Policies that do not learn: for each name, "random", or the run folder or checkpoint to load."""
    self_play: bool = False
    """In each game, one side learns, and an earlier snapshot plays the rest."""
    sides: tuple[tuple[str, ...], ...] | None = None
    """The agents of each side, for self-play and evaluation.opponent. Default: each agent is a side."""
    pool_size: Annotated[int, Meta(ge=2, le=256)] = 8
    """The snapshots kept for self-play: the newest, and others spread over the whole run."""
    snapshot_batches: Count = 5
    """Batches between snapshots."""

    def check(self) -> None:
        mapping = self.policy_mapping
        is_table = isinstance(mapping, Mapping) and all(isinstance(name, str) for name in mapping.values())
        if not (is_table or isinstance(mapping, str) or callable(mapping)):
            raise ConfigError(
                f"multi_agent.policy_mapping = {mapping!r:.80}: "
                "expected by_spaces, per_agent, a table of policy names, or a function"
            )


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
    """Sub-envs in each host process. Default: chosen by trying two together, and by timing them."""
    placement: Literal["task", "process", "ray"] = "task"
    """Where runners live: on the caller's loop, each in a process of its own, or on Ray actors."""
    runner_class: Part = None
    """Your own subclass of asyncrl.Runner."""
    queue_steps: Count | None = None
    """The most steps that wait for the learner. Default: all that max_policy_lag allows, or none where
    a batch takes over 128 MB."""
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
    """Env steps between evaluations; 0 switches them off. Default: paced to slow the training by 5%."""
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
    opponent: Text | None = None
    """With many agents, who plays the other sides: "random", a frozen policy, a run folder or a checkpoint.
    Default: random in self-play, and otherwise nobody."""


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
    """The mean return of the last 20 training episodes, once it is clear that they were not just lucky."""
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
    run_dir: Text | None = None
    """The run folder. If it holds a checkpoint, that run continues. Default: a new folder under ./runs."""
    device: Annotated[str, Meta(pattern=r"^(auto|cpu|cuda(:\d+)?)$", title="auto, cpu, cuda or cuda:N")] = (
        "auto"
    )
    """Where the learner runs. auto is CUDA if present, unless the CPU is quicker, as for small networks."""
    deterministic: bool = False
    """The same seed gives the same weights. Envs then step together, with no policy lag, which is slower."""
    tensorboard: bool = True
    """Write TensorBoard files in the run folder."""
    record: bool = False
    """Write all training episodes to training.episodes in the run folder."""
    callbacks: Parts = ()
    """Your own subclasses of asyncrl.Callbacks."""
    algorithm: AlgorithmSettings = field(default_factory=PPO)
    model: Model = field(default_factory=Model)
    connectors: Connectors = field(default_factory=Connectors)
    multi_agent: MultiAgent = field(default_factory=MultiAgent)
    runners: Runners = field(default_factory=Runners)
    faults: Faults = field(default_factory=Faults)
    evaluation: Evaluation = field(default_factory=Evaluation)
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    stop: Stop = field(default_factory=Stop)

    def resolved_algorithm(self, *, images: bool, atari: bool, envs: int, agents: int) -> AlgorithmSettings:
        algorithm = self.algorithm
        # Without exploring, self-play narrows to a few lines of play, and loses to anything else.
        if self.multi_agent.self_play and getattr(algorithm, "entropy_coef", 0) is None and not images:
            algorithm = replace(algorithm, entropy_coef=_SELF_PLAY_ENTROPY)
        return algorithm.resolved(images=images, atari=atari, envs=envs, agents=agents)

    @property
    def learning_rate_schedule(self) -> Schedule:
        """With `anneal`, a constant falls to zero at `stop.env_steps`. The algorithm must be resolved."""
        rate, until = self.algorithm.learning_rate, self.stop.env_steps
        assert rate is not None
        if isinstance(rate, tuple) or until is None or not self.algorithm.anneal:
            return rate
        return (0, rate), (until, 0.0)

    def for_evaluation(self) -> Self:
        """The config of the evaluator's runner: its own env and number of envs, with no step left out."""
        settings = self.evaluation
        usual = min(settings.duration, self.runners.num_envs) if settings.duration_unit == "episodes" else 1
        batch_steps = self.algorithm.batch_steps_for(self.runners.num_envs)  # which the minibatch must fit
        faults = self.faults
        if faults.interrupted_episodes == "drop":
            faults = replace(faults, interrupted_episodes="keep")
        return replace(
            self,
            algorithm=replace(self.algorithm, batch_steps=batch_steps),
            env=settings.env or self.env,
            env_config=merge({} if settings.env else self.env_config, settings.env_config),
            runners=replace(self.runners, num_env_runners=1, num_envs=settings.num_envs or usual),
            faults=faults,
        )

    def check(self) -> None:
        self.algorithm.check_minibatch(self.algorithm.batch_steps_for(self.runners.num_envs))
        check_depth("env_config", self.env_config)
        check_depth("evaluation.env_config", self.evaluation.env_config)
        if self.stop.eval_return is not None and self.evaluation.interval_steps == 0:
            raise ConfigError(
                "stop.eval_return needs evaluation, which evaluation.interval_steps = 0 switches off"
            )
        if self.algorithm.name is None:
            raise ConfigError(
                "algorithm.name is required: give the Algorithm class that these settings are for"
            )
        if self.model.memory and isinstance(self.algorithm, ReplaySettings):
            raise ConfigError(
                "model.memory works with ppo and impala: with replay, use the frame_stack connector"
            )
        if self.algorithm.plays_back and self.stop.episode_return is not None:
            raise ConfigError(
                "stop.episode_return needs a training env: with a recording, use stop.eval_return"
            )
        if self.algorithm.plays_back and self.connectors.policy_to_env:
            raise ConfigError(
                "connectors.policy_to_env cannot be undone for a recording's actions: leave it out"
            )
        if self.deterministic and self.runners.placement != "task":
            raise ConfigError('deterministic needs runners.placement = "task": other runners race each other')
