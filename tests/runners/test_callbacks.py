import re
from collections import Counter, defaultdict

import anyio
import pytest

import asyncrl
from tests import games, toys
from tests.conftest import FOREVER, logged, next_event, small
from tests.runners.test_sampling import INLINE, sample

pytestmark = pytest.mark.anyio


class CallLog(asyncrl.Callbacks):
    def __init__(self):
        self.episodes, self.calls, self.ended = defaultdict(str), Counter(), []

    def on_episode_created(self, episode):
        self.episodes[episode.id] += "c"

    async def on_episode_start(self, episode):
        await anyio.sleep(0)
        self.episodes[episode.id] += "s"

    def on_episode_step(self, episode):
        self.episodes[episode.id] += "."
        assert len(episode) == self.episodes[episode.id].count(".")

    def on_episode_end(self, episode):
        self.episodes[episode.id] += "e"
        self.ended.append(episode)
        episode.metrics["double"] = 2 * len(episode)

    def on_env_created(self, env_index):
        self.calls["env"] += 1

    def on_env_restarted(self, env_index):
        self.calls["restart"] += 1

    def on_sample_end(self, episodes):
        self.calls["sampled"] += sum(map(len, episodes))

    async def on_update_end(self, update):
        self.log("updates", update.updates)

    def on_evaluation_start(self, start):
        self.calls["evaluation_start"] += 1

    def on_evaluation_end(self, result):
        self.calls["evaluation"] += 1

    def on_checkpoint(self, checkpoint):
        self.calls["checkpoint"] += 1


class Counting(asyncrl.Connector):
    def __init__(self):
        super().__init__()
        self.rows = 0

    def forward(self, columns):
        self.rows += len(columns["observation"])
        return {}


def trajectories(episodes):
    parts = [part for episode in episodes for part in episode.trajectories or [episode]]
    return [part for part in parts if part.observations is not None]


@pytest.mark.parametrize("calls", ["E5", "S1 S9 S31", "S7 E3 S11 E1"])
@pytest.mark.parametrize("flaky", [False, True])
@pytest.mark.parametrize("num_envs", [1, 3])
@pytest.mark.parametrize("env", [toys.faulty, games.relay])
async def test_counts_are_exact(env, num_envs, flaky, calls):
    log, connector = CallLog(), Counting()
    faults = [{"probability": 0.08}, {"phase": "reset", "probability": 0.1}] * flaky
    settings = {"callbacks": [log], "connectors": {"env_to_policy": [connector]}}
    config = small(env, env_config={"faults": faults}, runners={"num_envs": num_envs, **INLINE}, **settings)
    parts = []
    async with asyncrl.open_runner(config) as runner:
        for call in calls.split():
            count, created = int(call[1:]), len(log.episodes)
            new = await runner.sample(**{"num_steps" if call[0] == "S" else "num_episodes": count})
            parts += new
            if call[0] == "S":
                assert sum(map(len, new)) == count
            else:
                assert len(new) == len(log.episodes) - created == count
                assert all(hooks.endswith("e") for hooks in log.episodes.values())
            steps = Counter()
            for part in parts:
                steps[part.id] += len(part)
            assert {key: hooks.count(".") for key, hooks in log.episodes.items()} == steps
            assert all(re.fullmatch(r"cs\.*e?", hooks) for hooks in log.episodes.values())
            if call[0] == "E":
                assert connector.rows == sum(len(trajectory) + 1 for trajectory in trajectories(log.ended))
    if env is toys.faulty:
        assert connector.rows == sum(map(len, parts)) + len(log.episodes)
    assert log.calls["sampled"] == sum(map(len, parts))


@pytest.mark.parametrize("env", [toys.faulty, games.relay])
async def test_a_callbacks_episode_is_the_one_that_is_sampled(env):
    log = CallLog()
    config = small(env, env_config={"length": 70}, callbacks=[log], runners=INLINE)
    async with asyncrl.open_runner(config) as runner:
        sampled = await runner.sample(num_episodes=5)

    def plain(t):
        arrays = t.observations, t.actions, t.rewards
        return t.id, t.agent, t.env_index, t.end, [array.tolist() for array in arrays]

    assert sorted(map(plain, trajectories(log.ended))) == sorted(map(plain, trajectories(sampled)))


async def test_a_run_fires_every_hook_and_reports_custom_metrics():
    log = CallLog()
    faults = [{"at_call": 5, "slots": [1], "lives": 1}]
    evaluation = {"interval_steps": 10**6, "duration": 2, "num_envs": 1}
    config = small(toys.faulty, env_config={"faults": faults}, callbacks=[log], evaluation=evaluation)
    await asyncrl.train(config)
    assert log.calls == {
        "env": 4 + 1 + 1,
        "restart": 1,
        "sampled": 256,
        "evaluation_start": 1,
        "evaluation": 1,
        "checkpoint": len(logged("checkpoint")),
    }
    assert sum(episode.in_evaluation for episode in log.ended) == 2
    metrics = logged("progress")[-1]["metrics"]
    assert (metrics["custom/double"], metrics["custom/updates"]) == (6, 4)
    assert logged("evaluation")[0]["metrics"]["custom/double"] == 6


async def test_a_callbacks_error_ends_the_run_with_its_traceback():
    class Broken(asyncrl.Callbacks):
        def on_episode_end(self, episode):
            return 1 / 0

    with pytest.raises(asyncrl.TrainingError, match=r"(?s)on_episode_end.*1 / 0"):
        await asyncrl.train(small(toys.Constant, callbacks=Broken, runners=INLINE))
    assert not logged("runner_restart")


@pytest.mark.parametrize("env", [toys.faulty, games.relay])
async def test_the_users_runner_class_wins(env):
    class Mine(asyncrl.Runner):
        acted = 0

        async def act(self, slots):
            Mine.acted += len(slots)
            await super().act(slots)

    await sample(small(env, runners={"runner_class": Mine, **INLINE}), num_steps=17)
    assert Mine.acted == 17


async def test_in_training_too_each_observation_passes_the_connectors_once(batches):
    connector = Counting()
    await asyncrl.train(small(toys.Ledger, deterministic=True, connectors={"env_to_policy": connector}))
    observations = {tuple(row) for batch in batches for row in batch.observations["observation"]}
    assert connector.rows == len(observations)


async def test_a_cancelled_sample_goes_on_or_says_that_it_cannot():
    class Stuck(asyncrl.Callbacks):
        async def on_episode_end(self, episode):
            scope.cancel()
            await anyio.sleep_forever()

    slow = {"latency_s": 0.05}
    config = small(toys.faulty_async, env_config=slow, callbacks=Stuck, runners={"num_envs": 1})
    async with asyncrl.open_runner(config) as runner:
        with anyio.move_on_after(0):
            await runner.sample(num_steps=2)
        assert sum(map(len, await runner.sample(num_steps=2))) == 2
        with anyio.CancelScope() as scope:
            await runner.sample(num_steps=2)
        with pytest.raises(asyncrl.AsyncRLError, match="open a new runner"):
            await runner.sample(num_steps=2)


async def test_the_last_checkpoints_callback_may_evaluate():
    class Last(asyncrl.Callbacks):
        async def on_checkpoint(self, checkpoint):
            if leaving:
                leaving.append(await trainer.evaluate())

    leaving = []
    config = small(toys.Constant, callbacks=Last, runners=INLINE, stop=FOREVER)
    async with asyncrl.open_trainer(config) as trainer:
        await next_event(trainer, "progress")
        leaving.append(True)
    assert leaving[-1].return_mean == 5
