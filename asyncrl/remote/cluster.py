"""A runner on a Ray actor. Ray places it and carries its messages."""

import asyncio
import importlib.util
import os
import sys
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Any

import anyio

from asyncrl.actors.thread import run_in_thread
from asyncrl.errors import ConfigError, RunnerLost
from asyncrl.remote import server

_ORPHANS_S = 4.0

_users: list[object] = []
"""The runs that share a connection which we made, and so must close."""
_connecting = threading.Lock()


@asynccontextmanager
async def connected() -> AsyncIterator[None]:
    """Use the caller's connection to Ray, or else join a cluster that is running. None is ever started."""
    if importlib.util.find_spec("ray") is None:
        raise ConfigError('runners.placement = "ray" needs the ray extra: pip install ray')
    user = object()
    try:
        await run_in_thread(_connect, user)
        yield
    finally:
        with anyio.CancelScope(shield=True):
            await run_in_thread(_disconnect, user)


@asynccontextmanager
async def open_actor() -> AsyncIterator["_ActorLink"]:
    import ray

    options: Any = ray.remote(num_cpus=1, scheduling_strategy="SPREAD")
    actor = await run_in_thread(options(_Actor).remote, sys.path, str(Path.cwd()))
    try:
        yield _ActorLink(actor)
    except RunnerLost:
        ray.kill(actor)
        await anyio.sleep(_ORPHANS_S)  # its envs may hold ports that their replacements need
        raise
    finally:
        ray.kill(actor)


class _ActorLink:
    def __init__(self, actor: Any) -> None:
        self._actor = actor
        self._next: asyncio.Future[bytes] | None = None

    async def send(self, message: bytes) -> None:
        with _ray_errors_as_lost_runner():
            await self._actor.put.remote(message)

    async def receive(self) -> bytes:
        """Cancelling loses no message: the same request is awaited again."""
        with _ray_errors_as_lost_runner():
            self._next = self._next or asyncio.wrap_future(self._actor.get.remote().future())
            self._next.add_done_callback(_mark_seen)
            await asyncio.wait([self._next])
            arrived, self._next = self._next, None
            if message := arrived.result():
                return message
        raise RunnerLost("the runner has stopped")


class _Actor:
    """Its `send` and `receive` are the server's end of the link. `put` and `get` are the trainer's."""

    def __init__(self, path: list[str], folder: str) -> None:
        # Where the node shares the trainer's files, names of modules and files mean the same.
        sys.path += [entry for entry in path if entry not in sys.path]
        if Path(folder).is_dir():
            os.chdir(folder)
        self._inbox: asyncio.Queue[bytes] = asyncio.Queue(1)
        self._outbox: asyncio.Queue[bytes] = asyncio.Queue(1)
        self._serving: asyncio.Task[None] | None = None

    async def put(self, message: bytes) -> None:
        self._serving = self._serving or asyncio.create_task(self._serve())
        await self._inbox.put(message)

    async def get(self) -> bytes:
        return await self._outbox.get()

    async def send(self, message: bytes) -> None:
        await self._outbox.put(message)

    async def receive(self) -> bytes:
        return await self._inbox.get()

    async def _serve(self) -> None:
        try:
            await server.serve(self)
        finally:
            await self._outbox.put(b"")


def _mark_seen(request: "asyncio.Future[bytes]") -> None:
    """The last request may fail when nobody waits for it any more, which asyncio would log."""
    if not request.cancelled():
        request.exception()


@contextmanager
def _ray_errors_as_lost_runner() -> Iterator[None]:
    from ray.exceptions import RayError

    try:
        yield
    except RayError as error:
        raise RunnerLost(f"the runner's Ray actor or node was lost: {str(error).splitlines()[0]}") from error


def _connect(user: object) -> None:
    import ray

    with _connecting:
        if not ray.is_initialized():
            try:
                ray.init(os.environ.get("RAY_ADDRESS", "auto"), configure_logging=False, log_to_driver=False)
            except ConnectionError:
                raise ConfigError(
                    'runners.placement = "ray" found no cluster: run `ray start --head`, or set RAY_ADDRESS'
                ) from None
        elif not _users:
            return
        _users.append(user)


def _disconnect(user: object) -> None:
    with _connecting, suppress(ValueError):
        _users.remove(user)
        if not _users:
            sys.modules["ray"].shutdown()
