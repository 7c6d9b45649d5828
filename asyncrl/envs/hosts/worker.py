"""What a host does with a request, whether it is a process or a task."""

import asyncio
import inspect
import os
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any, TypeVar

from gymnasium.vector import VectorEnv
from msgspec.structs import asdict

from asyncrl.envs.adapters import wrappers
from asyncrl.envs.adapters.gym import NOTHING_TO_DO, FinalInfos, GymAdapter, MaskMethodAdapter
from asyncrl.envs.adapters.pettingzoo import PettingZooAdapter, describe_agents, is_aec, is_multi_agent
from asyncrl.envs.adapters.vector import VectorAdapter
from asyncrl.envs.async_env import ResumedWithin, is_async_env
from asyncrl.envs.calls import Payload, unwrap, wrap
from asyncrl.envs.hosts import messages
from asyncrl.envs.hosts.host import OnReport
from asyncrl.envs.hosts.process_state import Generator, ProcessState
from asyncrl.envs.hosts.slow_calls import NOTABLE_S, SlowCallDetector
from asyncrl.envs.shared_memory import IN_CLOSE, IN_CREATE, IN_STEP, PHASES, SharedMemory
from asyncrl.envs.spaces import EnvSpec, describe
from asyncrl.envs.tracebacks import describe_error, sendable
from asyncrl.envs.validation import BadData
from asyncrl.errors import ConfigError
from asyncrl.seeding import Stream, derive_seed

T = TypeVar("T")

_in_use: set[int] = set()
"""The ids of this process's live envs, beneath their wrappers."""


class Interrupted(BaseException):
    """Raised inside an env call to make its host close down. It is not a fault."""


@dataclass
class FirstEnv:
    """An env that has just been built, to be tried beside a second."""

    enter: Callable[[], Any]
    """Goes to the env's folder, and returns it."""
    request: messages.Create
    spec: EnvSpec
    build_s: float


@dataclass
class HostSettings:
    """What differs between a host that is a process and one that is a task."""

    build: Callable[[dict[str, Any]], Any]
    """Builds one env, given the attributes of its `EnvContext`."""
    try_together: "Callable[[HostSettings, FirstEnv, Callable[[], None]], Awaitable[messages.Sharing]]"
    generators: Sequence[Generator]
    owns_process: bool
    awaits: bool


class Worker:
    """Builds, steps and closes instances, and reports whatever they raise instead of raising it.

    Its methods are coroutines, but they never suspend unless `settings.awaits`, which is for async envs.
    """

    def __init__(
        self, settings: HostSettings, memory: SharedMemory, report: OnReport, *, own_generators: bool = False
    ) -> None:
        """Each env of an evaluation has generator states of its own. With `own_generators`, any env has."""
        self.interrupted = False
        """Set this on cancelling a call, so that an env that returns all the same is ignored."""
        self._settings = settings
        self._memory = memory
        self._report = report
        self._own_generators = own_generators
        self._awaits = settings.awaits
        self._folder = Path.cwd()
        self._envs: dict[int, Any] = {}
        self._adapters: dict[int, GymAdapter] = {}
        self._env_ids: dict[int, int] = {}
        self._states: dict[int, ProcessState] = {}
        self._final_infos: FinalInfos = {}
        self._slow_calls = SlowCallDetector()

    async def handle(self, request: messages.Create | messages.Tick | messages.Call | messages.Close) -> None:
        done = messages.Done()
        match request:
            case messages.Tick(timed=False):
                await self._tick(done)
            case messages.Tick():
                wall, cpu = time.perf_counter(), time.process_time()
                await self._tick(done)
                done.wall_s, done.cpu_s = time.perf_counter() - wall, time.process_time() - cpu
            case messages.Create():
                await self._create(request)
            case messages.Call():
                done.result, done.error = await self._call(request)
            case messages.Close(index):
                await self._close(index)
        if self._final_infos:
            done.final_infos = self._final_infos.copy()
            self._final_infos.clear()
        self._report(done)

    async def close_all(self) -> None:
        for index in list(self._envs):
            await self._close(index)

    async def _tick(self, done: messages.Done) -> None:
        is_shared = self._settings.owns_process and len(self._adapters) > 1
        if is_shared:
            self._slow_calls.begin_tick()
        began, states, awaits = monotonic(), self._states, self._awaits
        for index, adapter in self._adapters.items():
            try:
                if index in states:
                    await self._serve_within_state(index, adapter)
                elif (result := adapter.call()) is not NOTHING_TO_DO:
                    adapter.record(self._unless_interrupted(await result) if awaits else result)
            except BaseException as error:
                self._report_fault(index, error)
            ended = monotonic()
            if ended - began > NOTABLE_S and is_shared and self._slow_calls.counts(index, began, ended):
                done.slow_s[index] = ended - began
            began = ended

    async def _serve_within_state(self, index: int, adapter: GymAdapter) -> None:
        if not adapter.has_command:
            return
        state = self._states[index]
        state.next_seed = adapter.seed_for_generators()
        with state:
            result = adapter.call()
        if result is not NOTHING_TO_DO:
            if self._awaits:
                result = self._unless_interrupted(await self._within(index, result))
            adapter.record(result)

    def _unless_interrupted(self, result: T) -> T:
        if self.interrupted:
            raise asyncio.CancelledError
        return result

    async def _create(self, request: messages.Create) -> None:
        index, identity = request.index, request.identity
        self._begin(index, IN_CREATE)
        generators = self._settings.generators if self._own_generators or identity.in_evaluation else ()
        state = ProcessState(self._folder, generators, restores=not self._settings.owns_process)
        self._states[index] = state
        state.next_seed = derive_seed(identity.seed, Stream.GLOBALS)
        try:
            began = monotonic()
            if not await self._within(index, self._build(request)):
                return
            build_s = monotonic() - began
            env, folder = self._envs[index], state.folder
            if folder == self._folder:
                state.folder = None
            if state.folder is None and not generators:
                del self._states[index]
            spec = _describe(env)
            if request.expected and (difference := request.expected.difference(spec)):
                raise ConfigError(f"all sub-envs must have the same spaces and size: {difference}")
            traits = None if request.expected else _traits(env, spec)
            if traits and request.try_together:
                first = FirstEnv(partial(_enter, env, folder or self._folder), request, spec, build_s)
                on_wait = partial(self._begin, index, IN_CREATE)  # the trial has a deadline of its own
                traits.sharing = await self._settings.try_together(self._settings, first, on_wait)
            self._claim(index, env)
            for function in request.setup:
                await self._within(index, self._run_function(function, env))
            self._adapters[index] = _adapter_class(env)(env, spec, self._memory, request, self._final_infos)
            self._slow_calls.forget(index)
            self._report(messages.Created(index, None if request.expected else spec, traits))
        except ConfigError as error:
            self._report(messages.Refused(index, sendable(str(error))))
        except BaseException as error:
            self._report_fault(index, error)

    async def _build(self, request: messages.Create) -> bool:
        """Return whether the env suits this host's mode."""
        env = self._settings.build(asdict(request.identity))
        if inspect.iscoroutine(env):
            if not self._awaits:
                env.close()
                self._report(messages.WrongMode(request.index, is_async=True))
                return False
            env = await env
        self._envs[request.index] = env
        if is_async_env(env) != self._awaits:
            self._report(messages.WrongMode(request.index, is_async_env(env)))
        return is_async_env(env) == self._awaits

    def _claim(self, index: int, env: Any) -> None:
        *_, innermost = wrappers.layers(env)
        env_id = id(innermost if isinstance(env, VectorEnv) else getattr(env, "unwrapped", env))
        if env_id in _in_use:
            del self._envs[index]  # closing it would close the other slot's env
            raise ConfigError(
                f"the factory gave the same {type(innermost).__name__} object twice, so sub-envs would step "
                "each other's episodes: build a new env in each call"
            )
        _in_use.add(env_id)
        self._env_ids[index] = env_id

    def _within(self, index: int, work: Coroutine[Any, Any, T]) -> Awaitable[T]:
        """With the folder and the generator states that the env has of its own, if any."""
        return ResumedWithin(self._states[index], work) if index in self._states else work

    async def _call(self, request: messages.Call) -> tuple[Payload | None, str | None]:
        index = request.index
        if index not in self._adapters:
            return None, None
        self._begin(index, IN_STEP)
        try:
            result = await self._within(index, self._run_function(request.function, self._envs[index]))
            return wrap(result, remote=isinstance(request.function, bytes)), None
        except Exception as error:
            return None, describe_error(error)[1]

    async def _run_function(self, function: Payload, env: Any) -> Any:
        result = unwrap(function)(env)
        return await result if self._awaits and inspect.isawaitable(result) else result

    async def _close(self, index: int) -> None:
        if adapter := self._adapters.pop(index, None):
            vars(adapter).clear()  # a traceback may keep it alive, but not with it the shared memory
        if index in self._env_ids:
            _in_use.remove(self._env_ids.pop(index))
        env = self._envs.pop(index, None)
        if hasattr(env, "close"):
            self._begin(index, IN_CLOSE)
            try:
                await self._within(index, self._close_env(env))
            except BaseException as error:
                self._report_fault(index, error)
        self._states.pop(index, None)

    async def _close_env(self, env: Any) -> None:
        if inspect.iscoroutine(closing := env.close()):
            if self._awaits:
                await closing
            else:  # an async env that was built here by mistake
                closing.close()

    def _begin(self, index: int, phase: int) -> None:
        heartbeat = self._memory.heartbeat
        heartbeat.phases[index], heartbeat.since[index] = phase, monotonic()

    def _report_fault(self, index: int, error: BaseException) -> None:
        if _ends_the_host(error):
            raise error
        phase = PHASES[self._memory.heartbeat.phases[index]]
        if isinstance(error, BadData):
            self._report(messages.Failed(index, "bad_data", phase, sendable(str(error))))
        else:
            self._report(messages.Failed(index, "exception", phase, *describe_error(error)))


def _ends_the_host(error: BaseException) -> bool:
    if isinstance(error, asyncio.CancelledError):  # the env's own, unless somebody is cancelling this task
        try:
            task = asyncio.current_task()
        except RuntimeError:
            return False
        return task is not None and task.cancelling() > 0
    return isinstance(error, Interrupted | KeyboardInterrupt | GeneratorExit)


def _enter(env: Any, folder: Path) -> Any:
    os.chdir(folder)
    return env


def _adapter_class(env: Any) -> type[GymAdapter]:
    if isinstance(env, VectorEnv):
        return VectorAdapter
    if is_multi_agent(env):
        return PettingZooAdapter
    return MaskMethodAdapter if wrappers.mask_method(env) else GymAdapter


def _describe(env: Any) -> EnvSpec:
    if isinstance(env, VectorEnv):
        return describe(env.single_observation_space, wrappers.true_action_space(env), int(env.num_envs))
    for name in ("reset", "step", "observation_space", "action_space"):
        if not hasattr(env, name):
            problem = f"the env is a {type(env).__name__}, which has no {name}"
            raise ConfigError(f"{problem}: return a gymnasium env")
    if is_multi_agent(env):
        return describe_agents(env)
    return describe(env.observation_space, wrappers.true_action_space(env))


def _traits(env: Any, spec: EnvSpec) -> messages.EnvTraits:
    traits = messages.EnvTraits(problem=wrappers.wrapper_problem(env))
    if spec.agents is None:
        declared = wrappers.action_space_of(env)
        traits.declared_actions = describe(declared, declared).action
    elif not is_aec(env):
        traits.agents_at_once = max(1, len(spec.agents))
    return traits
