"""The runner: it joins a pool of sub-envs, and a collector."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np

from asyncrl.callbacks import Hooks
from asyncrl.config import Config
from asyncrl.envs.board import NO_SEED, STARTED, TERMINATED
from asyncrl.envs.members import Notice
from asyncrl.envs.pool import EnvPool
from asyncrl.envs.results import Results
from asyncrl.episodes.chunks import Array
from asyncrl.episodes.episode import End
from asyncrl.episodes.score import Score
from asyncrl.policies.weights import Lineup
from asyncrl.runners.collector import Collector, Harvest
from asyncrl.runners.watcher import Watcher

# A slot is down, or waits for a reset, or for its result, or for an action, or for that one's result.
# From WAITING up, it has an open episode.
DOWN, IDLE, RESETTING, WAITING, STEPPING = range(5)


class Scorekeeper(Protocol):
    def finished(self, slot: int, score: Score) -> None:
        """The episode in this slot came to its own end."""

    def interrupted(self, slot: int, score: Score, end: End) -> None:
        """A fault cut it short. `score` is what it had earned by then, with any penalty."""


class Runner:
    """The moves that training, evaluation and sampling are made of. The caller decides when to make them.

    A subclass, given as `runners.runner_class`, can add to any of them.
    """

    def __init__(
        self, config: Config, pool: EnvPool, collector: Collector, lineup: Lineup, hooks: Hooks
    ) -> None:
        self.pool, self.collector, self.recorder = pool, collector, collector.recorder
        self.lineup, self.hooks = lineup, hooks
        self.score: Scorekeeper | None = None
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

    async def load(self, lineup: Lineup) -> None:
        await self.collector.load(lineup)
        self.lineup = lineup

    def take(self, steps: int, *, as_episodes: bool = False) -> Iterator[Harvest]:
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
        self.score = None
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

    def _score(self, slot: int, penalty: float | None = None) -> Score:
        length, env_index = self.recorder.lengths.item(slot), self.recorder.first_env_index + slot
        score = Score(self._returns.item(slot), length, self.pool.final_info(slot), env_index)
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
            if self.score is not None:
                self.score.finished(slot, score)

    async def _apply(self, notice: Notice) -> None:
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
        if self.score is not None and not planned:
            for slot, is_failed in zip(slots.tolist(), failed.tolist(), strict=True):
                self.score.interrupted(slot, self._score(slot, is_failed * self._faults.penalty), end)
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
