"""Categorical DQN (Bellemare et al., 2017) with batch norm and torch's own Adam, in public names only."""

import torch
from torch import nn

import asyncrl
from asyncrl.algorithms.replay import following
from asyncrl.policies.heads import QHead


class Atoms(nn.Module):
    def __init__(self, features, actions, support):
        super().__init__()
        # Before batch norm, a bias has only rounding errors for gradients, and Adam would follow those.
        hidden = nn.Linear(features, 32, bias=False), nn.BatchNorm1d(32), nn.ReLU()
        logits = nn.Linear(32, actions * len(support)), nn.Unflatten(1, (actions, len(support)))
        self.log_probs = nn.Sequential(*hidden, *logits, nn.LogSoftmax(2))
        self.register_buffer("support", support)

    def forward(self, features):
        return self.log_probs(features).exp() @ self.support


class CategoricalHead(QHead):
    def __init__(self, atoms, largest_value):
        self.support = torch.linspace(-largest_value, largest_value, atoms)

    def layers(self, features, outputs, model):
        return Atoms(features, outputs, self.support)


class CategoricalDQN(asyncrl.ReplayAlgorithm):
    class Settings(asyncrl.ReplaySettings, frozen=True, kw_only=True):
        atoms: int = 21
        largest_value: float = 10.0

        @property
        def head(self):
            return {"name": CategoricalHead, "atoms": self.atoms, "largest_value": self.largest_value}

    def __init__(self, setup):
        super().__init__(setup)
        self.optimizer = torch.optim.Adam(self.policy.network.parameters(), self.settings.learning_rate)
        self.target = asyncrl.Target(self.policy.network)

    def randomness(self, env_steps):
        return 0.2

    def step(self, minibatch):
        loss = -(self.targets(minibatch) * log_probs(self.policy.network, minibatch, minibatch["action"]))
        self.optimizer.zero_grad()
        loss.sum(1).mean().backward()
        self.optimizer.step()
        self.target.follow(0.05)
        return {"q_loss": loss.sum(1).mean()}

    def targets(self, minibatch):
        """Each atom's return is shared between the two atoms that are nearest to it."""
        after, support = following(minibatch), self.policy.network.actor.support
        best = self.policy.distribution.masked(self.target(after), after.get("masks")).argmax(1)
        returns = minibatch["rewards"][:, None] + minibatch["discounts"][:, None] * support
        distances = (returns.clamp(support[0], support[-1])[:, :, None] - support).abs()
        shares = (1 - distances / (support[1] - support[0])).clamp(min=0)
        return (log_probs(self.target.network, after, best).exp()[:, :, None] * shares).sum(1)


def log_probs(network, inputs, actions):
    return network.actor.log_probs(network.encoder(inputs)).take_along_dim(actions[:, None, None], 1)[:, 0]
