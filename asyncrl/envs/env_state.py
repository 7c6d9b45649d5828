"""The state of one env instance, as its supervisor keeps it, and the changes that the runner is told of."""

from dataclasses import dataclass, field
from enum import Enum

from msgspec import Struct

from asyncrl.actors.supervisor import Backoff
from asyncrl.envs.hosts.host import Host
from asyncrl.episodes.episode import End


class Health(Enum):
    """The values are as a `SlotStatus` has them."""

    DOWN = "down"
    BUILDING = "building"
    UP = "ok"
    RETIRED = "retired"


@dataclass(eq=False)
class EnvState:
    """One env over all of its instances. It has one slot, or several if it is a VectorEnv."""

    index: int
    host: Host | None = None
    health: Health = Health.DOWN
    due: float = 0.0
    """When it may next be built, if it is down."""
    after_fault: bool = False
    """Whether the next build counts as a restart."""
    has_worked: bool = False
    backoff: Backoff = field(default_factory=Backoff)


class EnvChange(Struct):
    """Tells the runner that an instance is gone, and how its episodes ended, or that it is ready."""

    slots: slice
    end: End | None
    """None: a new instance is ready for its reset."""
    planned: bool = False
    """Whether it was recycled, which is no fault."""
    after_fault: bool = False
    """Whether the new instance is a restart."""
