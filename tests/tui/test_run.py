import json
import os
import shutil
import time
from pathlib import Path

import pytest

from asyncrl_tui.run.bottleneck import find_bottleneck
from asyncrl_tui.run.folder import Run
from asyncrl_tui.run.incidents import MAX_CAUSES
from asyncrl_tui.run.series import BUCKETS
from tests.tui.logs import end, evaluation, fault, progress, restart, start, write, write_status


def load(*entries):
    return Run(write(*entries)).load()


def test_a_torn_line_is_read_once_it_is_whole():
    line = json.dumps(progress(2)) + "\n"
    run = load(progress(1), line[:50])
    assert run.totals.env_steps == 1000
    write(line[50:])
    assert run.load().totals.env_steps == 2000
    assert run.history.scalars["env_steps"].count == 2


def test_junk_costs_only_itself():
    bad = progress(2, updates="many", queue=[1], metrics={"entropy": float("nan"), "kl": 0.5, "note": "text"})
    run = load(progress(1), "[1]\nnot json\n\n", {"type": "novel"}, {"type": ["x"]}, bad, fault(count="x"))
    scalars = run.history.scalars
    assert (run.totals.env_steps, run.totals.updates, run.faults) == (2000, None, 1)
    assert (scalars["kl"].latest, scalars["entropy"].latest, scalars.not_finite) == (0.5, 0.5, {"entropy"})
    assert "note" not in scalars


def test_a_log_with_the_fewest_fields_shows_all_that_it_can():
    now = time.time()
    rows = [
        {"type": "progress", "time": now + i, "env_steps": 50 * i, "updates": i, "episode_return": 9.0}
        for i in (1, 2)
    ]
    run = load(*rows, fault(3, kind="timeout", count=2), {"type": "env_restart", "time": now, "env_index": 3})
    Path("run/config.toml").write_text('env = "Pong"\n[stop]\nenv_steps = 400\n')
    run.refresh()
    assert (run.description, run.share_done, run.rates.steps_per_s) == ("Pong", 0.25, 50)
    assert [(slot.env_index, slot.restarts, slot.timeouts) for slot in run.slots] == [(3, 1, 2)]
    Path("run/summary.json").write_text('{"stop_reason": "seconds", "env_steps": 120}')
    run.refresh()
    assert (run.state, run.totals.env_steps) == (("finished", "reached stop.seconds"), 120)


@pytest.mark.parametrize(
    ("changes", "ending", "silent_s", "expected"),
    [
        ({}, [], -60, "live"),
        ({}, [], 60, "unresponsive"),
        ({}, [end()], 60, "finished"),
        ({}, [end("error", "it broke")], 60, "failed"),
        ({"process_start": 5.0}, [], -60, "killed"),
        ({"pid": 2**30}, [], -60, "killed"),
        ({"host": "elsewhere", "pid": 2**30}, [], -60, "live"),
        ({"host": "elsewhere"}, [], 60, "killed"),
    ],
)
def test_state(changes, ending, silent_s, expected):
    path = write(start(**changes), progress(1), *ending)
    os.utime(path / "events.jsonl", (time.time() - silent_s,) * 2)
    assert Run(path).load().state.name == expected


def test_a_resumed_run_is_live_again_and_forgets_the_old_status():
    write(start(), progress(8), progress(9), end("signal"))
    write_status(stage="paused", age_s=100)
    again = start(time=time.time() - 50, env_steps=7000, seconds=7, stop={"seconds": 10})
    run = load(again, progress(8, learning_s=0.5), progress(9, learning_s=1.0))
    assert (run.stage, run.state.is_live, run.history.launches) == ("", True, 2)
    assert (run.rates.learning, run.seconds_left) == (0.5, 8)


def test_a_folder_that_goes_and_comes_back_is_read_afresh():
    run = load(start(), progress(5), fault())
    shutil.rmtree("run")
    assert (run.load().state.name, run.totals.env_steps) == ("missing", 5000)
    write(start(env="Other"), *map(progress, range(1, 4)))
    assert (run.load().totals.env_steps, run.faults) == (3000, 0)


def test_a_long_log_is_held_in_bounded_memory_with_its_spikes_and_its_newest_value():
    values = {3333: -50.0, 7777: 99.0, 20_000: 2.0}
    rows = ({"type": "progress", "env_steps": i, "episode_return": values.get(i, 1)} for i in range(20_001))
    run = load(*rows, *(fault(message="x" * i) for i in range(MAX_CAUSES)), fault(message="one more"))
    points = run.history.scalars["episode_return"].points()
    assert BUCKETS // 2 <= len(points) <= BUCKETS
    assert [(p.low, p.high) for p in points if p.low != p.high] == [(-50, 1), (1, 99), (1, 2)]
    assert points[-1][:2] == (20_000, 2.0)
    assert len(run.history.incidents.causes) == MAX_CAUSES


def test_incidents_are_grouped_by_cause_with_their_restarts():
    run = load(
        fault(0, message="port 5001 refused"),
        fault(1, message="port 5002 refused", count=5, counts_by_env={1: 2, 2: 3}),
        restart(1, count=5, counts_by_env={1: 2, 2: 3}),
        fault(3, kind="crash", message="killed by SIGSEGV"),
        restart(3),
        restart(4),
        fault(9, in_evaluation=True),
        {"type": "note", "message": "not an incident"},
    )
    causes = [(cause.where, cause.count, cause.restarts) for cause in run.history.incidents.causes]
    assert causes == [("eval env 9", 1, 0), ("env 3", 1, 2), ("3 envs", 6, 5)]
    assert (run.faults, run.totals.env_restarts) == (7, 7)
    assert [slot.restarts for slot in run.training_slots] == [0, 2, 3, 1, 1]


@pytest.mark.parametrize(("changes", "grows"), [({}, True), ({"pid": 2**30}, False)])
def test_a_stuck_envs_time_grows_only_while_the_run_is_live(changes, grows):
    write(start(**changes), progress(1))
    write_status(age_s=3, env2={"state": "stuck", "phase": "step", "busy_s": 10})
    assert (load().slots[2].busy_s >= 13) == grows


def test_only_a_complete_evaluation_is_the_best():
    run = load(evaluation(1, 5.0), evaluation(2, 90.0, status="timeout"), evaluation(3, 4.0))
    assert run.history.best.env_steps == 1


@pytest.mark.parametrize(
    ("setup", "shares", "name", "setting"),
    [
        ({}, {"learning": 0.95}, "the learner", "algorithm.epochs"),
        ({"algorithm": "impala"}, {"learning": 0.95}, "the learner", "algorithm.minibatch_size"),
        ({"algorithm": "dqn"}, {"learning": 0.6, "paced": 0.5}, "the learner", "algorithm.updates_per_step"),
        ({"algorithm": "bc", "num_envs": 0}, {"learning": 0.5}, "the learner", "algorithm.batch_size"),
        ({"max_policy_lag": 0}, {"learning": 0.5, "paced": 0.5}, "policy lag", "max_policy_lag (now 0)"),
        ({}, {"acting": 0.9}, "acting", 'runners.placement = "process"'),
        ({"placement": "process"}, {"acting": 0.9}, "acting", "runners.num_env_runners"),
        ({}, {}, "the envs", "more runners.num_envs (now 4)"),
        ({}, {"system": {"cpu_percent": 97}}, "the envs", "more cores"),
    ],
)
def test_bottleneck(setup, shares, name, setting):
    found = find_bottleneck(load(start(**setup), *(progress(second, **shares) for second in range(1, 5))))
    assert found.name == name
    assert setting in found.advice


@pytest.mark.parametrize(
    ("full_size", "learning", "is_suggested"),
    [("false", 0.1, True), ("false", 0.5, False), ("true", 0.1, False)],
)
def test_sacs_full_size_is_suggested_to_an_idle_learner(full_size, learning, is_suggested):
    run = load(start(algorithm="sac"), *(progress(second, learning=learning) for second in range(1, 5)))
    Path("run/config.toml").write_text(f"[algorithm]\nfull_size = {full_size}\n")
    assert ("algorithm.full_size" in find_bottleneck(run.load()).advice) == is_suggested


def test_the_bottleneck_follows_recent_times_and_stuck_envs():
    early = [progress(second, learning=1) for second in range(100)]
    run = load(start(), *early, *(progress(second, learning_s=99) for second in range(100, 115)))
    assert find_bottleneck(run).name == "the envs"
    write_status(env0={"state": "stuck"}, env1={"state": "blocked"})
    assert "runners.envs_per_host = 1" in find_bottleneck(run.load()).advice
