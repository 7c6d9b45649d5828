"""What counts as each evaluation episode's result when faults strike, and how evaluations rank."""

import math
from collections import defaultdict
from statistics import fmean

from asyncrl.episodes.results import EpisodeResult, EvaluationRank

_MOST_TRIES = 5
_TRIES_AT_ONE_STEP = 3
_COMMON_SHARE_OF_TRIES, _COMMON_SHARE_OF_STEPS = 0.5, 0.01
_OUTLIER_FACTOR = 100


class EpisodeAttempts:
    """A fault may be an accident, which says nothing of the policy, or it may be the policy's doing.

    So the episode is played again. Its first attempt stands if the fault recurs, if faults are so common that
    a clean replay would be mere luck, or if training takes faults to be the policy's (`terminate`).
    """

    def __init__(self, *, blames_policy: bool) -> None:
        self._blames_policy = blames_policy
        self._settled: dict[int, EpisodeResult] = {}
        self._crashes: defaultdict[int, list[EpisodeResult]] = defaultdict(list)
        self._doubted: set[int] = set()

    def __len__(self) -> int:
        return len(self._settled)

    def __contains__(self, number: int) -> bool:
        return number in self._settled

    def tries(self, number: int) -> int:
        """Those that a fault has interrupted."""
        return len(self._crashes.get(number, ()))

    def finished(self, number: int, score: EpisodeResult) -> None:
        self._settled[number] = score

    def crashed(self, number: int, score: EpisodeResult) -> None:
        """`score` is what the episode had earned by then."""
        tries = self._crashes[number]
        tries.append(score)
        at_this_step = sum(earlier.length == score.length for earlier in tries)
        if self._blames_policy or len(tries) >= _MOST_TRIES or at_this_step >= _TRIES_AT_ONE_STEP:
            self._settled[number] = tries[0]

    def doubt_outlier(self) -> int | None:
        """Withdraw a return that dwarfs all others, once, and give its number. A real one will come again."""
        sizes = sorted((abs(score.episode_return), number) for number, score in self._settled.items())
        if (
            len(sizes) < 2
            or not 0 < _OUTLIER_FACTOR * sizes[-2][0] < sizes[-1][0]
            or sizes[-1][1] in self._doubted
        ):
            return None
        number = sizes[-1][1]
        self._doubted.add(number)
        del self._settled[number]
        return number

    def scores(self) -> dict[int, EpisodeResult]:
        """By episode number, in order."""
        first_attempts = self._first_attempts()
        return first_attempts if self._faults_are_common() else {n: self._settled[n] for n in first_attempts}

    def crash_rate(self, numbers: list[int]) -> float:
        """The share of these episodes whose first attempt a fault interrupted."""
        return sum(self.tries(number) > 0 for number in numbers) / max(1, len(numbers))

    def is_crash(self, number: int, score: EpisodeResult) -> bool:
        return self.tries(number) > 0 and score is self._crashes[number][0]

    def standing(self, scores: dict[int, EpisodeResult]) -> EvaluationRank:
        first_attempts = {
            number: score for number, score in self._first_attempts().items() if number in scores
        }
        has_crashed = self.crash_rate(list(scores)) > 0
        return EvaluationRank(self._fair_mean(scores), self._fair_mean(first_attempts), has_crashed)

    def _first_attempts(self) -> dict[int, EpisodeResult]:
        return {n: self._crashes[n][0] if self.tries(n) else self._settled[n] for n in sorted(self._settled)}

    def _faults_are_common(self) -> bool:
        crashes = [score for tries in self._crashes.values() for score in tries]
        attempts = crashes + [score for n, score in self._settled.items() if not self.is_crash(n, score)]
        steps = sum(score.length for score in attempts)
        return len(crashes) > max(_COMMON_SHARE_OF_TRIES * len(attempts), _COMMON_SHARE_OF_STEPS * steps)

    def _fair_mean(self, scores: dict[int, EpisodeResult]) -> float:
        """Where rewards are costs, a crash cuts them short, which must not count in the policy's favour."""
        returns = [score.episode_return for score in scores.values()]
        if self._blames_policy or sum(returns) > 0:
            return fmean(returns)
        clean = [score.episode_return for n, score in scores.items() if not self.is_crash(n, score)]
        if len(clean) <= len(returns) / 2:
            return -math.inf
        cut_short = [score.episode_return for n, score in scores.items() if self.is_crash(n, score)]
        return fmean(clean + [min(value, *clean) for value in cut_short])
