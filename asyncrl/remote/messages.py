"""What the trainer and a remote runner say to each other. Both are the run's own, so these are pickled."""

from typing import Any, Protocol

from msgspec import Struct

from asyncrl.config import Config
from asyncrl.envs.errands import Errand
from asyncrl.envs.roster import Roster
from asyncrl.envs.spaces import EnvSpec
from asyncrl.episodes.score import Score
from asyncrl.events import Event
from asyncrl.live import SlotStatus
from asyncrl.policies.weights import Lineup
from asyncrl.runners.collector import Delivery


class RunnerLost(Exception):
    """The other end has died or gone silent. The supervisor starts another."""


class Link(Protocol):
    """Whole messages, in order, each way. Only one task sends at a time."""

    async def send(self, message: bytes) -> None:
        """Raises `RunnerLost`."""

    async def receive(self) -> bytes:
        """Raises `RunnerLost`."""


class Start(Struct):
    config: Config
    env: bytes
    """See `shipping.pack`."""
    roster: Roster
    device: str
    logs: str
    grant_steps: int


class Orders(Struct):
    """All that has changed since the last ones."""

    lineup: Lineup | None = None
    """With only the weights that are new."""
    kept: list[str] = []
    """The policies whose weights are as before."""
    grants: int = 0
    held: bool = False
    setup: dict[str, Errand] | None = None
    errands: dict[int, Errand] = {}
    stop: bool = False


class Report(Struct):
    """All that has happened since the last one, and how things stand."""

    spec: EnvSpec | None = None
    """Sent once, when the first env is built."""
    delivery: Delivery | None = None
    """The steps of one grant."""
    events: list[Event] = []
    scores: list[Score] = []
    interrupted: int = 0
    answers: dict[int, list[Any] | Exception] = {}
    error: Exception | None = None
    steps_held: int = 0
    healthy: int = 0
    at_rest: bool = False
    acting_s: float = 0.0
    logged: dict[str, float] = {}
    slots: list[SlotStatus] | None = None
    restarts: list[int] | None = None
    """Of each env, so that those of the next runner do not repeat their seeds."""
