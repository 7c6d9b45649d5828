"""All that is settled once the first env is built, and what the user should hear of it."""

import math
from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from asyncrl.algorithms.reward_scale import REWARD_STATE
from asyncrl.config import Config, ReplaySettings
from asyncrl.config.files import record_of
from asyncrl.config.idle import idle_settings
from asyncrl.envs.messages import Traits
from asyncrl.envs.spaces import EnvSpec
from asyncrl.errors import ConfigError
from asyncrl.events import Event, Note, RunWarning
from asyncrl.learner.learner import LearnerState
from asyncrl.policies.weights import Weights
from asyncrl.runs.checkpoints.resuming import History, check_spaces
from asyncrl.runs.checkpoints.saving import learner_state_from
from asyncrl.runs.launches import Changes, by_path
from asyncrl.runs.lineups import evaluation_opponents, starting_lineup
from asyncrl.runs.resolving import check_room_for_batches, resolved, step_bytes, training_envs

_FEWEST_STEPS_AN_ENV = 4


class Start(Struct):
    config: Config
    """With the defaults that depend on the env filled in."""
    record: bytes
    changes: Changes
    state: LearnerState
    opponents: dict[str, Weights]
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

    def remarks(self) -> Iterator[Event]:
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
            yield RunWarning(
                message="nothing will be trained: stop.env_steps is within algorithm.warmup_steps"
            )
        is_on_policy = not isinstance(algorithm, ReplaySettings)
        if is_on_policy and algorithm.steps_in_batch < _FEWEST_STEPS_AN_ENV * self.envs:
            yield Note(
                message="algorithm.batch_steps leaves each env so few steps that advantages cannot look ahead"
            )
        for message in idle_settings(self.config):
            yield Note(message=message)


def prepare_start(config: Config, spec: EnvSpec, traits: Traits, history: History, *, atari: bool) -> Start:
    """Blocks on the disk. Raises `ConfigError` if the run cannot begin, or cannot continue what is stored."""
    stored = history.latest
    if stored is not None:
        check_spaces(stored, spec, traits)
    if traits.problem is not None and history.measures_scales:
        raise ConfigError(traits.problem)
    config = resolved(config, spec, traits, history, atari=atari)
    record = record_of(config)
    changes = Changes(by_path(history.settings), by_path(record))
    if stored is None:
        state = LearnerState(starting_lineup(config, spec))
    else:
        state = learner_state_from(stored, config)
        state = replace(state, lineup=starting_lineup(config, spec, state.lineup))
        if changes.of_env and _batches_left(config, state) != 0:
            state = _without_reward_scales(state)
    size = step_bytes(state.lineup, traits)
    check_room_for_batches(config, size)
    opponents, envs = evaluation_opponents(config), training_envs(config, spec)
    return Start(config, record, changes, state, opponents, envs, size, traits.problem)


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
