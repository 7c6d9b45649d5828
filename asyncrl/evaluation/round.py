"""The episodes of one evaluation."""

from collections import Counter
from collections.abc import Awaitable, Callable
from itertools import count

import numpy as np
from msgspec import Struct

from asyncrl.config import Config
from asyncrl.envs.pool import EnvPool
from asyncrl.envs.shared_memory import STARTED
from asyncrl.episodes.chunks import Array
from asyncrl.episodes.episode import End, EpisodeResult
from asyncrl.errors import EnvError
from asyncrl.evaluation.attempts import EpisodeAttempts
from asyncrl.runners.collector import EncodedRollout
from asyncrl.runners.runner import DOWN, IDLE, Runner
from asyncrl.seeding import Stream, derive_seed

_RESETS_OF_ONE_SEED = 3
_MAX_FAILED_RESETS = 30
_STEPS_HELD = 256
_NOT_COUNTED = -1

OnTick = Callable[[EnvPool], Awaitable[None]]


class EvaluationObservers(Struct):
    """What is called during an evaluation, to make a video or a recording."""

    on_tick: OnTick | None = None
    record: Callable[[list[EncodedRollout]], None] | None = None


class EvaluationRound:
    """Episodes are numbered, and each has its seed, so the result does not depend on the slots or on luck.

    They are started in groups of one episode for each slot of an env, since a VectorEnv can be seeded
    only as a whole. A group is played again, with the same seed, until each of its episodes has a result.
    """

    def __init__(self, config: Config) -> None:
        self.steps, self.reward, self.crashed = 0, 0.0, 0
        self.cancelled = False
        """Set this, and wake the runner, to make `play` return early."""
        self.attempts = EpisodeAttempts(blames_policy=config.faults.interrupted_episodes == "terminate")
        self._duration = config.evaluation.duration
        self._by_steps = config.evaluation.duration_unit == "steps"
        self._seed = config.seed
        self._numbers = np.full(0, _NOT_COUNTED)
        """Of the episode in each slot."""
        self._group_of: dict[int, int] = {}
        self._new_groups = count()
        self._retries: set[int] = set()
        self._failed_resets: Counter[int] = Counter()

    @property
    def complete(self) -> bool:
        return (self.steps if self._by_steps else len(self.attempts)) >= self._duration

    @property
    def results(self) -> dict[int, EpisodeResult]:
        """By steps, only those before the first unfinished episode: later ones would be the short ones."""
        results = enumerate(self.attempts.results().items())
        return {number: result for i, (number, result) in results if number == i or not self._by_steps}

    @property
    def unfinished(self) -> int:
        if self._by_steps:
            return int((self._numbers != _NOT_COUNTED).sum())
        return self._duration - len(self.attempts)

    async def play(self, runner: Runner, observers: EvaluationObservers) -> None:
        """Raises `EnvError` if no episode can begin. It may be called again with a new runner."""
        self.crashed += len(self._withdraw(np.arange(len(self._numbers))))
        await runner.abandon_all()
        self._numbers = np.full(runner.pool.size, _NOT_COUNTED)
        runner.listener = self
        while not self.complete and not self.cancelled:
            await self._start_episodes(runner)
            allowance = runner.pool.size
            if self._by_steps:
                allowance = max(0, self._duration - self.steps - runner.steps_in_flight)
            slots = runner.next_to_act(allowance)
            await runner.act(slots[runner.whole_envs(self._numbers != _NOT_COUNTED)[slots]])
            await runner.wait()
            results = await runner.receive()
            self.steps += int(np.count_nonzero(results.outcomes != STARTED))
            self.reward += float(results.rewards.sum())
            # A failed reset interrupts no episode, but its group must be played again.
            withdrawn = self._withdraw(np.flatnonzero(runner.states <= IDLE))
            self._failed_resets.update({self._group_of[number] for number in withdrawn})
            if self.complete and not self._by_steps and (outlier := self.attempts.pop_outlier()) is not None:
                self._retries.add(self._group_of[outlier])
            if runner.recorder.steps >= _STEPS_HELD or self.complete:
                for rollout in runner.pop_rollouts(runner.recorder.steps):
                    if observers.record is not None:
                        observers.record([rollout.encoded()])
            if observers.on_tick is not None and len(results.slots):
                await observers.on_tick(runner.pool)

    def finished(self, slot: int, result: EpisodeResult) -> None:
        if (number := int(self._numbers[slot])) != _NOT_COUNTED:
            self.attempts.finished(number, result)
            self._numbers[slot] = _NOT_COUNTED

    def interrupted(self, slot: int, result: EpisodeResult, end: End) -> None:
        if (number := int(self._numbers[slot])) == _NOT_COUNTED:
            return
        self.crashed += 1
        self._numbers[slot] = _NOT_COUNTED
        if end is not End.ABANDONED:  # which only shared a host with the env that failed
            self.attempts.crashed(number, result)
        if number not in self.attempts:
            self._retries.add(self._group_of[number])

    def _withdraw(self, slots: Array) -> list[int]:
        """Have these slots' episodes played again, and return their numbers."""
        numbers: list[int] = [n for n in self._numbers[slots].tolist() if n != _NOT_COUNTED]
        self._numbers[slots] = _NOT_COUNTED
        self._retries.update(self._group_of[number] for number in numbers)
        return numbers

    async def _start_episodes(self, runner: Runner) -> None:
        busy = runner.whole_envs(self._numbers != _NOT_COUNTED)
        for slots in runner.slots_by_env(~busy & (runner.states != DOWN)):
            if (group := self._next_group()) is None:
                break
            numbers = range(group * len(slots), (group + 1) * len(slots))
            self._group_of |= dict.fromkeys(numbers, group)
            wanted = [n not in self.attempts and (self._by_steps or n < self._duration) for n in numbers]
            self._numbers[slots] = np.where(wanted, numbers, _NOT_COUNTED)
            await runner.abandon(slots)
            runner.pool.note_retries(slots, max(map(self.attempts.crash_count, numbers)))
            runner.reset(slots, self._seed_of(group))
        if runner.is_vector:  # the slots that are done have to step along with the others
            runner.reset(np.flatnonzero((runner.states == IDLE) & busy))

    def _next_group(self) -> int | None:
        if self._retries:
            self._retries.remove(first := min(self._retries))
            return first
        return next(self._new_groups) if self._by_steps or len(self._group_of) < self._duration else None

    def _seed_of(self, group: int) -> int:
        """A seed that the env cannot begin from is replaced by another. No policy has a part in that."""
        if (failures := self._failed_resets[group]) >= _MAX_FAILED_RESETS:
            raise EnvError(f"the reset for one episode failed {failures} times")
        if substitute := failures // _RESETS_OF_ONE_SEED:
            return derive_seed(self._seed, Stream.EVALUATION, group, substitute)
        return derive_seed(self._seed, Stream.EVALUATION, group)
