import json
import os
import pty
import signal
from pathlib import Path

import imageio.v2 as imageio
import psutil
import pytest

import asyncrl
from asyncrl.cli.main import main
from tests import toys
from tests.conftest import cli, is_running, logged, python, small, start, wait_until

QUICK = ["--algorithm.batch-steps", "128", "--stop.env-steps", "256", "--run-dir", "run"]


@pytest.fixture
def command(monkeypatch, capsys):
    """Run the command line in this process, which saves importing torch each time."""

    def run(*words):
        monkeypatch.setattr("sys.argv", ["asyncrl", *words])
        monkeypatch.setattr("sys.path", [*os.sys.path])
        with pytest.raises(SystemExit) as caught:
            main()
        return caught.value.code, *capsys.readouterr()

    return run


def test_training_off_a_terminal_prints_plain_lines():
    result = cli("train", "CartPole-v1", *QUICK)
    assert (result.returncode, result.stderr) == (0, "")
    assert "\x1b" not in result.stdout
    assert all(text in result.stdout for text in ("steps", "Finished: reached stop.env_steps", "eval return"))


def test_training_on_a_terminal_draws_a_bar(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = pty.openpty()
    process = start("-m", "asyncrl", "train", "CartPole-v1", *QUICK, stdout=terminal)
    process.communicate()
    output = os.read(screen, 1 << 20).decode()
    os.close(screen)
    os.close(terminal)
    assert all(text in output for text in ("100%", "━", "Finished"))


def test_help_explains_the_settings_and_loads_nothing_heavy():
    script = "import sys, atexit; atexit.register(lambda: print({'torch', 'numpy'} & set(sys.modules)))"
    result = python("-c", f"{script}; from asyncrl.cli.main import main; main()", "train", "--help")
    assert all(
        text in result.stdout for text in ("--algorithm.max-policy-lag", "strictly on-policy", "set()")
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train CartPol-v1", "did you mean 'CartPole-v1'"),
        ("train CartPole-v1 --runners.num-env 3", "did you mean runners.num_envs"),
        ("train CartPole-v1 --num-workers 3", "runners.num_env_runners"),
        ("train CartPole-v1 --algorithm.gamma high", "algorithm.gamma = 'high'"),
        ("train CartPole-v1 --seed", "--seed needs a value"),
        ("train CartPole-v1 --device cuda:99", "CUDA devices"),
        ("train CartPole-v1 Acrobot-v1", "unexpected argument"),
        ("train --config none.toml", "cannot read none.toml"),
        ("train", "name an env"),
        ("trian", "invalid choice"),
        ("", "COMMAND"),
        ("eval nowhere", "no run folder"),
        ("export .", "holds no checkpoint"),
        ("check Nothing-v0", "unknown env"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2(words, message, command):
    status, out, err = command(*words.split())
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert not list(Path().glob("runs/*"))


@pytest.mark.parametrize("verb", ["train", "check"])
def test_an_env_that_raises_shows_its_traceback(verb, command):
    status, _, err = command(verb, "tests.toys:Broken", "--runners.num-envs", "2")
    assert status == 1
    assert all(text in err for text in ("toys.py", "return 1 / 0", "ZeroDivisionError"))


@pytest.mark.parametrize(
    "numbers",
    [["SIGINT"], ["SIGTERM"], ["SIGKILL"], ["SIGINT", "SIGINT"], ["SIGTERM", "SIGTERM"]],
    ids=" ".join,
)
def test_a_signal_leaves_nothing_behind(numbers, ledger):
    """The second SIGINT comes late and is meant. The second SIGTERM is a repeat, as `timeout` sends."""
    stall = '[{kind = "stall", slots = [1], at_call = 2}]'
    flags = ["--env-config.ledger", ledger, "--env-config.faults", stall, "--runners.num-envs", "2", *QUICK]
    flags += ["--stop.env-steps", "1e9", "--evaluation.interval-steps", "0"]
    repeat_s = 0 if numbers[0] == "SIGINT" else 60
    code = f"import asyncrl.cli.train as train; train._REPEAT_S = {repeat_s}; import asyncrl.__main__"
    process = start("-c", code, "train", "tests.toys:faulty_parent", *flags, start_new_session=True)
    wait_until(lambda: logged("progress"))
    descendants = [child.pid for child in psutil.Process(process.pid).children(recursive=True)]
    os.killpg(process.pid, getattr(signal, numbers[0]))
    if numbers[1:]:
        wait_until(lambda: toys.read_ledger(ledger, "close"))
        os.killpg(process.pid, getattr(signal, numbers[1]))
    _, errors = process.communicate()

    assert (process.returncode, errors) == ({"SIGINT": 130, "SIGTERM": 143, "SIGKILL": -9}[numbers[0]], "")
    assert len(descendants) == 1 + 2 * 3
    wait_until(lambda: not any(map(is_running, descendants)), timeout_s=5)
    assert len(toys.read_ledger(ledger, "close")) == 2
    if numbers in (["SIGINT"], ["SIGTERM"], ["SIGTERM", "SIGTERM"]):
        summary = json.loads(Path("run/summary.json").read_text())
        assert (summary["stop_reason"], summary["updates"]) == ("signal", asyncrl.load_policy("run").version)


def test_eval_repeats_the_runs_own_result(command):
    summary = asyncrl.run(small("CartPole-v1", evaluation={"interval_steps": 10_000}))
    status, out, _ = command("eval", "run", "--best", "--evaluation.num-envs", "3")
    assert status == 0
    assert all(
        text in out for text in ("after 256 steps: complete", "10 finished", f"{summary.eval_return:.1f}"[:3])
    )


@pytest.mark.parametrize("name", ["video.gif", "video.mp4"])
def test_eval_records_a_video(name, command):
    asyncrl.run(small("Pendulum-v1", env_config={"max_episode_steps": 5}, runners={"env_mode": "inline"}))
    assert command("eval", "run", "--video", name, "--runners.env-mode", "process")[0] == 0
    assert len(imageio.mimread(name)) == 6


def test_eval_says_so_when_the_folder_cannot_name_the_env(command):
    asyncrl.run(small(lambda: toys.Constant(), runners={"env_mode": "inline"}))
    status, _, err = command("eval", "run")
    assert (status, "give --env" in err) == (2, True)
    assert command("eval", "run", "--env", "tests.toys:Constant")[0] == 0


SLOPPY = """
import time, numpy as np
from tests.toys import Constant
class Sloppy(Constant):
    def step(self, action):
        time.sleep(0.02)
        return 1 + np.random.random(1), 0.0, False, False, {}
"""


def test_check_finds_what_is_wrong_with_an_env(command):
    Path("sloppy.py").write_text(SLOPPY)
    status, out, _ = command("check", "sloppy.py:Sloppy")
    findings = (
        "comes as float64",
        "leaves the bounds",
        "not repeatable",
        "No episode ended",
        "envs_per_host = 1",
    )
    assert (status, [text for text in findings if text not in out]) == (0, [])


@pytest.mark.parametrize(
    ("env", "findings"),
    [
        (
            "MaskMethod",
            ["from action_masks()", "do not disturb", "normalised", "9,289", "2,048 steps, 106 KB"],
        ),
        ("StatePerProcess", ["none found", "changes the other's rewards", "envs_per_host = 1"]),
        ("Busy", ["runners.num_envs = 16\n"]),
    ],
)
def test_check_reports_what_training_would_do_and_advises_soundly(env, findings, command, monkeypatch):
    monkeypatch.setattr("asyncrl.cli.check.usable_cores", lambda: 2, raising=False)
    status, out, _ = command("check", f"tests.quirks:{env}")
    assert (status, [text for text in findings if text not in out]) == (0, [])


@pytest.mark.parametrize(
    "env",
    [
        "Taxi-v4",
        "tests.toys:Masked",
        "tests.toys:vector --env-config.mode SameStep",
        "tests.toys:faulty_async",
    ],
)
def test_check_passes_a_sound_env(env, command):
    status, out, _ = command("check", *env.split())
    assert (status, "as the spaces say" in out, "Suggested settings" in out) == (0, True, True)
