from pathlib import Path

import numpy as np
import pytest

from asyncrl import DQN, PPO, Config, ConfigError, load_config
from asyncrl.cli.flags import config_from
from asyncrl.config import dump_config
from asyncrl.config.help import reference


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sed": 1}, "did you mean seed"),
        ({"algorithm": {"gama": 0.9}}, "'algorithm.gama': did you mean algorithm.gamma"),
        ({"num_envs": 3}, "did you mean runners.num_envs"),
        ({"num_workers": 2}, "runners.num_env_runners"),
        ({"runners": {"num_rollout_workers": 2}}, "runners.num_env_runners"),
        ({"algorithm": {"train_batch_size": 2}}, "algorithm.batch_steps"),
        ({"algorithm": {"gamma": 1.5}}, "algorithm.gamma = 1.5: expected a number from 0 to 1"),
        ({"algorithm": {"gamma": float("nan")}}, "algorithm.gamma = nan"),
        ({"algorithm": {"learning_rate": float("inf")}}, "algorithm.learning_rate = inf"),
        ({"algorithm": {"clip": [[5, 0.2], [1, 0.1]]}}, "must increase"),
        ({"algorithm": {"name": "pppo"}}, "algorithm.name = 'pppo': expected ppo"),
        ({"algorithm": {"batch_steps": 8, "minibatch_size": 9}}, "at most algorithm.batch_steps"),
        ({"runners": {"num_envs": 0}}, "runners.num_envs = 0: expected a whole number from 1"),
        ({"runners": {"num_envs": 2.5}}, "runners.num_envs = 2.5"),
        ({"runners": {"num_envs": True}}, "runners.num_envs = True"),
        ({"runners": {"num_envs": 2, "num_env_runners": 3}}, "at most runners.num_envs"),
        ({"runners": {"env_mode": "thread"}}, "auto or inline or process or task"),
        ({"runners": 3}, "expected a table"),
        ({"device": "gpu"}, "auto, cpu, cuda or cuda:N"),
        ({"env": 3}, "env = 3"),
        ({"stop": {"eval_return": 1}, "evaluation": {"interval_steps": 0}}, "needs evaluation"),
    ],
)
def test_a_mistake_gets_one_line_that_says_what_would_work(settings, message):
    with pytest.raises(ConfigError) as caught:
        Config(**{"env": "CartPole-v1", **settings})
    assert message in str(caught.value)
    assert "\n" not in str(caught.value)


def test_sections_check_themselves_and_are_frozen():
    with pytest.raises(ConfigError, match=r"algorithm\.epochs = 0"):
        PPO(epochs=0)
    with pytest.raises(ConfigError, match="env is required"):
        Config()
    with pytest.raises(AttributeError):
        PPO().gamma = 0.5


def test_toml_flags_and_python_agree():
    text = 'env = "A-v0"\n[algorithm]\nname = "PPO"\ngamma = 0.5\n'
    text += "[stop]\nenv_steps = 1e6\n[model]\nhidden = [8, 4]\n"
    Path("run.toml").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    flags = "A-v0 --algorithm.name Ppo --algorithm.gamma .5 --stop.env-steps=1e6 --model.hidden 8 4"
    python = Config(
        env="A-v0", algorithm=PPO(gamma=0.5), stop={"env_steps": np.int64(10**6)}, model={"hidden": [8, 4]}
    )
    assert load_config("run.toml") == config_from(flags.split()) == python
    assert type(python.stop.env_steps) is int


def test_flags_override_the_file_key_by_key():
    Path("run.toml").write_text('env = "A-v0"\n[env_config]\nsize = 1\nname = "x"\n[runners]\nnum_envs = 2\n')
    flags = "--deterministic B-v0 --config run.toml --env-config.size 5"
    flags += " --faults.no-restart-envs --stop.eval-return -5"
    config = config_from(flags.split())
    assert (config.env, config.env_config, config.runners.num_envs) == ("B-v0", {"size": 5, "name": "x"}, 2)
    assert (config.deterministic, config.faults.restart_envs, config.stop.eval_return) == (True, False, -5)


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "cannot read"), (b"env = CartPole", "line 1"), ('env = "A"'.encode("utf-16"), "UTF-8")],
)
def test_a_file_that_cannot_be_read_is_explained(content, message):
    if content is not None:
        Path("run.toml").write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        load_config("run.toml")


def test_a_dumped_config_loads_again():
    schedule = PPO(learning_rate=[[0, 0.1], [1e3, 0]])
    config = Config(env="A-v0", env_config={"none": None, "nest": {"a": [1, "é"]}}, algorithm=schedule)
    Path("run.toml").write_text(dump_config(config), encoding="utf-8")
    assert load_config("run.toml") == config


def test_every_setting_is_explained():
    assert all(setting.meaning and setting.accepts for _, described in reference() for setting in described)
    algorithm = {
        setting.name: setting
        for section, described in reference()
        for setting in described
        if section.path == "algorithm"
    }
    assert algorithm["epochs"].default == "10 (4 with images)"
    assert algorithm["tau"].meaning.startswith("(sac)")


def test_an_algorithms_name_alone_merges_with_its_settings():
    Path("run.toml").write_text('env = "x"\nalgorithm = "DQN"')
    for flags in (
        "x --algorithm dqn --algorithm.gamma 0.5",
        "x --algorithm.gamma 0.5 --algorithm dqn",
        "--config run.toml --algorithm.gamma 0.5",
    ):
        assert config_from(flags.split()).algorithm == DQN(gamma=0.5)
