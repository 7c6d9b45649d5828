import asyncio
import threading
from pathlib import Path

import gymnasium
import pytest

import asyncrl
from asyncrl.envs.factory import EnvFactory
from tests import toys
from tests.conftest import FOREVER, logged, python, small, until

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("mode", ["process", "inline", "task"])
async def test_each_sub_env_gets_its_own_context(mode, ledger):
    config = small(
        toys.faulty_async if mode == "task" else "tests.toys:Ledger",
        env_config={"ledger": ledger},
        runners={"num_envs": 5, "num_env_runners": 2, "env_mode": mode, "envs_per_host": 2},
        evaluation={"interval_steps": 64, "num_envs": 2, "env_config": {"extra": 1}},
    )
    await asyncrl.train(config)
    entries = sorted(toys.read_ledger(ledger, "create"), key=lambda entry: entry["at"])
    keys = ("env_index", "worker_index", "vector_index", "num_workers", "in_evaluation")
    first_runner = [(0, 1, 0, 2, False), (1, 1, 1, 2, False), (2, 1, 2, 2, False)]
    second_runner = [(3, 2, 0, 2, False), (4, 2, 1, 2, False)]
    evaluation = [(5, 1, 0, 1, True), (6, 1, 1, 1, True)]
    contexts = [tuple(entry["context"][key] for key in keys) for entry in entries]
    assert contexts == first_runner + second_runner + evaluation
    assert [entry["items"] for entry in entries] == [["ledger"]] * 5 + [["ledger", "extra"]] * 2
    assert len({entry["context"]["seed"] for entry in entries}) == len(toys.read_ledger(ledger, "close")) == 7
    remote = mode == "process"
    assert {(entry["context"]["remote"], entry["torch"]) for entry in entries} == {(remote, not remote)}


def annotated(settings: asyncrl.EnvContext):
    return settings


@pytest.mark.parametrize(
    "factory", [annotated, lambda config: config, lambda *, ctx: ctx, lambda sizes: {"sizes": sizes}]
)
def test_a_factory_gets_a_copy_of_the_config_in_the_form_that_it_asks_for(factory):
    env_factory = EnvFactory(factory, {"sizes": [1]})
    env_factory.build({}, remote=False)["sizes"].append(2)
    assert env_factory.build({}, remote=False) == {"sizes": [1]}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": "cartpole-v1"}, "did you mean 'CartPole-v1'"),
        ({"env": "no_such_module:make"}, "no module named 'no_such_module'"),
        ({"env": "tests.toys:Leger"}, "did you mean 'Ledger'"),
        ({"env": "missing.py:make"}, "does not exist"),
        ({"env": "CartPole-v1", "env_config": {"size": 3}}, "env_config does not suit.*size"),
        ({"env": lambda: 3}, "is a int"),
        ({"env": toys.Constant, "env_config": {"length": threading.Lock()}}, "inline"),
        ({"env": toys.faulty_async, "runners": {"env_mode": "process"}}, 'is async: use "task"'),
        ({"env": lambda ctx: toys.Pixels(40 + ctx.env_index)}, "same spaces"),
    ],
)
async def test_an_env_that_cannot_be_used_is_explained(settings, message):
    with pytest.raises(asyncrl.ConfigError, match=message):
        await asyncrl.train(small(**settings))


async def test_an_error_on_import_shows_only_the_users_frames():
    Path("broken.py").write_text("import no_such_dependency")
    with pytest.raises(asyncrl.EnvError, match=r'(?s)last\):\n  File "\S*broken.py".*no_such_dependency'):
        await asyncrl.train(small("broken.py:make"))


@pytest.mark.parametrize("env", [toys.Constant, toys.Ledger])
async def test_a_time_limit_works_for_factories_too(env):
    config = small(env, env_config={"length": None, "max_episode_steps": 6}, runners={"env_mode": "inline"})
    assert (await asyncrl.train(config)).episode_return == 6


async def test_a_refused_run_leaves_no_folder():
    with pytest.raises(asyncrl.ConfigError):
        await asyncrl.train(small("CartPole-v1", env_config={"size": 3}))
    assert not Path("run").exists()


async def test_a_file_can_import_its_neighbours():
    Path("my envs").mkdir()
    Path("my envs/neighbour_of_mine.py").write_text("from tests.toys import Constant")
    code = "from neighbour_of_mine import Constant\nmake = lambda length: Constant(length)"
    Path("my envs/mine.py").write_text(code)
    assert (await asyncrl.train(small("my envs/mine.py:make", env_config={"length": 2}))).episode_return == 2


async def test_an_id_gets_keywords_and_an_rllib_class_gets_the_context(monkeypatch):
    summary = await asyncrl.train(small("gymnasium.envs:Acrobot-v1", env_config={"max_episode_steps": 3}))
    assert summary.episode_return == -3
    registration = gymnasium.envs.registration.EnvSpec("Mine-v0", toys.Ledger)
    monkeypatch.setitem(gymnasium.registry, "Mine-v0", registration)
    assert (await asyncrl.train(small("Mine-v0", env_config={"length": 2}, run_dir="b"))).episode_return == 2


SCRIPT = """
import asyncrl, gymnasium
from tests.toys import Constant
print("once")
class Mine(Constant): pass
gymnasium.register("ByName-v0", "__main__:Mine")
gymnasium.register("ByClass-v0", Mine)
for env in (Mine, "ByName-v0", lambda: gymnasium.make("ByClass-v0")):
    config = asyncrl.Config(env=env, algorithm={"batch_steps": 128}, stop={"env_steps": 1})
    print(asyncrl.run(config).eval_return)
"""


def test_a_script_with_no_main_guard_and_envs_of_its_own():
    Path("script.py").write_text(SCRIPT)
    result = python("script.py")
    assert (result.stdout, result.stderr) == ("once\n5.0\n5.0\n5.0\n", "")
    assert len(list(Path("runs").iterdir())) == 3


@pytest.mark.parametrize("form", ["async factory", "unpicklable closure", "hidden"])
async def test_async_envs_run_on_the_callers_loop(form):
    loop, loops = asyncio.get_running_loop(), set()

    async def connect():
        loops.add(asyncio.get_running_loop())
        return toys.Async(toys.Constant())

    env = {
        "async factory": connect,
        "unpicklable closure": lambda: loops.add(loop) or toys.Async(toys.Constant()),
        "hidden": lambda: toys.Async(toys.Constant()),
    }[form]
    assert (await asyncrl.train(small(env, runners={"num_envs": 40}, deterministic=True))).episode_return == 5
    assert loops == (set() if form == "hidden" else {loop})
    assert not logged("env_fault")


@pytest.mark.parametrize(("step_s", "hosts"), [(0, {1, 2}), (0.003, {6})])
async def test_cheap_envs_share_hosts_and_slow_ones_do_not(step_s, hosts):
    class Own(toys.Constant):
        def step(self, action):
            if step_s:
                toys.time.sleep(step_s)
            return super().step(action)

        def pid(self):
            return toys.os.getpid()

    async with asyncrl.open_trainer(small(Own, runners={"num_envs": 6}, stop=FOREVER)) as trainer:
        await until(lambda: trainer.policy.version)
        assert len(set(await trainer.call_envs("pid"))) in hosts


@pytest.mark.parametrize(
    ("env", "problem"), [("classic/tictactoe-v3", "pettingzoo>=1.28"), ("mine/Absent-v0", "unknown env")]
)
def test_an_id_gets_a_clear_error_beside_a_pettingzoo_that_has_no_ids(monkeypatch, env, problem):
    monkeypatch.delattr("pettingzoo.parallel_registry")
    with pytest.raises(asyncrl.ConfigError, match=problem):
        asyncrl.run(small(env))
