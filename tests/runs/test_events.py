import json
from pathlib import Path

import msgspec
import pytest
from tensorboardX.proto.event_pb2 import Event as Record

import asyncrl
from asyncrl.events import EnvFault, RunWarning
from asyncrl.runs.event_bus import EventBus, EventCoalescer
from asyncrl.runs.folder import RunFolder
from tests import toys
from tests.conftest import logged, small


def fault(slot, message="boom"):
    who = {"worker_index": 1, "vector_index": slot, "env_index": slot, "in_evaluation": False}
    return EnvFault(**who, kind="exception", phase="step", message=message, traceback="")


def test_the_run_folder():
    summary = asyncrl.run(small(toys.Ledger, tensorboard=True, evaluation={"interval_steps": None}))
    assert json.loads(Path("run/summary.json").read_text()) == msgspec.to_builtins(summary)
    assert (summary.stop_reason, summary.episode_return, summary.eval_return) == ("env_steps", 3, 3)
    resolved = asyncrl.load_config("run/config.toml")
    assert resolved.env == "tests.toys:Ledger"
    assert (resolved.model.hidden, resolved.algorithm.minibatch_size) == ((64, 64), 64)
    events, progress = logged(), logged("progress")
    assert (events[0]["type"], events[-1]["type"]) == ("run_start", "run_end")
    assert [event["time"] for event in events] == sorted(event["time"] for event in events)
    assert (progress[0]["updates"], progress[-1]["env_steps"]) == (1, 256)
    assert progress[-1]["metrics"]["info/is_success"] == 1

    data, scalars = next(Path("run/tensorboard").iterdir()).read_bytes(), {}
    while data:  # a length, its checksum, a record, and its checksum
        end = 12 + int.from_bytes(data[:8], "little")
        record, data = Record.FromString(data[12:end]), data[end + 4 :]
        scalars |= {value.tag: (record.step, value.simple_value) for value in record.summary.value}
    assert scalars["train/episode_return"] == scalars["evaluation/return_mean"] == (256, 3)


def test_the_users_own_config_is_not_overwritten():
    Path("config.toml").write_text("# my notes")
    asyncrl.run(small(toys.Constant, run_dir=".", runners={"env_mode": "inline"}))
    assert Path("config.toml").read_text() == "# my notes"
    assert asyncrl.load_config("resolved.toml").env == "tests.toys:Constant"


def test_repeats_of_one_fault_share_a_line():
    coalescer = EventCoalescer()
    for event in (fault(0), fault(1), fault(0), fault(0, "other")):
        coalescer.add(event)
    assert [(event.env_index, event.count) for event in coalescer.release()] == [(0, 2), (1, 1), (0, 1)]
    assert not coalescer.release()


def test_a_flood_from_many_slots_takes_few_lines_and_loses_no_count():
    coalescer, lines = EventCoalescer(), []
    for _ in range(20):
        for slot in range(500):
            coalescer.add(fault(slot))
        lines += coalescer.release()
    assert len(lines) < 300
    assert sum((line.counts_by_env or {line.env_index: line.count}).get(7, 0) for line in lines) == 20


@pytest.mark.anyio
async def test_a_stalled_subscriber_is_told_what_it_missed():
    bus = EventBus()
    for number in range(5000):
        bus.emit(RunWarning(message=str(number)))
    bus.close()
    [(missed, *kept)] = [batch async for batch in bus.batches()]
    assert (missed.type, missed.count + len(kept), kept[-1].message) == ("missed", 5000, "4999")


@pytest.mark.anyio
async def test_the_bus_publishes_held_faults_by_itself():
    bus = EventBus()
    bus.emit(fault(0))
    bus.emit(fault(0))
    assert [event.count for event in await anext(bus.batches())] == [2]


def test_a_torn_line_does_not_spoil_the_next(tmp_path):
    (tmp_path / "events.jsonl").write_text('{"type": "prog')
    RunFolder(tmp_path, is_new=False).append_events([RunWarning(message="whole")])
    assert [event["message"] for event in logged(run_dir=tmp_path)] == ["whole"]
