"""The steps between an env and a network, as ordered pipelines."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from asyncrl.compute.tensors import Tensors, to_tensors
from asyncrl.config.imports import build
from asyncrl.envs.spaces import Space
from asyncrl.episodes.chunks import Chunks, Columns, take
from asyncrl.errors import ConfigError
from asyncrl.events import Event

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
    reads: list[str] | None = None
    """From env to policy: the columns that `learn` needs. Default: every observation column."""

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

    def learn_from(self, columns: Columns, chunks: Chunks) -> list[Event]:
        """From env to policy: `learn`, given a row for each observation. Return what to report."""
        # From the observations that were acted on: one that lies on a chunk boundary counts once.
        self.learn(to_tensors(take(columns, chunks.step_rows)))
        return []

    def own_copy(self) -> "Connector":
        """Each policy needs its own tensors and its own `bind`. Other attributes stay shared."""
        if not self.state_dict() and type(self).bind is Connector.bind:
            return self
        clone = copy.copy(self)
        for registry in ("_buffers", "_parameters", "_modules", "memory"):
            vars(clone)[registry] = copy.deepcopy(getattr(self, registry))
        return clone


class Pipeline(nn.Module):
    def __init__(self, connectors: Iterable[Connector], *, defers_last: bool = False) -> None:
        """With `defers_last`, what the last one gives is not recorded: whoever needs it works it out."""
        super().__init__()
        self.steps = list(connectors)
        self.recorded = self.steps[:-1] if defers_last else self.steps
        self.connectors = nn.ModuleList(self.steps)
        self.memory: Tensors = {}
        self._learners: dict[int, list[str]] = {}
        """For each connector that learns, the columns that it reads."""
        self._unchecked: dict[int, Space] = {}

    @property
    def looks_back(self) -> bool:
        return any(connector.looks_back for connector in self.steps)

    def bind(self, observations: Space, actions: Space) -> Space:
        for place, connector in enumerate(self.steps):
            names = [leaf.name for leaf in observations.leaves]
            self._unchecked[place] = observations = connector.bind(observations, actions)
            if type(connector).learn is not Connector.learn or connector.reads:
                self._learners[place] = names if connector.reads is None else connector.reads
            for name in self.memory.keys() & connector.memory.keys():
                raise ConfigError(f"connectors.env_to_policy: two connectors have a memory named {name!r}")
            self.memory |= connector.memory
        return observations

    def forward(self, columns: Tensors) -> Tensors:
        return self._through(self.steps, columns)

    def to_record(self, columns: Tensors) -> Tensors:
        """As `forward`, but for a connector that is deferred."""
        return self._through(self.recorded, columns)

    def learn(self, chunks: Chunks) -> list[Event]:
        events: list[Event] = []
        for place in self._learners:
            events += self.steps[place].learn_from(self._seen_by(place, chunks), chunks)
        return events

    def _through(self, connectors: list[Connector], columns: Tensors) -> Tensors:
        """The changed columns; and under `<place>:<name>`, changed ones that a connector will learn from."""
        changed: Tensors = {}
        seen: Tensors = {}
        for place, connector in enumerate(connectors):
            if changed and place in self._learners:
                read = (name for name in self._learners[place] if name in changed)
                seen |= {f"{place}:{name}": changed[name] for name in read}
            changed |= connector(columns | changed)
            if place in self._unchecked:
                self._check(place, columns | changed)
        return changed | seen

    def _check(self, place: int, columns: Tensors) -> None:
        """Once, that a connector gives the shapes that its `bind` promised."""
        for leaf in self._unchecked[place].leaves:
            if (shape := tuple(columns[leaf.name].shape[1:]) if leaf.name in columns else None) != leaf.shape:
                raise ConfigError(
                    f"connectors.env_to_policy: {type(self.steps[place]).__name__} gave {leaf.name} rows of "
                    f"shape {shape}, and its `bind` says {leaf.shape}"
                )
        self._unchecked.pop(place, None)

    def _seen_by(self, place: int, chunks: Chunks) -> Columns:
        """What the connector at `place` was given, out of the observations and what `to_record` gave."""
        prefix = f"{place}:" if place < len(self.recorded) else ""
        changed = {key.removeprefix(prefix): c for key, c in chunks.inputs.items() if key.startswith(prefix)}
        seen = chunks.observations | changed
        return {name: seen[name] for name in self._learners[place]}


def build_connectors(pipeline: str, parts: Iterable[Any], built_in: Mapping[str, Any]) -> list[Connector]:
    return [build(f"connectors.{pipeline}", part, Connector, built_in).own_copy() for part in parts]
