"""Each run has a process of its own, since such an env could hang the tests' event loop."""

from contextlib import contextmanager
from pathlib import Path

import asyncrl
from tests.conftest import logged, start, wait_until


@contextmanager
def training(*flags):
    words = ["-m", "asyncrl", "train", "tests.hazards:SwallowsCancel", "--run-dir", "run", "--device", "cpu"]
    words += ["--runners.num-envs", 1, "--algorithm.batch-steps", 32, "--evaluation.interval-steps", 0]
    with start(*words, "--stop.env-steps", 128, *flags) as process:
        try:
            yield process
        finally:
            process.kill()


def test_a_step_that_swallows_cancellation_times_out_and_the_run_goes_on():
    with training("--faults.step-timeout-s", 1) as process:
        _, errors = process.communicate(timeout=60)
    assert (process.returncode, errors, asyncrl.load_policy("run").version) == (0, "", 4)
    (fault,) = logged("env_fault")
    assert (fault["kind"], fault["phase"], "hazards.py" in fault["traceback"]) == ("timeout", "step", True)


def test_a_step_that_swallows_cancellation_does_not_keep_a_signal_from_ending_the_run():
    with training("--faults.step-timeout-s", 3600) as process:
        wait_until(lambda: Path("stuck").exists() and logged("progress"))
        process.terminate()
        _, errors = process.communicate(timeout=60)
    assert (process.returncode, errors, asyncrl.load_policy("run").version) == (143, "", 1)
