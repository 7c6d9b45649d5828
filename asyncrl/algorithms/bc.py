"""Behaviour cloning: make the recorded actions likelier."""

from torch import Tensor

from asyncrl import config
from asyncrl.algorithms.replay import ReplayAlgorithm
from asyncrl.compute.tensors import Tensors
from asyncrl.episodes.chunks import MASKS


class BC(ReplayAlgorithm):
    Settings = config.BC

    def loss(self, minibatch: Tensors) -> tuple[Tensor, Tensors]:
        distribution = self.policy.distribution
        outputs = distribution.masked(self.policy.network(minibatch), minibatch.get(MASKS))
        loss = -distribution.log_prob(outputs, minibatch).mean()
        return loss, {"policy_loss": loss}
