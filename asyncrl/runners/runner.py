"""The runner: it joins a pool of sub-envs, a policy and a recorder."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np

from asyncrl.config import Config
from asyncrl.envs.board import NO_SEED, STARTED, TERMINATED
from asyncrl.envs.members import Notice
from asyncrl.envs.pool import EnvPool, Results
from asyncrl.envs.roster import Roster
from asyncrl.episodes.chunks import Array, Chunks, concatenate
from asyncrl.episodes.episode import End
from asyncrl.episodes.score import Score
from asyncrl.policies.policy import Weights
from asyncrl.runners.acting import Actor, Decisions
from asyncrl.runners.recorder import Recorder
from asyncrl.seeding import Stream

# A slot is down, or waits for a reset, or for its result, or for an action, or for that one's result.
# From WAITING up, it has an open episode.
DOWN, IDLE, RESETTING, WAITING, STEPPING = range(5)


class Scorekeeper(Protocol):
    def finished(self, slot: int, score: Score) -> None:
        """The episode in this slot came to its own end."""

    def interrupted(self, slots: Array) -> None:
        """A fault cut these slots' episodes short. Their returns would mislead, so they are only counted."""


class Runner:
    """The moves that training and sampling are both made of. The caller decides when to make them."""

    def __init__(self, config: Config, roster: Roster, pool: EnvPool, actor: Actor) -> None:
        self.pool, self.actor = pool, actor
        self.score: Scorekeeper | None = None
        # The ids of one runner's life count up from a random start, so they differ from all others.
        self.recorder = Recorder(pool.size, roster.seed_for(Stream.EPISODE_IDS) << 32, roster[0].env_index)
        self.states = np.full(pool.size, DOWN, np.uint8)
        self.first_env_index = roster[0].env_index
        self._unrecorded: list[tuple[Array, Decisions]] = []
        self._returns = np.zeros(pool.size)
        self._faults, self.lockstep = config.faults, config.deterministic

    @property
    def steps_in_flight(self) -> int:
        return int(np.count_nonzero(self.states == STEPPING))

    async def wait(self) -> None:
        """Wait until there may be something to receive. A deterministic run waits for every env."""
        await self.pool.wait()
        while not self.pool.failed and (self.pool.gathering or (self.lockstep and not self.pool.settled)):
            if not self.pool.gathering:
                self.pool.submit()
            await self.pool.wait()

    def receive(self) -> Results:
        """Record all that has come back from the envs, and return it."""
        results, notices = self.pool.collect()
        if len(results.slots):
            self._record(results)
        for notice in sorted(notices, key=lambda notice: notice.slots.start):
            self._apply(notice)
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
            rows = self.recorder.latest[slots]
            decisions = await self.actor.decide(*self.recorder.inputs(rows))
            self._unrecorded.append((rows, decisions))
            self.pool.step(slots, decisions.actions)
        self.pool.submit()

    async def load(self, weights: Weights) -> None:
        self._record_decisions()
        await self.actor.load(weights)

    def take(self, steps: int) -> Iterator[Chunks]:
        """Remove the oldest `steps` recorded steps. The iterator must be exhausted."""
        self._record_decisions()
        return self.recorder.take(steps)

    def abandon(self, slots: Array) -> None:
        """End these slots' episodes, so that they can be reset. None may have an env call in progress."""
        if len(playing := slots[self.states[slots] >= WAITING]):
            self.recorder.end(playing, End.ABANDONED)
        self.states[slots[self.states[slots] != DOWN]] = IDLE

    async def start_afresh(self) -> None:
        """Let the calls in progress finish, abandon every open episode, and forget all that is recorded."""
        self.score = None
        self.pool.wake.set()
        while True:
            await self.wait()
            self.receive()
            self.pool.submit()
            # A VectorEnv leaves a command unanswered until all of its slots have one.
            if not np.isin(self.states, (RESETTING, STEPPING)).any() or self.pool.settled:
                break
        self.abandon(np.arange(self.pool.size))
        self.discard()

    def discard(self) -> None:
        """Forget the recorded steps."""
        for _ in self.take(self.recorder.steps):
            pass

    def _record_decisions(self) -> None:
        """Done for many ticks at once, which keeps the log-probabilities out of each tick's time."""
        if self._unrecorded:
            rows, parts = zip(*self._unrecorded, strict=True)
            decisions, self._unrecorded = concatenate(parts), []
            self.recorder.add_decisions(
                np.concatenate(rows), decisions, self.actor.log_probs(decisions), self.actor.version
            )

    def _record(self, results: Results) -> None:
        slots, outcomes = results.slots, results.outcomes
        self.recorder.add(results, self.actor.connect(results.observations))
        self._returns[slots] = (self._returns[slots] + results.rewards) * (outcomes != STARTED)
        self.states[slots] = WAITING
        ended = slots[outcomes >= TERMINATED]
        if len(ended):
            self.states[ended] = IDLE
        if self.score is not None:
            for slot in ended.tolist():
                score = Score(
                    self._returns.item(slot),
                    self.recorder.lengths.item(slot),
                    self.pool.final_info(slot),
                    self.first_env_index + slot,
                )
                self.score.finished(slot, score)

    def _apply(self, notice: Notice) -> None:
        slots = np.arange(notice.slots.start, notice.slots.stop)
        if notice.end is not None:
            self._interrupt(slots[self.states[slots] >= WAITING], notice.end, notice.planned)
        self.states[slots] = IDLE if notice.end is None else DOWN

    def _interrupt(self, slots: Array, end: End, planned: bool) -> None:
        if not len(slots):
            return
        if self.score is not None and not planned:
            self.score.interrupted(slots)
        # An abandoned episode did nothing wrong: it only shared a host with the env that did.
        treatment = "keep" if end is End.ABANDONED else self._faults.interrupted_episodes
        if treatment == "drop":
            self.recorder.drop(slots, end)
            return
        if treatment == "terminate":
            failed = self.states[slots] == STEPPING
            self.recorder.terminate(slots[failed], self._faults.penalty)
            slots = slots[~failed]
        self.recorder.end(slots, end)
