"""Ray contacts cloud metadata addresses, so it is only ever started where nothing but loopback exists."""

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.conftest import ROOT

CLOSED_NETWORK = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def in_closed_network(*words):
    if importlib.util.find_spec("ray") is None:
        pytest.skip("needs the ray extra")
    if (
        not shutil.which("unshare")
        or subprocess.run([*CLOSED_NETWORK, "true"], capture_output=True).returncode
    ):
        pytest.skip("needs a loopback-only network namespace: Linux, with unshare and ip")
    with tempfile.TemporaryDirectory() as home:  # with a short path, since Ray puts sockets in it
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # with this file, Ray does not even ask
        settings = {"HOME": home, "RAY_TMPDIR": home, "RAY_USAGE_STATS_ENABLED": "0", "PYTHONPATH": str(ROOT)}
        environment = {
            key: value for key, value in os.environ.items() if not key.startswith("RAY_")
        } | settings
        command = [*CLOSED_NETWORK, sys.executable, *map(str, words)]
        return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_a_lost_node_is_a_runner_restart(ledger):
    result = in_closed_network(ROOT / "tests/remote/two_nodes.py", ledger)
    assert result.returncode == 0, result.stderr


def test_no_cluster_is_ever_started():
    result = in_closed_network("-m", "asyncrl", "train", "CartPole-v1", "--runners.placement", "ray")
    assert (result.returncode, "ray start --head" in result.stderr) == (2, True)
