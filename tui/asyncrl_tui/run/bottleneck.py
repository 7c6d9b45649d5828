"""What holds a run back, in words, and the setting to try."""

from typing import Literal, NamedTuple

from asyncrl_tui.formatting import joined, latency, one_line, percent
from asyncrl_tui.run.folder import Run
from asyncrl_tui.run.slots import HEALTHY

_SATURATED = 0.8
_BUSY = 0.6
_NOTABLE = 0.25
_SLOW_STEP_S = 1e-3
_REPLAY_ALGORITHMS = ("dqn", "sac", "bc")


class Bottleneck(NamedTuple):
    stage: Literal["envs", "acting", "learner", "lag"]
    name: str
    evidence: str
    advice: str


def find_bottleneck(run: Run) -> Bottleneck | None:
    """None while the log says too little."""
    rates = run.rates
    learning, rate_limited, acting = rates.learning or 0, rates.rate_limited or 0, rates.acting or 0
    if learning < _SATURATED and (outage := _outage(run)):
        return outage
    if rates.learning is None and rates.queue_empty is None and rates.queue_full is None:
        return None
    if rates.learning is None:
        learning = 1 - rates.queue_empty if rates.queue_empty is not None else 0
    if learning >= _SATURATED or run.setup.num_envs == 0:
        return _learner(run, f"It is busy {percent(learning)} of the time.")
    if (rates.queue_full or 0) >= _NOTABLE:
        return _learner(run, f"The queue is full {percent(rates.queue_full)} of the time.")
    if rate_limited >= _NOTABLE and learning >= _NOTABLE:
        waiting = f"The runners wait for it {percent(rate_limited)} of the time."
        if run.setup.algorithm in _REPLAY_ALGORITHMS:
            return _learner(run, waiting)
        evidence = f"Acting and learning take turns: the runners wait {percent(rate_limited)} of the time."
        advice = f"a higher {_with_value(run, 'algorithm.max_policy_lag')}"
        return Bottleneck("lag", "policy lag", evidence, advice)
    # Runners that are tasks share one thread, so their times add up.
    in_processes = run.setup.placement not in ("", "task")
    acting = min(1, acting * (1 if in_processes else run.history.progress.healthy_runners or 1))
    if acting >= _BUSY:
        more = f"more {_with_value(run, 'runners.num_env_runners')}"
        advice = more if in_processes else f'runners.placement = "process", with {more}'
        evidence = f"Choosing actions takes {percent(acting)} of the time."
        return Bottleneck("acting", "acting", evidence, advice)
    return _envs(run, idle=rates.queue_empty or 1 - learning)


def _outage(run: Run) -> Bottleneck | None:
    slots = run.training_slots
    unhealthy = [slot for slot in slots if slot.state not in (*HEALTHY, "closed")]
    if not run.state.is_live or run.stage == "starting" or len(unhealthy) <= _NOTABLE * len(slots):
        return None
    states = {slot.state for slot in unhealthy}
    own_hosts = "runners.envs_per_host = 1" if "blocked" in states else None
    advice = joined([own_hosts, "a lower faults.step_timeout_s" if "stuck" in states else None], ", or ")
    evidence = f"{len(unhealthy):,} of {len(slots):,} are not stepping."
    return Bottleneck("envs", "faulty envs", evidence, advice or "fixing the cause, which Incidents shows")


def _learner(run: Run, evidence: str) -> Bottleneck:
    if run.setup.algorithm in _REPLAY_ALGORITHMS:
        options = [f"a smaller {_with_value(run, 'algorithm.batch_size')}"]
        if run.setup.num_envs != 0:
            options.insert(0, f"fewer {_with_value(run, 'algorithm.updates_per_step')}")
    else:
        options = [f"a larger {_with_value(run, 'algorithm.minibatch_size')}"]
        if run.setup.algorithm != "impala":
            options.insert(0, f"fewer {_with_value(run, 'algorithm.epochs')}")
    if run.setup.device == "cpu":
        options.append('device = "cuda"')
    return Bottleneck("learner", "the learner", evidence, ", or ".join(options))


def _envs(run: Run, idle: float) -> Bottleneck:
    system, step_s = run.history.progress.system, run.step_s
    evidence = f"The learner waits {percent(idle)} of the time"
    if system and (system.cpu_percent or 0) >= 100 * _SATURATED:
        advice = f"a cheaper env or more cores: more {_with_value(run, 'runners.num_envs')} would not help"
        return Bottleneck("envs", "the envs", f"{evidence}, and the CPU is full.", advice)
    advice = f"more {_with_value(run, 'runners.num_envs')}"
    if (step_s or 0) >= _SLOW_STEP_S and run.setting("runners.envs_per_host") not in (None, 1):
        advice += f", or fewer {_with_value(run, 'runners.envs_per_host')}"
    if idle >= _SATURATED and run.setting("algorithm.full_size") is False:
        advice += ", or algorithm.full_size = true in a new run"
    evidence = (
        f"A step takes {latency(step_s)}; the learner waits {percent(idle)}." if step_s else f"{evidence}."
    )
    return Bottleneck("envs", "the envs", evidence, advice)


def _with_value(run: Run, setting: str) -> str:
    value = run.setting(setting)
    return setting if value is None else f"{setting} (now {one_line(str(value), 12)})"
