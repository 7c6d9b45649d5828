"""At the limits of files, nesting and restarts, a run works, or ends with one line that says why."""

import os
import resource
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest

import asyncrl
from tests import hazards
from tests.conftest import cli, logged, small, start

TOO_MANY_FILES = (
    "asyncrl: error: too many open files, with a limit of 32: raise `ulimit -n`, or use fewer hosts"
)


def with_32_files(*words):
    limit = partial(resource.setrlimit, resource.RLIMIT_NOFILE, (32, 32))
    process = start("-m", "asyncrl", *words, preexec_fn=limit)
    out, errors = process.communicate()
    assert "Traceback" not in out + errors
    return process.returncode, errors


def test_a_host_for_each_env_with_too_few_files_names_the_fix():
    status, errors = with_32_files("train", "CartPole-v1", "--run-dir", "run", "--runners.envs-per-host", 1)
    assert (status, errors.startswith(TOO_MANY_FILES), errors.count("\n")) == (1, True, 1)
    assert logged("run_end")[0]["error"] in errors


def test_the_default_hosts_with_few_files_work_or_name_the_fix():
    """Their number follows the cores."""
    status, errors = with_32_files("train", "CartPole-v1", "--stop.env-steps", 1)
    assert (status, errors[: len(TOO_MANY_FILES)], errors.count("\n")) in [(0, "", 0), (1, TOO_MANY_FILES, 1)]


@pytest.fixture
def many_open_files():
    limits = soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= hard < 2048:
        pytest.skip("this system allows too few open files")
    with ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        for _ in range(1100):
            stack.enter_context(Path(os.devnull).open())
        yield


@pytest.mark.usefixtures("many_open_files")
def test_an_app_with_over_1024_open_files_trains():
    summary = asyncrl.run(small("CartPole-v1"))
    assert (summary.updates, summary.env_restarts, logged("runner_restart")) == (4, 0, [])


@pytest.mark.parametrize(
    "setting",
    ["a = " + "[" * 2000 + "]" * 2000, "a = " + "{a = " * 2000 + "1" + "}" * 2000, "a." * 2000 + "a = 1"],
    ids=["arrays", "tables", "keys"],
)
@pytest.mark.parametrize("place", ["file", "flag"])
def test_toml_nested_2000_deep_gets_one_line(setting, place):
    Path("deep.toml").write_text(f"[env_config]\n{setting}")
    flags = ["--config", "deep.toml"] if place == "file" else f"--env-config.{setting}".split(" = ", 1)
    result = cli("train", "CartPole-v1", *flags)
    assert (result.returncode, result.stderr.count("\n"), "nested" in result.stderr) == (2, 1, True)
    assert len(result.stderr) < 200


def test_a_runner_that_is_lost_three_times_ends_the_run_with_one_line():
    config = small(hazards.KillsItsProcess, runners={"placement": "process", "env_mode": "inline"})
    with pytest.raises(
        asyncrl.AsyncRLError, match=r"^runner 1 was lost 3 times in a row: .*exited$"
    ) as caught:
        asyncrl.run(config)
    assert caught.type is asyncrl.RunnerLost
    assert (len(logged("runner_restart")), logged("run_end")[0]["error"]) == (2, str(caught.value))
