"""Proximal policy optimisation (Schulman et al., 2017), corrected for policy lag.

The steps of a batch may come from weights that are an update or so old. So the objective is the
decoupled one of Hilton et al. (2021): the ratio is clipped around the *proximal* policy, which is
the learner's when the update begins, and each step is weighted by how much likelier that policy is to
take its action than the one that did. With no lag the weight is 1, and this is plain PPO.
"""

import torch
from torch import Tensor

from asyncrl import config
from asyncrl.algorithms.actor_critic import ActorCritic, explained_variance, standardized
from asyncrl.algorithms.algorithm import MetricMeans, Setup
from asyncrl.algorithms.batch import Batch
from asyncrl.algorithms.estimators import gae
from asyncrl.algorithms.losses import ppo_loss
from asyncrl.compute.tensors import Tensors

_LARGEST_LAG_WEIGHT = 4.0


class PPO(ActorCritic):
    Settings = config.PPO

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._clip = self.scheduled(self.settings.clip)

    def update(self, batch: Batch, env_steps: int) -> Tensors:
        steps, metrics = self.prepare(batch)
        results = self.train_epochs(batch, steps, self.settings.epochs, env_steps)
        ratios = torch.cat([result.pop("ratios") for result in results])
        return metrics | {
            **MetricMeans().add(results).read(),
            "approx_kl": (ratios - 1 - ratios.log()).mean(),
            "clip_fraction": ((ratios - 1).abs() > self._clip).float().mean(),
        }

    @torch.no_grad()
    def prepare(self, batch: Batch) -> tuple[Tensors, Tensors]:
        """What the loss needs for each step, and the metrics of the policy before the update."""
        settings, distribution = self.settings, self.policy.distribution
        outputs, values, next_values = self.evaluate(batch)
        discounts = batch.discounts(settings.gamma)
        advantages = gae(batch.rewards, discounts, values, next_values, batch.is_last, settings.gae_lambda)
        returns = advantages + values

        proximal = distribution.log_prob(outputs, batch.samples)
        lag_weights = (proximal - batch.behaviour_log_probs).exp().clamp(max=_LARGEST_LAG_WEIGHT)
        steps = {
            "proximal_log_probs": proximal,
            "advantages": lag_weights * standardized(advantages),
            "value_targets": self.policy.network.critic.targets(returns),
        }
        return steps, {
            "entropy": distribution.entropy(outputs).mean(),
            "explained_variance": explained_variance(values, returns),
        }

    def policy_loss(self, log_probs: Tensor, minibatch: Tensors) -> tuple[Tensor, Tensors]:
        ratios = (log_probs - minibatch["proximal_log_probs"]).exp()
        return ppo_loss(ratios, minibatch["advantages"], self._clip), {"ratios": ratios}
