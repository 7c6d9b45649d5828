"""The episodes of one evaluation."""

from collections import Counter
from collections.abc import Awaitable, Callable

import numpy as np
from msgspec import Struct

from asyncrl.config import Config
from asyncrl.envs.pool import EnvPool
from asyncrl.envs.shared_memory import STARTED
from asyncrl.episodes.chunks import Array
from asyncrl.episodes.episode import End
from asyncrl.episodes.results import EpisodeResult
from asyncrl.errors import EnvError
from asyncrl.evaluation.attempts import EpisodeAttempts
from asyncrl.runners.collector import EncodedRollout
from asyncrl.runners.runner import DOWN, IDLE, Runner
from asyncrl.seeding import Stream, derive_seed

_RESETS_OF_ONE_SEED, _MOST_FAILED_RESETS = 3, 30
_STEPS_HELD = 256
_NOT_COUNTED = -1

OnTick = Callable[[EnvPool], Awaitable[None]]


class EvaluationObservers(Struct):
    """Who gets to see a match."""

    on_tick: OnTick | None = None
    record: Callable[[list[EncodedRollout]], None] | None = None


class EvaluationRound:
    """Episodes are numbered, and each has its seed, so the result does not depend on the slots or on luck.

    They are dealt out in rounds of one episode for each slot of an instance: a VectorEnv can be seeded
    only as a whole. A round is played again, with the same seed, until each of its episodes has a result.
    """

    def __init__(self, config: Config) -> None:
        self.steps, self.reward, self.crashed = 0, 0.0, 0
        self.called_off = False
        """Set this, and wake the pool, to make `play` return early."""
        self.results = EpisodeAttempts(blames_policy=config.faults.interrupted_episodes == "terminate")
        self._duration, self._by_steps = (
            config.evaluation.duration,
            config.evaluation.duration_unit == "steps",
        )
        self._seed = config.seed
        self._playing = np.full(0, _NOT_COUNTED)
        self._width, self._rounds_dealt = 1, 0
        self._replays: set[int] = set()
        self._failed_resets: Counter[int] = Counter()

    @property
    def complete(self) -> bool:
        return (self.steps if self._by_steps else len(self.results)) >= self._duration

    @property
    def scores(self) -> dict[int, EpisodeResult]:
        """By steps, only those before the first unfinished episode: later ones would be the short ones."""
        scores = enumerate(self.results.scores().items())
        return {number: score for place, (number, score) in scores if number == place or not self._by_steps}

    @property
    def unfinished(self) -> int:
        if self._by_steps:
            return int((self._playing != _NOT_COUNTED).sum())
        return self._duration - len(self.results)

    async def play(self, runner: Runner, audience: EvaluationObservers) -> None:
        """Raises `EnvError` if no episode can begin. It may be called again with a new runner."""
        self.crashed += len(self._withdraw(np.arange(len(self._playing))))
        await runner.start_afresh()
        self._playing, self._width = np.full(runner.pool.size, _NOT_COUNTED), runner.pool.spec.width
        runner.listener = self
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
            spoiled = self._withdraw(np.flatnonzero(runner.states <= IDLE))
            self._failed_resets.update({number // self._width for number in spoiled})
            if self.complete and not self._by_steps and (doubted := self.results.doubt_outlier()) is not None:
                self._replays.add(doubted // self._width)
            if runner.recorder.steps >= _STEPS_HELD or self.complete:
                for harvest in runner.take(runner.recorder.steps):
                    if audience.record is not None:
                        audience.record([harvest.encoded()])
            if audience.on_tick is not None and len(results.slots):
                await audience.on_tick(runner.pool)

    def finished(self, slot: int, score: EpisodeResult) -> None:
        if (number := int(self._playing[slot])) != _NOT_COUNTED:
            self.results.finished(number, score)
            self._playing[slot] = _NOT_COUNTED

    def interrupted(self, slot: int, score: EpisodeResult, end: End) -> None:
        if (number := int(self._playing[slot])) == _NOT_COUNTED:
            return
        self.crashed += 1
        self._playing[slot] = _NOT_COUNTED
        if end is not End.ABANDONED:  # which only shared a host with the env that failed
            self.results.crashed(number, score)
        if number not in self.results:
            self._replays.add(number // self._width)

    def _withdraw(self, slots: Array) -> list[int]:
        """Have these slots' episodes played again, and return their numbers."""
        numbers: list[int] = [n for n in self._playing[slots].tolist() if n != _NOT_COUNTED]
        self._playing[slots] = _NOT_COUNTED
        self._replays.update(number // self._width for number in numbers)
        return numbers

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
            wanted = (n not in self.results and (self._by_steps or n < self._duration) for n in numbers)
            self._playing[slots] = np.where(list(wanted), numbers, _NOT_COUNTED)
            await runner.abandon(slots)
            runner.pool.note_replays(slots, max(map(self.results.tries, numbers)))
            runner.reset(slots, self._seed_of(round_))
        if width > 1:  # the slots that are done have to step along with the others
            runner.reset(np.flatnonzero((runner.states == IDLE) & busy))

    def _next_round(self) -> int | None:
        if self._replays:
            self._replays.remove(first := min(self._replays))
            return first
        if not self._by_steps and self._rounds_dealt * self._width >= self._duration:
            return None
        self._rounds_dealt += 1
        return self._rounds_dealt - 1

    def _seed_of(self, round_: int) -> int:
        """A seed that the env cannot begin from gives way to another. No policy has a part in that."""
        if (failures := self._failed_resets[round_]) >= _MOST_FAILED_RESETS:
            raise EnvError(f"the reset for one episode failed {failures} times")
        substitutes = failures // _RESETS_OF_ONE_SEED
        return derive_seed(self._seed, Stream.EVALUATION, round_, *[substitutes] * bool(substitutes))
