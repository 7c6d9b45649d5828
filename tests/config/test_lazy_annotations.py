"""From Python 3.14, an unquoted annotation may name what only a type checker imports."""

import sys

import pytest

import asyncrl
from tests import games
from tests.conftest import small

pytestmark = pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once")

ANNOTATED = """
from typing import TYPE_CHECKING

import asyncrl
from tests.toys import Constant

if TYPE_CHECKING:
    from asyncrl import EnvContext
    from stubs import Agent, Length


class Keywords(Constant):
    def __init__(self, length: Length = 1):
        super().__init__(length)


def from_context(given: EnvContext) -> Constant:
    return Constant(given["length"])


class Hooks(asyncrl.Callbacks):
    def __init__(self, length: Length = 1):
        pass


def mapping(agent: Agent) -> str:
    return f"for_{agent}"
"""


@pytest.fixture(scope="module")
def module(tmp_path_factory):
    path = tmp_path_factory.mktemp("lazy") / "lazily_annotated.py"
    path.write_text(ANNOTATED)
    return path


@pytest.mark.parametrize("name", ["Keywords", "from_context"])
def test_an_env_may_have_one(name, module):
    assert asyncrl.run(small(f"{module}:{name}", env_config={"length": 7})).episode_return == 7


def test_a_callback_may_have_one(module):
    assert asyncrl.run(small("CartPole-v1", callbacks=f"{module}:Hooks")).updates == 4


def test_a_policy_mapping_may_have_one(module):
    asyncrl.run(small(games.async_relay, multi_agent={"policy_mapping": f"{module}:mapping"}))
    assert {name[:4] for name in asyncrl.load_policy("run")} == {"for_"}
