"""The monitor in a pseudo-terminal: first paint, loading a day's log, its CPU, and how soon events show."""

import json
import os
import pty
import random
import select
import subprocess
import sys
import tempfile
import termios
import time
from contextlib import contextmanager
from pathlib import Path

import gymnasium
import psutil

import asyncrl

DAY_S = 86_400
SLOTS = 1024
FOLLOW_S = 10
VIEWS = "Overview", "Sub-envs", "Incidents", "Evaluation", "Metrics"


class Slow(gymnasium.Wrapper):
    def step(self, action):
        time.sleep(0.01)
        return self.env.step(action)


def failing(context):
    """Slot 0 raises after about 4 s, and slot 1 hangs after about 6 s."""
    faults = (
        asyncrl.Fault("crash", at_call=400, slots=[0], lives=1),
        asyncrl.Fault("stall", at_call=600, slots=[1], lives=1),
    )
    env = gymnasium.make("CartPole-v1")
    return env if context.in_evaluation else asyncrl.inject_faults(Slow(env), *faults, context=context)


class Terminal:
    def __init__(self, process, master):
        self.process, self._master, self._seen = psutil.Process(process.pid), master, b""

    def read(self, timeout_s):
        if select.select([self._master], [], [], timeout_s)[0]:
            self._seen = self._seen[-100:] + os.read(self._master, 1 << 20)
        return self._seen.decode(errors="ignore")

    def when(self, *texts):
        """The time at which each text is first drawn."""
        times, deadline = {}, time.time() + 120
        while len(times) < len(texts):
            assert time.time() < deadline, f"only {[*times]} of {texts} appeared"
            drawn = self.read(0.1)
            times = {text: time.time() for text in texts if text in drawn} | times
        return [times[text] for text in texts]

    def idle(self, seconds):
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            self.read(left)

    def press(self, key):
        os.write(self._master, key.encode())


@contextmanager
def open_monitor(run_dir):
    master, slave = pty.openpty()
    termios.tcsetwinsize(slave, (50, 200))
    command = [sys.executable, "-P", "-m", "asyncrl_tui", run_dir]
    environment = os.environ | {"TERM": "xterm-256color", "COLUMNS": "200", "LINES": "50"}
    with subprocess.Popen(command, stdin=slave, stdout=slave, stderr=slave, env=environment) as process:
        try:
            yield Terminal(process, master)
        finally:
            process.kill()
            os.close(master)
            os.close(slave)


def first(events, kind, /, **fields):
    return next(event for event in events if event["type"] == kind and fields.items() <= event.items())


def measure_delays(run_dir):
    """From when each thing happened in a real run, to when it was drawn. Returns the run's events."""
    flags = (
        f"--run-dir {run_dir} --device cpu --runners.num-envs 4 --runners.envs-per-host 1 "
        "--algorithm.batch-steps 256 --faults.step-timeout-s 2 --evaluation.interval-steps 3500"
    )
    command = [sys.executable, "-m", "asyncrl", "train", f"{__file__}:failing", *flags.split()]
    log = run_dir / "events.jsonl"
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as trainer:
        try:
            while not log.exists() and trainer.poll() is None:
                time.sleep(0.05)
            with open_monitor(run_dir) as terminal:
                drawn = terminal.when("restarted", "timeout in step", "★ best")
        finally:
            trainer.terminate()
    events = [json.loads(line) for line in log.read_text().splitlines()]
    happened = {
        "a restart": first(events, "env_restart"),
        "a timeout": first(events, "env_fault", kind="timeout"),
        "an evaluation": first(events, "evaluation"),
    }
    for (name, event), moment in zip(happened.items(), drawn, strict=True):
        print(f"{name} shows after {moment - event['time']:.2f} s")
    return events


class SyntheticRun:
    """A real run's lines, repeated: progress each second, a fault in ten, and an evaluation a minute."""

    def __init__(self, events, run_dir):
        self._run_dir, self._second, self._began = run_dir, 0, time.time() - DAY_S
        self._progress = [event for event in events if event["type"] == "progress"][-1] | {"final": False}
        self._faults = first(events, "env_fault"), first(events, "env_restart")
        self._evaluation = first(events, "evaluation")
        me = {"pid": os.getpid(), "process_start": psutil.Process().create_time()}
        run_dir.mkdir()
        self._append([first(events, "run_start") | me | {"time": self._began, "num_envs": SLOTS}])

    def advance(self, seconds):
        self._append(event for _ in range(seconds) for event in self._next_second())

    def write_status(self):
        slots = [
            {"env_index": i, "worker_index": 1, "state": "ok", "step_s": random.random() / 100}
            | {"episodes": self._second, "episode_return": 500 * random.random()}
            for i in range(SLOTS)
        ]
        status = {"time": time.time(), "stage": "training", "env_steps": 1000 * self._second, "slots": slots}
        (self._run_dir / ".status").write_text(json.dumps(status))
        (self._run_dir / ".status").replace(self._run_dir / "status.json")

    def _next_second(self):
        second = self._second = self._second + 1
        now = {"time": self._began + second, "env_steps": 1000 * second}
        episode_return = second / 200 + random.gauss(0, 30)
        progress = {
            "seconds": second,
            "episode_return": episode_return,
            "steps_per_s": random.gauss(1000, 50),
            "learning_s": second * 0.9,
            "metrics": {name: random.random() for name in self._progress["metrics"]},
        }
        yield self._progress | now | progress
        if second % 10 == 0:
            index = random.randrange(SLOTS)
            yield from (event | {"time": now["time"], "env_index": index} for event in self._faults)
        if second % 60 == 0:
            yield self._evaluation | now | {"return_mean": episode_return, "best": False}

    def _append(self, events):
        with (self._run_dir / "events.jsonl").open("a") as log:
            log.writelines(json.dumps(event, separators=(",", ":")) + "\n" for event in events)


def measure_day(events, run_dir):
    run = SyntheticRun(events, run_dir)
    run.advance(DAY_S)
    run.write_status()
    print(f"a day's log, with {SLOTS:,} sub-envs: {(run_dir / 'events.jsonl').stat().st_size / 1e6:.0f} MB")
    began = time.time()
    subprocess.run(
        [sys.executable, "-P", "-m", "asyncrl_tui", run_dir, "--once"], stdout=subprocess.DEVNULL, check=True
    )
    print(f"  --once takes {time.time() - began:.2f} s")
    run.write_status()
    began = time.time()
    with open_monitor(run_dir) as terminal:
        painted, loaded = terminal.when("Training return", "LIVE")
        print(f"  first paint after {painted - began:.2f} s, and all loaded after {loaded - began:.2f} s")
        for key, view in enumerate(VIEWS, 1):
            terminal.press(str(key))
            terminal.idle(1)
            used_s, began = sum(terminal.process.cpu_times()[:2]), time.time()
            for _ in range(FOLLOW_S):
                run.advance(1)
                run.write_status()
                terminal.idle(1)
            share = (sum(terminal.process.cpu_times()[:2]) - used_s) / (time.time() - began)
            print(f"  following in {view}, at 200x50: {share:.1%} of a core")
        print(f"  memory: {terminal.process.memory_info().rss / 1e6:.0f} MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        measure_day(measure_delays(Path(folder, "real")), Path(folder, "day"))
