"""Soft actor-critic with twin critics and a learned temperature (Haarnoja et al., 2018).

With atoms, its critics learn distributions over returns, and its layers have batch norm and weights of a
fixed norm, as in XQC. In each step, the critics and the actor both learn from how the other stood when the
step began.
"""

import math

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from asyncrl import config
from asyncrl.algorithms.algorithm import Setup
from asyncrl.algorithms.losses import soft_values, temperature_loss
from asyncrl.algorithms.registry import Target
from asyncrl.algorithms.replay import ReplayAlgorithm, following
from asyncrl.algorithms.values import CategoricalValues, PlainValues
from asyncrl.compute.layers import Mlp, initialize, normalized_layers
from asyncrl.compute.tensors import Tensors
from asyncrl.episodes.chunks import Chunks
from asyncrl.policies.policy import Policy

_Pairs = tuple[Tensors, Tensor]
"""Inputs, and the actions taken in them."""


class TwinCritics(nn.Module):
    """Two Q-functions over one encoder, which is their own: the actor's loss does not shape it."""

    def __init__(self, policy: Policy, action_size: int, settings: config.SAC, seed: int) -> None:
        super().__init__()
        model, atoms = policy.policy_spec.model, settings.atoms
        assert atoms is not None
        if settings.full_size:
            model = replace(model, hidden=tuple(2 * width for width in model.hidden or ()))
        self.encoder = policy.new_encoder(seed)
        self.heads = nn.ModuleList(Mlp(self.encoder.size + action_size, atoms, model, 0.1) for _ in range(2))
        initialize(self, seed)

    def forward(self, inputs: Tensors, actions: Tensor) -> Tensor:
        """Outputs of shape (B, 2, atoms)."""
        pairs = torch.cat([self.encoder(inputs), actions], 1)
        return torch.stack([head(pairs) for head in self.heads], 1)


class SAC(ReplayAlgorithm):
    Settings = config.SAC
    normalizes_rewards = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        settings, atoms = self.settings, self.settings.atoms
        size = sum(leaf.size for leaf in self.policy.spec.action.leaves)
        self._target_entropy = -size if settings.target_entropy is None else settings.target_entropy
        self.values = PlainValues() if atoms == 1 else CategoricalValues(atoms, settings.gamma)
        self.critics = TwinCritics(self.policy, size, settings, setup.seed)
        self.critic_optimizer = self.new_optimizer(self.critics.parameters())
        self.target = Target(self.critics)
        for layer in normalized_layers(self.target):
            layer.train()  # the running statistics would be those of other weights
        layers = *normalized_layers(self.policy.network), *normalized_layers(self.critics)
        self._weight_normalizers = [layer.normalize_weights for layer in layers]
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
        for normalize in self._weight_normalizers:
            normalize()
        self.target.follow(self.settings.tau)
        return critic_metrics | actor_metrics | {"grad_norm": norm}

    def critic_loss(self, minibatch: Tensors) -> tuple[Tensor, Tensors]:
        discounts, after = minibatch["discounts"], following(minibatch)
        with torch.no_grad(), self.eval_mode():
            actions, log_probs = self._sample(after, minibatch["noise"][:, 0])
            now, then = (minibatch, minibatch["actions"]), (after, actions)
            rewards = minibatch["rewards"] - discounts * self.log_temperature.exp() * log_probs
            targets, means = self.values.targets(self._outputs(self.target, then, now), rewards, discounts)
        outputs = self._outputs(self.critics, now, then)
        loss = (minibatch["weights"][:, None] * self.values.losses(outputs, targets)).mean()
        return loss, {"q_loss": loss, "errors": self.values.means(outputs.detach()[:, 0]) - means}

    def actor_loss(self, minibatch: Tensors) -> tuple[Tensor, Tensors]:
        """With the temperature's loss added, which shares no weight with it."""
        actions, log_probs = self._sample(minibatch, minibatch["noise"][:, 1])
        temperature, entropy = self.log_temperature.detach().exp(), -log_probs.detach().mean()
        with self.eval_mode():
            q = self.values.means(self.critics(minibatch, actions))
        loss = -soft_values(q, log_probs, temperature).mean()
        loss += temperature_loss(self.log_temperature, entropy, self._target_entropy)
        return loss, {"q_mean": q.detach().amin(1).mean(), "entropy": entropy, "temperature": temperature}

    @torch.no_grad()
    def scale_values(self, factor: float) -> None:
        if isinstance(self.values, CategoricalValues):
            self.values.limit.mul_(factor)
        else:
            for head in (*self.critics.heads, *self.target.network.heads):
                head.scale_outputs(factor)
        self.log_temperature.add_(math.log(factor))

    def _store(self, chunks: Chunks) -> None:
        super()._store(chunks)
        if isinstance(self.values, CategoricalValues):
            self.values.cover(replace(chunks, rewards=self.reward_scale.apply(chunks.rewards)))

    def _sample(self, inputs: Tensors, noise: Tensor) -> tuple[Tensor, Tensor]:
        return self.policy.distribution.rsample(self.policy.network(inputs), noise)

    def _outputs(self, critics: nn.Module, wanted: _Pairs, others: _Pairs) -> Tensor:
        """Batch norm must see stored actions and the actor's together, or it would hide how they differ."""
        (inputs, actions), rows = wanted, len(wanted[1])
        if self.policy.has_batch_norm:
            names = (leaf.name for leaf in self.policy.inputs.leaves)
            inputs = {name: torch.cat([inputs[name], others[0][name]]) for name in names}
            actions = torch.cat([actions, others[1]])
        outputs: Tensor = critics(inputs, actions)
        return outputs[:rows]
