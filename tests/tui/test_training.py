"""The monitor with a real training process."""

import os
import pty
import select
import signal
import subprocess
import termios
from contextlib import contextmanager

import psutil
import pytest

from tests.conftest import logged, start, until, wait_until
from tests.tui.screen import open_viewer

TRAIN = (
    "-m asyncrl train tests.toys:faulty --run-dir run --device cpu --no-tensorboard --env-config.step-s 0.01 "
    "--runners.num-envs 3 --runners.envs-per-host 1 --algorithm.batch-steps 32 --algorithm.epochs 1"
)
FAULTS = '[{kind="crash",slots=[0],lives=1,at_call=9}, {kind="stall",slots=[1],lives=1,at_call=9}]'
ENTERS_SCREEN, LEAVES_SCREEN = "\x1b[?1049h", "\x1b[?1049l"


@contextmanager
def training(*flags, **options):
    with start(*TRAIN.split(), *flags, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.anyio
async def test_faults_and_evaluations_appear_and_commands_work():
    flags = "--env-config.faults", FAULTS, "--faults.step-timeout-s", 1, "--evaluation.interval-steps", 200
    with training(*flags, stdout=subprocess.DEVNULL) as trainer:
        await until(logged)
        async with open_viewer(size=(140, 40)) as viewer:
            await viewer.sees("LIVE", "✗ exception", "▲ timeout", "↻ restarted", "★ best 3")
            await viewer.press("p")
            await viewer.sees("PAUSED", "p resume")
            await viewer.press("c")
            await viewer.sees("Checkpoint saved")
            await viewer.press("p")
            await viewer.sees("LIVE")
            await viewer.press("x", "y")
            await viewer.sees("FINISHED stopped on request")
        assert trainer.wait() == 0


class Terminal:
    def __init__(self):
        self.master, self.slave = pty.openpty()
        termios.tcsetwinsize(self.slave, (24, 80))
        self.modes, self.output = termios.tcgetattr(self.slave), ""

    def read(self):
        while select.select([self.master], [], [], 0)[0]:
            self.output += os.read(self.master, 1 << 16).decode(errors="ignore")
        return self.output

    def after_the_monitor(self):
        return self.read().partition(LEAVES_SCREEN)[2]


@pytest.mark.parametrize("ending", ["quit", "kill", "run"])
def test_train_with_monitor_gives_the_terminal_back_however_the_monitor_ends(ending, monkeypatch):
    monkeypatch.setenv("TERM", "xterm-256color")
    terminal = Terminal()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal.slave)
    with training("--monitor", "--evaluation.interval-steps", 0, **streams) as trainer:
        wait_until(lambda: "LIVE" in terminal.read())
        assert terminal.output.startswith(ENTERS_SCREEN)
        if ending == "quit":
            os.write(terminal.master, b"q")
        elif ending == "kill":
            next(p for p in psutil.Process(trainer.pid).children() if "asyncrl_tui" in p.cmdline()).kill()
        if ending != "run":
            wait_until(lambda: "Training PPO" in terminal.after_the_monitor())
            assert not logged("run_end")
        trainer.send_signal(signal.SIGTERM)
        wait_until(lambda: terminal.read() and trainer.poll() is not None)
    assert trainer.returncode == 143
    assert "Stopped by a signal" in terminal.after_the_monitor()
    assert termios.tcgetattr(terminal.slave) == terminal.modes
    os.close(terminal.master)
    os.close(terminal.slave)
