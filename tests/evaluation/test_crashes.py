"""How evaluation counts episodes that faults interrupt, and what else could make it a matter of luck."""

import pytest

import asyncrl
from tests import quirks
from tests.conftest import FOREVER, logged, next_event, small
from tests.evaluation.test_evaluation import untrained
from tests.runners.test_sampling import INLINE

pytestmark = pytest.mark.anyio


def always(action):
    policy = untrained(quirks.Cue)
    [bias] = [parameter for parameter in policy.network.parameters() if parameter.shape == (2,)]
    bias[action] = 100
    return policy


@pytest.mark.parametrize("faults", [{}, {"interrupted_episodes": "terminate", "penalty": -5}])
async def test_a_fault_that_recurs_is_the_episodes_result(faults):
    crash_return = -2 if faults else 3
    config = small(quirks.Diverges, runners=INLINE, faults=faults, evaluation={"interval_steps": 10**9})
    summary = await asyncrl.train(config)
    [result] = logged("evaluation")
    assert result["status"] == "complete"
    rate = summary.eval_crash_rate
    assert 0 < rate < 1
    assert summary.eval_return == pytest.approx(rate * crash_return + (1 - rate) * 10)
    assert result["crashed_episodes"] <= 3 * 10 * rate
    assert asyncrl.load_policy("run", best=True).version == 4


async def test_a_policy_that_crashes_does_not_beat_one_that_never_does():
    config = small(quirks.Cliff, runners=INLINE, evaluation={"duration": 40})
    risky, safe = [await asyncrl.evaluate(config, always(action)) for action in (1, 0)]
    assert risky.return_mean < safe.return_mean == 5
    assert risky.crash_rate > 0.6
    assert safe.crash_rate == 0


@pytest.mark.parametrize("mode", ["process", "inline"])
async def test_an_env_that_uses_global_generators_evaluates_the_same_each_time(mode):
    configs = [
        small(quirks.GlobalRandom, runners={"env_mode": mode}, evaluation={"num_envs": n}) for n in (1, 4, 4)
    ]
    assert len({(await asyncrl.evaluate(config, always(0))).return_mean for config in configs}) == 1


async def test_a_slow_first_evaluation_does_not_put_off_the_second():
    evaluation = {"interval_steps": None, "num_envs": 1, "env_config": {"build_s": 2}}
    async with asyncrl.open_trainer(small(quirks.SlowStart, evaluation=evaluation, stop=FOREVER)) as trainer:
        first = await next_event(trainer, "evaluation")
        second = await next_event(trainer, "evaluation", lambda event: event.time > first.time)
    age_s = first.time - logged("run_start")[0]["time"]
    assert second.time - first.time < 8 * age_s
