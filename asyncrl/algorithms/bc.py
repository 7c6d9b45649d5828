"""Behaviour cloning: make the recorded actions likelier."""

from asyncrl import config
from asyncrl.algorithms.replay import ReplayAlgorithm
from asyncrl.episodes.chunks import MASKS
from asyncrl.policies.layers import Tensors


class BC(ReplayAlgorithm):
    Settings = config.BC

    def step(self, minibatch: Tensors) -> Tensors:
        distribution = self.policy.distribution
        outputs = distribution.masked(self.policy.network.forward(minibatch), minibatch.get(MASKS))
        loss = -distribution.log_prob(outputs, minibatch).mean()
        return {"policy_loss": loss.detach(), "grad_norm": self.optimizer.minimize(loss)}
