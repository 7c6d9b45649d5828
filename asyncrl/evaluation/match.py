"""The episodes of one evaluation."""

import heapq
from collections import Counter
from collections.abc import Awaitable, Callable

import numpy as np
from msgspec import Struct

from asyncrl.config import Evaluation
from asyncrl.envs.board import STARTED
from asyncrl.envs.pool import EnvPool
from asyncrl.episodes.chunks import Array
from asyncrl.episodes.score import Score
from asyncrl.errors import EnvError
from asyncrl.runners.collector import Delivery
from asyncrl.runners.runner import DOWN, IDLE, Runner
from asyncrl.seeding import Stream, derive_seed

_ATTEMPTS = 100
_STEPS_HELD = 256
_NOT_COUNTED = -1

OnTick = Callable[[EnvPool], Awaitable[None]]


class Audience(Struct):
    """Who gets to see a match."""

    on_tick: OnTick | None = None
    record: Callable[[list[Delivery]], None] | None = None


class Match:
    """Episodes are numbered, and each has its seed, so the result does not depend on the slots or on luck.

    They are dealt out in rounds of one episode for each slot of an instance: a VectorEnv can be seeded
    only as a whole. A round that a fault interrupts is played again with the same seed, since leaving it
    out would favour short episodes.
    """

    def __init__(self, settings: Evaluation, seed: int) -> None:
        self.steps, self.reward, self.crashed = 0, 0.0, 0
        self.called_off = False
        """Set this, and wake the pool, to make `play` return early."""
        self._duration, self._by_steps = settings.duration, settings.duration_unit == "steps"
        self._seed = seed
        self._scores: dict[int, Score] = {}
        self._playing = np.full(0, _NOT_COUNTED)
        self._width, self._rounds_dealt = 1, 0
        self._replays: list[int] = []
        self._attempts: Counter[int] = Counter()

    @property
    def complete(self) -> bool:
        return (self.steps if self._by_steps else len(self._scores)) >= self._duration

    @property
    def scores(self) -> list[Score]:
        """By steps, only those before the first unfinished episode: later ones would be the short ones."""
        ordered = sorted(self._scores)
        return [self._scores[n] for place, n in enumerate(ordered) if n == place or not self._by_steps]

    @property
    def unfinished(self) -> int:
        return (
            int((self._playing != _NOT_COUNTED).sum())
            if self._by_steps
            else self._duration - len(self._scores)
        )

    async def play(self, runner: Runner, audience: Audience) -> None:
        """Raises `EnvError` if an episode cannot be finished. It may be called again with a new runner."""
        self.interrupted(np.arange(len(self._playing)))
        await runner.start_afresh()
        self._playing, self._width = np.full(runner.pool.size, _NOT_COUNTED), runner.pool.spec.width
        runner.score = self
        while not self.complete and not self.called_off:
            await self._deal(runner)
            allowance = (
                self._duration - self.steps - runner.steps_in_flight if self._by_steps else runner.pool.size
            )
            slots = runner.next_to_act(max(0, allowance))
            await runner.act(slots[self._busy()[slots]])
            await runner.wait()
            results = await runner.receive()
            self.steps += int(np.count_nonzero(results.outcomes != STARTED))
            self.reward += float(results.rewards.sum())
            # A failed reset interrupts no episode, but it does spoil the round.
            self.interrupted(np.flatnonzero(runner.states <= IDLE))
            if runner.recorder.steps >= _STEPS_HELD or self.complete:
                for harvest in runner.take(runner.recorder.steps):
                    if audience.record is not None:
                        audience.record([harvest.encoded()])
            if audience.on_tick is not None and len(results.slots):
                await audience.on_tick(runner.pool)

    def finished(self, slot: int, score: Score) -> None:
        if (number := int(self._playing[slot])) != _NOT_COUNTED:
            self._scores[number], self._playing[slot] = score, _NOT_COUNTED

    def interrupted(self, slots: Array) -> None:
        numbers = self._playing[slots]
        numbers = numbers[numbers != _NOT_COUNTED]
        self.crashed += len(numbers)
        self._playing[slots] = _NOT_COUNTED
        for round_ in set((numbers // self._width).tolist()):
            heapq.heappush(self._replays, round_)

    def _busy(self) -> Array:
        """For each slot, whether its instance is in a round."""
        counted: Array = self._playing != _NOT_COUNTED
        return counted if self._width == 1 else counted.reshape(-1, self._width).any(1).repeat(self._width)

    async def _deal(self, runner: Runner) -> None:
        width = self._width
        busy = self._busy()
        for first in np.flatnonzero(~busy[::width] & (runner.states[::width] != DOWN)) * width:
            if (round_ := self._next_round()) is None:
                break
            slots, numbers = np.arange(first, first + width), range(round_ * width, (round_ + 1) * width)
            wanted = (n not in self._scores and (self._by_steps or n < self._duration) for n in numbers)
            self._playing[slots] = np.where(list(wanted), numbers, _NOT_COUNTED)
            await runner.abandon(slots)
            runner.reset(slots, self._seed_of(round_))
        if width > 1:  # the slots that are done have to step along with the others
            runner.reset(np.flatnonzero((runner.states == IDLE) & busy))

    def _next_round(self) -> int | None:
        if self._replays:
            return heapq.heappop(self._replays)
        if not self._by_steps and self._rounds_dealt * self._width >= self._duration:
            return None
        self._rounds_dealt += 1
        return self._rounds_dealt - 1

    def _seed_of(self, round_: int) -> int:
        self._attempts[round_] += 1
        if self._attempts[round_] > _ATTEMPTS:
            raise EnvError(f"faults interrupted one episode {_ATTEMPTS} times in a row")
        return derive_seed(self._seed, Stream.EVALUATION, round_)
