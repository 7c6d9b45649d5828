"""Faults, put into events and errors."""

import signal
from typing import Any

from asyncrl.config import Faults, Runners
from asyncrl.envs.context import Identity
from asyncrl.envs.hosts.host import Ending, deadline_s
from asyncrl.envs.messages import Failed, Sharing
from asyncrl.errors import ConfigError, EnvError
from asyncrl.events import EnvFault, Event, Note, RunWarning

_SETTINGS = {"create": "start_timeout_s", "reset": "reset_timeout_s"}


def who(identity: Identity) -> dict[str, Any]:
    """The fields that every `EnvEvent` has."""
    return {
        key: getattr(identity, key) for key in ("worker_index", "vector_index", "env_index", "in_evaluation")
    }


def failure_from(ending: Ending, faults: Faults, *, at_shutdown: bool) -> Failed:
    """The fault of the env that was running when its host died or was killed."""
    index, phase = ending.call.index, ending.call.phase
    if ending.timed_out:
        setting = f"faults.{_SETTINGS.get(phase, 'step_timeout_s')} = {deadline_s(faults, phase):g}"
        limit = "the end of the run" if at_shutdown else f"its deadline ({setting})"
        return Failed(index, "timeout", phase, f"{phase} had not returned by {limit}", ending.stack)
    if ending.code is None:
        cause = "was lost"
    elif ending.code >= 0:
        cause = f"exited with code {ending.code}"
    else:
        names = {number.value: number.name for number in signal.Signals}
        cause = f"was killed by {names.get(-ending.code, f'signal {-ending.code}')}"
    return Failed(index, "crash", phase, f"the host process {cause}", ending.stack)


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
    parts = [
        f"env {fault.env_index} failed in {fault.phase}: {fault.message}",
        fault.traceback.rstrip(),
    ]
    if reason is not None:
        parts[0] = f"{reason}: {parts[0]}"
    if fault.output:
        parts.append(f"Its last output:\n{fault.output.rstrip()}")
    return EnvError("\n\n".join(filter(None, parts)))
