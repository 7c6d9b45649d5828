"""Soft actor-critic with twin critics and a learned temperature (Haarnoja et al., 2018).

In each step, the critics and the actor both learn from how the other stood when the step began.
"""

import math

import torch
from torch import Tensor, nn

from asyncrl import config
from asyncrl.algorithms.algorithm import Setup
from asyncrl.algorithms.losses import soft_values, squared_error, temperature_loss
from asyncrl.algorithms.registry import Target
from asyncrl.algorithms.replay import ReplayAlgorithm, following
from asyncrl.compute.layers import Mlp, initialize
from asyncrl.compute.tensors import Tensors
from asyncrl.policies.policy import Policy


class TwinCritics(nn.Module):
    """Two Q-functions over one encoder, which is their own: the actor's loss does not shape it."""

    def __init__(self, policy: Policy, action_size: int, seed: int) -> None:
        super().__init__()
        model = policy.policy_spec.model
        self.encoder = policy.new_encoder(seed)
        self.heads = nn.ModuleList(Mlp(self.encoder.size + action_size, 1, model, 0.1) for _ in range(2))
        initialize(self, seed)

    def forward(self, inputs: Tensors, actions: Tensor) -> Tensor:
        """Values of shape (B, 2)."""
        pairs = torch.cat([self.encoder(inputs), actions], 1)
        return torch.cat([head(pairs) for head in self.heads], 1)


class SAC(ReplayAlgorithm):
    Settings = config.SAC
    normalizes_rewards = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        settings = self.settings
        size = sum(leaf.size for leaf in self.policy.spec.action.leaves)
        self._target_entropy = -size if settings.target_entropy is None else settings.target_entropy
        self.critics = TwinCritics(self.policy, size, setup.seed)
        self.critic_optimizer = self.new_optimizer(self.critics.parameters())
        self.target = Target(self.critics)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(settings.initial_temperature)))
        self.temperature_optimizer = self.new_optimizer([self.log_temperature], max_grad_norm=math.inf)

    @property
    def wants_every_core(self) -> bool:
        return self.policy.is_large_for(self.settings.batch_size)

    def prepare(self, block: Tensors) -> Tensors:
        actions = torch.cat([block[leaf.name] for leaf in self.policy.spec.action.leaves], 1)
        noise = torch.randn(len(actions), 2, actions.shape[1], generator=self.noise, device=self.device)
        return block | {"actions": actions, "noise": noise}

    def step(self, minibatch: Tensors) -> Tensors:
        critic_loss, critic_metrics = self.critic_loss(minibatch)
        actor_loss, actor_metrics = self.actor_loss(minibatch)
        for optimizer in (self.optimizer, self.temperature_optimizer):
            optimizer.zero_grad()
        self.optimizer.backward(actor_loss, only=[*self.optimizer.parameters, self.log_temperature])
        norm = self.critic_optimizer.minimize(critic_loss)
        self.optimizer.step()
        self.temperature_optimizer.step()
        self.target.follow(self.settings.tau)
        return critic_metrics | actor_metrics | {"grad_norm": norm}

    def critic_loss(self, minibatch: Tensors) -> tuple[Tensor, Tensors]:
        with torch.no_grad(), self.eval_mode():
            after = following(minibatch)
            actions, log_probs = self._sample(after, minibatch["noise"][:, 0])
            next_values = soft_values(self.target(after, actions), log_probs, self.log_temperature.exp())
            targets = minibatch["rewards"] + minibatch["discounts"] * next_values
        q = self.critics(minibatch, minibatch["actions"])
        loss = squared_error(q, targets[:, None], minibatch["weights"][:, None])
        return loss, {"q_loss": loss, "errors": q.detach()[:, 0] - targets}

    def actor_loss(self, minibatch: Tensors) -> tuple[Tensor, Tensors]:
        """With the temperature's loss added, which shares no weight with it."""
        actions, log_probs = self._sample(minibatch, minibatch["noise"][:, 1])
        temperature, entropy = self.log_temperature.detach().exp(), -log_probs.detach().mean()
        q = self.critics(minibatch, actions)
        loss = -soft_values(q, log_probs, temperature).mean()
        loss += temperature_loss(self.log_temperature, entropy, self._target_entropy)
        return loss, {"q_mean": q.detach().amin(1).mean(), "entropy": entropy, "temperature": temperature}

    @torch.no_grad()
    def scale_values(self, factor: float) -> None:
        for module in (*self.critics.modules(), *self.target.modules()):
            if isinstance(module, Mlp):
                module.scale_outputs(factor)
        self.log_temperature.add_(math.log(factor))

    def _sample(self, inputs: Tensors, noise: Tensor) -> tuple[Tensor, Tensor]:
        return self.policy.distribution.rsample(self.policy.network(inputs), noise)
