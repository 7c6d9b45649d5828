"""The life of a host process, from the fork on."""

import faulthandler
import os
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from asyncrl.envs.async_env import run_at_once
from asyncrl.envs.factory import EnvFactory
from asyncrl.envs.hosts import orphans
from asyncrl.envs.hosts.interference import try_together
from asyncrl.envs.hosts.messages import MessageReader, Quit, Report, Request, Started, send
from asyncrl.envs.hosts.process_state import Generator, seed_generators
from asyncrl.envs.hosts.spawn import STACK_SIGNAL, Spawn
from asyncrl.envs.hosts.worker import HostSettings, Interrupted, Worker
from asyncrl.envs.shared_memory import SharedMemory
from asyncrl.seeding import Stream, derive_seed


def serve(
    spawn: Spawn,
    connection: socket.socket,
    memory: list[int],
    load: Callable[[], EnvFactory],
    generators: list[Generator],
) -> None:
    """Serve requests until told to quit, or the trainer goes, or SIGTERM comes. Then close the envs."""
    os.setsid()
    orphans.die_with_parent()
    orphans.adopt_orphans()
    _redirect_output(spawn)
    pid = os.getpid()

    def build(identity: dict[str, Any]) -> Any:
        factory = load()
        # Every fork starts with the server's generator states, so envs that use those would all be alike.
        seed_generators(generators, derive_seed(identity["seed"], Stream.GLOBALS))
        return factory.build(identity, remote=True)

    def report(message: Report) -> None:
        with suppress(ConnectionError):
            send(connection, message)

    def interrupt(number: int, _: object) -> None:
        if os.getpid() != pid:  # a fork made by an env, which expects the usual effect
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        if serving:
            raise Interrupted

    settings = HostSettings(build, try_together, generators, owns_process=True, awaits=False)
    worker = Worker(settings, SharedMemory(spawn.num_envs, memory), report)
    serving, reaper = True, orphans.Reaper()
    try:
        signal.signal(signal.SIGTERM, interrupt)
        report(Started(pid))
        for request in _requests(connection):
            if isinstance(request, Quit):
                break
            run_at_once(worker.handle(request))
            reaper.reap()
    except (Interrupted, ConnectionError):
        pass
    finally:
        serving = False
        run_at_once(worker.close_all())


def _requests(connection: socket.socket) -> Iterator[Request]:
    reader: MessageReader[Request] = MessageReader(Request)
    while data := connection.recv(65536):
        yield from reader.feed(data)


def _redirect_output(spawn: Spawn) -> None:
    with suppress(OSError):  # without its log folder, a host still works
        output = os.open(spawn.output_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.close(output)
        stack = os.open(spawn.stack_path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
        faulthandler.enable(stack)
        faulthandler.register(STACK_SIGNAL, stack)
