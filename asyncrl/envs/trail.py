"""What each slot has done lately, for incident reports and restart decisions."""

from typing import Any

import numpy as np

from asyncrl.envs.board import NO_SEED, Board
from asyncrl.envs.mail import MOVES, Kind
from asyncrl.envs.spaces import EnvSpec
from asyncrl.episodes.chunks import Array, Columns

_ACTIONS_KEPT = 8
_LARGEST_ACTION = 256


class Trail:
    def __init__(self, spec: EnvSpec, board: Board) -> None:
        self._spec, self._board = spec, board
        slots = len(board.commands)
        self.steps = np.zeros(slots, np.int64)
        """The steps that each slot has completed, over all of its instances."""
        self._episode_starts = np.zeros(slots, np.int64)
        self.kinds: dict[int, Kind] = {}
        """The spaces of all the agents seen so far, in a multi-agent env."""
        columns = board.actions if spec.agents is None else {MOVES: np.empty(slots, object)}
        self._actions = {
            name: np.zeros((_ACTIONS_KEPT, *column.shape), column.dtype) for name, column in columns.items()
        }

    def note_reset(self, slots: Array) -> None:
        self._episode_starts[slots] = self.steps[slots]

    def note_actions(self, slots: Array, actions: Columns) -> None:
        position = self.steps[slots] % _ACTIONS_KEPT
        for name, column in actions.items():
            self._actions[name][position, slots] = column

    def episode_steps(self, slot: int) -> int:
        return int(self.steps[slot] - self._episode_starts[slot])

    def steps_of(self, index: int) -> int:
        width = self._spec.width
        return int(self.steps[index * width : (index + 1) * width].sum())

    def details(self, slot: int, *, in_step: bool) -> dict[str, Any]:
        """The fields of an `EnvFault` that help to reproduce it. `in_step` adds the action that failed."""
        start, now = self._episode_starts[slot], self.steps[slot]
        recent = range(max(start, now + in_step - _ACTIONS_KEPT), now + in_step)
        seed = int(self._board.seeds[slot])
        return {
            "episode_seed": None if seed == NO_SEED else seed,
            "episode_step": int(now - start),
            "last_actions": tuple(self._action(step % _ACTIONS_KEPT, slot) for step in recent),
        }

    def _action(self, position: int, slot: int) -> Any:
        values = {name: ring[position, slot] for name, ring in self._actions.items()}
        if MOVES in values:
            return {
                move.agent: _shown(self.kinds[move.kind].unpack_action(move.action)) for move in values[MOVES]
            }
        return _shown(self._spec.action.nest(values))


def _shown(action: Any) -> Any:
    if isinstance(action, dict):
        return {key: _shown(part) for key, part in action.items()}
    if isinstance(action, tuple):
        return tuple(map(_shown, action))
    return (action if action.size <= _LARGEST_ACTION else action.flat[:_LARGEST_ACTION]).tolist()
