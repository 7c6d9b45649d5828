"""What counts as each evaluation episode's result when there are faults, and how evaluations rank."""

import math
from collections import defaultdict
from statistics import fmean

from asyncrl.episodes.episode import EpisodeResult, EvaluationRank

_MAX_ATTEMPTS = 5
_ATTEMPTS_AT_ONE_STEP = 3
_COMMON_SHARE_OF_ATTEMPTS = 0.5
_COMMON_SHARE_OF_STEPS = 0.01
_OUTLIER_FACTOR = 100


class EpisodeAttempts:
    """A fault may be an accident, which says nothing of the policy, or it may be the policy's doing.

    So the episode is played again. Its first attempt counts if the fault recurs, if faults are so common that
    a clean retry would be mere luck, or if training takes faults to be the policy's (`terminate`).
    """

    def __init__(self, *, blames_policy: bool) -> None:
        self._blames_policy = blames_policy
        self._final: dict[int, EpisodeResult] = {}
        self._crashes: defaultdict[int, list[EpisodeResult]] = defaultdict(list)
        self._outliers: set[int] = set()

    def __len__(self) -> int:
        return len(self._final)

    def __contains__(self, number: int) -> bool:
        return number in self._final

    def crash_count(self, number: int) -> int:
        return len(self._crashes.get(number, ()))

    def finished(self, number: int, result: EpisodeResult) -> None:
        self._final[number] = result

    def crashed(self, number: int, result: EpisodeResult) -> None:
        """`result` is what the episode had earned by then."""
        crashes = self._crashes[number]
        crashes.append(result)
        at_this_step = sum(earlier.length == result.length for earlier in crashes)
        if self._blames_policy or len(crashes) >= _MAX_ATTEMPTS or at_this_step >= _ATTEMPTS_AT_ONE_STEP:
            self._final[number] = crashes[0]

    def pop_outlier(self) -> int | None:
        """Withdraw a return that dwarfs all others, once, and give its number. A real one will come again."""
        sizes = sorted((abs(result.episode_return), number) for number, result in self._final.items())
        if len(sizes) < 2:
            return None
        (second_largest, _), (largest, number) = sizes[-2:]
        if number in self._outliers or not 0 < _OUTLIER_FACTOR * second_largest < largest:
            return None
        self._outliers.add(number)
        del self._final[number]
        return number

    def results(self) -> dict[int, EpisodeResult]:
        """By episode number, in order."""
        first_attempts = self._first_attempts()
        return first_attempts if self._faults_are_common() else {n: self._final[n] for n in first_attempts}

    def crash_rate(self, numbers: list[int]) -> float:
        """The share of these episodes whose first attempt a fault interrupted."""
        return sum(self.crash_count(number) > 0 for number in numbers) / max(1, len(numbers))

    def is_crash(self, number: int, result: EpisodeResult) -> bool:
        return self.crash_count(number) > 0 and result is self._crashes[number][0]

    def rank(self, results: dict[int, EpisodeResult]) -> EvaluationRank:
        first_attempts = {n: result for n, result in self._first_attempts().items() if n in results}
        has_crashed = self.crash_rate(list(results)) > 0
        return EvaluationRank(self._fair_mean(results), self._fair_mean(first_attempts), has_crashed)

    def _first_attempts(self) -> dict[int, EpisodeResult]:
        return {n: self._crashes[n][0] if n in self._crashes else self._final[n] for n in sorted(self._final)}

    def _faults_are_common(self) -> bool:
        crashes = [result for results in self._crashes.values() for result in results]
        attempts = crashes + [result for n, result in self._final.items() if not self.is_crash(n, result)]
        steps = sum(result.length for result in attempts)
        return len(crashes) > max(_COMMON_SHARE_OF_ATTEMPTS * len(attempts), _COMMON_SHARE_OF_STEPS * steps)

    def _fair_mean(self, results: dict[int, EpisodeResult]) -> float:
        """Where rewards are costs, a crash cuts them short, which must not count in the policy's favour."""
        returns = [result.episode_return for result in results.values()]
        if self._blames_policy or sum(returns) > 0:
            return fmean(returns)
        clean = [result.episode_return for n, result in results.items() if not self.is_crash(n, result)]
        if len(clean) <= len(returns) / 2:
            return -math.inf
        cut_short = [result.episode_return for n, result in results.items() if self.is_crash(n, result)]
        return fmean(clean + [min(value, *clean) for value in cut_short])
