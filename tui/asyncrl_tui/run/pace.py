"""How fast a run goes and where its time is spent, from the recent growth of its running totals."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from asyncrl_tui.run.records import Progress

_SHORTEST_SPAN_S = 0.5


@dataclass(frozen=True)
class Pace:
    """All but the speed are shares of the time. None is unknown."""

    steps_per_s: float | None = None
    acting: float | None = None
    learning: float | None = None
    paced: float | None = None
    queue_full: float | None = None
    queue_empty: float | None = None


def measure_pace(recent: Sequence[Progress]) -> Pace:
    spans = [(a, b, _elapsed_s(a, b)) for a, b in pairwise(recent) if not (a.paused or b.paused)]

    def rate(total: Callable[[Progress], float | None]) -> float | None:
        grown = elapsed_s = 0.0
        for earlier, later, span_s in spans:
            before, after = total(earlier), total(later)
            if before is not None and after is not None and after >= before and span_s > 0:
                grown, elapsed_s = grown + after - before, elapsed_s + span_s
        return grown / elapsed_s if elapsed_s >= _SHORTEST_SPAN_S else None

    def share(total: Callable[[Progress], float | None]) -> float | None:
        return None if (found := rate(total)) is None else min(1, found)

    return Pace(
        steps_per_s=rate(lambda progress: progress.env_steps),
        acting=share(lambda progress: progress.acting_s),
        learning=share(lambda progress: progress.learning_s),
        paced=share(lambda progress: progress.paced_s),
        queue_full=share(lambda progress: progress.queue.send_blocked_s),
        queue_empty=share(lambda progress: progress.queue.receive_blocked_s),
    )


def _elapsed_s(earlier: Progress, later: Progress) -> float:
    if earlier.seconds is None or later.seconds is None:
        return later.time - earlier.time
    return later.seconds - earlier.seconds
