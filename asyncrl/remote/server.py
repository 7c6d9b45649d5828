"""The runner's side: the usual training runner, with its channels joined to a link."""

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
from asyncrl.actors.memory_trim import trim_heap_regularly
from asyncrl.actors.supervisor import unwrapped_errors
from asyncrl.callbacks import Hooks
from asyncrl.compute.devices import single_threaded
from asyncrl.envs.calls import EnvCall
from asyncrl.envs.hosts.launcher import Launcher
from asyncrl.envs.hosts.pickling import unpack
from asyncrl.episodes.episode import End, EpisodeResult
from asyncrl.errors import AsyncRLError, ConfigError, RunnerLost
from asyncrl.events import Event
from asyncrl.remote.messages import Instructions, Link, Report, Start
from asyncrl.runners.channels import RunnerChannels, RunnerHandle
from asyncrl.runners.collector import EncodedRollout
from asyncrl.runners.factory import run_training_runner
from asyncrl.runners.rate_limiter import RateLimiter

_REPORT_S = 0.1
_SLOTS_S = 0.4
_WAITING_BYTES = 16 << 20


async def serve(link: Link) -> None:
    """Returns, with every env closed, once the runner fails or is told to stop, or the trainer is gone."""
    with suppress(RunnerLost):
        message = await link.receive()
        try:
            server = RunnerServer(link, pickle.loads(message))
        except Exception as error:
            problem = ConfigError(f"a runner outside the trainer's process cannot load the config: {error}")
            await link.send(pickle.dumps(Report(error=problem)))
        else:
            await server.run()


class RunnerServer:
    def __init__(self, link: Link, start: Start) -> None:
        self._link = link
        self._start = start
        self._sending = asyncio.Lock()
        self._report = Report()
        self._slots_due = 0.0
        self._sent = 0
        self._restarts: list[int] = []
        self._pool: RunnerHandle | None = None
        queue: Channel[EncodedRollout] = Channel(steps=float("inf"), size=_WAITING_BYTES)
        hooks = Hooks(start.config.callbacks)
        self._channels = RunnerChannels(
            Latest(), RateLimiter(), queue, Gate(), self, hooks, self._emit, self._join, Stopwatch()
        )

    async def run(self) -> None:
        try:
            with unwrapped_errors():
                await self._work()
        except Exception as error:
            is_ours = isinstance(error, AsyncRLError) or type(error) is OSError
            self._report.error = error if is_ours else RuntimeError("".join(format_exception(error)).rstrip())
        await self._send()

    def finished(self, slot: int, result: EpisodeResult) -> None:
        self._report.episodes.append((result, None))

    def interrupted(self, slot: int, result: EpisodeResult, end: End) -> None:
        self._report.episodes.append((result, end))

    async def _work(self) -> None:
        start = self._start
        with chdir(Path.cwd()):  # importing the env may change it
            factory = unpack(start.env_factory)
        launcher = Launcher(factory, start.config.runners.env_mode)
        with single_threaded(), tempfile.TemporaryDirectory(prefix="asyncrl-") as temporary:
            has_run_folder = Path(start.logs).parent.is_dir()  # it may not, on another machine
            logs = Path(start.logs if has_run_folder else temporary)
            async with launcher.running(logs), anyio.create_task_group() as group:
                group.start_soon(self._receive_instructions, group)
                group.start_soon(self._send_rollouts)
                group.start_soon(self._report_regularly)
                group.start_soon(trim_heap_regularly)
                await run_training_runner(start.config, launcher, start.identities, self._channels)

    async def _receive_instructions(self, group: TaskGroup) -> None:
        channels = self._channels
        while not (instructions := pickle.loads(await self._link.receive())).stop:
            assert isinstance(instructions, Instructions)
            if (policies := instructions.policies) is not None:
                current = channels.policies.value
                unchanged = {key: current.weights[key] for key in instructions.unchanged} if current else {}
                channels.policies.publish(replace(policies, weights=unchanged | policies.weights))
            if instructions.grants and not channels.rate_limiter.has_started:
                channels.rate_limiter.start(instructions.grant_steps, max_lag=-1, total_batches=None)
            for _ in range(instructions.grants):  # each allows one more batch of `grant_steps`
                channels.rate_limiter.advance()
            if instructions.gate_closed:
                channels.gate.hold("trainer")
            else:
                channels.gate.release("trainer")
            if instructions.setup is not None:
                self._start.identities.setup = instructions.setup
            for call_id, call in instructions.calls.items():
                group.start_soon(self._run_call, call_id, call)
        group.cancel_scope.cancel()

    async def _run_call(self, call_id: int, call: EnvCall) -> None:
        try:
            result: list[object] | Exception = await self._pool.call_envs(call) if self._pool else []
        except AsyncRLError as error:
            result = error
        self._report.call_results[call_id] = result
        await self._send()

    async def _send_rollouts(self) -> None:
        while True:
            await self._send(await self._channels.queue.receive())

    async def _report_regularly(self) -> None:
        while True:
            await self._send()
            await anyio.sleep(_REPORT_S)

    async def _send(self, rollout: EncodedRollout | None = None) -> None:
        async with self._sending:
            report, self._report = self._report, Report()
            channels, pool = self._channels, self._pool
            self._sent += rollout.env_steps if rollout else 0
            in_whole_grants = self._sent - self._sent % channels.rate_limiter.batch_steps
            report.rollout = rollout
            report.steps_held = max(0, channels.rate_limiter.env_steps - in_whole_grants)
            report.acting_s = channels.busy.seconds
            report.logged = channels.hooks.logged
            restarts = [env.restarts for env in self._start.identities.members]
            if restarts != self._restarts:
                report.restarts = self._restarts = restarts
            if pool is not None:
                report.healthy = pool.healthy
                report.is_idle = channels.gate.closed and pool.is_idle
                if time.monotonic() >= self._slots_due:
                    report.slots = pool.slots()
                    self._slots_due = time.monotonic() + _SLOTS_S
            with anyio.CancelScope(shield=True):  # half a message would corrupt the last report
                await self._link.send(cloudpickle.dumps(report))

    def _emit(self, event: Event) -> None:
        self._report.events.append(event)

    @contextmanager
    def _join(self, pool: RunnerHandle) -> Iterator[None]:
        self._pool = pool
        self._report.spec, self._report.traits = pool.spec, pool.traits
        try:
            yield
        finally:
            self._pool = None
