"""TD3 (Fujimoto et al., 2018) as an algorithm of your own: run this file, or name it in a command.

asyncrl train Pendulum-v1 --algorithm scripts/examples/td3.py:TD3 --stop.env-steps 15000
"""

import torch
from torch import nn

import asyncrl
from asyncrl.algorithms.losses import squared_error
from asyncrl.algorithms.replay import following
from asyncrl.policies.distributions import Gaussian
from asyncrl.policies.heads import Head


class NoisyTanh(Head):
    """One action between the bounds, to which exploring adds noise."""

    def distribution(self, leaf, model):
        return Gaussian(leaf, initial_std=0.1)  # no loss depends on its deviation, so that stays

    def layers(self, features, outputs, model):
        return nn.Sequential(super().layers(features, outputs, model), nn.Tanh())


class Critic(nn.Module):
    def __init__(self, encoder, actions, width=64):
        super().__init__()
        self.encoder = encoder
        hidden = nn.Linear(encoder.size + actions, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
        self.layers = nn.Sequential(*hidden, nn.Linear(width, 1))

    def forward(self, inputs, actions):
        return self.layers(torch.cat([self.encoder(inputs), actions.clamp(-1, 1)], 1))[:, 0]


class TD3(asyncrl.ReplayAlgorithm):
    class Settings(asyncrl.ReplaySettings, frozen=True, kw_only=True):
        head = NoisyTanh

        policy_delay: int = 2
        target_noise: float = 0.2
        tau: float = 0.01

    normalizes_rewards = True

    def __init__(self, setup):
        super().__init__(setup)
        actions, seeds = self.policy.distribution.size, (setup.seed, setup.seed + 1)
        self.critics = nn.ModuleList(Critic(self.policy.new_encoder(seed), actions) for seed in seeds)
        self.critic_optimizer = self.new_optimizer(self.critics.parameters())
        self.target_actor = asyncrl.Target(self.policy.network)
        self.target_critics = asyncrl.Target(self.critics)

    def step(self, minibatch):
        metrics = {"q_loss": self.critic_loss(minibatch)}
        self.critic_optimizer.minimize(metrics["q_loss"])
        if self.gradient_steps % self.settings.policy_delay == 0:
            metrics["q_mean"] = self.critics[0](minibatch, self.policy.network(minibatch)).mean()
            self.optimizer.minimize(-metrics["q_mean"])
            self.target_actor.follow(self.settings.tau)
            self.target_critics.follow(self.settings.tau)
        return metrics

    def critic_loss(self, minibatch):
        after = following(minibatch)
        actions = self.target_actor(after)
        noise = torch.randn(actions.shape, generator=self.noise, device=self.device)
        actions = actions + (self.settings.target_noise * noise).clamp(-0.5, 0.5)
        next_q = torch.minimum(*(critic(after, actions) for critic in self.target_critics.network))
        targets = minibatch["rewards"] + minibatch["discounts"] * next_q
        return sum(squared_error(critic(minibatch, minibatch["action"]), targets) for critic in self.critics)


if __name__ == "__main__":
    print(asyncrl.run(asyncrl.Config(env="Pendulum-v1", algorithm={"name": TD3}, stop={"env_steps": 15_000})))
