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
from asyncrl.algorithms.algorithm import mean_of
from asyncrl.algorithms.batch import Batch
from asyncrl.algorithms.estimators import gae
from asyncrl.algorithms.schedules import value_at
from asyncrl.policies.layers import Tensors

_LARGEST_LAG_WEIGHT = 4.0


class PPO(ActorCritic):
    Settings = config.PPO

    def update(self, batch: Batch, env_steps: int) -> Tensors:
        clip = value_at(self.settings.clip, env_steps)
        steps, metrics = self.prepare(batch, clip)
        results = self.epochs(batch, steps, self.settings.epochs, env_steps)
        ratios = torch.cat([result.pop("ratios") for result in results])
        return metrics | {
            **mean_of(results),
            "approx_kl": (ratios - 1 - ratios.log()).mean(),
            "clip_fraction": ((ratios - 1).abs() > clip).float().mean(),
        }

    @torch.no_grad()
    def prepare(self, batch: Batch, clip: float) -> tuple[Tensors, Tensors]:
        """What the loss needs for each step, and the metrics of the policy before the update."""
        settings, distribution = self.settings, self.policy.distribution
        outputs, values, next_values = self.rate(batch)
        discounts = batch.discounts(settings.gamma)
        advantages = gae(batch.rewards, discounts, values, next_values, batch.is_last, settings.gae_lambda)
        returns = advantages + values

        proximal = distribution.log_prob(outputs, batch.samples)
        lag_weights = (proximal - batch.behaviour_log_probs).exp().clamp(max=_LARGEST_LAG_WEIGHT)
        advantages = standardized(advantages) * lag_weights
        steps = {
            "proximal_log_probs": proximal,
            "advantages": advantages,
            # min(ratio * A, clamp(ratio, 1 - clip, 1 + clip) * A) is ratio * A, capped at this.
            "largest_gains": advantages + clip * advantages.abs(),
            "value_targets": self.policy.network.critic.targets(returns),
        }
        return steps, {
            "entropy": distribution.entropy(outputs).mean(),
            "explained_variance": explained_variance(values, returns),
        }

    def policy_loss(self, log_probs: Tensor, minibatch: Tensors) -> tuple[Tensor, Tensors]:
        ratios = (log_probs - minibatch["proximal_log_probs"]).exp()
        gains = (ratios * minibatch["advantages"]).clamp(max=minibatch["largest_gains"])
        return -gains.mean(), {"ratios": ratios.detach()}
