"""When a run compiles its gradient steps on a CPU: only where that gains more time than it takes."""

import functools
import hashlib
import math
import os
import platform
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from asyncrl.actors.thread import check_cancelled
from asyncrl.compute.backend import Backend, TracedStep
from asyncrl.compute.compiled_step import CompiledStep
from asyncrl.compute.compiler_process import CompilerProcess
from asyncrl.compute.step_cache import StepCache
from asyncrl.events import Event, Note, RunWarning
from asyncrl.machine import free_bytes

_TRACE_AFTER_S = 0.25
"""Of eager steps of one shape. Tracing takes as long as 20 of them."""
_LEAST_EAGER_S = 5.0
_LEAST_SHARE = 0.35
"""Of the run's time, that its eager steps take."""
_LEAST_TIME_LEFT_S, _AMPLE_TIME_LEFT_S = 60.0, 180.0
"""Compiling takes 20 to 60 s of a core, which it may take from the run only if that is sure to gain."""
_COMPILER_BYTES = 2 << 30
_POLL_S = 0.25


class Compiler(Backend):
    """Compiles a learner's steps in the background, one at a time. Use it in the learner's thread."""

    def __init__(self, emit: Callable[[Event], None], *, is_forced: bool, waits: bool) -> None:
        """If it `waits`, the first compiled step is the same one however long compiling takes."""
        self._emit, self._is_forced, self._waits = emit, is_forced, waits
        self._has_succeeded = self._has_failed = False
        self.seconds_left = 0.0, math.inf
        """Until the run stops, at its speed so far: at least, and at most."""
        self._eager_s, self._began = 0.0, math.inf
        self._process: CompilerProcess | None = None
        self._cache = StepCache()
        self._may_be_cached = not self._cache.is_empty

    @property
    def is_running(self) -> bool:
        return self._process is not None and not self._process.has_ended

    def is_due(self, calls: int, seconds: float) -> bool:
        if self._is_forced or calls == 0:
            return calls > 0
        return seconds >= _TRACE_AFTER_S and (self._may_be_cached or self._would_gain())

    def note_eager_step(self, seconds: float) -> None:
        if not self._eager_s:
            self._began = time.monotonic() - seconds
        self._eager_s += seconds

    def compile(self, step: TracedStep) -> Iterator[CompiledStep | None]:
        if step.trace.is_random:
            raise RuntimeError("the step draws random numbers: put them in its minibatch instead")
        job = {"program": step.trace.program, "is_parallel": step.is_parallel}
        key = hashlib.sha256(repr((job, _environment())).encode()).hexdigest()[:32]
        while not (library := self._cache.find(key)):
            if self._has_failed:
                raise RuntimeError("another step could not be compiled")
            if self._process is None and (self._is_forced or self._would_gain()):
                is_sure = self._is_forced or self.seconds_left[0] >= _AMPLE_TIME_LEFT_S
                self._process = CompilerProcess(self._cache, key, job, gives_way=not is_sure)
                meanwhile = "waits" if self._waits else "goes on"
                self._emit(Note(message=f"compiling the gradient step, while training {meanwhile}"))
            yield from self._pause()
            if self._process is not None and self._process.has_ended:
                process, self._process = self._process, None
                if problem := process.close():
                    raise RuntimeError(problem)
        yield CompiledStep(library, step.trace)

    def report(self, problem: object) -> None:
        """Each is said once for all the policies. After a problem, nothing more is compiled."""
        if problem is None and not self._has_succeeded:
            self._has_succeeded = True
            self._emit(Note(message="gradient steps now run compiled"))
        if problem is not None and not self._has_failed:
            self._has_failed = True
            self._emit(RunWarning(message=f"updates run eagerly, since they cannot be compiled: {problem}"))

    def close(self) -> None:
        if self._process is not None:
            self._process.close()
            self._process = None

    def _pause(self) -> Iterator[None]:
        until = time.monotonic() + _POLL_S
        if self._waits:
            check_cancelled()
            time.sleep(_POLL_S)
        while not self._waits and time.monotonic() < until:
            yield None

    def _would_gain(self) -> bool:
        if self._eager_s < max(_LEAST_EAGER_S, _LEAST_SHARE * (time.monotonic() - self._began)):
            return False
        return self.seconds_left[1] >= _LEAST_TIME_LEFT_S and free_bytes() >= _COMPILER_BYTES


@functools.cache
def _environment() -> object:
    """What a library depends on besides its program. Machines of several kinds may share a home folder."""
    processor = sorted(name for name, has in torch.cpu.get_capabilities().items() if has is True)
    tools = torch.__version__, torch.__config__.show(), os.environ.get("CXX"), platform.libc_ver()
    return processor, platform.machine(), tools, Path(__file__).with_name("inductor.py").read_text()
