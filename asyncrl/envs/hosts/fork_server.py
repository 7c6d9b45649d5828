"""The fork server's process: it imports the env once, forks hosts and cleans up. Also a host's main loop."""

import faulthandler
import gc
import os
import selectors
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from typing import Any

from asyncrl.envs.async_env import run_at_once
from asyncrl.envs.factory import EnvFactory
from asyncrl.envs.hosts import messages, orphans
from asyncrl.envs.hosts.interference import try_together
from asyncrl.envs.hosts.pickling import unpack
from asyncrl.envs.hosts.process_state import Generator, find_generators, seed_generators
from asyncrl.envs.hosts.worker import HostSettings, Interrupted, Worker
from asyncrl.envs.shared_memory import SharedMemory
from asyncrl.seeding import Stream, derive_seed
from asyncrl.stdio import ignore_lost_output

_POLL_S = 0.25
_CLOSE_S = 3.0


def main(control_socket: str, package_file: str) -> None:
    control = socket.socket(fileno=int(control_socket))
    control.set_inheritable(False)
    with os.fdopen(int(package_file), "rb") as file:
        package = file.read()
    del sys.argv[1:]
    ignore_lost_output()
    trainer = os.getppid()
    orphans.adopt_orphans()

    load = cache(lambda: unpack(package))
    _preload(load, trainer)
    server = _Server(control, load, find_generators())
    gc.freeze()  # or each host's collector would touch, and so copy, all the imported objects
    try:
        server.serve(trainer)
    finally:
        server.close()
    os._exit(0)


def _preload(load: Callable[[], EnvFactory], trainer: int) -> None:
    """Import the env. An error is left for each host to meet again, and report as a fault."""
    loaded = threading.Event()

    def watch_trainer() -> None:
        while not loaded.wait(_POLL_S):
            if os.getppid() != trainer:
                os.killpg(0, signal.SIGKILL)

    watcher = threading.Thread(target=watch_trainer)
    watcher.start()
    with suppress(Exception, SystemExit):
        load().preload()
    loaded.set()
    watcher.join()


class _Server:
    def __init__(
        self, control: socket.socket, load: Callable[[], EnvFactory], generators: list[Generator]
    ) -> None:
        self._control = control
        self._load = load
        self._generators = generators
        self._hosts: dict[int, socket.socket] = {}
        self._started_on_import = orphans.children()
        self._signals, self._signal_writer = socket.socketpair()
        self._signal_writer.setblocking(False)
        signal.set_wakeup_fd(self._signal_writer.fileno(), warn_on_full_buffer=False)
        # The last two only wake the loop: a scheduler sends them to all, and the trainer stops first.
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: None)

    def serve(self, trainer: int) -> None:
        # A fork of the trainer may hold the socket open, so watch the trainer itself too.
        while os.getppid() == trainer:
            if self._control in self._wait(self._control):
                if not (request := messages.receive_spawn(self._control)):
                    return
                self._fork(*request)

    def close(self) -> None:
        for pid in self._hosts:
            os.kill(pid, signal.SIGTERM)
        deadline = time.monotonic() + _CLOSE_S
        while self._hosts and time.monotonic() < deadline:
            self._wait()
        for pid in self._hosts:
            _kill_group(pid)
        orphans.kill_children()

    def _wait(self, *sockets: socket.socket) -> list[socket.socket]:
        with selectors.PollSelector() as selector:  # `select` fails on a descriptor above 1,023
            for watched in (self._signals, *sockets):
                selector.register(watched, selectors.EVENT_READ, watched)
            readable = [key.data for key, _ in selector.select(_POLL_S)]
        if self._signals in readable:
            self._signals.recv(4096)
            self._reap()
        return readable

    def _reap(self) -> None:
        """Report the hosts that have exited, but only once whatever they left behind is gone too."""
        exits = []
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] in self._hosts:
                    _kill_group(ended[0])
                    exits.append((self._hosts.pop(ended[0]), os.waitstatus_to_exitcode(ended[1])))
        if exits:
            orphans.kill_children(spare=self._started_on_import | self._hosts.keys())
        for connection, code in exits:
            with connection, suppress(OSError):
                connection.sendall(messages.framed(messages.Exited(code)))

    def _fork(self, request: messages.Spawn, descriptors: list[int]) -> None:
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        connection, memory = socket.socket(fileno=descriptors[0]), descriptors[1:]
        if pid := os.fork():
            self._hosts[pid] = connection
            for descriptor in memory:
                os.close(descriptor)
            return
        try:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for inherited in (self._control, self._signals, self._signal_writer, *self._hosts.values()):
                inherited.close()
            _run_host(request, connection, memory, self._load, self._generators)
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)


def _kill_group(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def _run_host(
    spawn: messages.Spawn,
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

    def report(message: messages.Report) -> None:
        with suppress(ConnectionError):
            connection.sendall(messages.framed(message))

    def interrupt(number: int, _: object) -> None:
        if os.getpid() != pid:  # a fork made by an env, which expects the usual effect
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        if serving:
            raise Interrupted

    settings = HostSettings(build, try_together, generators, owns_process=True, awaits=False)
    worker = Worker(settings, SharedMemory(spawn.num_envs, memory), report)
    reaper = orphans.Reaper()
    serving = True
    try:
        signal.signal(signal.SIGTERM, interrupt)
        report(messages.Started(pid))
        for request in _requests(connection):
            if isinstance(request, messages.Quit):
                break
            run_at_once(worker.handle(request))
            reaper.reap()
    except (Interrupted, ConnectionError):
        pass
    finally:
        serving = False
        run_at_once(worker.close_all())


def _requests(connection: socket.socket) -> Iterator[messages.Request]:
    reader: messages.MessageReader[messages.Request] = messages.MessageReader(messages.Request)
    while data := connection.recv(65536):
        yield from reader.feed(data)


def _redirect_output(spawn: messages.Spawn) -> None:
    with suppress(OSError):  # without its log folder, a host still works
        output = os.open(spawn.output_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.close(output)
        stack = os.open(spawn.stack_path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
        faulthandler.enable(stack)
        faulthandler.register(messages.STACK_SIGNAL, stack)
