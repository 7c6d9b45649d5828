"""Sampling by steps or by episodes, with no learner."""

import numpy as np

from asyncrl.episodes.episode import Episode
from asyncrl.errors import AsyncRLError, ConfigError
from asyncrl.runners.runner import IDLE, RESETTING, WAITING, Runner


class Sampler:
    """What `open_runner` gives. Make one call at a time."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._is_broken = False

    async def sample(self, *, num_steps: int | None = None, num_episodes: int | None = None) -> list[Episode]:
        """Return exactly `num_steps` steps, or exactly `num_episodes` ended episodes.

        By steps, open episodes go on from the last call, and their new parts have the same `id`. By
        episodes, open ones are abandoned first, and all that are started are finished, so that short
        episodes are not favoured.
        """
        count = num_episodes if num_steps is None else num_steps
        if (num_steps is None) == (num_episodes is None) or not isinstance(count, int) or count < 1:
            raise ConfigError("sample() takes either num_steps or num_episodes, a whole number of 1 or more")
        if self._is_broken:
            raise AsyncRLError(
                "an earlier sample() was broken off in the middle of a step: open a new runner"
            )
        try:
            episodes = await (self._episodes(count) if num_steps is None else self._steps(count))
        except BaseException:  # while it waits for the envs, it may be cancelled at no cost
            self._is_broken = not self._runner.is_waiting
            raise
        await self._runner.hooks.fire("on_sample_end", episodes)
        return episodes

    async def _steps(self, count: int) -> list[Episode]:
        runner = self._runner
        while True:
            await runner.wait()
            await runner.receive()
            if runner.recorder.steps >= count:
                return self._pop_episodes(count)
            allowance = max(0, count - runner.recorder.steps - runner.steps_in_flight)
            if runner.is_vector:
                runner.reset(runner.slots(IDLE))
                await runner.act(runner.next_to_act(allowance))
                continue
            # An episode is begun only if a step is set aside for it, so none is left without one.
            waiting = runner.slots(WAITING)
            allowance = max(0, allowance - len(runner.slots(RESETTING)))
            runner.reset(runner.slots(IDLE)[: max(0, allowance - len(waiting))])
            order = np.where(runner.recorder.lengths[waiting] > 0, runner.recorder.latest[waiting], -1)
            await runner.act(waiting[np.argsort(order)[:allowance]])

    async def _episodes(self, count: int) -> list[Episode]:
        runner = self._runner
        await runner.abandon_all()
        first_id = runner.recorder.next_episode_id
        while True:
            started = runner.recorder.next_episode_id - first_id
            open_ids = runner.recorder.episode_ids[runner.states >= WAITING]
            if started >= count and (open_ids >= first_id + count).all():
                return [e for e in self._pop_episodes(runner.recorder.steps) if e.id < first_id + count]
            # The rest of a VectorEnv has to step along, in episodes that are not returned.
            wanted = None if runner.is_vector else max(0, count - started - len(runner.slots(RESETTING)))
            runner.reset(runner.slots(IDLE)[:wanted])
            await runner.act(runner.slots(WAITING))
            await runner.wait()
            await runner.receive()

    def _pop_episodes(self, steps: int) -> list[Episode]:
        rollouts = self._runner.pop_rollouts(steps, as_episodes=True)
        return [episode for rollout in rollouts for episode in rollout.episodes]
