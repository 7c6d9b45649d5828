"""One measurement of one library, in a process of its own. It prints the figure as its last line."""

import importlib
import math
import subprocess
import sys
import time
from pathlib import Path
from statistics import fmean

WARM_UP_S = 2.0
WARMUP_STEPS = 128
STEPS_PER_CALL = 64
"""The gradient steps that a peer takes between rounds of acting. SBX is fastest with many."""
TASKS = {
    "cartpole": ("CartPole-v1", "ppo", 475),
    "cheetah": ("HalfCheetah-v5", "ppo", 3000),
    "pendulum": ("Pendulum-v1", "sac", -200),
}
MOST_STEPS = 500_000


def measure(function, *args):
    """Run one of the functions below in a fresh interpreter, and return its figure."""
    command = [sys.executable, str(Path(__file__).resolve()), function.__name__, *map(str, args)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        sys.exit(result.stderr)
    return float(result.stdout.split()[-1])


def asyncrl_config(name, run_dir, flags=()):
    from workloads import WORKLOADS

    import asyncrl
    from asyncrl.cli.flags import overrides_from
    from asyncrl.config.section import merge

    workload = WORKLOADS[name]
    on_policy = {
        "batch_steps": workload.batch_steps,
        "minibatch_size": workload.minibatch_size,
        "epochs": workload.epochs,
    }
    replay = {
        "batch_size": workload.minibatch_size,
        "updates_per_step": workload.updates_per_step,
        "n_step": 1,
    }
    algorithm = on_policy if workload.algorithm == "ppo" else replay | {"warmup_steps": WARMUP_STEPS}
    if workload.algorithm == "sac":
        algorithm["atoms"] = 1
    settings = {
        "env": workload.env,
        "env_config": workload.env_config,
        "run_dir": run_dir,
        "algorithm": {"name": workload.algorithm, **algorithm},
        "model": {"hidden": workload.hidden, "normalization": "none"},
        "runners": {"num_envs": workload.num_envs},
        "evaluation": {"interval_steps": None if name == "evaluated" else 0},
        "stop": {"seconds": 3600},
    }
    return asyncrl.Config(**merge(settings, overrides_from(flags)))


async def until_compiled(events):
    async for event in events:
        if event.type == "warning" and "eagerly" in event.message:
            sys.exit(event.message)
        if event.type == "run_start" and event.device != "cpu":
            return
        if event.type == "note" and "compiled" in event.message:
            return


def asyncrl_speed(name, seconds, *flags):
    """Once its steps are compiled."""
    import tempfile

    import uvloop

    import asyncrl

    async def train(run_dir):
        config = asyncrl_config(name, run_dir, ["--algorithm.compile=true"] * (name != "pong") + [*flags])
        window = Window(float(seconds))
        async with asyncrl.open_trainer(config) as trainer:
            updates, events = 0, trainer.events()
            if config.algorithm.compile is True:
                await until_compiled(events)
            async for event in events:
                # Only just after an update, so that a slow learner's head start of one batch cancels out.
                if event.type == "progress" and event.updates > updates:
                    updates = event.updates
                    if window.note(event.seconds, event.env_steps):
                        return window.speed
        raise AssertionError("the run ended early")

    with tempfile.TemporaryDirectory() as run_dir:
        return uvloop.run(train(run_dir))


def peer_speed(name, seconds, library, threads):
    """Of `stable_baselines3` or `sbx`, which has the same interface and chooses its own threads."""
    import torch
    from stable_baselines3.common.env_util import make_atari_env, make_vec_env
    from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack
    from workloads import WORKLOADS

    torch.set_num_threads(int(threads))
    peer, workload, atari = importlib.import_module(library), WORKLOADS[name], name == "pong"
    if atari:
        games = make_atari_env(
            f"ale_py:{workload.env}",
            workload.num_envs,
            env_kwargs=workload.env_config | {"frameskip": 1},
            vec_env_cls=SubprocVecEnv if torch.cuda.is_available() else None,
        )
        envs = VecFrameStack(games, 4)
    else:
        envs = make_vec_env(workload.env, workload.num_envs)
    if workload.algorithm == "ppo":
        steps = workload.batch_steps
        model = peer.PPO(
            "CnnPolicy" if atari else "MlpPolicy",
            envs,
            n_steps=workload.batch_steps // workload.num_envs,
            batch_size=workload.minibatch_size,
            n_epochs=workload.epochs,
            device="auto" if atari else "cpu",
        )
    else:
        steps = round(STEPS_PER_CALL / workload.updates_per_step)
        model = getattr(peer, workload.algorithm.upper())(
            "MlpPolicy",
            envs,
            batch_size=workload.minibatch_size,
            learning_starts=WARMUP_STEPS,
            train_freq=steps // workload.num_envs,
            gradient_steps=STEPS_PER_CALL,
            policy_kwargs={"net_arch": list(workload.hidden)},
        )
    model.learn(max(4 * steps, 2 * WARMUP_STEPS))  # in which SBX compiles
    window, began = Window(float(seconds)), time.monotonic()
    while True:
        model.learn(2 * steps, reset_num_timesteps=False)
        if window.note(time.monotonic() - began, model.num_timesteps):
            return window.speed


def asyncrl_solved(task, seed):
    """The Unix time at which the task is solved and the run is over, with every setting at its default."""
    import tempfile

    import asyncrl

    env, algorithm, target = TASKS[task]
    with tempfile.TemporaryDirectory() as run_dir:
        stop = asyncrl.Stop(episode_return=target)
        asyncrl.run(asyncrl.Config(env=env, algorithm=algorithm, seed=int(seed), run_dir=run_dir, stop=stop))
        return time.time()


def asyncrl_compiled(task):
    """Put the task's step in the cache, and return the seconds that this took."""
    import tempfile

    import uvloop

    import asyncrl

    async def train(run_dir):
        env, name, _ = TASKS[task]
        algorithm, began = {"name": name, "compile": True}, time.monotonic()
        config = asyncrl.Config(env=env, algorithm=algorithm, run_dir=run_dir, stop={"seconds": 3600})
        async with asyncrl.open_trainer(config) as trainer:
            await until_compiled(trainer.events())
            return time.monotonic() - began

    with tempfile.TemporaryDirectory() as run_dir:
        return uvloop.run(train(run_dir))


def asyncrl_first_update():
    return at_progress(1, lambda event: event.time)


def asyncrl_memory():
    import psutil

    def megabytes(_):
        trainer = psutil.Process()
        return (
            sum(process.memory_full_info().pss for process in (trainer, *trainer.children(recursive=True)))
            / 1e6
        )

    return at_progress(10, megabytes)


def at_progress(number, read):
    """What `read` makes of this progress event of the cartpole workload."""
    import tempfile

    import uvloop

    import asyncrl

    async def train(run_dir):
        async with asyncrl.open_trainer(asyncrl_config("cartpole", run_dir)) as trainer:
            seen = 0
            async for event in trainer.events():
                seen += event.type == "progress"
                if seen == number:
                    return read(event)
        raise AssertionError("the run ended early")

    with tempfile.TemporaryDirectory() as run_dir:
        return uvloop.run(train(run_dir))


def asyncrl_evaluated(seed, score):
    """The steps until a CartPole that often raises evaluates at `score`, with the faults off."""
    import tempfile

    import asyncrl

    with tempfile.TemporaryDirectory() as run_dir:
        config = asyncrl.Config(
            env="FlakyCartPole-v1",
            env_config={"step_probability": 0.0025, "reset_probability": 0.01},
            seed=int(seed),
            run_dir=run_dir,
            evaluation={"env_config": {"step_probability": 0, "reset_probability": 0}},
            stop={"eval_return": float(score)},
        )
        return asyncrl.run(config).env_steps


def peer_solved(task, seed, library):
    """With RL Zoo's tuned settings. Those for HalfCheetah are slow, so there it gets our defaults."""
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    peer, (env, _, target) = importlib.import_module(library), TASKS[task]
    usual = {"seed": int(seed), "device": "cpu"}
    if task == "pendulum":
        model = peer.SAC("MlpPolicy", env, learning_rate=1e-3, **usual)
    elif task == "cheetah":
        ours = {"n_steps": 128, "batch_size": 256, "n_epochs": 10, "learning_rate": 1e-3}
        ours["policy_kwargs"] = {"log_std_init": math.log(0.5)}
        model = peer.PPO("MlpPolicy", VecNormalize(make_vec_env(env, 16)), **ours, **usual)
    else:
        tuned = {"n_steps": 32, "batch_size": 256, "n_epochs": 20, "gamma": 0.98, "gae_lambda": 0.8}
        falling = {"learning_rate": lambda left: 1e-3 * left, "clip_range": lambda left: 0.2 * left}
        model = peer.PPO("MlpPolicy", make_vec_env(env, 8), **tuned, **falling, **usual)

    def unsolved(*_):
        recent = list(model.ep_info_buffer)[-20:]
        return len(recent) < 20 or fmean(episode["r"] for episode in recent) < target

    model.learn(MOST_STEPS if task == "cheetah" else 100_000, callback=unsolved)
    return math.inf if unsolved() else time.time()


class Window:
    """Steps a second over at least `seconds`, after a warm-up."""

    def __init__(self, seconds):
        self.seconds, self.first, self.start, self.speed = seconds, math.inf, None, None

    def note(self, seconds, steps):
        """Return whether the measurement is complete."""
        if self.start is None:
            self.first = min(self.first, seconds)
            self.start = (seconds, steps) if seconds - self.first >= WARM_UP_S - 0.1 else None
        elif seconds - self.start[0] >= self.seconds - 0.1:
            self.speed = (steps - self.start[1]) / (seconds - self.start[0])
        return self.speed is not None


if __name__ == "__main__":
    print(globals()[sys.argv[1]](*sys.argv[2:]))
