"""Independent random streams from one seed."""

from enum import IntEnum

import numpy as np


class Stream(IntEnum):
    """What a seed is for. The values are part of what a seed means: never renumber them."""

    ENV = 0
    ACTING = 1
    EPISODE_IDS = 2
    LEARNER = 3
    GLOBALS = 4
    EVALUATION = 5
    RESUME = 6


def derive_seed(seed: int, *path: int) -> int:
    """Return a seed whose stream is independent of every other `seed` and `path`.

    It is below 2**31, which every simulator accepts.
    """
    return int(np.random.SeedSequence(seed, spawn_key=path).generate_state(1)[0] >> 1)
