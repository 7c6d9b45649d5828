"""`asyncrl eval`."""

import argparse
import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import anyio
import numpy as np
from msgspec.structs import replace

from asyncrl.cli.console import ConsoleView, warn
from asyncrl.compute.devices import check_device
from asyncrl.config import PPO, Config, load_config
from asyncrl.config.section import merge
from asyncrl.config.serialization import is_description, plain
from asyncrl.envs.calls import render
from asyncrl.envs.hosts.launcher import open_launcher
from asyncrl.envs.pool import EnvPool
from asyncrl.errors import ConfigError
from asyncrl.evaluation.round import EvaluationObservers, OnTick
from asyncrl.events import EvaluationResult
from asyncrl.runs.checkpoints.conversion import policies_from
from asyncrl.runs.checkpoints.files import find_checkpoint
from asyncrl.runs.folder import config_path
from asyncrl.runs.standalone import evaluate_once
from asyncrl.runs.writers import Recordings


def evaluate(options: argparse.Namespace, overrides: dict[str, Any]) -> int:
    stored = find_checkpoint(options.run_dir, best=options.best, warn=warn)
    config = _config(options, overrides)
    policies = policies_from(stored, config, allow_imports=True)
    env = config.for_evaluation().env

    async def play() -> EvaluationResult:
        async with open_launcher(config.for_evaluation()) as launcher:
            with (
                _open_video(options.video) as on_tick,
                Recordings(options.record or Path(), env) as recordings,
            ):
                observers = EvaluationObservers(on_tick, recordings.write if options.record else None)
                return await evaluate_once(config, launcher, policies, stored.env_steps, view.show, observers)

    view = ConsoleView(config.stop)
    result = anyio.run(play, backend_options={"use_uvloop": True})
    view.show_evaluation(result, in_full=True)
    if result.problem:
        warn(result.problem)
    return 0 if result.status == "complete" else 1


def _config(options: argparse.Namespace, overrides: dict[str, Any]) -> Config:
    """The run's own config, fitted to the options, with the flags over it."""
    evaluation: dict[str, Any] = {}
    if options.render or options.video:
        if options.render and not importlib.util.find_spec("pygame"):
            warn("gymnasium's own envs need pygame to draw: pip install pygame-ce")
        render_mode = "human" if options.render else "rgb_array"
        # Watching takes as long as the episodes do.
        env_config = {"render_mode": render_mode}
        evaluation = {"num_envs": 1, "duration": 1, "timeout_s": 3600, "env_config": env_config}
    if options.episodes is not None:
        evaluation |= {"duration": options.episodes, "duration_unit": "episodes"}
    folder = options.run_dir.parent.parent if options.run_dir.is_file() else options.run_dir
    # These are for training, and may be Python objects that the folder cannot name.
    unused = {"algorithm": PPO(), "callbacks": (), "runners": {"runner_class": None}}
    config = load_config(config_path(folder), **merge({**unused, "evaluation": evaluation}, overrides))
    if "device" not in overrides:
        try:
            check_device(config.device)
        except ConfigError:  # it was trained on another machine
            config = replace(config, device="auto")
    used = config.for_evaluation()
    for key in ("env", "env_config"):
        if is_description(getattr(used, key)):
            raise ConfigError(
                f"the run's {key} was a Python object, which its folder cannot name: "
                f"give --{key.replace('_', '-')}, or use asyncrl.evaluate(config, policy)"
            )
    parts = [*plain(config.model).values(), *plain(config.connectors).values()]
    if is_description([*parts, config.multi_agent.policy_mapping]):
        raise ConfigError("the run's policy has Python objects in it: use asyncrl.evaluate(config, policy)")
    return config


@contextmanager
def _open_video(path: Path | None) -> Iterator[OnTick | None]:
    if path is None:
        yield None
        return
    if not all(map(importlib.util.find_spec, ("imageio", "imageio_ffmpeg"))):
        raise ConfigError("--video needs the video extra: pip install imageio imageio-ffmpeg pygame-ce")
    if path.suffix.lower() not in (".mp4", ".gif") or not path.parent.is_dir():
        raise ConfigError(f"--video {path}: expected an .mp4 or .gif file, in a folder that exists")
    import imageio.v2 as imageio

    writers: list[Any] = []

    async def add_frame(pool: EnvPool) -> None:
        for frame, fps in await pool.call_envs(render):
            if not isinstance(frame, np.ndarray):
                raise ConfigError("--video needs an env whose render() returns an image")
            if not writers:
                is_gif = path.suffix.lower() == ".gif"
                options = {"duration": 1000 / fps} if is_gif else {"fps": fps, "macro_block_size": 2}
                writers.append(imageio.get_writer(path, **options))
            writers[0].append_data(frame)

    try:
        yield add_frame
    finally:
        for writer in writers:
            writer.close()
