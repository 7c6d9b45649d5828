"""Axes with round numbers on them."""

import math
from collections.abc import Callable
from typing import NamedTuple

from asyncrl_tui.wording import compact, duration

_TIME_STEPS_S = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10_800, 21_600, 43_200)
_DAY_S = 86_400
_FINE = (1, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10, 15)
_REACH = 3 / 8
"""From the middle of a row to its outermost dot, in rows."""


class Scale(NamedTuple):
    low: float
    high: float
    ticks: dict[float, str]

    def place(self, value: float, size: int) -> int:
        """Which of `size` positions is nearest to `value`."""
        return min(size - 1, max(0, round((value - self.low) / (self.high - self.low) * (size - 1))))


def value_scale(low: float, high: float, rows: int) -> Scale:
    """The tightest scale whose ticks are round numbers in the middles of evenly spaced rows."""
    low, high = _spread(low, high)
    scales = []
    for rows_a_tick in (2,) if rows < 8 else (2, 3) if rows < 16 else (3, 4, 5):
        step = _round_up((high - low) / rows * rows_a_tick, _FINE)
        while True:
            unit = step / rows_a_tick
            first = math.floor(low / unit + _REACH)
            bottom, top = (first - _REACH) * unit, (first + rows - 1 + _REACH) * unit
            if top >= high:
                break
            step = _round_up(step * 1.1, _FINE)
        scales.append(Scale(bottom, top, _ticks(bottom, top, step, compact)))
    return min(scales, key=lambda scale: scale.high - scale.low)


def steps_scale(low: float, high: float, most_gaps: int) -> Scale:
    low, high = _spread(low, high)
    return Scale(low, high, _ticks(low, high, _round_up(max(1, (high - low) / max(1, most_gaps))), compact))


def time_scale(low: float, high: float, most_gaps: int) -> Scale:
    low, high = _spread(low, high)
    least = (high - low) / max(1, most_gaps)
    step = next((step for step in _TIME_STEPS_S if step >= least), _DAY_S * math.ceil(least / _DAY_S))
    return Scale(low, high, _ticks(low, high, step, lambda value, _: _short_duration(value)))


def _spread(low: float, high: float) -> tuple[float, float]:
    """A flat line needs some room around it."""
    if high - low > max(1e-6 * max(abs(low), abs(high)), 1e-100):
        return low, high
    return (low - abs(low) / 10, high + abs(high) / 10) if abs(high) > 1e-90 else (0, 1)


def _round_up(size: float, factors: tuple[float, ...] = (1, 2, 2.5, 5, 10, 20)) -> float:
    power: float = 10.0 ** math.floor(math.log10(size))
    return next(factor * power for factor in factors if factor * power >= size)


def _ticks(low: float, high: float, step: float, write: Callable[[float, int], str]) -> dict[float, str]:
    values = [n * step for n in range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)]
    digits = max(3, 2 + math.floor(math.log10(max(abs(low), abs(high), step) / step)))
    return {value: write(value, digits) for value in values}


def _short_duration(seconds: float) -> str:
    return " ".join(part for part in duration(seconds).split() if not part.startswith("00")).removesuffix(
        " 0h"
    )
