"""Run folders, written with the run's own Structs."""

import json
import math
import os
import socket
import time
from pathlib import Path

import msgspec
import psutil

from asyncrl import events
from asyncrl.config.section import merge
from asyncrl.live import SlotStatus, Status

NASTY = "[/tmp/x] [bold]\x1b[2J\x1b]0;title\x07\r\x00\u202e\ud800 宽字 " + "x" * 100_000


def write(*entries, run_dir="run"):
    """Append events, or raw text."""
    Path(run_dir).mkdir(parents=True, exist_ok=True)
    with Path(run_dir, "events.jsonl").open("a") as log:
        log.writelines(entry if isinstance(entry, str) else json.dumps(entry) + "\n" for entry in entries)
    return Path(run_dir)


def _plain(event, changes):
    return merge(msgspec.to_builtins(event), changes)


def start(**changes):
    """Of a run in this very process, which is therefore live."""
    event = events.RunStart(
        time=time.time() - 1000,
        env="CartPole-v1",
        algorithm="ppo",
        device="cpu",
        parameters=9155,
        env_steps=0,
        seconds=0,
        run_dir="run",
        stop={"env_steps": 1_000_000},
        num_envs=4,
        env_mode="process",
        placement="task",
        max_policy_lag=1,
        host=socket.gethostname(),
        pid=os.getpid(),
        process_start=psutil.Process().create_time(),
    )
    return _plain(event, changes)


def progress(second, *, learning=0.2, acting=0.1, paced=0.0, **changes):
    """Of a run that takes 1,000 steps a second, and spends these shares of its time."""
    event = events.Progress(
        env_steps=1000 * second,
        updates=second,
        seconds=second,
        steps_per_s=1000 + 40 * math.sin(second),
        episodes=10 * second,
        episode_return=500 * math.tanh(second / 200) + 15 * math.sin(second / 3),
        episode_length=100.0,
        lost_episodes=0,
        fault_rate=0.0,
        env_faults=0,
        env_timeouts=0,
        env_restarts=0,
        healthy_envs=4,
        healthy_runners=1,
        runner_restarts=0,
        policy_lag=0.5,
        late_steps=0,
        paced_s=paced * second,
        acting_s=acting * second,
        learning_s=learning * second,
        queue=events.QueueStatistics(
            fill=0.1, high_water=0.5, send_blocked_s=0.0, receive_blocked_s=(1 - learning) * second
        ),
        system=events.SystemUse(cores=8, cpu_percent=30.0, memory_mb=400.0 + second),
        metrics={"entropy": 1 / (1 + second), "policy_loss": math.sin(second * second)},
        paused=False,
        final=False,
    )
    return _plain(event, changes)


def _who(env):
    return {"worker_index": 1, "vector_index": env, "env_index": env, "in_evaluation": False}


def fault(env=0, **changes):
    traceback = (
        'Traceback (most recent call last):\n  File "sim.py", line 7, in step\n    send(a)\nOSError: gone'
    )
    event = events.EnvFault(
        **_who(env), kind="exception", phase="step", message="OSError: gone", traceback=traceback
    )
    return _plain(event, changes)


def restart(env=0, **changes):
    return _plain(events.EnvRestart(**_who(env), restarts=1), changes)


def evaluation(env_steps, mean, **changes):
    counts = dict.fromkeys(("unfinished_episodes", "crashed_episodes", "runner_restarts", "env_restarts"), 0)
    event = events.EvaluationResult(
        env_steps=env_steps,
        status="complete",
        episodes=10,
        steps=1000,
        return_mean=mean,
        return_std=4.5,
        length_mean=100.0,
        reward_per_step=1.0,
        metrics={},
        seconds=1.5,
        healthy_runners=1,
        healthy_envs=4,
        **counts,
    )
    return _plain(event, changes)


def end(reason="env_steps", error=None):
    return {"type": "run_end", "time": time.time(), "summary": {"stop_reason": reason}, "error": error}


def write_status(size=4, stage="training", run_dir="run", age_s=0, **slots):
    """Keywords such as `env3={"state": "stuck"}` change single slots."""
    usual = {"worker_index": 1, "state": "ok", "step_s": 0.002, "episodes": 7, "episode_return": 21.0}
    rows = [SlotStatus(env_index=index, **usual | slots.get(f"env{index}", {})) for index in range(size)]
    status = Status(time=time.time() - age_s, stage=stage, env_steps=0, slots=rows)
    content = msgspec.to_builtins(status)
    del content["env_steps"]
    Path(run_dir, ".status").write_text(json.dumps(content))
    Path(run_dir, ".status").replace(Path(run_dir, "status.json"))
