"""Envs as people write them."""

from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch

import asyncrl
from asyncrl.policies.export import export_policy
from tests import games, quirks, toys
from tests.conftest import FOREVER, cli, learned, logged, small, until

pytestmark = pytest.mark.anyio

HOSTED = {"env_mode": "process"}


@pytest.fixture
def register(monkeypatch):
    def register(name, entry_point):
        monkeypatch.setitem(gymnasium.registry, name, gymnasium.envs.registration.EnvSpec(name, entry_point))

    return register


@pytest.mark.parametrize(
    ("env_config", "total"), [({"config": {"steps": 3}}, 3), ({"render_mode": "ansi"}, 20)]
)
def test_an_id_is_built_as_gymnasium_builds_it(register, env_config, total):
    register("Configured-v0", "tests.quirks:Configured")
    assert asyncrl.run(small("Configured-v0", env_config=env_config)).episode_return == total


def test_a_registered_class_that_wants_a_context_gets_one(register):
    register("Ledger-v0", "tests.toys:Ledger")
    assert asyncrl.run(small("Ledger-v0", env_config={"length": 7})).episode_return == 7


def test_an_id_registered_for_one_of_gymnasiums_classes_reaches_the_hosts(register):
    register("OwnPole-v0", "gymnasium.envs.classic_control:CartPoleEnv")
    assert asyncrl.run(small(quirks.registered_in_a_factory)).env_steps == 256


@pytest.mark.parametrize("mode", ["process", "inline"])
def test_a_factory_that_returns_one_object_is_refused(mode):
    with pytest.raises(asyncrl.ConfigError, match="same"):
        asyncrl.run(small(quirks.same_object, runners={"env_mode": mode}))


def test_two_envs_are_tried_together_on_a_python_built_without_memfd_create(monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)
    with pytest.raises(asyncrl.ConfigError, match="same"):
        asyncrl.run(small(quirks.same_object, runners=HOSTED))


def test_envs_that_disturb_each_other_do_not_share_a_host():
    summary = learned(quirks.StatePerProcess, runners=HOSTED, deterministic=False, evaluation={"duration": 4})
    assert summary.eval_return == 10


def test_envs_that_disturb_each_other_are_refused_inline():
    result = cli(
        "train", "tests.quirks:StatePerProcess", "--runners.env-mode", "inline", "--stop.env-steps", 1
    )
    assert result.returncode == 2
    assert 'runners.env_mode = "process"' in result.stderr


def test_a_modules_generator_differs_between_hosts(batches):
    asyncrl.run(small(quirks.ModuleGenerator, runners={"envs_per_host": 1}))
    samples = np.concatenate([e.observations[:-1, 1] for e in batches.episodes])
    assert len(set(samples)) == len(samples) == 256


@pytest.mark.parametrize(
    "env", [quirks.MaskMethod, quirks.wrapped_mask_method, quirks.vector_of_mask_methods, quirks.MaskInInfo]
)
def test_masks_are_found_where_envs_put_them(env):
    summary = asyncrl.run(small(env, evaluation={"interval_steps": 10**9, "duration": 2}))
    assert (summary.episode_return, summary.eval_return) == (10, 10)
    policy = asyncrl.load_policy("run")
    Path("policy.pt2").write_bytes(export_policy(policy, "pt2"))
    masks = np.eye(8, dtype=bool)
    exported = torch.export.load("policy.pt2").module()(torch.ones(8, 2), torch.from_numpy(masks))
    assert [policy.act([1, 0], action_mask=mask) for mask in masks] == exported.tolist() == list(range(8))


def test_the_bounds_that_clip_action_hides_are_used():
    assert learned(quirks.clipped_throttle, 4096).eval_return > -1.5


@pytest.mark.parametrize("wrapper", ["NormalizeObservation", "NormalizeReward"])
def test_a_wrapper_that_keeps_statistics_is_refused(wrapper):
    with pytest.raises(asyncrl.ConfigError, match=f"{wrapper}.*[Rr]emove|[Rr]emove.*{wrapper}"):
        asyncrl.run(small(quirks.wrapped, env_config={"wrapper": wrapper}))


@pytest.mark.parametrize("flag", [[False], {"__all__": False}, "no"])
def test_an_end_flag_that_is_no_truth_value_is_bad_data(flag):
    with pytest.raises(asyncrl.EnvError):
        asyncrl.run(small(quirks.OddFlag, env_config={"flag": flag}, faults={"restart_envs": False}))
    fault = logged("env_fault")[0]
    assert fault["kind"] == "bad_data"
    assert repr(flag) in fault["message"]


@pytest.mark.parametrize("env", [quirks.ObjectRow, quirks.BareNumber])
def test_observations_are_converted_where_their_meaning_is_plain(env):
    assert learned(env).eval_return == 10
    assert not logged("env_fault")


@pytest.mark.parametrize("mode", ["process", "inline"])
def test_an_env_may_change_the_working_folder(tmp_path, mode):
    Path("model_files").mkdir()
    summary = asyncrl.run(small(quirks.Chdir, runners={"env_mode": mode}))
    assert (summary.env_steps, logged("env_fault"), Path.cwd()) == (256, [], tmp_path)
    assert Path("run/summary.json").exists()


def test_a_module_may_change_the_working_folder_on_import():
    Path("model_files").mkdir()
    Path("sim.py").write_text("import os\nfrom tests.quirks import Cue\nos.chdir('model_files')\n")
    result = cli("train", "sim.py:Cue", "--run-dir", "rel", "--stop.env-steps", 1)
    assert result.returncode == 0, result.stderr
    assert Path("rel/summary.json").exists()
    assert not list(Path("model_files").iterdir())


@pytest.mark.parametrize(("phase", "slots"), [("reset", [0, 1, 2, 3, 4, 5]), ("step", [2])])
async def test_envs_that_are_slow_to_reset_or_turn_slow_get_hosts_of_their_own(phase, slots):
    config = small(
        quirks.Slow, env_config={"phase": phase, "slots": slots}, runners={"num_envs": 6}, stop=FOREVER
    )
    async with asyncrl.open_trainer(config) as trainer:
        await until(lambda: trainer.policy.version > 30)
        hosts = await trainer.call_envs("process")
    assert [hosts.count(hosts[slot]) for slot in slots] == [1] * len(slots)
    assert not logged("env_fault")


def test_a_vector_env_may_list_its_infos():
    asyncrl.run(small(quirks.vector_with_listed_infos, faults={"restart_envs": False}))
    assert logged("progress")[-1]["episode_length"] == 10
    assert not logged("env_fault")


def test_slots_of_wide_vector_envs_have_numbers_of_their_own():
    seen = set()

    class Watch(asyncrl.Callbacks):
        def on_episode_end(self, episode):
            seen.add(episode.env_index)

    runners = {"num_env_runners": 2, "num_envs": 4}
    asyncrl.run(small(quirks.wide_vector, runners=runners, callbacks=Watch()))
    assert len(seen) == 6


@pytest.mark.parametrize("env", [toys.faulty_async, quirks.wide_vector, games.Relay])
def test_max_episode_steps_holds_for_every_kind_of_env(env):
    asyncrl.run(small(env, env_config={"max_episode_steps": 2}))
    assert logged("progress")[-1]["episode_length"] == 2
