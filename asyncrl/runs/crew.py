"""The training runners, each under a supervisor."""

from collections import Counter
from collections.abc import Callable
from functools import partial

import anyio
import torch

from asyncrl.actors.channel import Channel
from asyncrl.actors.gate import Gate
from asyncrl.actors.latest import Latest
from asyncrl.actors.stopwatch import Stopwatch
from asyncrl.actors.supervisor import supervise
from asyncrl.config import Config
from asyncrl.envs.hosts.launcher import Launcher
from asyncrl.envs.pool import EnvPool, open_pool
from asyncrl.envs.roster import Roster
from asyncrl.envs.spaces import EnvSpec
from asyncrl.errors import AsyncRLError, ConfigError, EnvError
from asyncrl.events import Event, RunnerRestart, RunWarning
from asyncrl.policies.policy import Policy, Weights
from asyncrl.runners.acting import open_actor
from asyncrl.runners.feeding import feed
from asyncrl.runners.pacing import Pacer
from asyncrl.runners.runner import Runner, Scorekeeper
from asyncrl.runs.curriculum import Curriculum
from asyncrl.seeding import Stream

_ATTEMPTS = 3
_REST_S = 1.0
_POLL_S = 0.005


class Crew:
    """A runner that fails starts again, with new envs and the current weights, while the others go on."""

    def __init__(
        self,
        config: Config,
        launcher: Launcher,
        device: torch.device,
        seed: int,
        updates: int | None,
        score: Scorekeeper,
        emit: Callable[[Event], None],
    ) -> None:
        self.spec: Latest[EnvSpec] = Latest()
        """Known once the first env is built."""
        self.weights: Latest[Weights] = Latest()
        """The runners wait for the first weights, and then pick up each new version."""
        self.gate = Gate()
        max_lag = 0 if config.deterministic else config.algorithm.max_policy_lag
        self.pacer = Pacer(config.algorithm.batch_steps, max_lag, updates)
        lag_steps = (max_lag + 1) * config.algorithm.batch_steps
        self.queue: Channel[bytes] = Channel(
            steps=config.runners.queue_steps or lag_steps, size=config.runners.queue_mb * 1e6
        )
        self.pools: list[EnvPool] = []
        """One for each healthy runner."""
        self._config, self._launcher, self._device = config, launcher, device
        self._score, self._emit = score, emit
        self._rosters = Roster.split(config.runners.num_envs, config.runners.num_env_runners, seed)
        if config.deterministic:  # separate tasks would interleave their steps by timing
            self._rosters = [Roster.join(self._rosters)]
        self.busy = {roster: Stopwatch() for roster in self._rosters}
        self._at_work = len(self._rosters)
        self._sent: Counter[Roster] = Counter()
        self.curriculum = Curriculum(self._rosters, self.pools)

    async def run(self) -> None:
        """Runs until it is cancelled. Raises once no runner can go on."""
        async with anyio.create_task_group() as group:
            for roster in self._rosters:
                group.start_soon(self._supervise, roster)

    async def come_to_rest(self) -> None:
        """With the gate closed, wait for the env calls in progress, but not for one that is stuck."""
        with anyio.move_on_after(_REST_S):
            while not all(pool.settled for pool in self.pools):
                await anyio.sleep(_POLL_S)

    async def _supervise(self, roster: Roster) -> None:
        worker_index = roster[0].worker_index

        def on_restart(error: Exception) -> None:
            roster.renew_all()
            self._emit(RunnerRestart.after(error, worker_index=worker_index))

        try:
            await supervise(
                partial(self._run_one, roster),
                progress=lambda: self._sent[roster],
                on_restart=on_restart,
                fatal=AsyncRLError,
                attempts=_ATTEMPTS,
            )
        except EnvError as error:
            self._at_work -= 1
            if not self._at_work or not self._config.faults.restart_envs:
                raise
            if roster[0].recreated_worker:
                self._emit(
                    RunWarning(message=f"the run goes on without runner {worker_index}, where {error}")
                )
                return
            # If another runner's envs work, this was an outage and not a bug, so it is tried again.
            while not self.pacer.env_steps:
                await anyio.sleep(_POLL_S)
            self._at_work += 1
            on_restart(error)
            await self._supervise(roster)

    async def _run_one(self, roster: Roster) -> None:
        config = self._config
        async with open_pool(config, roster, self._launcher, self._emit) as pool:
            if difference := (self.spec.value or pool.spec).difference(pool.spec):
                raise ConfigError(f"all sub-envs must have the same spaces and size: {difference}")
            self.spec.publish(pool.spec)
            self.pools.append(pool)
            try:
                weights = await self.weights.get()
                policy = Policy(pool.spec, config.model, weights)
                async with open_actor(
                    policy, pool.spec, self._device, roster.seed_for(Stream.ACTING)
                ) as actor:
                    runner = Runner(config, roster, pool, actor)
                    runner.score = self._score
                    try:
                        await feed(runner, self.weights, self.pacer, self.queue, self.gate, self.busy[roster])
                    finally:
                        self._sent[roster] += runner.recorder.taken
            finally:
                self.pools.remove(pool)
