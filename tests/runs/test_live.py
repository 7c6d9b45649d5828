from pathlib import Path

import msgspec
import pytest

import asyncrl
from asyncrl.live import Status, send_command
from tests import toys
from tests.conftest import FOREVER, logged, next_event, small, until

pytestmark = pytest.mark.anyio


def status():
    path = Path("run/status.json")
    if not path.exists():
        return Status(stage="starting", env_steps=0, slots=[])
    return msgspec.json.decode(path.read_bytes(), type=Status)


async def test_a_stuck_env_shows_before_its_deadline_and_commands_work():
    faults = [{"kind": "stall", "at_call": 30, "slots": [3]}, {"at_call": 5, "slots": [0], "lives": 1}]
    config = small(toys.faulty, env_config={"faults": faults}, runners={"envs_per_host": 2}, stop=FOREVER)
    Path("run/.control").mkdir(parents=True)
    send_command(Path("run"), "stop")  # left for an earlier launch
    async with asyncrl.open_trainer(config) as trainer:
        await until(lambda: [slot.state for slot in status().slots] == ["ok", "ok", "blocked", "stuck"])
        first, *_, stuck = status().slots
        assert (stuck.phase, stuck.deadline_s, stuck.busy_s > 1) == ("step", 60, True)
        assert (first.restarts, first.episode_return, "injected" in first.last_error) == (1, 3, True)
        assert Path("run/.control").stat().st_mode & 0o777 == 0o700

        send_command(Path("run"), "pause")
        send_command(Path("run"), "checkpoint")
        await until(lambda: status().stage == "paused" and len(logged("checkpoint")) == 2)
        send_command(Path("run"), "resume")
        await until(lambda: status().stage == "training")
        await next_event(trainer, "progress", lambda event: event.system and event.system.memory_mb > 0)
        send_command(Path("run"), "stop")
        assert (await trainer.wait()).stop_reason == "stopped"
    with pytest.raises(FileNotFoundError):
        send_command(Path("run"), "pause")
