"""Deep Q-learning (Mnih et al., 2015) with double targets (van Hasselt et al., 2016).

The dueling layers, the n-step returns and the priorities come from the head and the buffer.
"""

import torch
from torch import Tensor

from asyncrl import config
from asyncrl.algorithms.algorithm import Setup, value_at
from asyncrl.algorithms.batch import rows_at_once, split
from asyncrl.algorithms.losses import double_q_targets, squared_error
from asyncrl.algorithms.registry import Target
from asyncrl.algorithms.replay import ReplayAlgorithm, following
from asyncrl.compute.layers import Mlp
from asyncrl.compute.tensors import Tensors
from asyncrl.episodes.chunks import MASKS


class DQN(ReplayAlgorithm):
    Settings = config.DQN
    normalizes_rewards = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.target = Target(self.policy.network)
        self._target_age = torch.zeros((), dtype=torch.int64)

    def prepare(self, block: Tensors) -> Tensors:
        """The targets of a few steps are worked out together, from the networks as they are before those."""
        if self._target_age >= self.settings.target_interval:
            self.target.follow()
            self._target_age.zero_()
        self._target_age += len(block["rewards"]) // self.settings.batch_size
        parts = split(block, max(self.settings.batch_size, rows_at_once(following(block))))
        [action] = self.policy.spec.action.leaves
        return {
            **{leaf.name: block[leaf.name] for leaf in self.policy.inputs.leaves},
            **({"weights": block["weights"][:, None]} if self.settings.priority_exponent else {}),
            "actions": block[action.name][:, None],
            "targets": torch.cat([self._targets(part) for part in parts])[:, None],
        }

    def loss(self, minibatch: Tensors) -> tuple[Tensor, Tensors]:
        q = self.policy.network(minibatch).gather(1, minibatch["actions"])
        loss = squared_error(q, minibatch["targets"], minibatch.get("weights"))
        metrics = {"q_loss": loss, "q_mean": q}
        if self.settings.priority_exponent:
            metrics["errors"] = (q - minibatch["targets"])[:, 0]
        return loss, metrics

    def randomness(self, env_steps: int) -> float:
        return value_at(self.settings.epsilon, env_steps)

    def state(self) -> Tensors:
        return super().state() | {"target_age": self._target_age}

    def scale_values(self, factor: float) -> None:
        for network in (self.policy.network, self.target.network):
            if isinstance(layers := getattr(network, "actor", None), Mlp):  # a custom one learns the change
                layers.scale_outputs(factor)

    def _targets(self, transitions: Tensors) -> Tensor:
        after = following(transitions)
        next_q = self.policy.distribution.masked(self.policy.network(after), after.get(MASKS))
        return double_q_targets(transitions["rewards"], transitions["discounts"], next_q, self.target(after))
