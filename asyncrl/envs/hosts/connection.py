"""What all kinds of host have in common."""

from collections.abc import Callable
from typing import Protocol

from asyncrl.envs.messages import Report, Request

OnReport = Callable[[Report], None]


class Connection(Protocol):
    """One life of a host. Its reports go to a callback, on the loop, and the last is `Exited`."""

    writes_log: bool

    @property
    def started(self) -> bool:
        """Whether it is far enough along to run env code."""

    @property
    def has_children(self) -> bool:
        """Whether its envs have started processes."""

    def send(self, request: Request) -> None:
        """Hand over one request. The one before must be `Done`."""

    def interrupt(self) -> None:
        """Break off the env call in progress, close the envs and exit."""

    def abort(self) -> None:
        """Note where the host is stuck, and end it by force."""

    def abandon(self) -> None:
        """Stop listening. The host is left to close its envs and exit by itself."""
