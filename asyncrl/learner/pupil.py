"""One policy that learns, with its algorithm."""

import math

import numpy as np
import torch

from asyncrl.algorithms.algorithm import Algorithm, Setup
from asyncrl.algorithms.reward_scale import REWARD_STATE
from asyncrl.compute.devices import seeded_global_generator
from asyncrl.compute.tensors import Tensors, copy_out
from asyncrl.episodes.chunks import Chunks, Columns
from asyncrl.errors import ConfigError, TrainingError
from asyncrl.events import RunWarning
from asyncrl.policies.to_learner import ToLearner

_MOST_STALLED_BATCHES = 5
_GRADIENT_STEPS = "gradient_steps"
_TO_LEARNER = "connectors.to_learner."


class Pupil:
    def __init__(self, setup: Setup) -> None:
        config, policy, device = setup.config, setup.policy, setup.device
        self.policy, self._emit = policy, setup.emit
        policy.unfreeze(device)
        with seeded_global_generator(setup.seed):
            self.algorithm: Algorithm = config.algorithm.algorithm_class()(setup)
        self.metrics: dict[str, float | None] = {}
        self._to_learner = ToLearner(config)
        self._stalled_batches = 0

    def learn(self, chunks: Chunks, env_steps: int, new_steps: int) -> int:
        """Return the updates made. Raises `TrainingError` if gradients stay non-finite."""
        updates, metrics = self.algorithm.learn(self._to_learner.transform(chunks), env_steps, new_steps)
        values = {name: float(value) for name, value in metrics.items()}  # the first wait for the device
        self.metrics |= {name: value if math.isfinite(value) else None for name, value in values.items()}
        if updates:
            self._check_gradients()
        return updates

    def state(self) -> Columns:
        """A copy of all but the policy."""
        state = copy_out(self.algorithm.registry.state() | self._unregistered_state())
        return state | {_GRADIENT_STEPS: np.array(self.algorithm.gradient_steps)}

    def restore(self, stored: Columns) -> None:
        """Raises `ConfigError` if the algorithm has changed."""
        registry, is_format_1 = self.algorithm.registry, _GRADIENT_STEPS not in stored
        if is_format_1:
            stored = registry.from_format_1(stored)
        self.algorithm.gradient_steps = int(stored.get(_GRADIENT_STEPS, stored.get("steps", 0)))
        registry.restore_torch_optimizers(stored)
        registered = registry.state()
        for name, tensor in (registered | self._unregistered_state()).items():
            # A connector may have been added since, and the rewards' scale may be due to be measured again.
            is_optional = name.startswith((_TO_LEARNER, REWARD_STATE)) or (is_format_1 and name in registered)
            if name in stored and stored[name].shape == tensor.shape:
                tensor.detach().copy_(torch.from_numpy(stored[name]))
            elif name in stored or not is_optional:
                raise ConfigError(
                    f"the stored run has no {name} of shape {tuple(tensor.shape)}: use another run_dir"
                )

    def _unregistered_state(self) -> Tensors:
        connectors = self._to_learner.state_dict(prefix=_TO_LEARNER)
        return self.algorithm.state() | self.algorithm.reward_scale.state() | connectors

    def _check_gradients(self) -> None:
        self._stalled_batches = self._stalled_batches + 1 if self.algorithm.registry.has_stalled() else 0
        if self._stalled_batches == 1:
            self._emit(RunWarning(message="an update was skipped: its gradients were not finite"))
        if self._stalled_batches >= _MOST_STALLED_BATCHES:
            raise TrainingError(
                f"the gradients of {_MOST_STALLED_BATCHES} updates in a row were not finite: "
                "look for huge observations, or lower algorithm.learning_rate"
            )
