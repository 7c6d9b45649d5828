"""A runner in a process of its own, at the end of a socket pair."""

import asyncio
import os
import selectors
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import anyio
import uvloop

from asyncrl.actors.thread import run_in_thread
from asyncrl.child_python import main_arguments
from asyncrl.envs.hosts.messages import PREFIX_BYTES
from asyncrl.envs.hosts.process import ForkServer
from asyncrl.errors import RunnerLost
from asyncrl.remote import server
from asyncrl.stdio import ignore_lost_output

_READ_AHEAD_BYTES = 16 << 20
_ORPHANS_S = 4.0


class _SocketLink:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self.writer = writer
        self._size: int | None = None

    @classmethod
    async def over(cls, connection: socket.socket) -> "_SocketLink":
        return cls(*await asyncio.open_unix_connection(sock=connection, limit=_READ_AHEAD_BYTES))

    async def send(self, message: bytes) -> None:
        """Cancelling leaves no half message, since the transport has all of it by then."""
        try:
            if self.writer.is_closing():
                raise ConnectionError
            self.writer.writelines([len(message).to_bytes(PREFIX_BYTES), message])
            await self.writer.drain()
        except ConnectionError:
            raise RunnerLost("the runner's process has exited") from None

    async def receive(self) -> bytes:
        try:
            if self._size is None:
                self._size = int.from_bytes(await self._reader.readexactly(PREFIX_BYTES))
            message = await self._reader.readexactly(self._size)
            self._size = None
        except (ConnectionError, asyncio.IncompleteReadError):
            raise RunnerLost("the runner's process has exited") from None
        return message


@asynccontextmanager
async def open_process() -> AsyncIterator[_SocketLink]:
    """Leaving kills the process, and waits until the envs that it leaves behind are closed."""
    ours, theirs = socket.socketpair()
    # Its fork server holds this pipe open too, so end of file means that all of its envs are gone.
    exit_pipe, held_open = os.pipe()
    with theirs, os.fdopen(held_open, "wb"):
        process = subprocess.Popen(
            [sys.executable, *main_arguments(__name__, theirs.fileno(), held_open)],
            pass_fds=[theirs.fileno(), held_open],
            stdin=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is for the trainer alone
        )
    try:
        link = await _SocketLink.over(ours)
        try:
            yield link
        finally:
            link.writer.transport.abort()
    finally:
        process.kill()
        process.wait()
        with os.fdopen(exit_pipe, "rb"), anyio.CancelScope(shield=True):
            await run_in_thread(_wait_for_eof, exit_pipe)


def _wait_for_eof(pipe: int) -> None:
    with selectors.DefaultSelector() as selector:
        selector.register(pipe, selectors.EVENT_READ)
        selector.select(_ORPHANS_S)


def main(link_socket: str, exit_pipe: str) -> None:
    async def serve() -> None:
        connection = socket.socket(fileno=int(link_socket))
        connection.set_inheritable(False)
        link = await _SocketLink.over(connection)
        await server.serve(link)
        link.writer.close()
        with suppress(ConnectionError):
            await link.writer.wait_closed()

    for number in (signal.SIGTERM, signal.SIGHUP):  # a scheduler sends it to all, and the trainer stops first
        signal.signal(number, lambda *_: None)
    ignore_lost_output()
    os.set_inheritable(int(exit_pipe), False)
    ForkServer.held_open = (int(exit_pipe),)
    uvloop.run(serve())
    sys.stdout.flush()
    os._exit(0)  # torch takes a while to shut down
