"""A run outlives its terminal and its output, or else saves itself."""

import fcntl
import json
import os
import pty
import signal
import termios
from functools import partial
from pathlib import Path

import pytest

import asyncrl
from tests.conftest import logged, start, wait_until

TRAIN = ["-m", "asyncrl", "train", "--run-dir", "run", "--runners.num-envs", 1]
TRAIN += ["--algorithm.batch-steps", 64, "--evaluation.interval-steps", 0, "--device", "cpu"]
ENDLESS = [*TRAIN, "--stop.env-steps", "1e9"]
TALKATIVE = ["--env", "tests.hazards:Talkative"]


def assert_saved_on_a_signal():
    summary = json.loads(Path("run/summary.json").read_text())
    assert (summary["stop_reason"], summary["env_restarts"]) == ("signal", 0)
    assert asyncrl.load_policy("run").version == summary["updates"] > 0


def test_a_hangup_saves_the_run_even_if_it_comes_twice():
    default_hangup = partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)
    process = start(*ENDLESS, "--env", "tests.hazards:SlowToClose", preexec_fn=default_hangup)
    wait_until(lambda: logged("progress"))
    process.send_signal(signal.SIGHUP)
    wait_until(Path("closing").exists)
    process.send_signal(signal.SIGHUP)
    Path("closing").unlink()
    out, errors = process.communicate()
    assert (process.returncode, errors, "Stopped by a signal" in out) == (129, "", True)
    assert_saved_on_a_signal()


def test_closing_the_terminal_saves_the_run(monkeypatch):
    def take_the_terminal():
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)

    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    process = start(*ENDLESS, *TALKATIVE, **streams, start_new_session=True, preexec_fn=take_the_terminal)
    os.close(terminal)
    wait_until(lambda: logged("progress"))
    os.close(screen)
    assert process.wait() == 129
    assert_saved_on_a_signal()


def test_under_nohup_a_hangup_stops_nothing():
    process = start(*ENDLESS, *TALKATIVE, preexec_fn=partial(signal.signal, signal.SIGHUP, signal.SIG_IGN))
    wait_until(lambda: logged("progress"))
    process.send_signal(signal.SIGHUP)
    reports = len(logged("progress"))
    wait_until(lambda: len(logged("progress")) > reports or process.poll() is not None)
    process.terminate()
    process.communicate()
    assert process.returncode == 143
    assert_saved_on_a_signal()


def lose_the_reader():
    reader, writer = os.pipe()
    os.close(reader)
    os.dup2(writer, 1)


def close_the_streams():
    os.closerange(0, 3)


@pytest.mark.parametrize("lose_output", [lose_the_reader, close_the_streams])
def test_lost_output_stops_nothing_and_an_envs_print_is_no_fault(lose_output):
    flags = ["--stop.env-steps", 256, "--runners.env-mode", "inline"]
    process = start(*TRAIN, *TALKATIVE, *flags, preexec_fn=lose_output)
    _, errors = process.communicate()
    assert (process.returncode, errors, logged("env_fault")) == (0, "", [])
    assert asyncrl.load_policy("run").version == 4
