"""Gymnasium spaces as flat lists of leaves, each of which is one column; and an env's slots."""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np
from gymnasium import spaces
from msgspec import Struct
from msgspec.structs import asdict, replace

from asyncrl.episodes.chunks import Array
from asyncrl.episodes.schema import Keys, flatten, nest
from asyncrl.errors import ConfigError

MASK_KEY, MASKS_KEY = "action_mask", "action_masks"
"""PettingZoo's and gymnasium's name for an action mask, and that of Stable-Baselines3."""

_SUPPORTED = "Box, Discrete, MultiDiscrete, MultiBinary, or a Dict or Tuple of them"
_SMALLEST_IMAGE_SIDE = 5
_SMALLEST_CAMERA_SIDE = 32
_BRIGHTEST_PIXEL = 255
Slots = TypeVar("Slots", int, Array)


class _Leaf(Struct, frozen=True, tag=True):
    name: str
    """As one would write it, such as `observation['arm'][0]`."""
    path: Keys
    shape: tuple[int, ...]
    dtype: str

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))

    @property
    def nbytes(self) -> int:
        return self.size * np.dtype(self.dtype).itemsize

    @property
    def is_mask(self) -> bool:
        return self.path[:1] == (MASK_KEY,)

    @property
    def is_one_discrete(self) -> bool:
        """Whether it is a `Discrete`, whose values are scalars and not arrays."""
        return isinstance(self, DiscreteLeaf) and not self.shape

    def __str__(self) -> str:
        limits = "".join(f", {key} {value!r:.60}" for key, value in list(asdict(self).items())[4:] if value)
        return f"{self.name} of shape {self.shape} and dtype {self.dtype}{limits}"

    def pick(self, value: Any) -> Any:
        """This leaf's part of a nested value."""
        for key in self.path:
            value = value[key]
        return value


class BoxLeaf(_Leaf, frozen=True):
    low: tuple[float, ...] = ()
    """Flattened. Only actions have bounds here, since nothing depends on an observation's."""
    high: tuple[float, ...] = ()


class ImageLeaf(_Leaf, frozen=True):
    peak: float | None
    """The largest magnitude of a pixel, if the space bounds it."""

    @property
    def sides(self) -> tuple[int, ...]:
        return self.shape[-3:-1] if len(self.shape) > 2 and channels_last(self.shape) else self.shape[-2:]

    @property
    def is_picture(self) -> bool:
        """Whether it has a pixel's range or a camera's size. Otherwise it is just a table."""
        has_pixels = self.peak is not None and self.peak <= _BRIGHTEST_PIXEL
        return has_pixels or min(self.sides) >= _SMALLEST_CAMERA_SIDE


class DiscreteLeaf(_Leaf, frozen=True, tag="ChoiceLeaf"):  # the tag is stored
    """Discrete, MultiDiscrete or MultiBinary: each element is one of `size` values, counted from `start`."""

    sizes: tuple[int, ...]
    starts: tuple[int, ...]


Leaf = BoxLeaf | ImageLeaf | DiscreteLeaf


class Space(Struct, frozen=True):
    leaves: tuple[Leaf, ...]
    nesting: Any
    """The space's shape in dicts and lists, with the leaves' names in their places."""

    @property
    def discrete_leaves(self) -> list[DiscreteLeaf]:
        return [leaf for leaf in self.leaves if isinstance(leaf, DiscreteLeaf)]

    @property
    def has_images(self) -> bool:
        return any(isinstance(leaf, ImageLeaf) for leaf in self.leaves)

    @property
    def only_images(self) -> bool:
        return all(isinstance(leaf, ImageLeaf) for leaf in self.leaves)

    def nest(self, columns: Mapping[str, Any]) -> Any:
        """Arrange one value for each leaf as the space does."""
        return nest(self.nesting, columns)

    def with_leaf(self, leaf: Leaf) -> "Space":
        """With `leaf` in place of the one of its name. If it is new, the space becomes a dict by name."""
        leaves = {old.name: old for old in self.leaves} | {leaf.name: leaf}
        is_new = len(leaves) > len(self.leaves)
        return Space(tuple(leaves.values()), {name: name for name in leaves} if is_new else self.nesting)

    def with_box(self, name: str, shape: tuple[int, ...]) -> "Space":
        """With a column of floats of this shape: a new one, or in place of the one of that name."""
        return self.with_leaf(BoxLeaf(name, (), tuple(shape), "float32"))

    def to_gymnasium(self) -> Any:
        """Boxes come back unbounded, but for images."""
        parts = {leaf.name: _as_space(leaf) for leaf in self.leaves}
        return nest(self.nesting, parts, spaces.Dict, spaces.Tuple)


NO_SPACE = Space((), None)


class EnvSpec(Struct, frozen=True):
    """What all the sub-envs of a run have in common."""

    observation: Space
    action: Space
    width: int = 1
    """Sub-envs in one instance: more than 1 for a VectorEnv."""
    agents: "dict[str, EnvSpec] | None" = None
    """Set for a multi-agent env, which has no spaces of its own: those of its `possible_agents`, if any."""

    @property
    def slot_map(self) -> "SlotMap":
        return SlotMap(self.width)

    @property
    def of_one_env(self) -> "EnvSpec":
        """A policy suits a VectorEnv of any width."""
        return replace(self, width=1)

    @property
    def mask_size(self) -> int:
        return sum(sum(leaf.sizes) for leaf in self.action.discrete_leaves)

    @property
    def mask_starts(self) -> list[int]:
        """Where each discrete action begins in a mask."""
        return [0, *accumulate(size for leaf in self.action.discrete_leaves for size in leaf.sizes)][:-1]

    def difference(self, other: "EnvSpec") -> str | None:
        """Say how `other` is unlike this, if it is."""
        if other == self:
            return None
        ours, theirs = self._facts(), other._facts()
        expected, found = next(((a, b) for a, b in zip(ours, theirs, strict=False) if a != b), (self, other))
        return f"expected {expected}, found {found}"

    def _facts(self) -> list[Any]:
        if self.agents is None:
            return [*self.observation.leaves, *self.action.leaves, f"{self.width} sub-envs"]
        facts = [fact for spec in self.agents.values() for fact in spec._facts()]
        return [f"the agents {list(self.agents)}", *facts]


def describe(observation_space: Any, action_space: Any, width: int = 1) -> EnvSpec:
    """Raises `ConfigError`, naming the leaf, for a space that is not supported."""
    return EnvSpec(_space(observation_space, "observation"), _space(action_space, "action"), width)


def _space(root: Any, role: str) -> Space:
    leaves, nesting = flatten(root, role, _unpack_space)
    return Space(tuple(_leaf(name, *found) for name, found in leaves.items()), nesting)


def _unpack_space(space: Any, name: str) -> Any:
    if isinstance(space, spaces.Dict | spaces.Tuple) and len(space):
        return dict(space) if isinstance(space, spaces.Dict) else tuple(space)
    if not isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        raise ConfigError(f"the space of {name} is {' '.join(repr(space).split())}: use {_SUPPORTED}")
    return space


def _leaf(name: str, path: Keys, space: Any) -> Leaf:
    common = (name, path, tuple(map(int, space.shape or ())), np.dtype(space.dtype).name)
    if isinstance(space, spaces.Discrete):
        return DiscreteLeaf(*common, (int(space.n),), (int(space.start),))
    if isinstance(space, spaces.MultiDiscrete):
        return DiscreteLeaf(*common, tuple(space.nvec.ravel().tolist()), tuple(space.start.ravel().tolist()))
    if isinstance(space, spaces.MultiBinary):
        bits = int(np.prod(space.shape))
        return DiscreteLeaf(*common, (2,) * bits, (0,) * bits)
    low, high = space.low.astype(float).ravel(), space.high.astype(float).ravel()
    if name.startswith("action"):
        return BoxLeaf(*common, tuple(low.tolist()), tuple(high.tolist()))
    if _is_image(space):
        peak = float(max(np.abs(low).max(), np.abs(high).max()))
        return ImageLeaf(*common, peak if 0 < peak < 2**16 else None)
    return BoxLeaf(*common)


def _is_image(space: spaces.Box) -> bool:
    if len(space.shape) == 2:
        return bool(space.dtype == np.uint8) and min(space.shape) >= _SMALLEST_CAMERA_SIDE
    if len(space.shape) not in (3, 4):  # rank 4 is a stack of colour frames
        return False
    frame = space.shape[-3:]
    return min(frame[:2] if channels_last(frame) else frame[1:]) >= _SMALLEST_IMAGE_SIDE


def channels_last(shape: tuple[int, ...]) -> bool:
    """Whether the last three axes are height, width and channels, rather than channels first."""
    first, middle, last = shape[-3:]
    if (first == middle) != (middle == last):  # a square frame with any number of channels
        return first == middle
    return last <= first


def _as_space(leaf: Leaf) -> Any:
    dtype: Any = np.dtype(leaf.dtype)
    if isinstance(leaf, DiscreteLeaf):
        sizes, starts = np.reshape(leaf.sizes, leaf.shape), np.reshape(leaf.starts, leaf.shape)
        if not leaf.shape:
            return spaces.Discrete(int(sizes), start=int(starts))
        return spaces.MultiDiscrete(sizes, dtype, start=starts)
    if isinstance(leaf, ImageLeaf) and leaf.peak:
        return spaces.Box(0, leaf.peak, leaf.shape, np.float32)
    return spaces.Box(-np.inf, np.inf, leaf.shape, np.float32)


class SlotMap(Struct, frozen=True):
    """The arithmetic between env instances and slots. An instance has one slot for each sub-env."""

    width: int = 1

    def slots_of(self, index: int) -> slice:
        return slice(index * self.width, (index + 1) * self.width)

    def instance_of(self, slots: Slots) -> Slots:
        return slots // self.width

    def by_instance(self, of_slots: Array) -> Array:
        """Values for all the slots, in a row for each instance."""
        return of_slots.reshape(-1, self.width)

    def count_slots(self, instances: int) -> int:
        return instances * self.width

    def count_instances(self, num_envs: int) -> int:
        """As many as fit in `num_envs` slots, or else one."""
        return max(1, num_envs // self.width)

    def count_reserved(self, num_envs: int) -> int:
        """The slots that are set aside for `num_envs`, used or not."""
        return max(num_envs, self.width)
