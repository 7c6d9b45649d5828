"""What is resolved once the first env is built: the defaults that depend on it, and the starting state."""

import math
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import anyio
from msgspec import Struct
from msgspec.structs import replace

from asyncrl.algorithms.reward_scale import REWARD_STATE
from asyncrl.config import Config, ReplaySettings
from asyncrl.config.algorithms import FEW_AGENTS
from asyncrl.config.serialization import NAMING, record_of, short_name
from asyncrl.config.unused_settings import unused_settings
from asyncrl.envs.hosts.messages import EnvTraits
from asyncrl.envs.identities import EnvIdentities
from asyncrl.envs.spaces import EnvSpec
from asyncrl.errors import ConfigError
from asyncrl.events import Event, Note, RunWarning
from asyncrl.learner import Learner, LearnerState, open_learner
from asyncrl.machine import free_bytes
from asyncrl.policies.heads import with_default_sizes
from asyncrl.policies.policy import Policy
from asyncrl.policies.weights import SINGLE_POLICY, PolicyKey, PolicySpec, PolicyWeights, Weights
from asyncrl.runs.checkpoints.conversion import learner_state_from
from asyncrl.runs.checkpoints.resuming import History, check_spaces, with_stored_sizes
from asyncrl.runs.initial_policies import evaluation_opponents, initial_policies

_MIN_STEPS_PER_ENV = 4
_ENV_CONFIG = "env_config."
_IN_FORMAT_1 = {
    "algorithm.atoms": 1,
    "algorithm.compile": "auto",
    "algorithm.full_size": False,
    "algorithm.noise_steps": 1,
    "model.normalization": "none",
}
"""What its runs did, where it had no setting."""
_TASK_SETTINGS = (
    _ENV_CONFIG,
    *(f"evaluation.{key}" for key in ("env", "duration", "greedy", "opponent")),
    *(f"multi_agent.{key}" for key in ("frozen", "sides", "self_play")),
    "faults.interrupted_episodes",
    "faults.penalty",
)


class RunPlan(Struct):
    config: Config
    """With the defaults that depend on the env filled in."""
    spec: EnvSpec
    record: bytes
    """The config as TOML."""
    changes: "Changes"
    state: LearnerState
    opponents: dict[PolicyKey, Weights]
    envs: int
    step_bytes: int
    problem: str | None
    """With the env, where an earlier release has let the run begin all the same."""

    @property
    def batches(self) -> int | None:
        """Those to do in this launch, if `stop.env_steps` is set."""
        return _batches_left(self.config, self.state)

    @property
    def trains(self) -> bool:
        return self.batches != 0

    @property
    def trains_new_task(self) -> bool:
        return self.trains and self.changes.of_task

    def notes_and_warnings(self) -> Iterator[Event]:
        algorithm, budget = self.config.algorithm, self.config.stop.env_steps
        if self.problem is not None:
            yield RunWarning(message=self.problem)
        if self.changes:
            yield Note(message=f"changed since the run was last trained: {self.changes}")
        if not self.trains:
            done = f"the run has {self.state.env_steps:,} steps, and stop.env_steps is {budget:,}"
            advice = "Raise that to go on, or use another run_dir to start afresh"
            yield RunWarning(message=f"nothing was left to train: {done}. {advice}")
        elif getattr(algorithm, "warmup_steps", 0) >= (budget or math.inf):
            message = "nothing will be trained: stop.env_steps is within algorithm.warmup_steps"
            yield RunWarning(message=message)
        is_on_policy = not isinstance(algorithm, ReplaySettings)
        if is_on_policy and algorithm.steps_in_batch < _MIN_STEPS_PER_ENV * self.envs:
            message = "algorithm.batch_steps leaves each env so few steps that advantages cannot look ahead"
            yield Note(message=message)
        for message in unused_settings(self.config):
            yield Note(message=message)


class Changes:
    """The settings that differ between two launches of a run."""

    def __init__(self, earlier: dict[str, Any], now: dict[str, Any]) -> None:
        paths = (earlier.keys() | now.keys()) - {"run_dir"} if earlier else set()
        earlier = {path: value for path, value in _IN_FORMAT_1.items() if path in now} | earlier
        pairs = {path: (_shown(earlier, path), _shown(now, path)) for path in sorted(paths)}
        self._pairs = {path: pair for path, pair in pairs.items() if pair[0] != pair[1]}

    def __bool__(self) -> bool:
        return bool(self._pairs)

    def __str__(self) -> str:
        return "; ".join(f"{path} from {old:.80} to {new:.80}" for path, (old, new) in self._pairs.items())

    @property
    def of_env(self) -> bool:
        return any(path.startswith(_ENV_CONFIG) for path in self._pairs)

    @property
    def of_task(self) -> bool:
        """Whether returns from before can no longer be compared with those to come."""
        return any(path.startswith(_TASK_SETTINGS) for path in self._pairs)


def plan_run(config: Config, spec: EnvSpec, traits: EnvTraits, history: History, *, atari: bool) -> RunPlan:
    """Blocks on the disk. Raises `ConfigError` if the run cannot begin, or cannot continue what is stored."""
    stored = history.latest
    if stored is not None:
        check_spaces(stored, spec, traits)
    if traits.problem is not None and history.measures_scales:
        raise ConfigError(traits.problem)
    config = _resolve_config(config, spec, traits, history, atari=atari)
    record = record_of(config)
    changes = Changes(_settings_by_path(history.settings), _settings_by_path(record))
    if stored is None:
        state = LearnerState(initial_policies(config, spec))
    else:
        state = learner_state_from(stored, config)
        state = replace(state, policies=initial_policies(config, spec, state.policies))
        if changes.of_env and _batches_left(config, state) != 0:
            state = _without_reward_scales(state)
    size = step_bytes(state.policies, traits)
    _check_batches_fit(config, size)
    opponents = evaluation_opponents(config)
    envs = _training_envs(config, spec)
    return RunPlan(config, spec, record, changes, state, opponents, envs, size, traits.problem)


def _batches_left(config: Config, state: LearnerState) -> int | None:
    if (budget := config.stop.env_steps) is None:
        return None
    return max(0, math.ceil((budget - state.env_steps) / config.algorithm.steps_in_batch))


def _without_reward_scales(state: LearnerState) -> LearnerState:
    algorithms = {
        policy: {name: array for name, array in arrays.items() if not name.startswith(REWARD_STATE)}
        for policy, arrays in state.algorithms.items()
    }
    return replace(state, algorithms=algorithms)


class RunSize(Struct):
    encoders: dict[str, str]
    parameters: int
    batch_steps: int
    batch_bytes: int
    checkpoint_bytes: int


def measure_run(config: Config, spec: EnvSpec, traits: EnvTraits, *, atari: bool) -> RunSize:
    """Build a new run's learner, on the CPU, to see its size. Raises `ConfigError` as the run would."""
    config = _resolve_config(config, spec, traits, History(), atari=atari)
    state = LearnerState(initial_policies(config, spec))
    batch_steps = config.algorithm.steps_in_batch
    size = step_bytes(state.policies, traits)
    _check_batches_fit(config, size)

    async def build() -> Learner:
        async with open_learner(replace(config, device="cpu"), state, lambda _: None) as learner:
            return learner

    learner = anyio.run(build)
    encoders, parameters = learner.encoders(), learner.parameter_count
    return RunSize(encoders, parameters, batch_steps, batch_steps * size, learner.state.nbytes)


def _training_envs(config: Config, spec: EnvSpec) -> int:
    """This differs from `runners.num_envs` where VectorEnvs do not fit into that."""
    by_runner = [] if config.algorithm.plays_back else EnvIdentities.for_training(config, config.seed)
    return sum(len(identities.slots(spec.slot_map)) for identities in by_runner)


def _resolve_config(
    config: Config, spec: EnvSpec, traits: EnvTraits, history: History, *, atari: bool
) -> Config:
    """A resumed run keeps its encoders, and the sizes of its batches while it keeps its number of envs."""
    config = with_stored_sizes(config, history.latest)
    earlier = _settings_by_path(history.settings)
    if history.latest is not None:
        config = _with_earlier_defaults(config, _IN_FORMAT_1 | earlier)
    given = _with_earlier_sizes(config, earlier)
    policy_spec = PolicySpec.of(config, measures_scales=history.measures_scales)
    specs = spec.agents.values() if spec.agents else [spec]
    images = any(policy_spec.observed(each.observation).has_images for each in specs)
    envs, agents = _training_envs(config, spec), traits.agents_at_once
    algorithm = given.resolved_algorithm(images=images, atari=atari, envs=envs, agents=agents)
    defaults = {} if history.latest else algorithm.model_defaults(images=images)
    model = replace(config.model, **{k: v for k, v in defaults.items() if getattr(config.model, k) is None})
    if spec.agents is None:
        model = with_default_sizes(replace(policy_spec, model=model), spec).model
    if agents > FEW_AGENTS and getattr(given.algorithm, "minibatch_size", 0) is None:
        algorithm = replace(algorithm, minibatch_size=None)  # it follows the agents that do act
    return replace(config, algorithm=algorithm, model=model)


def step_bytes(policies: PolicyWeights, traits: EnvTraits) -> int:
    """About what one env step takes in a batch."""
    names = [name for name in policies.roles.values() or [SINGLE_POLICY] if name in policies.weights]
    specs = [(policies.weights[name].spec, policies.weights[name].policy_spec) for name in names]
    sizes: list[int] = []
    for index, pair in enumerate(specs):
        first = specs.index(pair)  # a thousand agents seldom have more than a few specs
        sizes.append(sizes[first] if first < index else Policy(*pair, seed=None).step_bytes)
    return sum(sorted(sizes, reverse=True)[: traits.agents_at_once])


def _check_batches_fit(config: Config, step_bytes: int) -> None:
    """Raises `ConfigError` if those that the lag allows, and one more, would not fit in memory."""
    batch_steps = config.algorithm.steps_in_batch
    batches = min(config.algorithm.max_policy_lag, 1) + 2
    needed = batches * batch_steps * step_bytes
    free = free_bytes()
    if needed > free:
        raise ConfigError(
            f"algorithm.batch_steps = {batch_steps}: with {step_bytes / 1e6:,.2f} MB in each step, {batches} "
            f"batches need {needed / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB of memory is free. Up to "
            f"{free // (batches * step_bytes):,} steps would fit; or make the observations smaller"
        )


def _with_earlier_defaults(config: Config, earlier: dict[str, Any]) -> Config:
    """So that a run goes on as it began, whatever a later release has for its defaults."""
    algorithm, kept = config.algorithm, {}
    keys = algorithm.usual.keys() - {"minibatch_size"}
    if earlier.get("multi_agent.self_play") != config.multi_agent.self_play:
        keys.discard("entropy_coef")  # self-play has a default of its own
    for key in keys:
        given, stored = getattr(algorithm, key), earlier.get(f"algorithm.{key}")
        if given is None:
            kept[key] = stored
        elif key in ("atoms", "full_size") and given != stored:
            raise ConfigError(
                f"algorithm.{key} = {given} cannot continue the stored run, which has {stored}: "
                "put it back, or use another run_dir"
            )
    return replace(config, algorithm=replace(algorithm, **kept))


def _with_earlier_sizes(config: Config, earlier: dict[str, Any]) -> Config:
    algorithm = config.algorithm
    if algorithm.batch_steps is not None or earlier.get("runners.num_envs") != config.runners.num_envs:
        return config
    unset = [key for key in ("batch_steps", "minibatch_size") if getattr(algorithm, key, 0) is None]
    with suppress(ConfigError):  # a minibatch that has been given since may not fit
        sizes = {key: earlier.get(f"algorithm.{key}") for key in unset}
        return replace(config, algorithm=replace(algorithm, **sizes))
    return config


def _settings_by_path(record: bytes) -> dict[str, Any]:
    """The settings in a run's TOML record, by their dotted paths. Empty if it cannot be parsed."""
    try:
        return dict(_flattened(tomllib.loads(record.decode("utf-8-sig")), ""))
    except (ValueError, RecursionError):
        return {}


def _flattened(table: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if key in NAMING and _ENV_CONFIG not in prefix:
            yield prefix + key, short_name(value)
        elif isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _shown(settings: dict[str, Any], path: str) -> str:
    return repr(settings[path]) if path in settings else "unset"
