import pytest

import asyncrl
from tests.conftest import logged, small


@pytest.mark.parametrize(
    ("settings", "notes"),
    [
        ({}, []),
        ({"model": {"memory_size": 8}}, ['model.memory_size does nothing without model.memory = "lstm"']),
        ({"model": {"memory_size": 8, "memory": "lstm"}}, []),
        (
            {"faults": {"penalty": -5}},
            ['faults.penalty does nothing without faults.interrupted_episodes = "terminate"'],
        ),
        ({"faults": {"penalty": -5, "interrupted_episodes": "terminate"}}, []),
    ],
    ids=["defaults", "no memory", "memory", "no terminate", "terminate"],
)
def test_a_setting_that_does_nothing_without_another_gets_a_note(settings, notes):
    asyncrl.run(small("CartPole-v1", runners={"env_mode": "inline"}, stop={"env_steps": 64}, **settings))
    assert [note["message"] for note in logged("note") if "does nothing" in note["message"]] == notes
