"""One policy that learns, with its algorithm."""

import math

import torch

from asyncrl.algorithms.algorithm import Algorithm, Setup
from asyncrl.algorithms.bc import BC
from asyncrl.algorithms.dqn import DQN
from asyncrl.algorithms.impala import IMPALA
from asyncrl.algorithms.ppo import PPO
from asyncrl.algorithms.reward_scale import REWARD_STATE
from asyncrl.algorithms.sac import SAC
from asyncrl.config.imports import load
from asyncrl.episodes.chunks import Chunks, Columns
from asyncrl.errors import ConfigError, TrainingError
from asyncrl.events import RunWarning
from asyncrl.policies.layers import Tensors, copy_out, settle
from asyncrl.policies.to_learner import ToLearner

_ALGORITHMS = {"ppo": PPO, "impala": IMPALA, "dqn": DQN, "sac": SAC, "bc": BC}
_FRUITLESS_BATCHES = 5
_TO_LEARNER = "connectors.to_learner."


class Pupil:
    def __init__(self, setup: Setup) -> None:
        config, policy, device = setup.config, setup.policy, setup.device
        self.policy, self._emit = policy, setup.emit
        policy.unfreeze(device)
        kind = load("algorithm.name", config.algorithm.name, _ALGORITHMS)
        self.algorithm: Algorithm = kind(setup)
        settle(policy)
        self.metrics: dict[str, float | None] = {}
        self._to_learner = ToLearner(config)
        self._fruitless_batches = 0

    def learn(self, chunks: Chunks, env_steps: int, new_steps: int) -> int:
        """Return the updates made. Raises `TrainingError` if gradients stay non-finite."""
        optimizers = self.algorithm.optimizers
        for optimizer in optimizers:
            optimizer.begin_batch()
        updates, metrics = self.algorithm.learn(self._to_learner.rework(chunks), env_steps, new_steps)
        values = {name: float(value) for name, value in metrics.items()}  # the first wait for the device
        self.metrics |= {name: value if math.isfinite(value) else None for name, value in values.items()}
        if updates:
            self._judge(skipped=any(optimizer.all_skipped for optimizer in optimizers))
        return updates

    def state(self) -> Columns:
        """A copy of all but the policy."""
        return copy_out(self._live_state())

    def restore(self, state: Columns) -> None:
        for name, tensor in self._live_state().items():
            if name not in state and name.startswith((_TO_LEARNER, REWARD_STATE)):
                continue  # a connector that has been added since, or a scale that is to be measured afresh
            if name not in state or state[name].shape != tensor.shape:
                raise ConfigError(
                    f"the stored run has no {name} of shape {tuple(tensor.shape)}: use another run_dir"
                )
            tensor.detach().copy_(torch.from_numpy(state[name]))

    def _live_state(self) -> Tensors:
        connectors = self._to_learner.state_dict(prefix=_TO_LEARNER)
        return self.algorithm.state() | self.algorithm.reward_scale.state() | connectors

    def _judge(self, *, skipped: bool) -> None:
        self._fruitless_batches = self._fruitless_batches + 1 if skipped else 0
        if self._fruitless_batches == 1:
            self._emit(RunWarning(message="an update was skipped: its gradients were not finite"))
        if self._fruitless_batches >= _FRUITLESS_BATCHES:
            raise TrainingError(
                f"the gradients of {_FRUITLESS_BATCHES} updates in a row were not finite: "
                "look for huge observations, or lower algorithm.learning_rate"
            )
