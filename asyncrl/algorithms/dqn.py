"""Deep Q-learning (Mnih et al., 2015) with double targets (van Hasselt et al., 2016).

The network's dueling head, the n-step returns and the priorities come from the policy and the buffer.
"""

import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from asyncrl import config
from asyncrl.algorithms.algorithm import Setup
from asyncrl.algorithms.batch import rows_at_once, split
from asyncrl.algorithms.replay import ReplayAlgorithm, following
from asyncrl.algorithms.schedules import value_at
from asyncrl.algorithms.target import Target
from asyncrl.episodes.chunks import MASKS
from asyncrl.policies.layers import Tensors
from asyncrl.policies.networks import Network


class DQN(ReplayAlgorithm):
    Settings = config.DQN
    normalizes_rewards = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.target = Target(self.policy.network, self.optimizer.weights)
        self._target_age = torch.zeros((), dtype=torch.int64)
        self._action = self.policy.spec.action.leaves[0].name

    def state(self) -> Tensors:
        return super().state() | {"target": self.target.weights, "target_age": self._target_age}

    def randomness(self, env_steps: int) -> float:
        return value_at(self.settings.epsilon, env_steps)

    def scale_values(self, factor: float) -> None:
        for network in (self.policy.network, self.target.network):
            if isinstance(network, Network):  # a user's own has no known output layer, and learns the change
                network.actor.scale_outputs(factor)

    def prepare(self, block: Tensors) -> Tensors:
        """The targets of a few steps are worked out together, from the networks as they are before those."""
        if self._target_age >= self.settings.target_interval:
            self.target.follow(1.0)
            self._target_age.zero_()
        self._target_age += len(block["rewards"]) // self.settings.batch_size
        after = following(block)
        pieces = split(after, max(self.settings.batch_size, rows_at_once(after)))
        values = torch.cat([self._value(piece) for piece in pieces])
        targets = torch.addcmul(block["rewards"][:, None], block["discounts"][:, None], values)
        kept = {name: block[name] for name in (*(leaf.name for leaf in self.policy.inputs.leaves), "weights")}
        return kept | {"targets": targets, "actions": block[self._action][:, None]}

    def _value(self, inputs: Tensors) -> Tensor:
        """The online network picks the best allowed action, and the target network rates it."""
        q = self.policy.distribution.masked(self.policy.network.forward(inputs), inputs.get(MASKS))
        return self.target.network.forward(inputs).gather(1, q.argmax(1, keepdim=True))

    def step(self, minibatch: Tensors) -> Tensors:
        q, targets = (
            self.policy.network.forward(minibatch).gather(1, minibatch["actions"]),
            minibatch["targets"],
        )
        result = {"q_mean": q.detach()}
        if self.settings.priority_exponent:
            loss = (mse_loss(q, targets, reduction="none")[:, 0] * minibatch["weights"]).mean()
            result["errors"] = (q.detach() - targets)[:, 0]
        else:
            loss = mse_loss(q, targets)
        return result | {"q_loss": loss.detach(), "grad_norm": self.optimizer.minimize(loss)}
