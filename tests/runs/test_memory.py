"""What a run takes of memory, and the refusal of one that cannot fit."""

import sys
from pathlib import Path

import pytest

import asyncrl
from asyncrl.config import dump_config
from tests import hazards
from tests.conftest import logged, python, small

PEAKS = """
import re, sys, pathlib, asyncrl
for path in sys.argv[1:]:
    asyncrl.run(asyncrl.load_config(path))
    print(re.search(r"VmHWM:\\s*(\\d+) kB", pathlib.Path("/proc/self/status").read_text())[1])
"""

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")


def extra_bytes(env_config, **settings):
    """How far a run raises the peak memory of a new process, after the same run on a tiny env."""
    for name, sizes in (("tiny", {}), ("large", env_config)):
        config = small("tests.hazards:Sized", env_config=sizes, run_dir=name, **settings)
        Path(f"{name}.toml").write_text(dump_config(config))
    result = python("-c", PEAKS, "tiny.toml", "large.toml")
    assert (result.returncode, result.stderr) == (0, "")
    tiny_kb, large_kb = map(int, result.stdout.split())
    return 1024 * (large_kb - tiny_kb)


@on_linux
def test_large_observations_take_at_most_three_batches():
    steps, floats = 2048, 25_000
    extra = extra_bytes(
        {"floats": floats},
        model={"hidden": [4]},
        algorithm={"batch_steps": steps},
        runners={"num_envs": 16},
        stop={"env_steps": 4 * steps},
    )
    assert 1 < extra / (steps * floats * 4) <= 3


@on_linux
def test_dqn_takes_less_than_a_float_for_each_pair_of_actions():
    actions = 10_000
    algorithm = asyncrl.DQN(batch_steps=64, warmup_steps=64, buffer_steps=256, updates_per_step=1 / 64)
    extra = extra_bytes({"actions": actions}, model={"hidden": [4]}, algorithm=algorithm)
    assert logged("run_end", "large")[0]["summary"]["updates"] == 3
    assert extra < 4 * actions**2


def test_a_batch_that_cannot_fit_is_refused_before_the_first_step():
    config = small(
        hazards.Sized,
        env_config={"floats": 250_000},
        model={"hidden": [4]},
        algorithm={"batch_steps": 1_000_000},
        stop={"env_steps": 1_000_000, "seconds": 0.5},
    )
    with pytest.raises(asyncrl.ConfigError, match=r"^algorithm.batch_steps.* 1.00 MB in each step.*fit.*$"):
        asyncrl.run(config)
    assert not Path("run").exists()


def test_a_model_that_cannot_fit_is_refused_in_one_line():
    with pytest.raises(asyncrl.ConfigError, match=r"^a model of .* parameters needs .*model.hidden.*$"):
        asyncrl.run(small("CartPole-v1", model={"hidden": [1_000_000] * 2}))
    assert not Path("run").exists()
