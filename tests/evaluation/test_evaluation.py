import pytest
import torch

import asyncrl
from asyncrl.envs.spaces import describe
from asyncrl.policies.weights import PolicySpec
from asyncrl.runs.evaluations import EvaluationTimer
from tests import toys
from tests.conftest import FOREVER, logged, next_event, small, until

pytestmark = pytest.mark.anyio


def untrained(env):
    return asyncrl.Policy(describe(env.observation_space, env.action_space), PolicySpec(), 0)


async def evaluate(env, like=None, **settings):
    return await asyncrl.evaluate(small(env, **settings), untrained(like or env))


async def test_the_result_does_not_depend_on_the_slots_or_on_faults():
    def flaky(context):
        return asyncrl.inject_faults(toys.ShortOrLong(), asyncrl.Fault(probability=0.001), context=context)

    results = [
        await evaluate(env, toys.Constant, evaluation={"num_envs": slots, "duration": 12})
        for env, slots in ((toys.ShortOrLong, 1), (toys.ShortOrLong, 8), (flaky, 4))
    ]
    assert len({(result.status, result.episodes, result.return_mean) for result in results}) == 1
    assert 5 < results[0].return_mean < 500
    assert results[2].crashed_episodes > 0 == results[0].crashed_episodes


@pytest.mark.parametrize(("length", "slots", "episodes", "mean"), [(4, None, 12, 4), (None, 3, 0, None)])
async def test_a_duration_in_steps(length, slots, episodes, mean):
    settings = {"duration": 50, "duration_unit": "steps", "num_envs": slots}
    result = await evaluate(toys.Constant, env_config={"length": length}, evaluation=settings)
    assert (result.status, result.steps, result.reward_per_step) == ("complete", 50, 1)
    assert (result.episodes, result.return_mean) == (episodes, mean)


@pytest.mark.parametrize(
    ("env", "trouble"),
    [
        (toys.faulty, {"length": None}),
        (toys.faulty, {"faults": [{"kind": "stall"}]}),
        (toys.faulty, {"faults": [{"kind": "stall", "phase": "create"}]}),
        (toys.faulty_async, {"faults": [{"kind": "stall"}]}),
    ],
)
async def test_an_endless_or_hung_env_times_out_while_training_goes_on(env, trouble):
    settings = {"interval_steps": 64, "timeout_s": 0.6, "env_config": trouble, "duration": 2}
    async with asyncrl.open_trainer(small(env, evaluation=settings, stop=FOREVER)) as trainer:
        first = await next_event(trainer, "evaluation")
        second = await next_event(trainer, "evaluation", lambda event: event.time > first.time)
        warning = await next_event(trainer, "warning")
    assert second.env_steps > first.env_steps + 64  # those in between were skipped
    assert (first.status, first.return_mean) == ("timeout", None)
    assert (first.episodes, first.unfinished_episodes) == (0, 2)
    for word in ("0.6 s", "timeout_s", "steps", "max_episode_steps", "num_envs"):
        assert word in warning.message
    with pytest.raises(asyncrl.ConfigError, match="no best checkpoint"):
        asyncrl.load_policy("run", best=True)


async def test_an_env_that_cannot_be_evaluated_fails_the_result_and_not_the_run():
    faults = [{"phase": "reset", "probability": 1.0}]
    settings = {"interval_steps": 10_000, "env_config": {"faults": faults}, "duration": 1}
    summary = await asyncrl.train(small(toys.faulty, evaluation=settings, runners={"env_mode": "inline"}))
    [result] = logged("evaluation")
    assert (result["status"], result["return_mean"], result["episodes"]) == ("failed", None, 0)
    assert (summary.stop_reason, summary.eval_return, summary.env_restarts) == ("env_steps", None, 0)
    assert all(event["in_evaluation"] for event in logged("env_fault"))


async def test_episodes_that_cannot_be_finished_are_not_replaced_by_short_ones():
    def env():
        return asyncrl.inject_faults(toys.ShortOrLong(), asyncrl.Fault(at_call=50))

    result = await evaluate(env, toys.Constant, runners={"env_mode": "inline"})
    assert (result.status, result.episodes) == ("complete", 10)
    assert 5 < result.return_mean < 50
    assert 0 < result.crash_rate < 1


async def test_a_hang_in_a_cancelled_evaluation_does_not_hold_up_the_final_one(ledger):
    stalls = {"faults": [{"kind": "stall", "lives": 1}]}
    settings = {"interval_steps": 64, "duration": 1, "env_config": stalls}
    slow = {"ledger": ledger, "step_s": 0.005}
    config = small(toys.faulty, env_config=slow, evaluation=settings, stop={"env_steps": 640})
    assert (await asyncrl.train(config)).eval_return == 3
    assert not logged("env_fault")


async def test_a_mistake_in_the_evaluation_env_is_found_at_the_start():
    with pytest.raises(asyncrl.ConfigError, match=r"in \[evaluation\].*lenght"):
        await asyncrl.train(small(toys.Constant, evaluation={"env_config": {"lenght": 3}}))


async def test_when_not_parallel_every_interval_is_evaluated_and_so_is_the_end():
    settings = {"interval_steps": 100, "parallel": False, "env_config": {"length": 7}}
    summary = await asyncrl.train(small(toys.Ledger, evaluation=settings, stop={"env_steps": 448}))
    results = logged("evaluation")
    assert [result["env_steps"] for result in results] == [128, 256, 320, 448]
    assert (summary.eval_return, summary.episode_return) == (7, 3)
    assert (results[0]["healthy_runners"], results[0]["runner_restarts"]) == (1, 0)
    assert results[0]["metrics"] == {"info/is_success": 1}


async def test_the_best_checkpoint_is_the_snapshot_that_met_the_target():
    settings = {"algorithm": {"batch_steps": 512, "epochs": 8}, "evaluation": {"interval_steps": 512}}
    config = small("CartPole-v1", stop={"eval_return": 100, "env_steps": 100_000}, **settings)
    summary = await asyncrl.train(config)
    best = asyncrl.load_policy("run", best=True)
    assert (summary.stop_reason, best.version * 512) == ("eval_return", logged("evaluation")[-1]["env_steps"])
    before = best.snapshot().state
    assert (await asyncrl.evaluate(config, best)).return_mean == summary.eval_return >= 100
    torch.testing.assert_close(best.snapshot().state, before)


async def test_evaluating_on_request_during_and_after_the_run():
    async with asyncrl.open_trainer(small(toys.Constant, stop=FOREVER)) as trainer:
        await until(lambda: trainer.policy.version)
        await trainer.pause()
        result = await trainer.evaluate()
        assert (result.return_mean, result.env_steps) == (5, 64 * trainer.policy.version)
        trainer.stop()
        await trainer.wait()
        assert (await trainer.evaluate()).env_steps == result.env_steps


def scheduled(speed_meanwhile, length_s, until_s):
    """When the evaluations begin, for a training of 1,000 steps a second."""
    timer, steps, seconds, starts = EvaluationTimer(None, 0), 0, 0.0, []
    while seconds < until_s:
        steps, seconds = steps + 100, seconds + 0.1
        if timer.due(steps, seconds):
            starts.append(seconds)
            timer.begin(steps, seconds)
            steps, seconds = steps + round(1000 * speed_meanwhile * length_s), seconds + length_s
            timer.end(steps, seconds)
    return starts


@pytest.mark.parametrize("speed_meanwhile", [0, 0.5])
def test_by_default_evaluation_costs_training_a_twentieth_of_its_time(speed_meanwhile):
    lost_s = len(scheduled(speed_meanwhile, 3, 10_000)) * 3 * (1 - speed_meanwhile)
    assert lost_s / 10_000 == pytest.approx(0.05, abs=0.001)


async def test_it_is_greedy_by_default_and_leaves_the_normaliser_alone(ledger):
    policy = untrained(toys.Ledger)
    for greedy, settings in ((True, {}), (False, {"greedy": False})):
        await asyncrl.evaluate(small(toys.Ledger, env_config={"ledger": ledger}, evaluation=settings), policy)
        steps = toys.read_ledger(ledger, "step")
        assert all(s["action"] == pytest.approx(policy.act(s["at"])[0], abs=1e-6) for s in steps) == greedy


async def test_a_result_counts_the_restarts_of_its_runner():
    failures = [RuntimeError("the runner broke")]

    class Brittle(asyncrl.Runner):
        async def act(self, slots):
            if failures and len(slots):
                raise failures.pop()
            await super().act(slots)

    result = await evaluate(toys.Constant, runners={"runner_class": Brittle})
    assert (result.status, result.return_mean) == ("complete", 5)
    assert (result.healthy_runners, result.runner_restarts) == (1, 1)
