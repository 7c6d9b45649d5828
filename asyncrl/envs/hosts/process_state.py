"""What an env takes for its own although its whole process shares it: the current folder, and generators."""

import gc
import os
import random
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from asyncrl.seeding import derive_seed


class Generator(NamedTuple):
    """A source of random numbers, of whichever library."""

    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]
    seed: Callable[[int], object]


def _seed_numpy(seed: int) -> None:
    set_bit_generator(np.random.MT19937(seed))


GLOBAL_GENERATORS = (
    Generator(random.getstate, random.setstate, random.seed),
    Generator(get_bit_generator, set_bit_generator, _seed_numpy),
)


def find_generators() -> list[Generator]:
    """The global ones, and every other that exists, such as those that modules have made on import."""
    of_globals = random.seed.__self__, get_bit_generator()  # type: ignore[attr-defined]
    found = list(GLOBAL_GENERATORS)
    for item in gc.get_objects():
        if not issubclass(type(item), (random.Random, np.random.BitGenerator)) or item in of_globals:
            continue
        if isinstance(item, np.random.BitGenerator):
            get, put = partial(getattr, item, "state"), partial(setattr, item, "state")
            found.append(Generator(get, put, partial(_seed_bits, item)))
        elif not isinstance(item, random.SystemRandom):
            found.append(Generator(item.getstate, item.setstate, item.seed))
    if torch_type := getattr(sys.modules.get("torch"), "Generator", None):  # gc does not track these
        values = (v for m in list(sys.modules.values()) for v in list(getattr(m, "__dict__", {}).values()))
        of_torch = {id(value): value for value in values if type(value) is torch_type}
        found += [Generator(g.get_state, g.set_state, g.manual_seed) for g in of_torch.values()]
    return found


def seed_generators(generators: Sequence[Generator], seed: int) -> None:
    for number, generator in enumerate(generators):
        generator.seed(derive_seed(seed, number))


class ProcessState:
    """One env's own folder and generator states. They are the process's within each `with`."""

    def __init__(self, folder: Path | None, generators: Sequence[Generator], *, restores: bool) -> None:
        """`restores` is for a process that is not only envs', and so must be left as it was."""
        self.folder, self._generators, self._restores = folder, generators, restores
        self._states = self._outer_states = self._read()
        self._outer_folder = Path()
        self.next_seed: int | None = None
        """Set this to have the generators seeded at the next entry."""

    def __enter__(self) -> None:
        if self._restores:
            self._outer_states = self._read()
        if self.folder is not None:
            self._outer_folder = Path.cwd()
            os.chdir(self.folder)
        if self.next_seed is None:
            self._write(self._states)
        else:
            seed_generators(self._generators, self.next_seed)
            self.next_seed = None

    def __exit__(self, *_: object) -> None:
        self._states = self._read()
        if self._restores:
            self._write(self._outer_states)
        if self.folder is not None:
            self.folder = Path.cwd()
            if self._restores:
                os.chdir(self._outer_folder)

    def _read(self) -> list[Any]:
        return [generator.get_state() for generator in self._generators]

    def _write(self, states: list[Any]) -> None:
        for generator, state in zip(self._generators, states, strict=True):
            generator.set_state(state)


def _seed_bits(generator: np.random.BitGenerator, seed: int) -> None:
    generator.state = type(generator)(seed).state
