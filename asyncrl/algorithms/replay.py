"""The base of the algorithms that learn from a replay buffer."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from asyncrl.algorithms.algorithm import Algorithm, MetricMeans, Setup
from asyncrl.algorithms.batch import stacks
from asyncrl.compute.devices import claim_thread
from asyncrl.compute.tensors import Tensors, pinned, send, to_tensors
from asyncrl.config import ReplaySettings
from asyncrl.episodes.buffer import EpisodesBuffer, Transitions
from asyncrl.episodes.chunks import MASKS, Array, Chunks, Columns
from asyncrl.errors import ConfigError
from asyncrl.events import Note
from asyncrl.machine import usable_cores
from asyncrl.seeding import derive_seed

_NEXT = "next "
_STEPS_PER_BLOCK = 16
_SAMPLE_BYTES = 32 << 20
_SAMPLES_AHEAD = 6
_FIRST_IMPORTANCE_EXPONENT = 0.4


class ReplayAlgorithm(Algorithm):
    """Stores each batch, and takes the gradient steps that are due for it. Define `loss` or `step`.

    A minibatch has the policy's inputs and samples by name, `masks` if any action has been masked, and
    `rewards`, `discounts` and `weights`. `following` gives the inputs and masks n steps later. With
    priorities, its metrics have `errors`, one for each row.
    """

    Settings = ReplaySettings

    def __init__(self, setup: Setup) -> None:
        if not isinstance(setup.config.algorithm, ReplaySettings):
            raise ConfigError(f"{type(self).__name__}.Settings must subclass asyncrl.ReplaySettings")
        super().__init__(setup)
        settings, seed = self.settings, derive_seed(setup.seed, setup.env_steps)
        exponent = settings.priority_exponent
        self.buffer = EpisodesBuffer(settings.buffer_steps, seed=seed, priority_exponent=exponent)
        self.noise = torch.Generator(self.device).manual_seed(seed)
        self.step_executor.generators.append(self.noise)
        self._pending = torch.zeros((), dtype=torch.float64)
        """The fraction of a gradient step that is carried to the next batch."""
        self._steps_per_sample = 0

    def prepare(self, block: Tensors) -> Tensors:
        """Change the next few minibatches at once, in eval mode and without gradients."""
        return block

    def state(self) -> Tensors:
        return super().state() | {"owed": self._pending}

    def prepare_to_act(self, env_steps: int) -> None:
        self.policy.explore(1.0 if env_steps < self.settings.warmup_steps else self.randomness(env_steps))

    def randomness(self, env_steps: int) -> float:
        """The share of actions that are random, after the warm-up."""
        return 0.0

    def _learn(self, chunks: Chunks, env_steps: int, new_steps: int) -> tuple[int, Tensors]:
        self._store(chunks)
        self._report(self.policy.learn(chunks))
        warm_steps = min(new_steps, max(0, env_steps + new_steps - self.settings.warmup_steps))
        due = self._pending.item() + warm_steps * self.settings.updates_per_step
        steps = math.floor(due + 1e-9) if len(self.buffer) else 0
        self._pending.fill_(max(0, due - math.floor(due + 1e-9)))
        means = MetricMeans()
        sizes = [
            min(self._steps_per_sample, steps - done) for done in range(0, steps, self._steps_per_sample)
        ]
        for keys, sample in self._samples(sizes, env_steps):
            self._train(keys, sample, means)
        metrics = means.read()
        if "q_mean" in metrics:
            metrics["q_mean"] = metrics["q_mean"].double() * self.reward_scale.unit
        return steps, metrics | {"buffer_steps": torch.tensor(len(self.buffer))}

    def _store(self, chunks: Chunks) -> None:
        """Rewards and a final normaliser are scaled in each sample, since their statistics move on."""
        seen = chunks.observations | chunks.inputs
        inputs = {leaf.name: seen[leaf.name] for leaf in self.policy.inputs.leaves} | {MASKS: chunks.masks}
        try:
            self.buffer.add_chunks(replace(chunks, observations=inputs, actions=chunks.samples))
        except ConfigError as error:
            raise ConfigError(f"algorithm.buffer_steps = {self.settings.buffer_steps}: {error}") from None
        if not self._steps_per_sample:
            step_bytes = 2 * self.settings.batch_size * sum(column[0].nbytes for column in inputs.values())
            self._steps_per_sample = max(1, _SAMPLE_BYTES // step_bytes)
            size = f"{self.settings.buffer_steps:,} steps will take {self.buffer.nbytes / 1e6:,.0f} MB"
            self.setup.emit(Note(message=f"a replay buffer of {size}"))

    def _samples(self, sizes: list[int], env_steps: int) -> Iterator[tuple[Array, Tensors]]:
        """One for each number of gradient steps. A GPU trains on pixels faster than one core copies them."""
        settings, budget = self.settings, self.setup.config.stop.env_steps or math.inf
        exponent = float(np.interp(env_steps / budget, (0, 1), (_FIRST_IMPORTANCE_EXPONENT, 1)))
        picks = (
            self.buffer.pick(steps * settings.batch_size, settings.n_step, settings.gamma, exponent)
            for steps in sizes
        )
        if self.device.type == "cpu" or len(sizes) < 2:
            yield from map(self._gather, picks)
            return
        threads = min(_SAMPLES_AHEAD, usable_cores())
        with ThreadPoolExecutor(threads, "asyncrl-replay", claim_thread, (self.device,)) as pool:
            ahead = deque(pool.submit(self._gather, pick) for pick in islice(picks, _SAMPLES_AHEAD))
            while ahead:
                yield ahead.popleft().result()
                ahead.extend(pool.submit(self._gather, pick) for pick in islice(picks, 1))

    def _gather(self, pick: Callable[[], Transitions]) -> tuple[Array, Tensors]:
        """The sample's keys, and its columns, ready to be sent."""
        sample = pick()
        rewards = self.reward_scale.apply(sample.rewards, self.settings.n_step)
        numbers = {"rewards": rewards, "discounts": sample.discounts, "weights": sample.weights}
        columns = self._inputs(sample.observations) | to_tensors(sample.actions)
        columns |= {_NEXT + name: column for name, column in self._inputs(sample.next_observations).items()}
        columns |= {name: column.float() for name, column in to_tensors(numbers).items()}
        return sample.keys, {name: pinned(column, self.device) for name, column in columns.items()}

    def _train(self, keys: Array, sample: Tensors, means: MetricMeans) -> None:
        """Many steps share one sample and one transfer, and nothing waits for the device till the end."""
        settings = self.settings
        on_device = {name: send(column, self.device) for name, column in sample.items()}
        errors: list[Tensor] = []
        rows = _STEPS_PER_BLOCK * settings.batch_size
        for start in range(0, len(keys), rows):
            block = {name: column[start : start + rows] for name, column in on_device.items()}
            with torch.no_grad(), self.eval_mode():
                prepared = self.prepare(block)
            results = []
            for minibatches in stacks(prepared, settings.batch_size):
                results += self.step_executor.run_each(self.step, minibatches)
            if "errors" in results[0]:
                errors.append(torch.cat([result.pop("errors") for result in results]))
            means.add(results)
        if errors and settings.priority_exponent:
            self.buffer.update_priorities(keys, torch.cat(errors).abs().add_(1e-6).cpu().numpy())

    def _inputs(self, stored: Columns) -> Tensors:
        inputs = to_tensors(self.policy.normalized(stored))
        if not self.policy.has_seen_masks:
            del inputs[MASKS]
        return inputs


def following(minibatch: Tensors) -> Tensors:
    return {name.removeprefix(_NEXT): column for name, column in minibatch.items() if name.startswith(_NEXT)}
