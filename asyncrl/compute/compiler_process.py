"""The process that compiles one step into the cache. It ends with its parent, and so do its children."""

import gc
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

from asyncrl.child_python import main_arguments
from asyncrl.compute.step_cache import StepCache

_NICENESS = 10
_MOST_CHARACTERS = 300


class CompilerProcess:
    def __init__(self, cache: StepCache, key: str, job: object, *, gives_way: bool) -> None:
        """`job` has the arguments of `inductor.build`. If it `gives_way`, it runs when others idle."""
        cache.create()
        # Not in the cache, whose path may have a space, which Inductor does not quote.
        self._work = tempfile.TemporaryDirectory(prefix="asyncrl-compiler-", ignore_cleanup_errors=True)
        with tempfile.TemporaryFile() as file:  # a pipe would block until the child reads
            pickle.dump(job, file)
            file.seek(0)
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    *main_arguments(__name__, cache.folder, key, file.fileno(), self._work.name),
                ],
                pass_fds=[file.fileno()],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                cwd=self._work.name,
                env={name: value for name, value in os.environ.items() if "INDUCTOR" not in name},
                process_group=0,
            )
        if gives_way:
            os.setpriority(os.PRIO_PGRP, self._process.pid, os.nice(0) + _NICENESS)

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def close(self) -> str:
        """End it if it has not ended. Return what went wrong, if anything."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        problem = self._process.communicate()[0].decode(errors="replace")
        self._work.cleanup()
        status = self._process.returncode
        return f"the compiler's process ended with status {status}" if status else problem


def main(folder: str, key: str, job_file: str, work: str) -> None:
    threading.Thread(target=_end_with_parent, args=(work,), daemon=True).start()
    gc.disable()  # which would take a sixth of the time
    report = os.dup(1)
    os.dup2(2, 1)
    try:
        cache = StepCache(Path(folder))
        with cache.writing(), os.fdopen(int(job_file), "rb") as job:
            if not cache.find(key):  # another run may have just compiled it
                os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["TMPDIR"] = work
                from asyncrl.compute.inductor import build

                cache.add(key, build(**pickle.load(job)))
    except Exception as error:
        message = str(error).rpartition("\nOutput:")[2]  # after a C++ compiler's long command line
        os.write(report, " ".join((message or repr(error)).split())[:_MOST_CHARACTERS].encode())
    os._exit(0)


def _end_with_parent(work: str) -> None:
    os.read(0, 1)
    shutil.rmtree(work, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)
