"""The disk is a small tmpfs, mounted in a namespace of the run's own, which needs no privileges."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import asyncrl
from asyncrl.config import dump_config
from tests import hazards
from tests.conftest import ROOT, logged, small

ON_A_SMALL_DISK = """
mkdir -p disk && mount -t tmpfs -o size=4m none disk || exit
"$@"
status=$?
cp -r disk/. .
exit $status
"""


def on_a_small_disk(*command):
    """What the command leaves in ./disk is then copied to the current folder."""
    words = ["unshare", "--map-root-user", "--mount", "sh", "-c", ON_A_SMALL_DISK, "sh", *map(str, command)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tui")])}
    return subprocess.run(words, env=environment, capture_output=True, text=True, check=False)


def test_a_recording_that_fills_the_disk_is_cut_back_to_fit_the_checkpoints():
    if not shutil.which("unshare") or on_a_small_disk("true").returncode:
        pytest.skip("this system has no user namespaces")
    config = small(
        "tests.hazards:Talkative",
        env_config={"floats": 1000},
        model={"hidden": [4]},
        record=True,
        run_dir="disk/run",
        stop={"env_steps": 32 * 64},
    )
    Path("config.toml").write_text(dump_config(config))
    result = on_a_small_disk(sys.executable, "-m", "asyncrl", "train", "--config", "config.toml")

    assert asyncrl.load_policy("run").version == 32
    assert (result.returncode, result.stderr, logged("env_fault")) == (0, "", [])
    assert result.stdout.count("the recording has stopped") == 1
    assert logged()[-1]["summary"]["env_steps"] == 32 * 64
    recorded = sum(map(len, asyncrl.read_episodes("run/training.episodes")))
    assert recorded in range(64, 16 * 64, 64)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="this system has no /dev/full")
def test_a_print_to_a_hosts_log_on_a_full_disk_is_no_fault():
    def factory():
        os.dup2(os.open("/dev/full", os.O_WRONLY), 1)
        return hazards.Talkative()

    summary = asyncrl.run(small(factory, runners={"env_mode": "process"}))
    assert (summary.env_steps, summary.env_restarts, logged("env_fault")) == (256, 0, [])
