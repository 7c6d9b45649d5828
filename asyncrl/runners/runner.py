"""The runner, which joins a pool of envs and a collector, and its loop in training."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractContextManager, asynccontextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any, Protocol

import anyio
import numpy as np
import torch

from asyncrl.actors.channel import Channel, Gate, Latest, Stopwatch
from asyncrl.actors.thread import WorkerThread
from asyncrl.callbacks import Hooks
from asyncrl.config import Config, MultiAgent
from asyncrl.config.imports import load
from asyncrl.envs.calls import EnvCall
from asyncrl.envs.env_state import EnvChange
from asyncrl.envs.hosts.launcher import Launcher
from asyncrl.envs.hosts.messages import EnvTraits
from asyncrl.envs.identities import EnvIdentities
from asyncrl.envs.pool import EnvPool, open_pool
from asyncrl.envs.results import Results
from asyncrl.envs.shared_memory import NO_SEED, STARTED, TERMINATED
from asyncrl.envs.spaces import EnvSpec
from asyncrl.episodes.chunks import Array
from asyncrl.episodes.episode import End
from asyncrl.episodes.results import EpisodeResult
from asyncrl.errors import ConfigError
from asyncrl.events import Event
from asyncrl.live import SlotStatus
from asyncrl.policies.mapping import PolicyMapper
from asyncrl.policies.weights import SINGLE_POLICY, PolicyWeights, Weights
from asyncrl.runners.acting import Actor, Stage
from asyncrl.runners.collector import Collector, EncodedRollout, PolicyCollector, Rollout
from asyncrl.runners.episode_hooks import Transcripts, Watcher
from asyncrl.runners.multi_agent import MultiAgentCollector
from asyncrl.runners.rate_limiter import RateLimiter
from asyncrl.runners.recorder import Recorder
from asyncrl.seeding import Stream, derive_seed

# A slot is down, or waits for a reset, or for its result, or for an action, or for that one's result.
# From WAITING up, it has an open episode.
DOWN, IDLE, RESETTING, WAITING, STEPPING = range(5)
_LAST_CALLBACKS_S = 1.0


class EpisodeListener(Protocol):
    def finished(self, slot: int, score: EpisodeResult) -> None:
        """The episode in this slot came to its own end."""

    def interrupted(self, slot: int, score: EpisodeResult, end: End) -> None:
        """A fault cut it short. `score` is what it had earned by then, with any penalty."""


class Runner:
    """The moves that training, evaluation and sampling are made of. The caller decides when to make them.

    A subclass, given as `runners.runner_class`, can add to any of them.
    """

    def __init__(
        self, config: Config, pool: EnvPool, collector: Collector, policies: PolicyWeights, hooks: Hooks
    ) -> None:
        self.pool, self.collector, self.recorder = pool, collector, collector.recorder
        self.policies, self.hooks = policies, hooks
        self.listener: EpisodeListener | None = None
        self.states = np.full(pool.size, DOWN, np.uint8)
        self.is_waiting = False
        self._watcher = self.recorder.transcripts and Watcher(hooks, self.recorder.transcripts)
        self._returns = np.zeros(pool.size)
        self._faults, self.lockstep = config.faults, config.deterministic

    @property
    def steps_in_flight(self) -> int:
        return int(np.count_nonzero(self.states == STEPPING))

    async def wait(self) -> None:
        """Wait until there may be something to receive. A deterministic run waits for every env."""
        self.is_waiting = True
        await self.pool.wait()
        while not self.pool.failed and (self.pool.gathering or (self.lockstep and not self.pool.settled)):
            if not self.pool.gathering:
                self.pool.submit()
            await self.pool.wait()
        self.is_waiting = False

    async def receive(self) -> Results:
        """Record all that has come back from the envs, and return it."""
        results, notices = self.pool.collect()
        if len(results.slots):
            await self._record(results)
        for notice in sorted(notices, key=lambda notice: notice.slots.start):
            await self._apply(notice)
        return results

    def slots(self, state: int) -> Array:
        return np.equal(self.states, state).nonzero()[0]

    def reset(self, slots: Array, seeds: Array | int = NO_SEED) -> None:
        if len(slots):
            self.states[slots] = RESETTING
            self.pool.reset(slots, seeds)

    def next_to_act(self, limit: int) -> Array:
        """Up to `limit` slots that wait for an action, those that have waited longest first.

        A VectorEnv cannot step in part, so one that has any action gets them all, even beyond the limit.
        """
        waiting = self.slots(WAITING)
        if len(waiting) <= limit:
            return waiting
        chosen = waiting[np.argsort(self.recorder.latest[waiting])[:limit]]
        if (width := self.pool.spec.width) == 1:
            return chosen
        begun = np.concatenate([chosen, self.slots(STEPPING)]) // width
        return waiting[np.isin(waiting // width, begun)]

    async def act(self, slots: Array) -> None:
        """Choose actions for these slots, and send every queued command on its way."""
        if len(slots):
            self.states[slots] = STEPPING
            if self._watcher:
                await self._watcher.announce(slots)
            self.pool.step(slots, await self.collector.decide(slots))
        self.pool.submit()

    async def load(self, policies: PolicyWeights) -> None:
        await self.collector.load(policies)
        self.policies = policies

    def take(self, steps: int, *, as_episodes: bool = False) -> Iterator[Rollout]:
        """Remove the oldest `steps` recorded steps. The iterator must be exhausted."""
        return self.collector.take(steps, as_episodes=as_episodes)

    async def abandon(self, slots: Array) -> None:
        """End these slots' episodes, so that they can be reset. None may have an env call in progress."""
        playing = slots[self.states[slots] >= WAITING]
        self.states[slots[self.states[slots] != DOWN]] = IDLE
        if len(playing):
            self.collector.end(playing, End.ABANDONED)
            await self._tell_of_ends(playing)

    async def start_afresh(self) -> None:
        """Let the calls in progress finish, abandon every open episode, and forget all that is recorded."""
        self.listener = None
        self.pool.wake.set()
        while True:
            await self.wait()
            await self.receive()
            self.pool.submit()
            # A VectorEnv leaves a command unanswered until all of its slots have one.
            if not np.isin(self.states, (RESETTING, STEPPING)).any() or self.pool.settled:
                break
        await self.abandon(np.arange(self.pool.size))
        self.discard()

    def discard(self) -> None:
        """Forget the recorded steps."""
        for _ in self.take(self.recorder.steps):
            pass

    async def close(self) -> None:
        """Tell the callbacks that the episodes which are still open have been abandoned."""
        if self._watcher:
            await self._watcher.abandon_all()

    def _score(self, slot: int, penalty: float | None = None) -> EpisodeResult:
        length, env_index = self.recorder.lengths.item(slot), self.recorder.first_env_index + slot
        score = EpisodeResult(self._returns.item(slot), length, self.pool.final_info(slot), env_index)
        self.collector.complete(slot, score, penalty)
        return score

    async def _record(self, results: Results) -> None:
        slots, is_step = results.slots, results.outcomes != STARTED
        self.collector.record(results)
        self._returns[slots] = (self._returns[slots] + results.rewards) * is_step
        self.states[slots] = WAITING
        ended = slots[results.outcomes >= TERMINATED]
        if len(ended):
            self.states[ended] = IDLE
        if self._watcher:
            await self._watcher.stepped(slots[is_step])
        for slot in ended.tolist():
            score = self._score(slot)
            if self._watcher:
                score.metrics |= await self._watcher.ended(slot)
            if self.listener is not None:
                self.listener.finished(slot, score)

    async def _apply(self, notice: EnvChange) -> None:
        slots = np.arange(notice.slots.start, notice.slots.stop)
        if notice.end is not None:
            await self._interrupt(slots[self.states[slots] >= WAITING], notice.end, notice.planned)
            self.states[slots] = DOWN
            return
        self.states[slots] = IDLE
        for hook in ("on_env_created", "on_env_restarted")[: 1 + notice.after_fault]:
            await self.hooks.fire(hook, self.pool.env_index(notice.slots.start))

    async def _interrupt(self, slots: Array, end: End, planned: bool) -> None:
        if not len(slots):
            return
        if self._watcher:  # an episode may be cut short before its first action, and is recorded all the same
            await self._watcher.announce(slots)
        # An abandoned episode did nothing wrong: it only shared a host with the env that did.
        treatment = "keep" if end is End.ABANDONED else self._faults.interrupted_episodes
        failed = (self.states[slots] == STEPPING) & (treatment == "terminate")
        if self.listener is not None and not planned:
            for slot, is_failed in zip(slots.tolist(), failed.tolist(), strict=True):
                self.listener.interrupted(slot, self._score(slot, is_failed * self._faults.penalty), end)
        if failed.any():
            self.collector.terminate(slots[failed], self._faults.penalty)
            if self._watcher:
                await self._watcher.stepped(slots[failed])
        self.collector.end(slots[~failed], end, drop=treatment == "drop")
        await self._tell_of_ends(slots)

    async def _tell_of_ends(self, slots: Array) -> None:
        if self._watcher:
            for slot in slots.tolist():
                await self._watcher.ended(slot)


@asynccontextmanager
async def open_runner(
    config: Config,
    roster: EnvIdentities,
    pool: EnvPool,
    policies: PolicyWeights,
    device: torch.device,
    hooks: Hooks,
) -> AsyncIterator[Runner]:
    """Raises `ConfigError` if the policies were made for other spaces than the pool's."""
    random, recorders = np.random.default_rng(roster.seed_for(Stream.ACTING)), count()
    greedy = pool.in_evaluation and config.evaluation.greedy
    casting = (
        None
        if pool.spec.agents is None
        else PolicyMapper(config, pool.spec, in_evaluation=pool.in_evaluation)
    )

    def new_recorder(spec: EnvSpec, slots: int) -> Recorder:
        # The ids of one recorder count up from a random start, so they differ from all others.
        first_id = derive_seed(roster.seed_for(Stream.EPISODE_IDS), next(recorders)) << 32
        transcripts = Transcripts(spec, in_evaluation=pool.in_evaluation) if hooks.watch_episodes else None
        return Recorder(spec.action, slots, first_id, pool.first_slot, transcripts)

    def new_lane(name: str, weights: Weights, version: int, slots: int) -> PolicyCollector:
        draws = not greedy or (casting is not None and casting.is_random(name))
        actor = Actor(weights, slots, stage, random if draws else None)
        return PolicyCollector(actor, new_recorder(weights.spec, slots), version, name)

    with WorkerThread("actor") as thread:
        stage = Stage(device, thread)
        collector: Collector
        if casting is None:
            collector = new_lane(SINGLE_POLICY, _solo(policies, pool), policies.version, pool.size)
        else:
            collector = MultiAgentCollector(
                pool, new_recorder(pool.spec, pool.size), casting, policies, new_lane
            )
        runner = runner_class(config)(config, pool, collector, policies, hooks)
        try:
            yield runner
        finally:
            with anyio.move_on_after(_LAST_CALLBACKS_S, shield=True):
                await runner.close()


def runner_class(config: Config) -> type[Runner]:
    found = load("runners.runner_class", config.runners.runner_class or Runner)
    if not (isinstance(found, type) and issubclass(found, Runner)):
        raise ConfigError(f"runners.runner_class = {found!r:.80}: expected a subclass of asyncrl.Runner")
    return found


def check_single_agent(config: Config) -> None:
    if config.multi_agent != MultiAgent() or config.evaluation.opponent:
        raise ConfigError(
            "[multi_agent] and evaluation.opponent need a PettingZoo env, and this one has one agent"
        )


def _solo(policies: PolicyWeights, pool: EnvPool) -> Weights:
    if SINGLE_POLICY not in policies.weights or policies.roles:
        raise ConfigError(
            "the env has one agent, and the policies are a multi-agent run's: pick one by its name"
        )
    if difference := pool.traits.mismatch(pool.spec, policies.weights[SINGLE_POLICY].spec):
        raise ConfigError(f"the env does not suit the policy: {difference}")
    return policies.weights[SINGLE_POLICY]


class RunnerHandle(Protocol):
    """A working runner's envs, as the rest of the run sees them: an `EnvPool`, or a stand-in for one."""

    @property
    def spec(self) -> EnvSpec: ...

    @property
    def traits(self) -> EnvTraits: ...

    @property
    def healthy(self) -> int: ...

    @property
    def settled(self) -> bool: ...

    def slots(self) -> list[SlotStatus]: ...

    async def ask(self, errand: EnvCall) -> list[Any]: ...


@dataclass
class RunnerChannels:
    """All that one training runner is connected to."""

    policies: Latest[PolicyWeights]
    rate_limiter: RateLimiter
    queue: Channel[EncodedRollout]
    gate: Gate
    listener: EpisodeListener
    hooks: Hooks
    emit: Callable[[Event], None]
    join: Callable[[RunnerHandle], AbstractContextManager[None]]
    """Entered once the first env is built, and left when the runner is done for."""
    busy: Stopwatch
    sent: int = 0


async def work(
    config: Config, launcher: Launcher, device: torch.device, roster: EnvIdentities, channels: RunnerChannels
) -> None:
    """One life of a runner. It runs until it is cancelled, or fails."""
    async with open_pool(config, roster, launcher, channels.emit) as pool:
        pool.allow_interruptions()
        with channels.join(pool):
            async with open_runner(
                config, roster, pool, await channels.policies.get(), device, channels.hooks
            ) as runner:
                runner.listener = channels.listener
                try:
                    await _feed(runner, channels)
                finally:
                    channels.busy.set(False)


async def _feed(runner: Runner, channels: RunnerChannels) -> None:
    recorder, rate_limiter, gate = runner.recorder, channels.rate_limiter, channels.gate
    runner.pool.wake.set()
    with rate_limiter.account(runner.pool.wake) as account:
        while True:
            channels.busy.set(False)
            await runner.wait()
            await gate.wait()
            channels.busy.set(True)
            await runner.receive()
            in_flight = runner.steps_in_flight
            rate_limiter.update(account, in_flight=in_flight, held=recorder.steps)

            # No await may come between this check and the allowance, which is for the newest weights.
            while (policies := channels.policies.value) is not None and policies is not runner.policies:
                await runner.load(policies)
            if gate.closed:
                runner.pool.wake.set()
                continue
            # In lockstep, a reset waits like a step, or it would race with the update for its normaliser.
            if rate_limiter.allowance or not runner.lockstep:
                runner.reset(runner.slots(IDLE))
            slots = runner.next_to_act(rate_limiter.allowance)
            in_flight += len(slots)  # claimed before the await, during which other runners ask too
            rate_limiter.update(account, in_flight=in_flight, held=recorder.steps)
            await runner.act(slots)

            while rate_limiter.due and recorder.steps:
                channels.busy.set(False)
                async with rate_limiter.sending:
                    for harvest in runner.take(
                        rate_limiter.due, as_episodes=channels.hooks.wants("on_sample_end")
                    ):
                        delivery = harvest.encoded()
                        await channels.hooks.fire("on_sample_end", harvest.episodes)
                        await channels.queue.send(delivery, steps=delivery.env_steps, size=delivery.size)
                        channels.sent += delivery.env_steps
                        rate_limiter.update(
                            account, in_flight=in_flight, held=recorder.steps, sent=delivery.env_steps
                        )
                        await anyio.lowlevel.checkpoint()
