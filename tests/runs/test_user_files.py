"""Files that a run did not write, or wrote for another env, are left as they are."""

from pathlib import Path

import pytest

import asyncrl
from tests.cli import test_cli
from tests.conftest import small

INLINE = {"env_mode": "inline"}

command = test_cli.command


@pytest.mark.parametrize("name", ["summary.json", "status.json", "events.jsonl"])
def test_a_run_refuses_a_folder_where_it_would_overwrite_the_users_file(name):
    path = Path("run", name)
    path.parent.mkdir()
    path.write_text('{"accuracy": 0.93}\n')
    with pytest.raises(asyncrl.ConfigError, match=f"{name} is not asyncrl's: move it"):
        asyncrl.run(small("CartPole-v1", runners=INLINE))
    assert path.read_text() == '{"accuracy": 0.93}\n'


@pytest.mark.parametrize("content", [b"", bytes(200)], ids=["empty", "zeros"])
def test_a_run_replaces_what_a_power_cut_left_of_its_own_files(content):
    asyncrl.run(small("CartPole-v1", runners=INLINE))
    for name in ("summary.json", "status.json"):
        Path("run", name).write_bytes(content)
    assert asyncrl.run(small("CartPole-v1", runners=INLINE, stop={"env_steps": 320})).updates == 5


def test_export_replaces_its_own_file_but_not_the_users(command):
    asyncrl.run(small("CartPole-v1", runners=INLINE))
    path = Path("run/policy.pt2")
    path.write_bytes(b"the user's model")
    status, _, err = command("export", "run")
    assert (status, path.read_bytes()) == (2, b"the user's model")
    assert ("give --output" in err, err.count("\n")) == (True, 1)

    path.unlink()
    assert [command("export", "run")[0] for _ in range(2)] == [0, 0]


def test_eval_adds_to_a_recording_of_the_same_env_only(command):
    """The two envs have the same spaces, so that only their names tell them apart."""
    asyncrl.run(small("tests.toys:Constant", runners=INLINE, record=True))
    path = Path("run/training.episodes")
    before, episodes = path.read_bytes(), len(list(asyncrl.read_episodes(path)))
    status, _, err = command("eval", "run", "--record", str(path), "--env", "tests.hazards:Sized")
    assert (status, path.read_bytes() == before) == (2, True)
    assert all(text in err for text in ("Constant", "Sized", "record to another path"))

    assert command("eval", "run", "--record", str(path), "--episodes", "3")[0] == 0
    assert len(list(asyncrl.read_episodes(path))) == episodes + 3


def test_a_recording_that_names_no_env_is_guarded_by_its_shapes():
    asyncrl.run(small("CartPole-v1", runners=INLINE, record=True, run_dir="other"))
    path = Path("run/training.episodes")
    asyncrl.write_episodes(path, asyncrl.read_episodes("other/training.episodes"))
    before = path.read_bytes()
    with pytest.raises(asyncrl.ConfigError, match=r"shape \(4,\), not \(6,\)"):
        asyncrl.run(small("Acrobot-v1", runners=INLINE, record=True))
    assert path.read_bytes() == before
