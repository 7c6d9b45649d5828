"""One object from a raw observation to an env-ready action."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from asyncrl.compute.layers import check_room_to_train, initialize
from asyncrl.compute.tensors import Tensors, copy_out, to_arrays, to_tensors
from asyncrl.envs.spaces import EnvSpec
from asyncrl.episodes.chunks import Chunks, Columns
from asyncrl.errors import ConfigError
from asyncrl.events import Event
from asyncrl.policies.batched import Player, blank_samples
from asyncrl.policies.builtin_connectors import ENV_TO_POLICY, action_scalers
from asyncrl.policies.connectors import REWARD, Connector, Pipeline, build_connectors
from asyncrl.policies.custom import CustomEncoder
from asyncrl.policies.distributions import ActionDistribution
from asyncrl.policies.heads import head_of, with_default_sizes
from asyncrl.policies.lstm import STATE
from asyncrl.policies.networks import CustomNetwork, Encoder, Network, build_encoder, cnns, describe_encoder
from asyncrl.policies.normalizer import Normalize, Statistics
from asyncrl.policies.weights import SINGLE_POLICY, PolicySpec, PolicyWeights, Weights

_LARGE_PARAMETERS = 500_000
_MANY_PRODUCTS = 10_000_000
_BOOKKEEPING_BYTES = 20
_EXPLORES = "explores"
_FORMAT_1_VARIANCE_FLOOR = 1e-8


class Policy(nn.Module):
    """Connectors, network, mask and action scaling. Training and acting both go through these parts.

    Only `network` and `distribution` ever move to a GPU. The connectors stay on the CPU, with the envs.
    """

    has_seen_masks: Tensor
    """Whether any action was masked in training."""
    randomness: Tensor
    """The share of actions that are sampled uniformly instead, unless it is acting greedily."""

    def __init__(self, spec: EnvSpec, policy_spec: PolicySpec, seed: int | None) -> None:
        """With no `seed`, it holds no weights until `load` gives it some."""
        super().__init__()
        self.spec, self.policy_spec = spec, (policy_spec := with_default_sizes(policy_spec, spec))
        connectors = _from_env(policy_spec)
        self._final_normalizers = [last for last in connectors[-1:] if isinstance(last, Normalize)]
        """One or none. As an attribute of its own, it would be saved twice."""
        self.from_env = Pipeline(connectors, defers_last=bool(self._final_normalizers))
        self.inputs = self.from_env.bind(policy_spec.observed(spec.observation), spec.action)
        """The space that the network sees."""
        head = head_of(policy_spec)
        head.check(spec.action)
        parts = [head.distribution(leaf, policy_spec.model) for leaf in spec.action.leaves]
        self.distribution = ActionDistribution(spec.action, parts)
        self.network: Network | CustomNetwork
        if policy_spec.model.network is None:
            self.network = Network(self.inputs, policy_spec, head, self.distribution.size, seed or 0)
        else:
            self.network = CustomNetwork(self.inputs, policy_spec, self.distribution.size, seed or 0)
        self._cnns = cnns(self.network)
        own = build_connectors("policy_to_env", policy_spec.connectors.policy_to_env, {})
        self.to_env = Pipeline([*own, *action_scalers(spec.action)])
        self.register_buffer("has_seen_masks", torch.tensor(False))
        self.register_buffer("randomness", torch.tensor(0.0))
        self.version = 0
        """The number of batches behind these weights."""
        self._randomness = 0.0
        learned = (*self.network.parameters(), *self.distribution.parameters())
        self._trainable = [parameter for parameter in learned if parameter.requires_grad]
        self.requires_grad_(False).eval()
        if seed is not None:
            check_room_to_train(self.parameter_count)
            initialize(self, seed)

    @classmethod
    def restore(cls, weights: Weights, version: int = 0) -> "Policy":
        policy = cls(weights.spec, weights.policy_spec, None)
        shapes = {name: tuple(tensor.shape) for name, tensor in policy.state_dict().items()}
        stored = {name: array.shape for name, array in weights.state.items()}
        for name, _ in sorted(shapes.items() ^ stored.items()):
            raise ConfigError(
                f"the model or a connector has changed since the policy was saved: {name} was "
                f"{stored.get(name, 'absent')}, and is now {shapes.get(name, 'absent')}"
            )
        policy.load(weights)
        policy.version = version
        return policy

    def act(
        self,
        observation: Any,
        info: Any = None,
        *,
        action_mask: Any = None,
        reward: float = 0.0,
        greedy: bool = True,
    ) -> Any:
        """The action for one observation, ready for `env.step`.

        Pass `info` if the env puts its action mask there, `action_mask=env.action_masks()` if it has that
        method, and `reward` if the policy has the previous_reward connector. Raises `ValueError` if the
        observation does not fit the env's space, or the mask allows nothing. A recurrent policy needs
        `reset` between episodes.
        """
        return self._player.act(observation, info, action_mask=action_mask, reward=reward, greedy=greedy)

    def reset(self) -> None:
        """Make `act` forget the episode so far."""
        self._player.reset()

    def player(self) -> Player:
        """An `act` and `reset` with a recurrent state of their own, for playing several episodes at once."""
        return Player(self)

    @cached_property
    def _player(self) -> Player:
        return Player(self)

    @property
    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())

    @property
    def is_large(self) -> bool:
        """Whether its cost is arithmetic rather than overhead, so that a GPU or more threads would help."""
        return self.inputs.has_images or self.parameter_count >= _LARGE_PARAMETERS

    def is_large_for(self, rows: int) -> bool:
        """The same, for training on minibatches of this size."""
        return self.is_large or rows * self.parameter_count >= _MANY_PRODUCTS

    @property
    def is_built_in(self) -> bool:
        """Whether none of the user's code is in its network or distribution."""
        model = self.policy_spec.model
        return model.encoder is None and model.network is None and self.policy_spec.has_built_in_head

    @property
    def has_batch_norm(self) -> bool:
        return self.policy_spec.model.normalization == "batch"

    @property
    def step_bytes(self) -> int:
        """About what one step takes in a batch: its observation, and what connectors add to that."""
        raw = {(leaf.name, leaf.shape) for leaf in self.spec.observation.leaves}
        added = [leaf for leaf in self.inputs.leaves if (leaf.name, leaf.shape) not in raw]
        leaves = *self.spec.observation.leaves, *added, *self.spec.action.leaves, *self.spec.action.leaves
        return sum(leaf.nbytes for leaf in leaves) + self.spec.mask_size + _BOOKKEEPING_BYTES

    def encoders(self) -> dict[str, str]:
        """In words, how each input reaches the network."""
        normalized = {name for c in self.from_env.steps if isinstance(c, Normalize) for name in c.reads or ()}
        is_own = self.policy_spec.model.encoder is not None or self.policy_spec.model.network is not None
        return {
            leaf.name: "normalised, " * (leaf.name in normalized)
            + ("your own module" if is_own else describe_encoder(leaf, self.policy_spec))
            for leaf in self.inputs.leaves
        }

    def new_encoder(self, seed: int) -> Encoder | CustomEncoder:
        """One like the network's, with weights of its own, as for a critic. It gives `size` features."""
        encoder = build_encoder(self.inputs, self.policy_spec, seed)
        initialize(encoder, seed)
        for new, measured in zip(cnns(encoder), self._cnns, strict=False):
            new.scale = measured.scale
        return encoder.train()

    def normalized(self, inputs: Columns) -> Columns:
        """Recorded inputs, with a final normaliser applied."""
        return self.frozen_normalizer()(inputs)

    def frozen_normalizer(self) -> Callable[[Columns], Columns]:
        """`normalized` for many calls, with the statistics as they stand."""
        if not self._final_normalizers:
            return dict
        normalize = self._final_normalizers[0].for_arrays()
        return lambda inputs: inputs | normalize(inputs)

    def statistics(self) -> Statistics:
        """Those of a final normaliser, as they stand. They are empty if there are none yet."""
        return self._final_normalizers[0].statistics() if self._final_normalizers else {}

    def initial_state(self) -> Tensors:
        """What is carried from step to step, as it is at an episode's start, without the batch axis."""
        state = dict(self.from_env.memory)
        if self.policy_spec.model.memory:
            state[STATE] = torch.zeros(2 * self.policy_spec.model.memory_size, dtype=torch.float32)
        if self.from_env.looks_back:
            state |= {name: rows[0] for name, rows in to_tensors(blank_samples(self.spec.action)).items()}
        return state

    def forward(
        self, observations: Tensors, masks: Tensor | None, rewards: Tensor | None, state: Tensors
    ) -> tuple[Tensors, Tensors]:
        """The most likely actions for a batch of raw observations, and the recurrent state after them."""
        inputs = observations | state | ({} if rewards is None else {REWARD: rewards})
        inputs |= self.from_env(inputs)
        outputs, lstm_state = self.network(inputs, with_state=True)
        samples = self.distribution.mode(self.distribution.masked(outputs, masks))
        after = inputs | lstm_state | samples
        return samples | self.to_env(samples), {name: after[name] for name in state}

    def noise(self, rows: int, random: np.random.Generator) -> Columns:
        """All that is random in the choice of an action, for each row."""
        noise = self.distribution.noise(rows, random)
        return noise | {_EXPLORES: random.random(rows) < self._randomness} if self._randomness else noise

    def choose(self, outputs: Tensor, noise: Columns | None) -> Columns:
        """Samples for masked outputs: made with `noise`, or else the most likely ones."""
        if noise is None:
            return to_arrays(self.distribution.mode(outputs))
        samples = self.distribution.sample(outputs, noise)
        if self._randomness and (rows := noise[_EXPLORES]).any():
            for name, column in self.distribution.uniform(outputs, noise).items():
                samples[name][rows] = column[rows]
        return samples

    def unfreeze(self, device: torch.device) -> None:
        """Ready it for learning on `device`. What the user's own modules had frozen stays so."""
        for part in (self.network, self.distribution):
            part.to(device).train()
        for parameter in self._trainable:
            parameter.requires_grad_()

    def explore(self, randomness: float) -> None:
        self.randomness.fill_(randomness)
        self._randomness = randomness

    def learn(self, chunks: Chunks) -> list[Event]:
        """Update all that is learned from experience without gradients. Return what to report."""
        if not chunks.masks.all():
            self.has_seen_masks.fill_(True)
        for cnn in self._cnns:
            cnn.measure(chunks.observations | chunks.inputs)
        return self.from_env.learn(chunks)

    def snapshot(self) -> Weights:
        return Weights(self.spec, self.policy_spec, copy_out(self.state_dict()))

    def policies(self) -> PolicyWeights:
        return PolicyWeights(self.version, {SINGLE_POLICY: self.snapshot()}, self.policy_spec)

    def load(self, weights: Weights) -> None:
        for name, tensor in self.state_dict().items():  # a quarter of the time of load_state_dict
            tensor.copy_(torch.from_numpy(weights.state[name]))
        self._randomness = float(weights.state["randomness"])


def _from_env(policy_spec: PolicySpec) -> list[Connector]:
    connectors = build_connectors("env_to_policy", policy_spec.connectors.env_to_policy, ENV_TO_POLICY)
    if policy_spec.model.normalize_observations and not any(isinstance(c, Normalize) for c in connectors):
        connectors.append(Normalize())
    for connector in connectors:
        if isinstance(connector, Normalize) and not policy_spec.measures_scales:
            connector.variance_floor = _FORMAT_1_VARIANCE_FLOOR
    return connectors
