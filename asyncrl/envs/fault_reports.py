"""Faults as events and errors, with the recent actions that help to reproduce them."""

import signal
from typing import Any

import numpy as np

from asyncrl.config import Runners
from asyncrl.envs.agent_steps import AGENT_ACTIONS, AgentCodec
from asyncrl.envs.context import Identity
from asyncrl.envs.hosts.hang_detection import HangDetector
from asyncrl.envs.hosts.host import HostExit
from asyncrl.envs.hosts.messages import Failed, Sharing
from asyncrl.envs.shared_memory import NO_SEED, StepBuffers
from asyncrl.envs.spaces import EnvSpec
from asyncrl.episodes.chunks import Array, Columns
from asyncrl.errors import ConfigError, EnvError
from asyncrl.events import EnvFault, Event, Note, RunWarning

_ACTIONS_KEPT = 8
_LARGEST_ACTION = 256


def identity_fields(identity: Identity) -> dict[str, Any]:
    """The fields that every `EnvEvent` has."""
    keys = "worker_index", "vector_index", "env_index", "in_evaluation"
    return {key: getattr(identity, key) for key in keys}


def failure_from(host_exit: HostExit, hangs: HangDetector, *, at_shutdown: bool) -> Failed:
    """The fault of the env that was running when its host died or was killed."""
    index, phase = host_exit.call.index, host_exit.call.phase
    if host_exit.timed_out:
        message = hangs.describe(phase, at_shutdown=at_shutdown)
        return Failed(index, "timeout", phase, message, host_exit.stack)
    if host_exit.code is None:
        cause = "was lost"
    elif host_exit.code >= 0:
        cause = f"exited with code {host_exit.code}"
    else:
        names = {number.value: number.name for number in signal.Signals}
        cause = f"was killed by {names.get(-host_exit.code, f'signal {-host_exit.code}')}"
    return Failed(index, "crash", phase, f"the host process {cause}", host_exit.stack)


def interference(sharing: Sharing, runners: Runners, mode: str) -> Event:
    """What to say of envs that disturb each other. Raises `ConfigError` where they would learn nonsense."""
    problem = f"two instances of the env in one process change each other's {sharing.verdict}"
    if mode == "process" and runners.envs_per_host is None:
        return Note(message=f"{problem}, so each gets a host of its own")
    fix = {
        "process": "leave out runners.envs_per_host",
        "inline": 'keep its state in the instance, or use runners.env_mode = "process"',
        "task": "keep its state, and its connection, in the instance",
    }[mode]
    if sharing.verdict == "rewards" and runners.envs_per_host is None:
        raise ConfigError(f"{problem}: {fix}. If they share only random numbers, set runners.envs_per_host")
    return RunWarning(message=f"{problem}: unless that is meant, {fix}")


def fatal(reason: str | None, fault: EnvFault) -> EnvError:
    """An error that ends the run, with all that is known about the last fault."""
    parts = [f"env {fault.env_index} failed in {fault.phase}: {fault.message}", fault.traceback.rstrip()]
    if reason is not None:
        parts[0] = f"{reason}: {parts[0]}"
    if fault.output:
        parts.append(f"Its last output:\n{fault.output.rstrip()}")
    return EnvError("\n\n".join(filter(None, parts)))


class ActionHistory:
    """Each slot's step counts and latest actions."""

    def __init__(self, spec: EnvSpec, buffers: StepBuffers) -> None:
        self._spec, self._buffers = spec, buffers
        slots = len(buffers.commands)
        self.steps = np.zeros(slots, np.int64)
        """The steps that each slot has completed, over all of its instances."""
        self._episode_starts = np.zeros(slots, np.int64)
        self.codecs: dict[int, AgentCodec] = {}
        """The spaces of all the agents seen so far, in a multi-agent env."""
        columns = buffers.actions if spec.agents is None else {AGENT_ACTIONS: np.empty(slots, object)}
        self._actions = {name: np.zeros((_ACTIONS_KEPT, *c.shape), c.dtype) for name, c in columns.items()}

    def note_reset(self, slots: Array) -> None:
        self._episode_starts[slots] = self.steps[slots]

    def note_actions(self, slots: Array, actions: Columns) -> None:
        position = self.steps[slots] % _ACTIONS_KEPT
        for name, column in actions.items():
            self._actions[name][position, slots] = column

    def episode_steps(self, slot: int) -> int:
        return int(self.steps[slot] - self._episode_starts[slot])

    def details(self, slot: int, *, in_step: bool) -> dict[str, Any]:
        """The fields of an `EnvFault` that help to reproduce it. `in_step` adds the action that failed."""
        start, now = self._episode_starts[slot], self.steps[slot]
        recent = range(max(start, now + in_step - _ACTIONS_KEPT), now + in_step)
        seed = int(self._buffers.seeds[slot])
        return {
            "episode_seed": None if seed == NO_SEED else seed,
            "episode_step": int(now - start),
            "last_actions": tuple(self._action(step % _ACTIONS_KEPT, slot) for step in recent),
        }

    def _action(self, position: int, slot: int) -> Any:
        values = {name: ring[position, slot] for name, ring in self._actions.items()}
        if AGENT_ACTIONS in values:
            actions = values[AGENT_ACTIONS]
            return {a.agent: _as_lists(self.codecs[a.codec_key].unpack_action(a.action)) for a in actions}
        return _as_lists(self._spec.action.nest(values))


def _as_lists(action: Any) -> Any:
    if isinstance(action, dict):
        return {key: _as_lists(part) for key, part in action.items()}
    if isinstance(action, tuple):
        return tuple(map(_as_lists, action))
    return (action if action.size <= _LARGEST_ACTION else action.flat[:_LARGEST_ACTION]).tolist()
