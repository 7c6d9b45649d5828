"""Deep Q-learning (Mnih et al., 2015) with double targets (van Hasselt et al., 2016).

The network's dueling head, the n-step returns and the priorities come from the policy and the buffer.
"""

import torch
from torch.nn.functional import huber_loss

from asyncrl import config
from asyncrl.algorithms.algorithm import Setup
from asyncrl.algorithms.batch import split
from asyncrl.algorithms.replay import MASKS, ReplayAlgorithm, following
from asyncrl.algorithms.schedules import value_at
from asyncrl.algorithms.target import Target
from asyncrl.policies.layers import Tensors

_ROWS_AT_ONCE = 1024


class DQN(ReplayAlgorithm):
    Settings = config.DQN

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.target = Target(self.policy.network, self.optimizer.weights)
        self._target_age = torch.zeros((), dtype=torch.int64)
        self._action = self.policy.spec.action.leaves[0].name

    def state(self) -> Tensors:
        return super().state() | {"target": self.target.weights, "target_age": self._target_age}

    def randomness(self, env_steps: int) -> float:
        return value_at(self.settings.epsilon, env_steps)

    def prepare(self, draw: Tensors) -> None:
        """The target network stands still during a draw, so it can rate all the next observations at once."""
        if self._target_age >= self.settings.target_interval:
            self.target.follow(1.0)
            self._target_age.zero_()
        self._target_age += len(draw["rewards"]) // self.settings.batch_size
        next_q = torch.cat(
            [self.target.network.forward(part) for part in split(following(draw), _ROWS_AT_ONCE)]
        )
        draw["targets_by_action"] = torch.addcmul(
            draw["rewards"][:, None], draw["discounts"][:, None], next_q
        )

    def step(self, minibatch: Tensors) -> Tensors:
        network, after = self.policy.network, following(minibatch)
        with torch.no_grad():
            best = self.policy.distribution.masked(network.forward(after), after.get(MASKS)).argmax(
                1, keepdim=True
            )
            targets = minibatch["targets_by_action"].gather(1, best)
        q = network.forward(minibatch).gather(1, minibatch[self._action][:, None])
        result = {"q_mean": q.detach()}
        if self.settings.priority_exponent:
            loss = (huber_loss(q, targets, reduction="none")[:, 0] * minibatch["weights"]).mean()
            result["errors"] = (q.detach() - targets)[:, 0]
        else:
            loss = huber_loss(q, targets)
        return result | {"q_loss": loss.detach(), "grad_norm": self.optimizer.minimize(loss)}
