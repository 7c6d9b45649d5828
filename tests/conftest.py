import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from operator import itemgetter
from pathlib import Path
from types import SimpleNamespace

import anyio
import hypothesis
import psutil
import pytest

import asyncrl
from asyncrl.config.section import merge

ROOT = Path(__file__).parent.parent

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=50, database=None
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def own_folder_and_no_leftovers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = set(psutil.Process().children(recursive=True))
    yield
    assert set(psutil.Process().children(recursive=True)) <= before


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def ledger():
    """In memory where that is possible: an env that waits for a busy disk would be moved to another host."""
    with tempfile.TemporaryDirectory(dir="/dev/shm" if Path("/dev/shm").is_dir() else None) as folder:
        yield folder


@pytest.fixture
def cuda():
    """A real GPU if there is one, and else the simulated device, whose results must be exactly the CPU's."""
    import torch

    from tests.simulated_cuda import simulated_cuda

    is_real = torch.cuda.is_available()
    tolerance = {"rtol": 1e-2, "atol": 1e-3} if is_real else {"rtol": 0, "atol": 0}
    with nullcontext() if is_real else simulated_cuda():
        yield SimpleNamespace(device=torch.device("cuda", 0), tolerance=tolerance)


class Batches(list):
    @property
    def episodes(self):
        return [e for batch in self for e in batch.episodes(itemgetter("observation"), itemgetter("action"))]


@pytest.fixture
def batches(monkeypatch):
    """Every batch that the learner trains on."""
    seen, learn = Batches(), asyncrl.Algorithm.learn
    monkeypatch.setattr(
        asyncrl.Algorithm,
        "learn",
        lambda self, chunks, *steps: seen.append(chunks) or learn(self, chunks, *steps),
    )
    return seen


def small(env, **overrides):
    """A config for a run that is over in a moment, in ./run."""
    settings = {
        "env": env,
        "run_dir": "run",
        "device": "cpu",
        "tensorboard": False,
        "algorithm": {"batch_steps": 64, "epochs": 1},
        "runners": {"num_envs": 4},
        "evaluation": {"interval_steps": 0},
        "stop": {"env_steps": 256},
    }
    return asyncrl.Config(**merge(settings, overrides))


def learned(env, env_steps=2048, **overrides):
    """The summary of a short, repeatable training that ends with an evaluation."""
    settings = {
        "algorithm": {"batch_steps": 256, "epochs": 10},
        "runners": {"env_mode": "inline"},
        "evaluation": {"interval_steps": 10**9},
        "stop": {"env_steps": env_steps},
        "deterministic": True,
    }
    return asyncrl.run(small(env, **merge(settings, overrides)))


def messages(kind):
    return "\n".join(event["message"] for event in logged(kind))


FOREVER = {"env_steps": 10**9}


def logged(kind=None, run_dir="run"):
    path = Path(run_dir, "events.jsonl")
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    events = [json.loads(line) for line in lines if line.endswith("}\n")]
    return [event for event in events if kind in (None, event["type"])]


async def next_event(trainer, kind, where=lambda event: True):
    """The first such event, past or to come."""
    with anyio.fail_after(60):
        async for event in trainer.events():
            if event.type == kind and where(event):
                return event
    await trainer.wait()
    raise AssertionError(f"the run ended with no such {kind}")


async def until(condition):
    with anyio.fail_after(60):
        while not (result := condition()):
            await anyio.sleep(0.01)
    return result


def wait_until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def start(*words, **options):
    """Start Python, with the tests' own modules importable."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tui")])}
    return subprocess.Popen([sys.executable, *map(str, words)], env=environment, **pipes | options)


def python(*words):
    process = start(*words)
    stdout, stderr = process.communicate()
    return subprocess.CompletedProcess(words, process.returncode, stdout, stderr)


def cli(*words):
    return python("-m", "asyncrl", *words)
