"""The arithmetic between env instances and slots. An instance has `width` slots: one for each sub-env."""

from dataclasses import dataclass
from typing import TypeVar

from asyncrl.episodes.chunks import Array

Slots = TypeVar("Slots", int, Array)


@dataclass(frozen=True)
class SlotMap:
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
