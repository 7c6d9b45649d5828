import asyncio
import threading

import anyio
import pytest

from asyncrl.actors.channel import Channel
from asyncrl.actors.supervisor import Backoff, supervise
from asyncrl.actors.thread import WorkerThread, check_cancelled
from asyncrl.errors import ConfigError

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("cost", [{"steps": 5, "size": 1}, {"steps": 1, "size": 50}])
async def test_a_channel_that_is_full_in_either_measure_blocks_and_drops_nothing(cost):
    channel, sent = Channel(steps=10, size=100), []

    async def produce():
        for item in range(5):
            await channel.send(item, **cost)
            sent.append(item)

    async with anyio.create_task_group() as group:
        group.start_soon(produce)
        await anyio.wait_all_tasks_blocked()
        assert sent == [0, 1]
        assert channel.statistics().fill == 1
        assert channel.statistics().send_blocked_s > 0
        assert [await channel.receive() for _ in range(5)] == [0, 1, 2, 3, 4]
    assert (channel.statistics().fill, channel.statistics().high_water) == (0, 1)


async def test_an_item_over_the_limit_passes_alone():
    channel = Channel(size=1)
    await channel.send("big", size=100)
    assert await channel.receive() == "big"


async def test_a_cancelled_receiver_loses_no_item():
    channel = Channel(size=10)
    receiver = asyncio.create_task(channel.receive())
    await anyio.wait_all_tasks_blocked()
    await channel.send("item", size=1)
    receiver.cancel()
    await asyncio.wait([receiver])
    assert await channel.receive() == "item"
    assert channel.statistics().receive_blocked_s > 0


def test_backoff_grows_only_without_progress():
    backoff = Backoff()
    assert [backoff.fail(7) for _ in range(4)] == [0, 0.1, 0.2, 0.4]
    assert max(backoff.fail(7) for _ in range(2000)) == 5
    assert backoff.fail(8) == 0


async def test_a_supervisor_restarts_and_then_gives_up():
    restarts = []

    async def fail():
        async with anyio.create_task_group():
            raise kind(len(restarts))

    for kind in (KeyError, ConfigError):  # the second is raised on purpose, and passes through
        with pytest.raises(kind, match="2"):
            await supervise(fail, progress=lambda: 0, on_restart=restarts.append, attempts=3)
    assert len(restarts) == 2


async def test_cancelling_a_thread_call_ends_it_at_its_next_check():
    started = threading.Event()

    def spin():
        while True:
            started.set()
            check_cancelled()

    with WorkerThread("test") as thread:
        task = asyncio.create_task(thread.run(spin))
        await anyio.wait_all_tasks_blocked()
        started.wait()
        task.cancel()
        await asyncio.wait([task])
        assert await thread.run(lambda: check_cancelled() or "free") == "free"
