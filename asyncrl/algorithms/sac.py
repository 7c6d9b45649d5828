"""Soft actor-critic with twin critics and a learned temperature (Haarnoja et al., 2018).

In each step, the critics and the actor both learn from how the other stood when the step began. So neither
waits for the other, and on a CPU they can take a core each.
"""

import math

import torch
from torch import Tensor, nn

from asyncrl import config
from asyncrl.algorithms.algorithm import Setup
from asyncrl.algorithms.optimizer import Optimizer
from asyncrl.algorithms.replay import ReplayAlgorithm, following
from asyncrl.algorithms.target import Target
from asyncrl.policies.encoders import build_encoder, cnns
from asyncrl.policies.layers import Mlp, Tensors, initialize, settle
from asyncrl.policies.policy import Policy

_MUCH_ARITHMETIC = 10_000_000


class TwinCritics(nn.Module):
    """Two Q-functions over one encoder, which is their own: the actor's loss does not shape it."""

    def __init__(self, policy: Policy, action_size: int, seed: int) -> None:
        super().__init__()
        model = policy.design.model
        self.encoder = build_encoder(policy.inputs, policy.design, seed)
        self.heads = nn.ModuleList(Mlp(self.encoder.size + action_size, 1, model, 0.1) for _ in range(2))
        initialize(self, torch.Generator().manual_seed(seed))

    def forward(self, inputs: Tensors, actions: Tensor) -> Tensor:
        """Values of shape (B, 2)."""
        pairs = torch.cat([self.encoder.forward(inputs), actions], 1)
        return torch.cat([head.forward(pairs) for head in self.heads], 1)


class SAC(ReplayAlgorithm):
    Settings = config.SAC
    normalizes_rewards = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        settings, self._leaves = self.settings, self.policy.spec.action.leaves
        self._action_size = sum(leaf.size for leaf in self._leaves)
        self._target_entropy = (
            -self._action_size if settings.target_entropy is None else settings.target_entropy
        )
        self.critics = TwinCritics(self.policy, self._action_size, setup.seed).to(self.device)
        for ours, actors in zip(cnns(self.critics), cnns(self.policy.network), strict=False):
            ours.scale = actors.scale
        self.critic_optimizer = Optimizer(
            self.critics.parameters(), settings.max_grad_norm, self.optimizer.learning_rate
        )
        self.target = Target(self.critics, self.critic_optimizer.weights)
        self.log_temperature = nn.Parameter(
            torch.tensor(math.log(settings.initial_temperature), device=self.device)
        )
        self.temperature_optimizer = Optimizer([self.log_temperature], math.inf, self.optimizer.learning_rate)
        self._actor_before = Target(self.policy.network, self.optimizer.weights)
        self._critics_before = Target(self.critics, self.critic_optimizer.weights)
        is_arithmetic = settings.batch_size * self.policy.parameter_count >= _MUCH_ARITHMETIC
        self._second_core = setup.spare if is_arithmetic and not self.wants_every_core else None
        settle(self.critics)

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

    @torch.no_grad()
    def scale_values(self, factor: float) -> None:
        for critics in (self.critics, self.target.network):
            for head in critics.modules():
                if isinstance(head, Mlp):
                    head.scale_outputs(factor)
        self.log_temperature.add_(math.log(factor))

    def prepare(self, block: Tensors) -> Tensors:
        actions = torch.cat([block[leaf.name] for leaf in self._leaves], 1)
        noise = torch.randn(len(actions), 2, self._action_size, generator=self.noise, device=self.device)
        return block | {"actions": actions, "noise": noise}

    def step(self, minibatch: Tensors) -> Tensors:
        self._actor_before.follow(1.0)
        self._critics_before.follow(1.0)
        temperature = self.log_temperature.detach().exp()
        if self._second_core is None:
            return self._train_critics(minibatch, temperature) | self._train_actor(minibatch, temperature)
        actor = self._second_core.submit(self._train_actor, minibatch, temperature)
        return self._train_critics(minibatch, temperature) | actor.result()

    def _train_critics(self, minibatch: Tensors, temperature: Tensor) -> Tensors:
        after, target = following(minibatch), self.target.network
        outputs = self._actor_before.network.forward(after)
        actions, log_probs = self.policy.distribution.draw(outputs, minibatch["noise"][:, 0])
        soft_values = target.forward(after, actions).amin(1) - temperature * log_probs
        targets = torch.addcmul(minibatch["rewards"], minibatch["discounts"], soft_values)

        errors = self.critics.forward(minibatch, minibatch["actions"]) - targets[:, None]
        loss = (errors.square() * minibatch["weights"][:, None]).mean()
        grad_norm = self.critic_optimizer.minimize(loss)
        self.target.follow(self.settings.tau)
        return {"q_loss": loss.detach(), "grad_norm": grad_norm, "errors": errors.detach()[:, 0]}

    def _train_actor(self, minibatch: Tensors, temperature: Tensor) -> Tensors:
        outputs = self.policy.network.forward(minibatch)
        actions, log_probs = self.policy.distribution.draw(outputs, minibatch["noise"][:, 1])
        q_mean, entropy = (
            self._critics_before.network.forward(minibatch, actions).amin(1).mean(),
            -log_probs.mean(),
        )
        self.optimizer.minimize(-q_mean - temperature * entropy)
        self.temperature_optimizer.minimize(self.log_temperature * (entropy.detach() - self._target_entropy))
        return {"q_mean": q_mean.detach(), "entropy": entropy.detach(), "temperature": temperature}
