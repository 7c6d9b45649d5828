from types import SimpleNamespace

import numpy as np
from hypothesis import given, strategies as st

from asyncrl.episodes.episode import EpisodeResult
from asyncrl.runs.episode_stats import KEPT_RETURNS, RECENT_EPISODES, StartOrder, meets_target


@given(st.lists(st.integers(0, 3), max_size=40))
def test_episodes_come_out_once_each_and_in_the_order_in_which_they_began(endings):
    order, began, released = StartOrder(), [0] * 4, []
    order.join(range(4))
    for now, env in enumerate([*endings, 0, 1, 2, 3], 1):
        released += order.ended(env, EpisodeResult(began[env], now, {}, env))
        began[env] = now
    starts = [result.episode_return for result in released]
    assert starts == sorted(starts)
    assert set(range(1, len(endings) + 1)) <= set(starts) | set(range(min(began), len(endings) + 5))
    assert len({result.length for result in released}) == len(released) >= 4


@given(st.lists(st.tuples(st.integers(0, 2), st.sets(st.integers(1, 2))), max_size=30))
def test_no_episode_is_lost_as_envs_break_and_recover(endings):
    order, released = StartOrder(), []
    order.join(range(3))
    for now, (env, broken) in enumerate([*endings, (0, {0, 1, 2})]):
        released += order.ended(env, EpisodeResult(0, now, {}, env))
        released += order.update_awaited(
            [SimpleNamespace(env_index=i, state="stuck", steps=0) for i in broken]
        )
    assert sorted(result.length for result in released) == list(range(len(endings) + 1))


def is_ever_met(returns, target):
    results = [EpisodeResult(value, 1 + index, {}, 0) for index, value in enumerate(returns)]
    return any(
        meets_target(results[:end][-RECENT_EPISODES:], returns[:end][-KEPT_RETURNS:], target)
        for end in range(1, len(returns) + 1)
    )


def test_a_target_is_met_by_a_rise_or_by_holding_it_and_not_by_luck_or_a_glitch():
    coin = (np.random.default_rng(0).random(3000) < 0.8).astype(float).tolist()
    assert "1" * RECENT_EPISODES in "".join(str(int(value)) for value in coin)
    assert not is_ever_met(coin, 0.99)
    assert is_ever_met(coin, 0.75)
    assert is_ever_met(np.arange(60.0).tolist(), 49)
    assert not is_ever_met([*coin[:50], 1e6, *coin[:50]], 2)
