"""What joins a training runner to the rest of its run."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from asyncrl.actors.channel import Channel, Gate, Latest, Stopwatch
from asyncrl.callbacks import Hooks
from asyncrl.envs.calls import EnvCall
from asyncrl.envs.hosts.messages import EnvTraits
from asyncrl.envs.spaces import EnvSpec
from asyncrl.episodes.episode import End, EpisodeResult
from asyncrl.events import Event
from asyncrl.live import SlotStatus
from asyncrl.policies.weights import PolicyWeights
from asyncrl.runners.collector import EncodedRollout
from asyncrl.runners.rate_limiter import RateLimiter


class EpisodeListener(Protocol):
    def finished(self, slot: int, result: EpisodeResult) -> None:
        """The episode in this slot came to its own end."""

    def interrupted(self, slot: int, result: EpisodeResult, end: End) -> None:
        """A fault cut it short. `result` is what it had earned by then, with any penalty."""


class RunnerHandle(Protocol):
    """A working runner's envs, as the rest of the run sees them: an `EnvPool`, or a proxy for one."""

    @property
    def spec(self) -> EnvSpec: ...

    @property
    def traits(self) -> EnvTraits: ...

    @property
    def healthy(self) -> int: ...

    @property
    def is_idle(self) -> bool: ...

    def slots(self) -> list[SlotStatus]: ...

    async def call_envs(self, call: EnvCall) -> list[Any]: ...


@dataclass
class RunnerChannels:
    """All that one training runner is connected to."""

    policies: Latest[PolicyWeights]
    rate_limiter: RateLimiter
    queue: Channel[EncodedRollout]
    gate: Gate
    listener: EpisodeListener
    hooks: Hooks
    emit: Callable[[Event], None]
    join: Callable[[RunnerHandle], AbstractContextManager[None]]
    """Entered once the first env is built, and left when the runner stops or fails."""
    busy: Stopwatch
    sent: int = 0
