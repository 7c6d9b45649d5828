"""Soft actor-critic with twin critics and a learned temperature (Haarnoja et al., 2018)."""

import math

import torch
from torch import Tensor, nn

from asyncrl import config
from asyncrl.algorithms.algorithm import Setup
from asyncrl.algorithms.optimizer import Optimizer
from asyncrl.algorithms.replay import ReplayAlgorithm, following
from asyncrl.algorithms.target import Target
from asyncrl.policies.encoders import build_encoder
from asyncrl.policies.layers import Mlp, Tensors, initialize, settle
from asyncrl.policies.policy import Policy

_MUCH_ARITHMETIC = 10_000_000


class TwinCritics(nn.Module):
    """Two Q-functions over one encoder, which is their own: the actor's loss does not shape it."""

    def __init__(self, policy: Policy, action_size: int, seed: int) -> None:
        super().__init__()
        model = policy.design.model
        self.encoder = build_encoder(policy.inputs, model, seed)
        self.heads = nn.ModuleList(Mlp(self.encoder.size + action_size, 1, model, 0.1) for _ in range(2))
        initialize(self, torch.Generator().manual_seed(seed))

    def forward(self, features: Tensor, actions: Tensor) -> Tensor:
        """Values of shape (B, 2)."""
        pairs = torch.cat([features, actions], 1)
        return torch.cat([head.forward(pairs) for head in self.heads], 1)


class SAC(ReplayAlgorithm):
    Settings = config.SAC

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        settings, self._leaves = self.settings, self.policy.spec.action.leaves
        self._action_size = sum(leaf.size for leaf in self._leaves)
        self._target_entropy = (
            -self._action_size if settings.target_entropy is None else settings.target_entropy
        )
        self.critics = TwinCritics(self.policy, self._action_size, setup.seed).to(self.device)
        self.critic_optimizer = Optimizer(
            self.critics.parameters(), settings.max_grad_norm, self.optimizer.learning_rate
        )
        self.target = Target(self.critics, self.critic_optimizer.weights)
        self.log_temperature = nn.Parameter(
            torch.tensor(math.log(settings.initial_temperature), device=self.device)
        )
        self.temperature_optimizer = Optimizer([self.log_temperature], math.inf, self.optimizer.learning_rate)
        settle(self.critics)

    @property
    def wants_every_core(self) -> bool:
        return bool(self.settings.batch_size * self.policy.parameter_count >= _MUCH_ARITHMETIC)

    def state(self) -> Tensors:
        state = super().state() | {"target": self.target.weights}
        for name, optimizer in (
            ("critics", self.critic_optimizer),
            ("temperature", self.temperature_optimizer),
        ):
            state |= {name: optimizer.weights} | {
                f"{name}.{key}": value for key, value in optimizer.state().items()
            }
        return state

    def prepare(self, draw: Tensors) -> None:
        draw["actions"] = torch.cat([draw[leaf.name] for leaf in self._leaves], 1)
        draw["noise"] = torch.randn(
            len(draw["actions"]), 2, self._action_size, generator=self.noise, device=self.device
        )

    def step(self, minibatch: Tensors) -> Tensors:
        temperature = self.log_temperature.detach().exp()
        with torch.no_grad():
            after, target = following(minibatch), self.target.network
            actions, log_probs = self._draw(after, minibatch["noise"][:, 0])
            soft_values = (
                target.forward(target.encoder.forward(after), actions).amin(1) - temperature * log_probs
            )
            targets = torch.addcmul(minibatch["rewards"], minibatch["discounts"], soft_values)

        features = self.critics.encoder.forward(minibatch)
        errors = self.critics.forward(features, minibatch["actions"]) - targets[:, None]
        q_loss = (errors.square() * minibatch["weights"][:, None]).mean()
        grad_norm = self.critic_optimizer.minimize(q_loss)
        self.target.follow(self.settings.tau)

        actions, log_probs = self._draw(minibatch, minibatch["noise"][:, 1])
        with self.critic_optimizer.frozen():
            q_mean = self.critics.forward(features.detach(), actions).amin(1).mean()
        entropy = -log_probs.mean()
        self.optimizer.minimize(-q_mean - temperature * entropy)
        self.temperature_optimizer.minimize(self.log_temperature * (entropy.detach() - self._target_entropy))
        return {
            "q_loss": q_loss.detach(),
            "q_mean": q_mean.detach(),
            "entropy": entropy.detach(),
            "temperature": temperature,
            "grad_norm": grad_norm,
            "errors": errors.detach()[:, 0],
        }

    def _draw(self, inputs: Tensors, noise: Tensor) -> tuple[Tensor, Tensor]:
        return self.policy.distribution.draw(self.policy.network.forward(inputs), noise)
