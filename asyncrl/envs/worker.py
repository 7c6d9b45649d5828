"""What every kind of host does with a request."""

import asyncio
import inspect
import time
from collections.abc import Callable
from typing import Any

from gymnasium.vector import VectorEnv
from msgspec.structs import asdict

from asyncrl.envs.agents import AgentsInstance, describe_agents, is_multi_agent
from asyncrl.envs.board import IN_CLOSE, IN_CREATE, IN_STEP, PHASES, SharedMemory
from asyncrl.envs.checks import BadData
from asyncrl.envs.errands import unwrap, wrap
from asyncrl.envs.instance import NOTHING_TO_DO, FinalInfos, Instance
from asyncrl.envs.messages import (
    Ask,
    Close,
    Create,
    Created,
    Done,
    Failed,
    Misplaced,
    Parcel,
    Refused,
    Report,
    Tick,
)
from asyncrl.envs.protocol import is_async_env
from asyncrl.envs.spaces import EnvSpec, describe
from asyncrl.envs.tracebacks import describe_error, sendable
from asyncrl.envs.vector import VectorInstance
from asyncrl.errors import ConfigError

Build = Callable[[dict[str, Any]], Any]
"""Builds one env, given the attributes of its `EnvContext`."""


class Interrupted(BaseException):
    """Raised inside an env call to make its host close down. It is not a fault."""


class Worker:
    """Builds, steps and closes instances, and reports whatever they raise instead of raising it.

    Its methods are coroutines, but they never suspend unless `awaits` is set, for async envs.
    """

    def __init__(self, build: Build, memory: SharedMemory, report: Callable[[Report], None], *, awaits: bool):
        self._build, self._memory, self._report, self._awaits = build, memory, report, awaits
        self._envs: dict[int, Any] = {}
        self._instances: dict[int, Instance] = {}
        self._final_infos: FinalInfos = {}

    async def handle(self, request: Create | Tick | Ask | Close) -> None:
        done = Done()
        match request:
            case Tick(timed=False):
                await self._tick()
            case Tick():
                wall, cpu = time.perf_counter(), time.process_time()
                await self._tick()
                done = Done(time.perf_counter() - wall, time.process_time() - cpu)
            case Create():
                await self._create(request)
            case Ask():
                done.answer, done.error = await self._answer(request)
            case Close(index):
                await self._close(index)
        if self._final_infos:
            done.final_infos = self._final_infos.copy()
            self._final_infos.clear()
        self._report(done)

    async def close_all(self) -> None:
        for index in list(self._envs):
            await self._close(index)

    async def _tick(self) -> None:
        for index, instance in self._instances.items():
            try:
                result = instance.call()
                if result is not NOTHING_TO_DO:
                    instance.record(await result if self._awaits else result)
            except BaseException as error:
                self._report_fault(index, error)

    async def _create(self, request: Create) -> None:
        index = request.index
        self._begin(index, IN_CREATE)
        try:
            env = self._build(asdict(request.identity))
            if inspect.iscoroutine(env):
                if not self._awaits:
                    env.close()
                    return self._report(Misplaced(index, is_async=True))
                env = await env
            self._envs[index] = env
            if is_async_env(env) != self._awaits:
                return self._report(Misplaced(index, is_async_env(env)))
            spec = _describe(env)
            if request.expected and (difference := request.expected.difference(spec)):
                raise ConfigError(f"all sub-envs must have the same spaces and size: {difference}")
            for errand in request.setup:
                await self._run_errand(errand, env)
            kind = (
                VectorInstance
                if isinstance(env, VectorEnv)
                else Instance
                if spec.agents is None
                else AgentsInstance
            )
            self._instances[index] = kind(
                env, spec, self._memory, index, request.identity.seed, self._final_infos
            )
            self._report(Created(index, None if request.expected else spec))
        except ConfigError as error:
            self._report(Refused(index, sendable(str(error))))
        except BaseException as error:
            self._report_fault(index, error)

    async def _answer(self, request: Ask) -> tuple[Parcel | None, str | None]:
        if request.index not in self._instances:
            return None, None
        self._begin(request.index, IN_STEP)
        try:
            result = await self._run_errand(request.errand, self._envs[request.index])
            return wrap(result, remote=isinstance(request.errand, bytes)), None
        except Exception as error:
            return None, describe_error(error)[1]

    async def _run_errand(self, errand: Parcel, env: Any) -> Any:
        result = unwrap(errand)(env)
        return await result if self._awaits and inspect.isawaitable(result) else result

    async def _close(self, index: int) -> None:
        if instance := self._instances.pop(index, None):
            vars(instance).clear()  # a traceback may keep it alive, but not with it the shared memory
        env = self._envs.pop(index, None)
        if hasattr(env, "close"):
            self._begin(index, IN_CLOSE)
            try:
                if inspect.iscoroutine(closing := env.close()):
                    if self._awaits:
                        await closing
                    else:  # an async env that was built here by mistake
                        closing.close()
            except BaseException as error:
                self._report_fault(index, error)

    def _begin(self, index: int, phase: int) -> None:
        heartbeat = self._memory.heartbeat
        heartbeat.phases[index], heartbeat.since[index] = phase, time.monotonic()

    def _report_fault(self, index: int, error: BaseException) -> None:
        if _ends_the_host(error):
            raise error
        phase = PHASES[self._memory.heartbeat.phases[index]]
        if isinstance(error, BadData):
            self._report(Failed(index, "bad_data", phase, sendable(str(error))))
        else:
            self._report(Failed(index, "exception", phase, *describe_error(error)))


def _ends_the_host(error: BaseException) -> bool:
    if isinstance(error, asyncio.CancelledError):  # the env's own, unless somebody is cancelling this task
        try:
            task = asyncio.current_task()
        except RuntimeError:
            return False
        return task is not None and task.cancelling() > 0
    return isinstance(error, Interrupted | KeyboardInterrupt | GeneratorExit)


def _describe(env: Any) -> EnvSpec:
    if isinstance(env, VectorEnv):
        return describe(env.single_observation_space, env.single_action_space, int(env.num_envs))
    for name in ("reset", "step", "observation_space", "action_space"):
        if not hasattr(env, name):
            raise ConfigError(
                f"the env is a {type(env).__name__}, which has no {name}: return a gymnasium env"
            )
    return describe_agents(env) if is_multi_agent(env) else describe(env.observation_space, env.action_space)
