"""Settings that change as training goes on."""

import numpy as np

from asyncrl.config.values import Schedule


def value_at(schedule: Schedule, env_steps: int) -> float:
    """A constant's value, or a point on the lines through a schedule, which stays level beyond its ends."""
    if isinstance(schedule, tuple):
        steps, values = zip(*schedule, strict=True)
        return float(np.interp(env_steps, steps, values))
    return schedule


def annealed(schedule: Schedule, until_steps: int | None) -> Schedule:
    """Make a constant fall to zero at `until_steps`. A schedule of points is left as it is."""
    if isinstance(schedule, tuple) or until_steps is None:
        return schedule
    return ((0, schedule), (until_steps, 0.0))
