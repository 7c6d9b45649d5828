"""The steps between an env and a network, as ordered pipelines."""

import copy
from collections.abc import Iterable
from typing import TypeVar

from torch import Tensor, nn

from asyncrl.envs.spaces import Space
from asyncrl.errors import ConfigError
from asyncrl.policies.layers import Tensors

Column = TypeVar("Column")
REWARD = "reward"


class Connector(nn.Module):
    """Changes columns on their way from env to policy, from policy to env, or from episodes to learner.

    A column is a tensor with a row for each observation or step. It is named as one would write it:
    `observation`, `observation['arm']`, `action`, `reward`.

    Its buffers are its state. Only the learner's copy changes them, in `learn`, and they travel with
    the weights, so they are versioned, saved, and frozen wherever the weights are.
    """

    looks_back = False
    """From env to policy: also get the `reward` that came with the observation, and the last `action`."""

    def __init__(self) -> None:
        super().__init__()
        self.memory: Tensors = {}
        """From env to policy: columns to carry through each episode, as they are at its start, without the
        batch axis. They come to `forward` with the rest, and it returns their new values."""

    def bind(self, observations: Space, actions: Space) -> Space:
        """From env to policy: set up for these spaces, and return what the observations will become."""
        return observations

    def forward(self, columns: Tensors) -> Tensors:
        """Return the columns that this connector replaces or adds. Leave the ones given unchanged."""
        raise NotImplementedError

    def learn(self, columns: Tensors) -> None:
        """Update the state from what `forward` was given for the steps of one batch."""

    def own_copy(self) -> "Connector":
        """Each policy needs its own tensors and its own `bind`. Other attributes stay shared."""
        if not self.state_dict() and type(self).bind is Connector.bind:
            return self
        clone = copy.copy(self)
        for registry in ("_buffers", "_parameters", "_modules", "memory"):
            vars(clone)[registry] = copy.deepcopy(getattr(self, registry))
        return clone


class Pipeline(nn.Module):
    def __init__(self, connectors: Iterable[Connector]) -> None:
        super().__init__()
        self.steps = list(connectors)
        self.connectors = nn.ModuleList(self.steps)
        self.memory: Tensors = {}
        self._learners: dict[int, list[str]] = {}
        """For each connector that learns, the columns that it reads."""

    @property
    def looks_back(self) -> bool:
        return any(connector.looks_back for connector in self.steps)

    def bind(self, observations: Space, actions: Space) -> Space:
        for place, connector in enumerate(self.steps):
            names = [leaf.name for leaf in observations.leaves]
            observations = connector.bind(observations, actions)
            if type(connector).learn is not Connector.learn:
                self._learners[place] = getattr(connector, "reads", names)
            for name in self.memory.keys() & connector.memory.keys():
                raise ConfigError(f"connectors.env_to_policy: two connectors have a memory named {name!r}")
            self.memory |= connector.memory
        return observations

    def forward(self, columns: Tensors) -> Tensors:
        """The changed columns; and under `<place>:<name>`, changed ones that a connector will learn from."""
        changed: Tensors = {}
        seen: Tensors = {}
        for place, connector in enumerate(self.steps):
            if changed and place in self._learners:
                seen |= {
                    f"{place}:{name}": changed[name] for name in self._learners[place] if name in changed
                }
            changed |= connector.forward(columns | changed)
        return changed | seen

    def seen_by(self, place: int, raw: dict[str, Column], changed: dict[str, Column]) -> dict[str, Column]:
        """What the connector at `place` was given, out of what went into `forward` and what came out."""
        return {
            name: changed[key] if (key := f"{place}:{name}") in changed else raw[name]
            for name in self._learners[place]
        }

    def learn(self, raw: Tensors, changed: Tensors, rows: Tensor) -> None:
        for place in self._learners:
            self.steps[place].learn(
                {k: v.index_select(0, rows) for k, v in self.seen_by(place, raw, changed).items()}
            )
