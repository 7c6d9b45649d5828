"""Host processes, as the runner sees them."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import ClassVar

import msgspec
import psutil

from asyncrl.child_python import main_arguments
from asyncrl.envs.hosts import messages
from asyncrl.envs.hosts.host import OnReport
from asyncrl.envs.hosts.logs import HostLog
from asyncrl.envs.shared_memory import SharedMemory

_STACK_DUMP_S = 0.05
_SERVER_EXIT_S = 4.0
# Hosts are the parallelism. A pool of BLAS threads in each would only fight over the cores.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
# Otherwise `torch.cuda.is_available()` on the env's import would leave CUDA unusable in every fork.
_FORK_SAFE_CUDA = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}


class ForkServer:
    """A process that has imported the env, and forks hosts on request, in milliseconds.

    Once its socket closes, however that comes about, it ends every host and all that they started.
    """

    held_open: ClassVar[tuple[int, ...]] = ()
    """Descriptors for this process's fork servers to inherit, so another can tell when they are gone."""

    def __init__(self, package: bytes, log: HostLog, folder: Path) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs, tempfile.TemporaryFile() as file, log.output.open("ab") as output:
            file.write(package)
            file.seek(0)
            descriptors = (theirs.fileno(), file.fileno())
            arguments = main_arguments("asyncrl.envs.hosts.fork_server", *descriptors, folder=folder)
            self._process = subprocess.Popen(
                [sys.executable, "-u", *arguments],
                cwd=folder,
                pass_fds=descriptors + self.held_open,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=_ONE_THREAD | _FORK_SAFE_CUDA | dict(os.environ),
                start_new_session=True,  # Ctrl-C is for the trainer alone, which closes the envs in order
            )
        self.log = log

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def spawn(self, memory: SharedMemory, log: HostLog) -> socket.socket:
        """Call for a host, and return the socket to it. If the server has died, the socket just closes."""
        ours, theirs = socket.socketpair()
        request = messages.Spawn(memory.num_envs, os.fsencode(log.output), os.fsencode(log.stack))
        with theirs, suppress(ConnectionError):
            socket.send_fds(self._socket, [messages.framed(request)], [theirs.fileno(), *memory.descriptors])
        return ours

    def kill(self) -> None:
        if self.alive:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def close(self) -> None:
        """Blocks until the fork server and its hosts are gone."""
        with self._socket, suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._process.terminate()  # in case it is still importing
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_SERVER_EXIT_S)
        self.kill()
        self.log.close()


class ProcessConnection:
    writes_log = True

    def __init__(self, fork_server: ForkServer, memory: SharedMemory, log: HostLog, report: OnReport) -> None:
        self._fork_server = fork_server
        self._log = log
        self._report = report
        self._socket = fork_server.spawn(memory, log)
        self._reader: messages.MessageReader[messages.Report] = messages.MessageReader(messages.Report)
        self._pid: int | None = None
        self._unsent = memoryview(b"")
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._socket.fileno(), self._read)

    @property
    def started(self) -> bool:
        return self._pid is not None

    @property
    def has_children(self) -> bool:
        with suppress(psutil.NoSuchProcess):
            return self._pid is not None and bool(psutil.Process(self._pid).children())
        return False

    def send(self, request: messages.Request) -> None:
        self._unsent = memoryview(messages.framed(request))
        self._write()
        if self._unsent:  # as the spaces of a thousand agents, or a large argument, can be
            self._loop.add_writer(self._socket.fileno(), self._write_rest)

    def interrupt(self) -> None:
        self._signal(signal.SIGTERM)

    def abort(self) -> None:
        if self._pid is None:
            self._fork_server.kill()
        self._signal(messages.STACK_SIGNAL)
        self._loop.call_later(_STACK_DUMP_S, self._signal, signal.SIGKILL)

    def abandon(self) -> None:
        self._loop.remove_reader(self._socket.fileno())
        self._loop.remove_writer(self._socket.fileno())
        self._socket.close()

    def _signal(self, number: int) -> None:
        if self._pid is not None:
            with suppress(ProcessLookupError):
                os.kill(self._pid, number)

    def _write(self) -> None:
        try:
            self._unsent = self._unsent[self._socket.send(self._unsent, socket.MSG_DONTWAIT) :]
        except BlockingIOError:
            pass
        except ConnectionError:  # the exit is reported by `_read`
            self._unsent = self._unsent[:0]

    def _write_rest(self) -> None:
        self._write()
        if not self._unsent:
            self._loop.remove_writer(self._socket.fileno())

    def _read(self) -> None:
        try:
            data = self._socket.recv(65536, socket.MSG_DONTWAIT)
            reports = list(self._reader.feed(data)) if data else [messages.Exited(None)]
        except BlockingIOError:
            return
        except (ConnectionError, msgspec.DecodeError):  # the fork server died, or the host in mid-message
            self._signal(signal.SIGKILL)
            reports = [messages.Exited(None)]
        for report in reports:
            if isinstance(report, messages.Started):
                self._pid = report.pid
            elif isinstance(report, messages.Exited):
                self._finish(report.code)
            else:
                self._report(report)

    def _finish(self, code: int | None) -> None:
        self.abandon()
        if code is None and self._pid is not None:  # no fork server was there to clear up after the host
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._pid, signal.SIGKILL)
        stack = self._log.take_stack() if self.started else self._fork_server.log.tail()
        self._pid = None
        self._report(messages.Exited(code, stack))
