"""The state of one env instance, as its supervisor keeps it."""

import time
from dataclasses import dataclass, field
from enum import Enum, auto

from msgspec import Struct

from asyncrl.actors.supervisor import Backoff
from asyncrl.envs.hosts.host import Host
from asyncrl.episodes.episode import End

FIRST_ATTEMPTS = 3
"""With no step from any env after this many attempts each, it is a bug and not an outage."""

_ATTEMPTS_BEFORE_RETIRING = 10


class Health(Enum):
    DOWN = auto()
    BUILDING = auto()
    UP = auto()
    RETIRED = auto()


@dataclass(eq=False)
class EnvState:
    """One place for an instance. It is one slot, or several for a VectorEnv."""

    index: int
    host: Host | None = None
    health: Health = Health.DOWN
    due: float = 0.0
    """When a member that is down may be built."""
    after_fault: bool = False
    """Whether the next build counts as a restart."""
    has_worked: bool = False
    backoff: Backoff = field(default_factory=Backoff)

    def note_failure(self, steps: int, outage_s: float) -> None:
        """Set the time of the next attempt, or retire. `steps` counts all that it has ever completed."""
        self.due = time.monotonic() + self.backoff.fail(steps)
        self.has_worked |= steps > 0
        failures = self.backoff.failures
        if self.has_worked:
            hopeless = failures > 1 and self.backoff.failing_s > outage_s
        else:
            hopeless = failures >= _ATTEMPTS_BEFORE_RETIRING
        if hopeless:
            self.health = Health.RETIRED

    @property
    def never_started(self) -> bool:
        return not self.has_worked and self.backoff.failures >= FIRST_ATTEMPTS


class EnvChange(Struct):
    """Tells the runner that an instance is gone, and how its episodes ended, or that it is ready."""

    slots: slice
    end: End | None
    """None: a new instance is ready for its reset."""
    planned: bool = False
    """Whether it was recycled, which is no fault."""
    after_fault: bool = False
    """Whether the new instance is a restart."""
