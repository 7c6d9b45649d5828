"""The networks that algorithms train."""

import torch
from torch import Tensor, nn

from asyncrl.config import Model
from asyncrl.envs.spaces import EnvSpec
from asyncrl.policies.encoders import Encoder, Tensors
from asyncrl.policies.layers import Mlp
from asyncrl.policies.moments import RunningMoments

_RETURN_MEMORY_BATCHES = 30
_SMALLEST_VARIANCE = 1e-8


class Critic(nn.Module):
    """A value function whose outputs are in standard units, so that no scale of reward needs tuning.

    This is PopArt (van Hasselt et al., 2016): when the units change, the values do not.
    """

    def __init__(self, inputs: int, hidden: tuple[int, ...], activation: str) -> None:
        super().__init__()
        self.layers = Mlp(inputs, hidden, 1, activation, output_gain=1.0)
        self.returns = RunningMoments((), memory=_RETURN_MEMORY_BATCHES)

    def forward(self, features: Tensor) -> Tensor:
        """Outputs of shape (B, 1)."""
        return self.layers.forward(features)

    def values(self, outputs: Tensor) -> Tensor:
        """Outputs as values in the env's units, in float64."""
        return outputs.squeeze(1).double() * self._deviation + self.returns.mean

    @torch.no_grad()
    def targets(self, returns: Tensor) -> Tensor:
        """Adapt the units to these returns, and express the returns in them."""
        mean, deviation = self.returns.mean.clone(), self._deviation
        # A batch whose returns are not finite is skipped, and must leave no NaN here.
        self.returns.update(returns.nan_to_num(0.0, 0.0, 0.0))
        weight, bias = self.layers.output.parameters()
        weight.mul_(deviation / self._deviation)
        bias.copy_((bias.double() * deviation + mean - self.returns.mean) / self._deviation)
        return ((returns - self.returns.mean) / self._deviation).float().unsqueeze(1)

    @property
    def _deviation(self) -> Tensor:
        return (self.returns.variance + _SMALLEST_VARIANCE).sqrt()


class ActorCritic(nn.Module):
    """Separate policy and value MLPs over one encoder, which has weights only for images."""

    def __init__(self, spec: EnvSpec, model: Model, outputs: int) -> None:
        super().__init__()
        hidden = model.resolved(only_images=spec.observation.only_images).hidden or ()
        self.encoder = Encoder(spec.observation)
        self.actor = Mlp(self.encoder.size, hidden, outputs, model.activation, output_gain=0.01)
        self.critic = Critic(self.encoder.size, hidden, model.activation)

    def forward(self, inputs: Tensors) -> Tensor:
        """The outputs that the action distribution takes."""
        return self.actor.forward(self.encoder.forward(inputs))

    def with_critic(self, inputs: Tensors) -> tuple[Tensor, Tensor]:
        features = self.encoder.forward(inputs)
        return self.actor.forward(features), self.critic.forward(features)
