"""What the trainer and a remote runner say to each other. Both are the run's own, so these are pickled."""

from typing import Any, Protocol

from msgspec import Struct

from asyncrl.config import Config
from asyncrl.envs.calls import EnvCall
from asyncrl.envs.hosts.messages import EnvTraits
from asyncrl.envs.identities import EnvIdentities
from asyncrl.envs.spaces import EnvSpec
from asyncrl.episodes.episode import End, EpisodeResult
from asyncrl.events import Event
from asyncrl.live import SlotStatus
from asyncrl.policies.weights import PolicyKey, PolicyWeights
from asyncrl.runners.collector import EncodedRollout


class Link(Protocol):
    """Whole messages, in order, each way. Only one task sends at a time."""

    async def send(self, message: bytes) -> None:
        """Raises `RunnerLost`."""

    async def receive(self) -> bytes:
        """Raises `RunnerLost`."""


class Start(Struct):
    config: Config
    env_factory: bytes
    """See `pickling.pack`."""
    identities: EnvIdentities
    logs: str


class Instructions(Struct):
    """From the trainer: all that has changed since the last ones."""

    policies: PolicyWeights | None = None
    """With only the weights that are new."""
    unchanged: list[PolicyKey] = []
    """The policies whose weights are as before."""
    grants: int = 0
    grant_steps: int = 0
    """The steps that each allows. That never changes, but is not known until an env has been built."""
    gate_closed: bool = False
    setup: dict[str, EnvCall] | None = None
    calls: dict[int, EnvCall] = {}
    """By an id, under which `Report.call_results` answers."""
    stop: bool = False


class Report(Struct):
    """From the runner: all that has happened since the last one, and its current state."""

    spec: EnvSpec | None = None
    """Sent once, when the first env is built."""
    traits: EnvTraits | None = None
    rollout: EncodedRollout | None = None
    """Some or all of the steps of one grant."""
    events: list[Event] = []
    episodes: list[tuple[EpisodeResult, End | None]] = []
    """Those that have ended, with the end of each that a fault interrupted."""
    call_results: dict[int, list[Any] | Exception] = {}
    error: Exception | None = None
    steps_held: int = 0
    healthy: int = 0
    is_idle: bool = False
    acting_s: float = 0.0
    logged: dict[str, float] = {}
    slots: list[SlotStatus] | None = None
    restarts: list[int] | None = None
    """Of each env, so that those of the next runner do not repeat their seeds."""
