import asyncio
import os
import signal
import threading
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
import pytest

import asyncrl
from asyncrl.envs import supervisor
from asyncrl.envs.hosts.logs import LOG_LIMIT_BYTES
from tests import toys
from tests.conftest import FOREVER, is_running, logged, next_event, small, until
from tests.runners.test_sampling import assert_in_ledger

pytestmark = pytest.mark.anyio

QUICK = dict.fromkeys(("step_timeout_s", "reset_timeout_s", "start_timeout_s"), 0.7)
REPORTED_AS = {
    "crash": "exception",
    "stall": "timeout",
    "segfault": "crash",
    "exit": "crash",
    "nan": "bad_data",
}
SURVIVES = {"process": REPORTED_AS, "task": ("crash", "stall", "nan"), "inline": ("crash", "nan")}
MATRIX = [
    (mode, kind, phase)
    for mode, kinds in SURVIVES.items()
    for kind in kinds
    for phase in (("reset", "step") if kind == "nan" else ("create", "reset", "step", "close"))
]


def stepped(batches, slot, restarts):
    rows = (batch.observations["observation"][batch.step_rows] for batch in list(batches))
    return any(((row[:, 0] == slot) & (row[:, 1] == restarts)).any() for row in rows)


@pytest.mark.parametrize(("mode", "kind", "phase"), MATRIX)
async def test_one_fault_gives_one_event_and_rebuilds_only_that_env(mode, kind, phase, ledger, batches):
    """Slot 3 has the fault. In process mode, it shares its host with slot 2."""
    once = {"slots": [3], "lives": 1}
    faults = [{"kind": kind, "phase": phase, "at_call": {"step": 5, "reset": 2}.get(phase, 1), **once}]
    if phase == "close":
        faults.append({"kind": "crash", "at_call": 5, **once})
    config = small(
        toys.faulty_async if mode == "task" else toys.faulty,
        env_config={"ledger": ledger, "faults": faults, "step_s": 0.001},
        runners={"env_mode": mode, "envs_per_host": 2},
        faults=QUICK,
        stop=FOREVER,
    )
    host_dies = mode == "process" and kind in ("stall", "segfault", "exit")
    async with asyncrl.open_trainer(config):
        await until(lambda: stepped(batches, 3, 1) and stepped(batches, 2, host_dies))

    *earlier, fault = logged("env_fault")
    assert len(earlier) == (phase == "close")
    assert (fault["kind"], fault["phase"], fault["count"]) == (REPORTED_AS[kind], phase, 1)
    assert (fault["env_index"], fault["vector_index"], fault["worker_index"]) == (3, 3, 1)
    assert kind in ("nan", "exit") or "fault_injection.py" in fault["traceback"]
    assert fault["exit_code"] == {"segfault": -11, "exit": 1, "stall": -9 if host_dies else None}.get(kind)
    builds = Counter(entry["at"][0] for entry in toys.read_ledger(ledger, "create"))
    assert builds == {0: 1, 1: 1, 2: 1 + host_dies, 3: 2}
    assert logged("run_end")[0]["summary"]["env_restarts"] == 1 + host_dies

    assert_in_ledger(batches.episodes, ledger)
    ends = Counter((episode.env_index, episode.end) for episode in batches.episodes if episode.end)
    assert {slot for slot, end in ends if end != "terminated"} <= ({2, 3} if host_dies else {3})
    assert logged("progress")[-1]["episode_return"] == 3
    if phase == "step":
        assert ends[3, "timed_out" if kind == "stall" else "crashed"] == 1
        mine = [entry for entry in toys.read_ledger(ledger) if entry["at"][:3] == [3, 0, 1]]
        assert (fault["episode_seed"], fault["episode_step"]) == (mine[0]["seed"], 1)
        assert (len(fault["last_actions"]), fault["last_actions"][0]) == (2, [mine[1]["action"]])


class Unpicklable(Exception):
    def __init__(self):
        super().__init__("odd \ud800 text " + "x" * 100_000)
        self.lock = threading.Lock()


def misbehave(how):
    zeros = np.zeros(4)
    match how:
        case "unpicklable":
            raise Unpicklable
        case "sys.exit":
            raise SystemExit(3)
        case "old api":
            return zeros, 1.0, False, {}
    observations = {"shape": np.zeros(1), "inf": zeros + np.inf, "huge": zeros + 1e200, "text": "abcd"}
    return observations.get(how, zeros), None if how == "no reward" else 1.0, False, False, {}


@pytest.mark.parametrize(
    ("how", "kind", "message"),
    [
        ("unpicklable", "exception", "Unpicklable: odd"),
        ("sys.exit", "exception", "SystemExit: 3"),
        ("old api", "bad_data", "terminated, truncated"),
        ("shape", "bad_data", "shape (1,)"),
        ("inf", "bad_data", "holds inf"),
        ("huge", "bad_data", "1e+200"),
        ("text", "bad_data", "observation has shape ()"),
        ("no reward", "bad_data", "one reward"),
    ],
)
async def test_odd_failures_are_named(how, kind, message):
    env = type("Odd", (toys.Ledger,), {"step": lambda self, action: misbehave(how)})
    config = small(env, runners={"env_mode": "inline", "num_envs": 1}, faults={"restart_envs": False})
    with pytest.raises(asyncrl.EnvError, match="env 0 failed in step") as caught:
        await asyncrl.train(config)
    [fault] = logged("env_fault")
    assert fault["kind"] == kind
    assert message in fault["message"] in str(caught.value)
    assert len(fault["message"]) < 3000


@pytest.mark.parametrize(
    ("treatment", "length", "end"),
    [("keep", 2, "crashed"), ("drop", 0, "crashed"), ("terminate", 3, "terminated")],
)
async def test_what_becomes_of_an_interrupted_episode(treatment, length, end):
    config = small(
        toys.faulty,
        env_config={"length": 9, "faults": [{"at_call": 3}]},
        runners={"num_envs": 1, "env_mode": "inline"},
        faults={"interrupted_episodes": treatment, "penalty": -7},
    )
    async with asyncrl.open_runner(config) as runner:
        for episode in await runner.sample(num_episodes=2):
            assert (episode.rewards.tolist(), episode.end) == ([1, 1, -7][:length], end)


@pytest.mark.parametrize("phase", ["create", "reset", "step"])
async def test_a_bug_fails_fast_with_its_traceback(phase, ledger):
    message = rf"(?s)no env has completed a step.*Traceback.*fault in {phase}"
    with pytest.raises(asyncrl.EnvError, match=message):
        await asyncrl.train(small(toys.faulty, env_config={"ledger": ledger, "faults": [{"phase": phase}]}))
    assert max(Counter(entry["at"][0] for entry in toys.read_ledger(ledger, "create")).values()) < 8
    assert logged("run_end")[0]["summary"]["stop_reason"] == "error"


@pytest.mark.parametrize(("slot", "phase"), [(0, "create"), (0, "step"), (2, "reset")])
async def test_a_slot_that_always_fails_is_retired(slot, phase, monkeypatch):
    monkeypatch.setattr(supervisor, "_ATTEMPTS_BEFORE_RETIRING", 5)
    config = small(toys.faulty, env_config={"faults": [{"phase": phase, "slots": [slot]}]}, stop=FOREVER)
    async with asyncrl.open_trainer(config) as trainer:
        retired = await next_event(trainer, "env_retired")
        progress = await next_event(trainer, "progress", lambda event: event.time > retired.time)
    assert (retired.env_index, progress.healthy_envs, progress.env_faults) == (slot, 3, 5)


@pytest.mark.parametrize(
    ("faults", "runners"),
    [
        ([{"at_call": 3, "slots": [0]}, {"phase": "create", "slots": [0], "after_first": True}], 1),
        ([{"phase": "create", "slots": [0, 1]}], 1),
        ([{"phase": "create", "slots": [2, 3], "lives": 4}], 2),
    ],
)
async def test_envs_that_are_broken_at_the_start_do_not_stop_the_others(faults, runners, batches):
    def env(context):
        chosen = [fault for fault in context["faults"] if context.restarts or not fault.get("after_first")]
        context["faults"] = [{key: value for key, value in f.items() if key != "after_first"} for f in chosen]
        return toys.faulty(context)

    config = small(env, env_config={"faults": faults}, runners={"num_env_runners": runners}, stop=FOREVER)
    async with asyncrl.open_trainer(config):
        await until(lambda: {2, 3} <= {episode.env_index for episode in batches.episodes})


async def test_a_vector_env_that_is_slow_to_start_is_still_built_only_once():
    def env(context):
        if context.env_index == 0 and context.restarts < 3:
            raise ConnectionError
        return toys.vector(context)

    await asyncrl.train(small(env, env_config={"mode": "NextStep"}, runners={"num_envs": 3}))
    assert logged("progress")[-1]["healthy_envs"] == 3


async def test_recycling_a_vector_env_is_no_fault():
    settings = {"runners": {"num_envs": 3}, "faults": {"recycle_episodes": 2}}
    await asyncrl.train(small(toys.vector, env_config={"mode": "NextStep"}, **settings))
    assert logged("progress")[-1]["lost_episodes"] == 0


async def test_orphans_that_an_env_leaves_are_reaped(ledger):
    class Forgetful(toys.Ledger):
        def reset(self, **keywords):
            if self.buffer[2] < 0:
                os.system("true &")
            return super().reset(**keywords)

    env_config = {"ledger": ledger, "step_s": 0.01}
    config = small(Forgetful, env_config=env_config, runners={"num_envs": 1}, stop=FOREVER)
    async with asyncrl.open_trainer(config):
        [step, *_] = await until(lambda: toys.read_ledger(ledger, "step"))
        await until(lambda: not psutil.Process(step["pid"]).children())


class Outage(toys.Ledger):
    def __init__(self, context):
        super().__init__(context)
        self.connect()

    def connect(self):
        if Path(self.context["switch"]).exists():
            raise ConnectionError

    def step(self, action):
        self.connect()
        return super().step(action)


@pytest.mark.parametrize("outage_s", [3600, 0.2])
async def test_an_outage_is_waited_out_for_as_long_as_allowed(outage_s, ledger):
    switch = Path("down").absolute()
    settings = {"runners": {"env_mode": "inline"}, "faults": {"outage_s": outage_s}, "stop": FOREVER}
    config = small(Outage, env_config={"ledger": ledger, "switch": switch}, **settings)
    async with asyncrl.open_trainer(config) as trainer:
        await until(lambda: trainer.policy.version > 1)
        switch.touch()
        if outage_s < 1:
            with pytest.raises(asyncrl.EnvError, match=r"every env has been retired.*ConnectionError"):
                await trainer.wait()
            return
        await until(lambda: len(toys.read_ledger(ledger, "create")) >= 4 * 6)
        switch.unlink()
        version = trainer.policy.version
        await until(lambda: trainer.policy.version > version + 2)
    times = [entry["time"] for entry in toys.read_ledger(ledger, "create") if entry["at"][0] == 0]
    assert times[5] - times[4] >= 0.8


async def test_deadlines_are_for_single_calls_not_for_a_hosts_whole_tick():
    config = small(
        toys.Ledger,
        env_config={"step_s": 0.2},
        algorithm={"batch_steps": 6},
        runners={"num_envs": 6, "envs_per_host": 6},
        faults=QUICK,
        stop={"env_steps": 6},
    )
    await asyncrl.train(config)
    assert not logged("env_fault")


@pytest.mark.parametrize("kind", ["crash", "segfault"])
async def test_an_env_and_its_children_are_gone_before_its_replacement_starts(kind, ledger):
    def env(context):
        earlier = [e for e in toys.read_ledger(ledger, "children") if e["at"][0] == context.env_index]
        pids = [pid for entry in earlier for pid in (entry["pid"], *entry["pids"])]
        assert not any(map(psutil.pid_exists, pids))
        return toys.faulty_parent(context)

    env_config = {"ledger": ledger, "faults": [{"kind": kind, "at_call": 20, "lives": 2}]}
    async with asyncrl.open_trainer(small(env, env_config=env_config, stop=FOREVER)):
        await until(lambda: len(toys.read_ledger(ledger, "children")) == 12)
    assert {event["phase"] for event in logged("env_fault")} == {"step"}
    assert not any(is_running(pid) for entry in toys.read_ledger(ledger, "children") for pid in entry["pids"])


async def test_recycling_loses_nothing(ledger, batches):
    config = small(toys.Ledger, env_config={"ledger": ledger}, faults={"recycle_episodes": 5})
    summary = await asyncrl.train(config)
    assert len(assert_in_ledger(batches.episodes, ledger)) <= 4
    assert {episode.end for episode in batches.episodes} <= {"terminated", None}
    assert max(entry["at"][2] for entry in toys.read_ledger(ledger)) == 4
    creations = toys.read_ledger(ledger, "create")
    assert len({entry["pid"] for entry in creations}) == len(creations) > 12
    assert (summary.env_restarts, logged("progress")[-1]["lost_episodes"]) == (0, 0)


class Chatty(toys.Ledger):
    def step(self, action):
        print("x" * 20_000)
        if self.buffer[2] == 30:
            os.write(2, b"last words")
            os.abort()
        return super().step(action)


async def test_output_goes_to_capped_logs_and_into_fault_events(capfd):
    await asyncrl.train(small(Chatty, runners={"num_envs": 1}))
    assert all(event["output"].endswith("last words") for event in logged("env_fault"))
    assert "SIGABRT" in logged("env_fault")[0]["message"]
    assert 0 < sum(path.stat().st_size for path in Path("run/logs").iterdir()) <= 2 * LOG_LIMIT_BYTES
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("victim", ["fork server", "frozen host"])
async def test_processes_that_are_harmed_from_outside_are_replaced(victim, ledger, batches):
    settings = {"runners": {"num_envs": 1}, "faults": QUICK, "stop": FOREVER}
    config = small(toys.Ledger, env_config={"ledger": ledger}, **settings)
    async with asyncrl.open_trainer(config):
        await until(lambda: batches)
        host = psutil.Process(toys.read_ledger(ledger, "create")[0]["pid"])
        if victim == "fork server":
            host.parent().kill()
        else:
            host.send_signal(signal.SIGSTOP)
        await until(lambda: stepped(batches, 0, 1))
    assert not is_running(host.pid)
    assert len(logged("env_fault")) == 1


async def test_a_vector_env_is_one_failure_unit(batches):
    def env(context):
        vector = toys.vector(context)
        if context.env_index == 1 and not context.restarts:
            vector.envs[1] = asyncrl.inject_faults(vector.envs[1], asyncrl.Fault("nan", at_call=6))
        return vector

    config = small(env, env_config={"mode": "NextStep"}, runners={"num_envs": 6}, stop=FOREVER)
    async with asyncrl.open_trainer(config):
        await until(lambda: any(episode.end == "crashed" for episode in batches.episodes))
        await until(lambda: logged("env_restart"))
    assert [(event["env_index"], event["kind"]) for event in logged("env_fault")] == [(1, "bad_data")]
    assert {episode.env_index for episode in batches.episodes if episode.end == "crashed"} <= {3, 4, 5}


def test_injected_faults_follow_their_seed():
    def failing_steps(seed):
        env = asyncrl.inject_faults(toys.Constant(None), asyncrl.Fault("nan", probability=0.2), seed=seed)
        env.reset()
        return [step for step in range(500) if np.isnan(env.step(0)[1])]

    assert failing_steps(1) == failing_steps(1) != failing_steps(2)
    assert 70 < len(failing_steps(1)) < 130


async def test_a_late_reply_is_never_paired_with_the_next_action():
    class Echo(toys.Async):
        """Its replies come on a queue, as from a socket, and the first instance's second one is late."""

        def __init__(self, context):
            super().__init__(toys.Ledger(context))
            self.replies, self.delays = asyncio.Queue(), [0, 1.0] * (context.restarts == 0)

        async def step(self, action):
            observation, _, *rest = self.env.step(action.copy())
            reply = observation.copy(), float(action[0]), *rest
            delay_s = self.delays.pop(0) if self.delays else 0.02
            asyncio.get_running_loop().call_later(delay_s, self.replies.put_nowait, reply)
            return await self.replies.get()

    config = small(Echo, runners={"num_envs": 1}, faults={"step_timeout_s": 0.5})
    async with asyncrl.open_runner(config) as runner:
        episodes = await runner.sample(num_episodes=10)
    assert (episodes[0].end, len(episodes[0])) == ("timed_out", 1)
    assert all(episode.rewards.tolist() == episode.actions[:, 0].tolist() for episode in episodes)
