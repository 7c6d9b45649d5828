"""The runner's side: the usual `work`, with its ports joined to a link."""

import asyncio
import pickle
import tempfile
import time
from collections.abc import Iterator
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from traceback import format_exception

import anyio
import cloudpickle
from anyio.abc import TaskGroup
from msgspec.structs import replace

from asyncrl.actors.channel import Channel, Gate, Latest, Stopwatch
from asyncrl.actors.heap import trim_heap_regularly
from asyncrl.actors.supervisor import unwrapped_errors
from asyncrl.callbacks import Hooks
from asyncrl.compute.devices import choose_device, single_threaded
from asyncrl.envs.calls import EnvCall
from asyncrl.envs.hosts.launcher import Launcher
from asyncrl.envs.hosts.pickling import unpack
from asyncrl.episodes.episode import End
from asyncrl.episodes.results import EpisodeResult
from asyncrl.errors import AsyncRLError, ConfigError, RunnerLost
from asyncrl.events import Event
from asyncrl.remote.messages import Link, Orders, Report, Start
from asyncrl.runners.collector import EncodedRollout
from asyncrl.runners.rate_limiter import RateLimiter
from asyncrl.runners.runner import RunnerChannels, RunnerHandle, work

_REPORT_S = 0.1
_SLOTS_S = 0.4
_WAITING_BYTES = 16 << 20


async def serve(link: Link) -> None:
    """Returns, with every env closed, once the runner fails or is told to stop, or the trainer is gone."""
    with suppress(RunnerLost):
        message = await link.receive()
        try:
            outpost = RunnerServer(link, pickle.loads(message))
        except Exception as error:
            problem = ConfigError(f"a runner outside the trainer's process cannot load the config: {error}")
            await link.send(pickle.dumps(Report(error=problem)))
        else:
            await outpost.run()


class RunnerServer:
    def __init__(self, link: Link, start: Start) -> None:
        self._link, self._start, self._sending = link, start, asyncio.Lock()
        self._report, self._slots_due = Report(), 0.0
        self._station: RunnerHandle | None = None
        rate_limiter = RateLimiter()
        queue: Channel[EncodedRollout] = Channel(steps=float("inf"), size=_WAITING_BYTES)
        hooks = Hooks(start.config.callbacks)
        self._channels = RunnerChannels(
            Latest(), rate_limiter, queue, Gate(), self, hooks, self._emit, self._join, Stopwatch()
        )
        self._sent, self._restarts = 0, list[int]()

    async def run(self) -> None:
        try:
            with unwrapped_errors():
                await self._work()
        except Exception as error:
            is_ours = isinstance(error, AsyncRLError) or type(error) is OSError
            self._report.error = error if is_ours else RuntimeError("".join(format_exception(error)).rstrip())
        await self._send()

    def finished(self, slot: int, score: EpisodeResult) -> None:
        self._report.episodes.append((score, None))

    def interrupted(self, slot: int, score: EpisodeResult, end: End) -> None:
        self._report.episodes.append((score, end))

    async def _work(self) -> None:
        start = self._start
        with chdir(Path.cwd()):  # importing the env may change it
            source = unpack(start.env)
        launcher = Launcher(source, start.config.runners.env_mode)
        with single_threaded(), tempfile.TemporaryDirectory(prefix="asyncrl-") as elsewhere:
            logs = Path(
                start.logs if Path(start.logs).parent.is_dir() else elsewhere
            )  # as on another machine
            async with launcher.running(logs), anyio.create_task_group() as group:
                group.start_soon(self._obey, group)
                group.start_soon(self._deliver)
                group.start_soon(self._report_regularly)
                group.start_soon(trim_heap_regularly)
                await work(start.config, launcher, choose_device(start.device), start.roster, self._channels)

    async def _obey(self, group: TaskGroup) -> None:
        channels = self._channels
        while not (orders := pickle.loads(await self._link.receive())).stop:
            assert isinstance(orders, Orders)
            if (policies := orders.policies) is not None:
                kept = {
                    name: channels.policies.value.weights[name]
                    for name in orders.kept
                    if channels.policies.value
                }
                channels.policies.publish(replace(policies, weights=kept | policies.weights))
            if orders.grants and not channels.rate_limiter.has_started:
                channels.rate_limiter.start(orders.grant_steps, max_lag=-1, total_batches=None)
            for _ in range(orders.grants):  # each moves the pacer on by one batch
                channels.rate_limiter.advance()
            (channels.gate.hold if orders.held else channels.gate.release)("trainer")
            if orders.setup is not None:
                self._start.roster.setup = orders.setup
            for number, errand in orders.errands.items():
                group.start_soon(self._answer, number, errand)
        group.cancel_scope.cancel()

    async def _answer(self, number: int, errand: EnvCall) -> None:
        try:
            answer: list[object] | Exception = await self._station.ask(errand) if self._station else []
        except AsyncRLError as error:
            answer = error
        self._report.answers[number] = answer
        await self._send()

    async def _deliver(self) -> None:
        while True:
            await self._send(await self._channels.queue.receive())

    async def _report_regularly(self) -> None:
        while True:
            await self._send()
            await anyio.sleep(_REPORT_S)

    async def _send(self, delivery: EncodedRollout | None = None) -> None:
        async with self._sending:
            report, self._report, channels, station = self._report, Report(), self._channels, self._station
            self._sent += delivery.env_steps if delivery else 0
            in_whole_grants = self._sent - self._sent % channels.rate_limiter.batch_steps
            report.delivery, report.steps_held = (
                delivery,
                max(0, channels.rate_limiter.env_steps - in_whole_grants),
            )
            report.acting_s, report.logged = channels.busy.seconds, channels.hooks.logged
            restarts = [identity.restarts for identity in self._start.roster.identities]
            if restarts != self._restarts:
                report.restarts = self._restarts = restarts
            if station is not None:
                report.healthy, report.at_rest = station.healthy, channels.gate.closed and station.settled
                if time.monotonic() >= self._slots_due:
                    report.slots, self._slots_due = station.slots(), time.monotonic() + _SLOTS_S
            with anyio.CancelScope(shield=True):  # half a message would spoil the last report
                await self._link.send(cloudpickle.dumps(report))

    def _emit(self, event: Event) -> None:
        self._report.events.append(event)

    @contextmanager
    def _join(self, station: RunnerHandle) -> Iterator[None]:
        self._station, self._report.spec, self._report.traits = station, station.spec, station.traits
        try:
            yield
        finally:
            self._station = None
