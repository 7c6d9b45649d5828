"""A recording in place of runners: its episodes go to the learner, over and over, at the same pace."""

import asyncio
from collections.abc import Iterator
from itertools import count
from pathlib import Path

import numpy as np

from asyncrl.actors.thread import WorkerThread
from asyncrl.compute.tensors import to_arrays, to_tensors
from asyncrl.config import ReplaySettings
from asyncrl.envs.spaces import MASK_KEY, ChoiceLeaf, EnvSpec, Space
from asyncrl.envs.validation import ValueCheck, flat_mask
from asyncrl.episodes.chunks import MASKS, Array, Chunks, Columns, concatenate, take
from asyncrl.episodes.episode import OPEN, Episode
from asyncrl.episodes.recording import read_columns
from asyncrl.errors import ConfigError, FormatError
from asyncrl.policies.batched import BatchedPolicy
from asyncrl.policies.builtin_connectors import action_scalers
from asyncrl.policies.policy import Policy
from asyncrl.policies.weights import SINGLE_POLICY, PolicyWeights
from asyncrl.runners.collector import EncodedRollout, Rollout
from asyncrl.runners.runner import RunnerChannels

_SLOT = np.zeros(1, np.intp)


def check_recording(settings: ReplaySettings, spec: EnvSpec) -> None:
    """Refuse a missing or foreign recording, or one of another env, before the run begins. It blocks."""
    _conformed(next(_forever(settings)), spec, settings.recording)


async def play_back(settings: ReplaySettings, first_episode_id: int, channels: RunnerChannels) -> None:
    """Runs until it is cancelled. Raises `ConfigError` if the recording does not fit the policy's spaces."""
    wake, policies = asyncio.Event(), await channels.policies.get()
    reader = _Reader(settings, channels.rate_limiter.batch_steps, policies, first_episode_id)
    with WorkerThread("playback") as thread, channels.rate_limiter.account(wake) as account:
        while True:
            while not channels.rate_limiter.allowance:
                wake.clear()
                await wake.wait()
            await channels.gate.wait()
            delivery = await thread.run(reader.next_batch, await channels.policies.get())
            await channels.queue.send(delivery, steps=delivery.env_steps, size=delivery.size)
            channels.rate_limiter.update(account, in_flight=0, held=0, sent=delivery.env_steps)


class _Reader:
    def __init__(
        self, settings: ReplaySettings, batch_steps: int, policies: PolicyWeights, first_episode_id: int
    ) -> None:
        self._settings, self._batch_steps, self._ids = settings, batch_steps, count(first_episode_id)
        self._policy = policy = Policy.restore(policies.weights[SINGLE_POLICY])
        self._spec, self._players, self._fitters = (
            policy.spec,
            BatchedPolicy(policy, 1),
            action_scalers(policy.spec.action),
        )
        self._episodes = _forever(settings)
        self._current: Chunks | None = None
        self._position = 0

    def next_batch(self, policies: PolicyWeights) -> EncodedRollout:
        self._policy.load(policies.weights[SINGLE_POLICY])
        parts, missing = [], self._batch_steps
        while missing:
            if self._current is None or self._position == self._current.steps:
                self._current, self._position = self._connected(next(self._episodes)), 0
            parts.append(
                _cut(self._current, self._position, min(self._position + missing, self._current.steps))
            )
            self._position, missing = self._position + parts[-1].steps, missing - parts[-1].steps
        return Rollout(self._batch_steps, [(SINGLE_POLICY, self._spec, concatenate(parts))], []).encoded()

    def _connected(self, episode: Episode) -> Chunks:
        """As a runner would have recorded it with this policy."""
        observations, actions, masks = _conformed(episode, self._spec, self._settings.recording)
        samples = actions.copy()
        for fitter in self._fitters:
            samples |= to_arrays(fitter.inverse(to_tensors(actions)))
        steps, rewards = len(episode), np.concatenate([[0.0], episode.rewards])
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
        players = self._players
        if not players.remembers:
            return players.connect(_SLOT, observations, rewards)
        players.forget(_SLOT)
        rows = []
        for now in map(slice, range(len(rewards)), count(1)):
            rows.append(players.connect(_SLOT, take(observations, now), rewards[now]))
            if now.stop < len(rewards):
                players.follow(_SLOT, take(samples, now))
        return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}


def _forever(settings: ReplaySettings) -> Iterator[Episode]:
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
    unfit = f"the recording {path} does not suit the env"
    observations, actions = (
        _cast(episode.observations, spec.observation, unfit),
        _cast(episode.actions, spec.action, unfit),
    )
    rows, masks = len(episode) + 1, episode.observations[MASKS]
    if masks.shape[1] != spec.mask_size:  # it was not made by a runner
        own = observations.get(f"observation[{MASK_KEY!r}]")
        masks = (
            np.ones((rows, spec.mask_size), bool)
            if own is None
            else np.stack([flat_mask(spec, row) for row in own])
        )
    no_masks = np.ones((rows, 0), bool)
    for columns, space, size in ((observations, spec.observation, rows), (actions, spec.action, rows - 1)):
        check = ValueCheck(EnvSpec(space, spec.action))
        for problem in check.problems(columns, np.zeros(size), no_masks, np.ones(size, bool)).values():
            raise ConfigError(f"{unfit}: {problem}")
    return observations, actions, masks


def _cast(columns: Columns, space: Space, unfit: str) -> Columns:
    for leaf in space.leaves:
        if leaf.name not in columns or columns[leaf.name].shape[1:] != leaf.shape:
            found = ", ".join(
                f"{name} of shape {c.shape[1:]}" for name, c in columns.items() if name != MASKS
            )
            raise ConfigError(f"{unfit}: expected {leaf.name} of shape {leaf.shape}, found {found}")
        if isinstance(leaf, ChoiceLeaf) and (columns[leaf.name] % 1).any():
            raise ConfigError(f"{unfit}: expected whole numbers for {leaf.name}")
    return {leaf.name: columns[leaf.name].astype(leaf.dtype, copy=False) for leaf in space.leaves}


def _cut(episode: Chunks, start: int, stop: int) -> Chunks:
    seen, steps = slice(start, stop + 1), slice(start, stop)
    return Chunks(
        episode.episode_ids,
        episode.env_indices,
        np.array([start]),
        np.array([stop - start]),
        episode.ends if stop == episode.steps else np.array([OPEN], np.uint8),
        take(episode.observations, seen),
        take(episode.inputs, seen),
        episode.masks[seen],
        take(episode.actions, steps),
        take(episode.samples, steps),
        episode.log_probs[steps],
        episode.versions[steps],
        episode.rewards[steps],
    )
