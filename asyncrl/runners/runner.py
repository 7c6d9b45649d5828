"""The runner, which joins a pool of envs and a collector, and its loop in training."""

from collections.abc import Iterator

import anyio
import numpy as np

from asyncrl.callbacks import Hooks
from asyncrl.config import Config
from asyncrl.envs.env_state import EnvChange
from asyncrl.envs.pool import EnvPool
from asyncrl.envs.results import Results
from asyncrl.envs.shared_memory import NO_SEED, STARTED, TERMINATED
from asyncrl.episodes.chunks import Array
from asyncrl.episodes.episode import End, EpisodeResult
from asyncrl.policies.weights import PolicyWeights
from asyncrl.runners.channels import EpisodeListener, RunnerChannels
from asyncrl.runners.collector import Collector, Rollout
from asyncrl.runners.episode_hooks import EpisodeHooks

# A slot is down, or waits for a reset, or for its result, or for an action, or for that one's result.
# From WAITING up, it has an open episode.
DOWN, IDLE, RESETTING, WAITING, STEPPING = range(5)


class Runner:
    """Steps a pool of envs with a collector's actions. Each tick is `wait`, `receive`, `reset` and `act`.

    Training, evaluation and sampling each have their own loop of ticks. A subclass, given as
    `runners.runner_class`, can extend any of these methods.
    """

    def __init__(
        self, config: Config, pool: EnvPool, collector: Collector, policies: PolicyWeights, hooks: Hooks
    ) -> None:
        self.pool, self.collector, self.policies, self.hooks = pool, collector, policies, hooks
        self.recorder = collector.recorder
        self.listener: EpisodeListener | None = None
        self.states = np.full(pool.size, DOWN, np.uint8)
        self.lockstep = config.deterministic
        self.is_waiting = self._has_submitted = False
        self._env_slots = pool.spec.slot_map.by_instance(np.arange(pool.size))
        self._env_of = pool.spec.slot_map.instance_of(np.arange(pool.size))
        self.is_vector = len(self._env_slots) < pool.size
        """Whether each env has several slots, which can only be seeded and stepped together."""
        episodes = self.recorder.callback_episodes
        self._episode_hooks = episodes and EpisodeHooks(hooks, episodes)
        self._returns = np.zeros(pool.size)
        self._faults = config.faults

    @property
    def steps_in_flight(self) -> int:
        return int(np.count_nonzero(self.states == STEPPING))

    def wake(self) -> None:
        """Make the current or the next `wait` return."""
        self.pool.wake.set()

    async def wait(self) -> None:
        """Wait until there may be something to receive. A deterministic run waits for every env.

        It blocks only after `act`. Before that there may be work to do, and nothing in flight to end a wait.
        """
        if not self._has_submitted:
            self.wake()
        self._has_submitted = False
        self.is_waiting = True
        await self.pool.wait()
        while not self.pool.failed and (self.pool.starting or (self.lockstep and not self.pool.is_idle)):
            if not self.pool.starting:
                self.pool.submit()
            await self.pool.wait()
        self.is_waiting = False

    async def receive(self) -> Results:
        """Record all that has come back from the envs, and return it."""
        results, changes = self.pool.collect()
        if len(results.slots):
            await self._record(results)
        for change in sorted(changes, key=lambda change: change.slots.start):
            await self._apply(change)
        return results

    def slots(self, state: int) -> Array:
        return np.equal(self.states, state).nonzero()[0]

    def whole_envs(self, mask: Array) -> Array:
        """Widen a mask over the slots to all the slots of each env that it touches."""
        return np.isin(self._env_of, self._env_of[mask]) if self.is_vector else mask

    def slots_by_env(self, mask: Array) -> Array:
        """A row of slots for each env in a mask of whole envs."""
        return self._env_slots.compress(mask[self._env_slots[:, 0]], 0)

    def reset(self, slots: Array, seeds: Array | int = NO_SEED) -> None:
        if len(slots):
            self.states[slots] = RESETTING
            self.pool.reset(slots, seeds)

    def next_to_act(self, limit: int) -> Array:
        """Up to `limit` slots that wait for an action, those that have waited longest first.

        A VectorEnv cannot step in part, so one that has any action gets them all, even beyond the limit.
        """
        waiting = self.slots(WAITING)
        if len(waiting) <= limit:
            return waiting
        chosen = waiting[np.argsort(self.recorder.latest[waiting])[:limit]]
        if not self.is_vector:
            return chosen
        begun = self._env_of[np.concatenate([chosen, self.slots(STEPPING)])]
        return waiting[np.isin(self._env_of[waiting], begun)]

    async def act(self, slots: Array) -> None:
        """Choose actions for these slots, and submit every queued command."""
        if len(slots):
            self.states[slots] = STEPPING
            if self._episode_hooks:
                await self._episode_hooks.start(slots)
            self.pool.step(slots, await self.collector.choose_actions(slots))
        self.pool.submit()
        self._has_submitted = True

    async def load(self, policies: PolicyWeights) -> None:
        await self.collector.load(policies)
        self.policies = policies

    def pop_rollouts(self, steps: int, *, as_episodes: bool = False) -> Iterator[Rollout]:
        """Remove the oldest `steps` recorded steps. The iterator must be exhausted."""
        return self.collector.pop_rollouts(steps, as_episodes=as_episodes)

    async def abandon(self, slots: Array) -> None:
        """End these slots' episodes, so that they can be reset. None may have an env call in progress."""
        running = slots[self.states[slots] >= WAITING]
        self.states[slots[self.states[slots] != DOWN]] = IDLE
        if len(running):
            self.collector.end(running, End.ABANDONED)
            await self._fire_end_hooks(running)

    async def abandon_all(self) -> None:
        """Let the calls in progress finish, abandon every open episode, and discard the recorded steps."""
        self.listener = None
        while True:
            await self.wait()
            await self.receive()
            self.pool.submit()
            # A VectorEnv leaves a command unanswered until all of its slots have one.
            if not np.isin(self.states, (RESETTING, STEPPING)).any() or self.pool.is_idle:
                break
            self._has_submitted = True
        await self.abandon(np.arange(self.pool.size))
        for _ in self.pop_rollouts(self.recorder.steps):
            pass

    async def close(self) -> None:
        """Tell the callbacks that the episodes which are still open have been abandoned."""
        if self._episode_hooks:
            await self._episode_hooks.abandon_all()

    def _episode_result(self, slot: int, penalty: float | None = None) -> EpisodeResult:
        length = self.recorder.lengths.item(slot)
        env_index = self.recorder.first_env_index + slot
        result = EpisodeResult(self._returns.item(slot), length, self.pool.final_info(slot), env_index)
        self.collector.complete_result(slot, result, penalty)
        return result

    async def _record(self, results: Results) -> None:
        slots = results.slots
        is_step = results.outcomes != STARTED
        self.collector.record(results)
        self._returns[slots] = (self._returns[slots] + results.rewards) * is_step
        self.states[slots] = WAITING
        ended = slots[results.outcomes >= TERMINATED]
        if len(ended):
            self.states[ended] = IDLE
        if self._episode_hooks:
            await self._episode_hooks.step(slots[is_step])
        for slot in ended.tolist():
            result = self._episode_result(slot)
            if self._episode_hooks:
                result.metrics |= await self._episode_hooks.end(slot)
            if self.listener is not None:
                self.listener.finished(slot, result)

    async def _apply(self, change: EnvChange) -> None:
        slots = np.arange(change.slots.start, change.slots.stop)
        if change.end is not None:
            await self._interrupt(slots[self.states[slots] >= WAITING], change.end, change.planned)
            self.states[slots] = DOWN
            return
        self.states[slots] = IDLE
        env_index = self.pool.env_index(change.slots.start)
        await self.hooks.fire("on_env_created", env_index)
        if change.after_fault:
            await self.hooks.fire("on_env_restarted", env_index)

    async def _interrupt(self, slots: Array, end: End, planned: bool) -> None:
        if not len(slots):
            return
        if self._episode_hooks:  # an episode that is cut short before its first action is recorded too
            await self._episode_hooks.start(slots)
        # An abandoned episode did nothing wrong: it only shared a host with the env that did.
        treatment = "keep" if end is End.ABANDONED else self._faults.interrupted_episodes
        failed = (self.states[slots] == STEPPING) & (treatment == "terminate")
        if self.listener is not None and not planned:
            for slot, is_failed in zip(slots.tolist(), failed.tolist(), strict=True):
                result = self._episode_result(slot, self._faults.penalty if is_failed else 0.0)
                self.listener.interrupted(slot, result, end)
        if failed.any():
            self.collector.terminate(slots[failed], self._faults.penalty)
            if self._episode_hooks:
                await self._episode_hooks.step(slots[failed])
        self.collector.end(slots[~failed], end, drop=treatment == "drop")
        await self._fire_end_hooks(slots)

    async def _fire_end_hooks(self, slots: Array) -> None:
        if self._episode_hooks:
            for slot in slots.tolist():
                await self._episode_hooks.end(slot)


async def training_loop(runner: Runner, channels: RunnerChannels) -> None:
    recorder, limiter, gate = runner.recorder, channels.rate_limiter, channels.gate
    as_episodes = channels.hooks.wants("on_sample_end")
    with limiter.register(runner.pool.wake) as steps:
        while True:
            channels.busy.set(False)
            await runner.wait()
            await gate.wait()
            channels.busy.set(True)
            await runner.receive()
            in_flight = runner.steps_in_flight
            limiter.update(steps, in_flight=in_flight, held=recorder.steps)

            # No await may come between this check and the allowance, which is for the newest weights.
            while (policies := channels.policies.value) is not None and policies is not runner.policies:
                await runner.load(policies)
            if gate.closed:
                continue
            # In lockstep, a reset waits like a step, or it would race with the update for its normaliser.
            if limiter.allowance or not runner.lockstep:
                runner.reset(runner.slots(IDLE))
            slots = runner.next_to_act(limiter.allowance)
            in_flight += len(slots)  # claimed before the await, during which other runners ask too
            limiter.update(steps, in_flight=in_flight, held=recorder.steps)
            await runner.act(slots)

            while limiter.sendable and recorder.steps:
                channels.busy.set(False)
                async with limiter.send_lock:
                    for rollout in runner.pop_rollouts(limiter.sendable, as_episodes=as_episodes):
                        encoded, sent = rollout.encoded(), rollout.env_steps
                        await channels.hooks.fire("on_sample_end", rollout.episodes)
                        await channels.queue.send(encoded, steps=sent, size=encoded.size)
                        channels.sent += sent
                        limiter.update(steps, in_flight=in_flight, held=recorder.steps, sent=sent)
                        await anyio.lowlevel.checkpoint()
