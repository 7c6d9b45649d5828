"""IMPALA (Espeholt et al., 2018): an actor-critic whose targets are corrected for policy lag by V-trace."""

import torch
from torch import Tensor

from asyncrl import config
from asyncrl.algorithms.actor_critic import ActorCritic, explained_variance, standardized
from asyncrl.algorithms.algorithm import MetricMeans
from asyncrl.algorithms.batch import Batch
from asyncrl.algorithms.estimators import vtrace
from asyncrl.algorithms.losses import policy_gradient_loss
from asyncrl.compute.tensors import Tensors


class IMPALA(ActorCritic):
    Settings = config.IMPALA

    def update(self, batch: Batch, env_steps: int) -> Tensors:
        steps, metrics = self.prepare(batch)
        return metrics | MetricMeans().add(self.train_epochs(batch, steps, 1, env_steps)).read()

    @torch.no_grad()
    def prepare(self, batch: Batch) -> tuple[Tensors, Tensors]:
        """What the loss needs for each step, and the metrics of the policy before the update."""
        settings, distribution = self.settings, self.policy.distribution
        outputs, values, next_values = self.evaluate(batch)
        ratios = (distribution.log_prob(outputs, batch.samples) - batch.behaviour_log_probs).exp()
        returns, advantages = vtrace(
            batch.rewards,
            batch.discounts(settings.gamma),
            values,
            next_values,
            batch.is_last,
            ratios,
            max_rho=settings.max_rho,
            max_trace=settings.max_trace,
            trace_lambda=settings.trace_lambda,
        )
        targets = self.policy.network.critic.targets(returns)
        steps = {"advantages": standardized(advantages), "value_targets": targets}
        return steps, {
            "entropy": distribution.entropy(outputs).mean(),
            "explained_variance": explained_variance(values, returns),
            "capped_fraction": (ratios > settings.max_rho + 1e-4).float().mean(),
        }

    def policy_loss(self, log_probs: Tensor, minibatch: Tensors) -> tuple[Tensor, Tensors]:
        return policy_gradient_loss(log_probs, minibatch["advantages"]), {}
