"""Properties of host assignment. The hosts get no request, so no process starts."""

import math
import resource
import time
from collections import namedtuple
from itertools import count

import pytest
from hypothesis import given, strategies as st

import asyncrl
from asyncrl.envs.env_state import EnvState
from asyncrl.envs.host_assignment import MOST_HOSTS, HostAssignment
from asyncrl.envs.hosts.host import Host
from asyncrl.envs.hosts.messages import Done, Sharing
from asyncrl.envs.hosts.slow_calls import SlowCallDetector
from asyncrl.envs.spaces import SlotMap
from asyncrl.machine import usable_cores

COUNTS = st.integers(2, 24) | st.integers(MOST_HOSTS - 2, 3 * MOST_HOSTS)
WIDTHS = st.integers(1, 5)
CHEAP_S, SLOW_S = st.floats(1e-6, 1e-3), st.floats(0.003, 1.0)
DISTURBING = st.sampled_from([None, "observations", "rewards"])
VERDICTS = DISTURBING | st.sampled_from(["independent", "unknown"])
MODES = st.sampled_from(["process", "task", "inline"])


def assign(count, step_s=1e-6, verdict="independent", mode="process", width=1, per_host=None, **settings):
    """The envs, and their assignment once the first has been timed."""
    config = asyncrl.Config(env="CartPole-v1", runners={"envs_per_host": per_host}, **settings)
    envs = [EnvState(index) for index in range(count)]
    assignment = HostAssignment(config, envs, lambda _, idle: Host(None, None, None, idle, None))
    for _ in range(100):
        assignment.spread(mode, SlotMap(width), verdict and Sharing(verdict))
        if assignment.sizing is None:
            return envs, assignment
        assert [host.indices for host in assignment.hosts] == [[0]]
        assignment.sizing.observe(Done(step_s, step_s), step_s)
    raise AssertionError("the timing never ended")


def host_sizes(envs, assignment):
    """Also checks that each env is in exactly one host, and that all the records agree on which."""
    assert sorted(index for host in assignment.hosts for index in host.indices) == list(range(len(envs)))
    for env in envs:
        assert env.host is assignment.hosts[assignment.numbers[env.index]]
        assert env.index in env.host.indices
    return [len(host.indices) for host in assignment.hosts]


@given(st.just(1) | COUNTS, CHEAP_S | SLOW_S, VERDICTS, MODES, WIDTHS, st.none() | st.integers(1, 12))
def test_hosts_are_filled_in_order_within_their_limit(count, step_s, verdict, mode, width, per_host):
    *full, last = host_sizes(*assign(count, step_s, verdict, mode, width, per_host))
    size = full[0] if full else last
    assert full == [size] * len(full) and 1 <= last <= size
    if mode != "process":
        assert size == (count if mode == "inline" else 1)
    elif per_host is not None:
        assert size == min(count, max(1, per_host // width))


@given(COUNTS, CHEAP_S | SLOW_S, DISTURBING, st.booleans())
def test_envs_that_may_disturb_each_other_never_share_a_host(count, step_s, verdict, deterministic):
    assert host_sizes(*assign(count, step_s, verdict, deterministic=deterministic)) == [1] * count


@given(COUNTS, CHEAP_S)
def test_cheap_envs_get_at_most_one_host_for_each_core(count, step_s):
    assert len(host_sizes(*assign(count, step_s))) <= usable_cores()


@given(COUNTS, SLOW_S)
def test_slow_envs_share_only_to_keep_within_the_most_hosts(count, step_s):
    assert max(host_sizes(*assign(count, step_s))) == math.ceil(count / MOST_HOSTS)


@given(COUNTS, CHEAP_S, SLOW_S)
def test_a_deterministic_assignment_does_not_depend_on_timing(count, cheap_s, slow_s):
    cheap, slow = (host_sizes(*assign(count, step_s, deterministic=True)) for step_s in (cheap_s, slow_s))
    assert cheap == slow


@given(st.integers(2, 24), st.integers(0, 23), st.booleans())
def test_an_env_that_turns_slow_ends_alone_unless_the_hosts_are_fixed(count, number, is_fixed):
    envs, assignment = assign(count, per_host=count if is_fixed else None)
    slow = envs[number % count]
    for _ in range(4):
        assignment.note_slow_calls(slow.host, {slow.index: 10.0})
    assert assignment.leaving == (set() if is_fixed else {slow})
    if not is_fixed:
        assignment.separate(slow)
        assert (host_sizes(envs, assignment)[-1], slow.host.indices) == (1, [slow.index])


@pytest.mark.parametrize(
    ("threads_s", "wait_s", "is_slow"), [(0, 0.005, True), (0.001, 0.005, False), (0.001, 0.05, True)]
)
def test_a_short_wait_for_an_envs_own_threads_is_not_slowness(threads_s, wait_s, is_slow, monkeypatch):
    usage, calls = namedtuple("Usage", "user system ru_nvcsw"), count()
    monkeypatch.setattr(resource, "getrusage", lambda _: usage(threads_s * (call := next(calls)), 0, call))
    monkeypatch.setattr(time, "thread_time", lambda: 0)
    detector = SlowCallDetector()
    assert [detector.counts(0, 0, threads_s + wait_s) for _ in range(2)] == [False, is_slow]
