"""One object from a raw observation to an env-ready action."""

from typing import Any

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor, nn

from asyncrl.config import Model
from asyncrl.envs.checks import MASK_KEY, BadData, ValueCheck, find_mask, flat_mask, leaf_value
from asyncrl.envs.spaces import BoxLeaf, ChoiceLeaf, EnvSpec, ImageLeaf, Leaf
from asyncrl.episodes.chunks import Array, Chunks, Columns
from asyncrl.policies.connectors import Connector, Normalize, OffsetChoices, Pipeline, ScaleBox
from asyncrl.policies.distributions import ActionDistribution
from asyncrl.policies.encoders import Tensors
from asyncrl.policies.layers import initialize
from asyncrl.policies.networks import ActorCritic

_LARGE_PARAMETERS = 500_000


class Weights(Struct, frozen=True):
    """A policy's whole state after `version` updates, on the CPU. Nobody changes it."""

    version: int
    state: Tensors


class Policy(nn.Module):
    """Connectors, network, mask and action scaling. Training and acting both go through these parts.

    Only `network` and `distribution` ever move to a GPU. The connectors stay on the CPU, with the envs.
    """

    has_seen_masks: Tensor
    """Whether any action was masked in training."""

    def __init__(self, spec: EnvSpec, model: Model, weights: Weights | int) -> None:
        """`weights` are loaded, or else they are the seed of new ones."""
        super().__init__()
        self.spec, self.model = spec, model
        normalized = [
            leaf for leaf in spec.observation.leaves if model.normalize_observations and _has_no_scale(leaf)
        ]
        self.from_env = Pipeline(Normalize(leaf) for leaf in normalized)  # type: ignore[arg-type]
        self.distribution = ActionDistribution(spec.action, model.initial_std)
        self.network = ActorCritic(spec, model, self.distribution.size)
        self.to_env = Pipeline(filter(None, map(_connector_to_env, spec.action.leaves)))
        self.register_buffer("has_seen_masks", torch.tensor(False))
        self.version = 0
        """The number of updates behind these weights."""
        self._check, self._random = ValueCheck(spec), np.random.default_rng()
        self.requires_grad_(False)
        if isinstance(weights, Weights):
            self.load(weights)
        else:
            initialize(self, torch.Generator().manual_seed(weights))

    @property
    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())

    @property
    def is_large(self) -> bool:
        """Whether its cost is arithmetic rather than overhead, so that a GPU or more threads would help."""
        return self.spec.observation.has_images or self.parameter_count >= _LARGE_PARAMETERS

    def settle(self) -> None:
        """Call this once every part is on its device for good, and not on a policy that is handed out.

        It makes the parts and their tensors plain attributes. `nn.Module` finds them by way of a failed
        lookup, which is half the cost of acting with a small net.
        """
        for module in self.modules():
            vars(module).update({**module._parameters, **module._buffers, **module._modules})

    def learn(self, chunks: Chunks) -> None:
        """Update all that is learned from experience without gradients."""
        self.from_env.learn(chunks)
        if not chunks.masks.all():
            self.has_seen_masks.fill_(True)

    def snapshot(self) -> Weights:
        return Weights(
            self.version, {name: value.to("cpu", copy=True) for name, value in self.state_dict().items()}
        )

    def load(self, weights: Weights) -> None:
        for name, tensor in self.state_dict().items():  # a quarter of the time of load_state_dict
            tensor.copy_(weights.state[name])
        self.version = weights.version

    def forward(self, observations: Tensors, masks: Tensor | None = None) -> Tensors:
        """The most likely actions for a batch of raw observations."""
        samples = self.distribution.mode(self._outputs(observations, masks))
        return samples | self.to_env.forward(samples)

    def act(self, observation: Any, info: Any = None, *, greedy: bool = True) -> Any:
        """The action for one observation, ready for `env.step`.

        Pass `info` if the env puts its action mask there. Raises `ValueError` if the observation does not
        fit the env's space, or the mask allows nothing.
        """
        spec = self.spec
        columns = {
            leaf.name: leaf_value(leaf, observation, leaf.shape)[None].copy()
            for leaf in spec.observation.leaves
        }
        mask = find_mask(observation, info) if spec.mask_size else None
        masks = np.ones((1, spec.mask_size), bool) if mask is None else flat_mask(spec, mask)[None]
        for problem in self._check.problems(columns, np.zeros(1), masks, np.ones(1, bool)).values():
            raise BadData(problem)
        outputs = self._outputs(to_tensors(columns), mask_tensor(masks))
        actions = self.actions_from(self.choose(outputs, None if greedy else self._random))
        return spec.action.nest({name: column[0] for name, column in actions.items()})

    def choose(self, outputs: Tensor, random: np.random.Generator | None) -> Columns:
        """Samples for masked outputs: drawn with `random`, or else the most likely ones."""
        if random is None:
            return to_arrays(self.distribution.mode(outputs))
        return self.distribution.sample(outputs, random)

    def actions_from(self, samples: Columns) -> Columns:
        return samples | to_arrays(self.to_env.forward(to_tensors(samples)))

    def _outputs(self, observations: Tensors, masks: Tensor | None) -> Tensor:
        inputs = observations | self.from_env.forward(observations)
        return self.distribution.masked(self.network.forward(inputs), masks)


def to_tensors(columns: Columns) -> Tensors:
    return {name: torch.from_numpy(column) for name, column in columns.items()}


def to_arrays(columns: Tensors) -> Columns:
    return {name: column.numpy() for name, column in columns.items()}


def mask_tensor(masks: Array) -> Tensor | None:
    """None where nothing is masked, which saves the work of masking."""
    return None if np.count_nonzero(masks) == masks.size else torch.from_numpy(masks)


def _connector_to_env(leaf: Leaf) -> Connector | None:
    if isinstance(leaf, BoxLeaf):
        return ScaleBox(leaf)
    assert isinstance(leaf, ChoiceLeaf)
    return OffsetChoices(leaf) if any(leaf.starts) or leaf.dtype != "int64" else None


def _has_no_scale(leaf: Leaf) -> bool:
    if isinstance(leaf, ImageLeaf):
        return leaf.peak is None
    return isinstance(leaf, BoxLeaf) and leaf.path[:1] != (MASK_KEY,)
