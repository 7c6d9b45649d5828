"""A recording in place of runners: its episodes go to the learner, over and over, at the same pace."""

import asyncio
from collections.abc import Iterator
from itertools import count
from pathlib import Path

import numpy as np

from asyncrl.actors.thread import WorkerThread
from asyncrl.compute.tensors import to_arrays, to_tensors
from asyncrl.config import ReplaySettings
from asyncrl.envs.results import ValueCheck
from asyncrl.envs.spaces import MASK_KEY, DiscreteLeaf, EnvSpec, Space
from asyncrl.envs.validation import flat_mask
from asyncrl.episodes.chunks import MASKS, Array, Chunks, Columns, concatenate, join_columns, take
from asyncrl.episodes.episode import OPEN, Episode
from asyncrl.episodes.recording import read_columns
from asyncrl.errors import ConfigError, FormatError
from asyncrl.policies.batched import BatchedPolicy
from asyncrl.policies.builtin_connectors import action_scalers
from asyncrl.policies.policy import Policy
from asyncrl.policies.weights import SINGLE_POLICY, PolicyWeights
from asyncrl.runners.channels import RunnerChannels
from asyncrl.runners.collector import EncodedRollout, Rollout

_SLOT = np.zeros(1, np.intp)


def check_recording(settings: ReplaySettings, spec: EnvSpec) -> None:
    """Refuse a missing or foreign recording, or one of another env, before the run begins. It blocks."""
    _conformed(next(_repeat_episodes(settings)), spec, settings.recording)


async def play_back(settings: ReplaySettings, first_episode_id: int, channels: RunnerChannels) -> None:
    """Runs until it is cancelled. Raises `ConfigError` if the recording does not fit the policy's spaces."""
    policies = await channels.policies.get()
    wake = asyncio.Event()
    reader = _Reader(settings, channels.rate_limiter.batch_steps, policies, first_episode_id)
    with WorkerThread("playback") as thread, channels.rate_limiter.register(wake) as steps:
        while True:
            while not channels.rate_limiter.allowance:
                wake.clear()
                await wake.wait()
            await channels.gate.wait()
            rollout = await thread.run(reader.next_batch, await channels.policies.get())
            await channels.queue.send(rollout, steps=rollout.env_steps, size=rollout.size)
            channels.rate_limiter.update(steps, in_flight=0, held=0, sent=rollout.env_steps)


class _Reader:
    def __init__(
        self, settings: ReplaySettings, batch_steps: int, policies: PolicyWeights, first_episode_id: int
    ) -> None:
        self._settings, self._batch_steps = settings, batch_steps
        self._ids = count(first_episode_id)
        self._batched = BatchedPolicy(Policy.restore(policies.weights[SINGLE_POLICY]), 1)
        self._spec = self._batched.policy.spec
        self._scalers = action_scalers(self._spec.action)
        self._episodes = _repeat_episodes(settings)
        self._current: Chunks | None = None
        self._position = 0

    def next_batch(self, policies: PolicyWeights) -> EncodedRollout:
        self._batched.policy.load(policies.weights[SINGLE_POLICY])
        parts, missing = [], self._batch_steps
        while missing:
            if self._current is None or self._position == self._current.steps:
                self._current = self._to_chunks(next(self._episodes))
                self._position = 0
            steps = min(missing, self._current.steps - self._position)
            parts.append(self._current.cut(self._position, self._position + steps + 1))
            self._position += steps
            missing -= steps
        return Rollout(self._batch_steps, [(SINGLE_POLICY, self._spec, concatenate(parts))], []).encoded()

    def _to_chunks(self, episode: Episode) -> Chunks:
        """As a runner would have recorded it with this policy."""
        observations, actions, masks = _conformed(episode, self._spec, self._settings.recording)
        samples = actions.copy()
        for scaler in self._scalers:
            samples |= to_arrays(scaler.inverse(to_tensors(actions)))
        steps = len(episode)
        rewards = np.concatenate([[0.0], episode.rewards])
        return Chunks(
            episode_ids=np.array([next(self._ids)]),
            env_indices=_SLOT,
            starts=_SLOT,
            lengths=np.array([steps]),
            ends=np.array([episode.end.code if episode.end else OPEN], np.uint8),
            observations=observations,
            inputs=self._inputs(observations, rewards, samples),
            masks=masks,
            actions=actions,
            samples=samples,
            log_probs=np.zeros(steps, np.float32),
            versions=np.zeros(steps, np.int64),
            rewards=rewards[1:],
        )

    def _inputs(self, observations: Columns, rewards: Array, samples: Columns) -> Columns:
        batched = self._batched
        if not batched.is_stateful:
            return batched.connect(_SLOT, observations, rewards)
        batched.reset(_SLOT)
        rows = []
        for now in map(slice, range(len(rewards)), count(1)):
            rows.append(batched.connect(_SLOT, take(observations, now), rewards[now]))
            if now.stop < len(rewards):
                batched.set_previous_actions(_SLOT, take(samples, now))
        return join_columns(rows)


def _repeat_episodes(settings: ReplaySettings) -> Iterator[Episode]:
    assert settings.recording is not None
    path = Path(settings.recording).expanduser()
    while True:
        episode = None
        for episode in read_columns(path, allow_torn=settings.allow_torn):
            yield episode
        if episode is None:
            raise FormatError(f"{path} holds no steps")


def _conformed(episode: Episode, spec: EnvSpec, path: str | None) -> tuple[Columns, Columns, Array]:
    """Observations, actions and masks, in the env's dtypes."""
    mismatch = f"the recording {path} does not suit the env"
    observations = _in_dtypes(episode.observations, spec.observation, mismatch)
    actions = _in_dtypes(episode.actions, spec.action, mismatch)
    rows = len(episode) + 1
    masks = episode.observations[MASKS]
    if masks.shape[1] != spec.mask_size:  # it was not made by a runner
        masks = np.ones((rows, spec.mask_size), bool)
        if (observed := observations.get(f"observation[{MASK_KEY!r}]")) is not None:
            masks = np.stack([flat_mask(spec, row) for row in observed])
    no_masks = np.ones((rows, 0), bool)
    for columns, space, size in ((observations, spec.observation, rows), (actions, spec.action, rows - 1)):
        check = ValueCheck(EnvSpec(space, spec.action))
        if problems := check.problems(columns, np.zeros(size), no_masks, np.ones(size, bool)):
            raise ConfigError(f"{mismatch}: {next(iter(problems.values()))}")
    return observations, actions, masks


def _in_dtypes(columns: Columns, space: Space, mismatch: str) -> Columns:
    for leaf in space.leaves:
        if leaf.name not in columns or columns[leaf.name].shape[1:] != leaf.shape:
            found = ", ".join(f"{key} of shape {c.shape[1:]}" for key, c in columns.items() if key != MASKS)
            raise ConfigError(f"{mismatch}: expected {leaf.name} of shape {leaf.shape}, found {found}")
        if isinstance(leaf, DiscreteLeaf) and (columns[leaf.name] % 1).any():
            raise ConfigError(f"{mismatch}: expected whole numbers for {leaf.name}")
    return {leaf.name: columns[leaf.name].astype(leaf.dtype, copy=False) for leaf in space.leaves}
