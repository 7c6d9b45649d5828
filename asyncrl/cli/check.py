"""`asyncrl check`."""

import math
from collections.abc import Iterator
from textwrap import shorten

import anyio
from msgspec.structs import replace

from asyncrl.config import Config, Faults
from asyncrl.config.serialization import name_of
from asyncrl.config.unused_settings import unused_settings
from asyncrl.envs.check.leaks import LeakReport, find_leaks
from asyncrl.envs.check.preflight import EnvReport, check_env
from asyncrl.envs.hosts.launcher import open_launcher
from asyncrl.errors import ConfigError
from asyncrl.machine import usable_cores
from asyncrl_tui.formatting import printable

_STEP_TIMEOUT_S = 15
_SAFETY_FACTOR = 50
_LEAKS_SHOWN = 10
_LONGEST_SPACE = 1000
_WANTED_STEPS_PER_S = 5000
_MOST_SUGGESTED = {"process": 64, "task": 256}
_SHARING = {
    "independent": "do not disturb each other",
    "observations": "disturb each other: one changes the other's observations",
    "rewards": "disturb each other: one changes the other's rewards",
    "unknown": "could not be compared: the env is slow, not repeatable, or acts outside its process",
}


def check(config: Config) -> int:
    if config.faults.step_timeout_s == Faults().step_timeout_s:  # somebody is waiting at the terminal
        config = replace(config, faults=replace(config.faults, step_timeout_s=_STEP_TIMEOUT_S))

    async def probe() -> EnvReport:
        async with open_launcher(config) as launcher:
            limit_s = config.faults.step_timeout_s
            print(f"Trying the env. A step that hangs is reported after {limit_s:g} s.", flush=True)
            return await check_env(config, launcher)

    report = anyio.run(probe, backend_options={"use_uvloop": True})
    if report.traits.problem is not None:
        raise ConfigError(report.traits.problem)
    facts = [*_facts(report), *_policy_facts(config, report)]
    problems = [*_problems(report), *(f"{sentence}." for sentence in unused_settings(config))]
    lines = [
        f"{name_of(config.env)} {'worked for a while' if report.fault else 'can be trained on'}.",
        *(f"  {label:<14}{text}" for label, text in facts),
    ]
    if problems:
        lines += ["", "Worth fixing:", *(f"  {problem}" for problem in problems)]
    lines += ["", "Suggested settings:", *(f"  {setting}" for setting in _suggestions(report, config))]
    print(printable("\n".join(lines)), flush=True)
    if report.fault is not None:
        raise report.fault
    return 0


def check_leaks(config: Config, horizon: int | None) -> int:
    async def probe() -> LeakReport:
        async with open_launcher(config) as launcher:
            print("Taking random steps, and tracing the env's memory.", flush=True)
            return await find_leaks(config, launcher, horizon)

    report = anyio.run(probe, backend_options={"use_uvloop": True})
    span = f"in {report.steps:,} steps and {report.episodes:,} episodes"
    if not report.leaks:
        print(f"No memory kept growing {span}.")
        return 0
    lines = [f"Memory kept growing {span}:"]
    for leak in report.leaks[:_LEAKS_SHOWN]:
        place = f"{leak.place}: {leak.code}" if leak.place else "outside Python, as in a C library"
        lines.append(f"  {leak.size / report.steps:>10,.1f} bytes a step  {place}")
    lines.append("Until that is fixed, faults.recycle_episodes rebuilds the env in time.")
    print(printable("\n".join(lines)))
    return 1


def _facts(report: EnvReport) -> Iterator[tuple[str, str]]:
    yield "observations", shorten(report.observation_space, _LONGEST_SPACE)
    yield "actions", shorten(report.action_space, _LONGEST_SPACE) + (", masked" if report.masked else "")
    yield "mask", _mask_text(report)
    yield "two together", _SHARING[report.traits.sharing.verdict] if report.traits.sharing else "not tried"
    yield "dtypes", "differ from the spaces" if report.wrong_dtypes else "as the spaces say"
    yield "seeding", "repeatable" if report.repeatable else "not repeatable"
    yield "build", _duration(report.build_s)
    yield "reset", _duration(report.reset_s)
    yield "step", f"{_duration(report.step_s)}, slowest {_duration(report.slowest_step_s)}"
    yield "episodes", f"{report.episodes} ended in {report.steps:,} random steps"


def _mask_text(report: EnvReport) -> str:
    if report.mask is None:
        return "none found"
    return f"from {report.mask}" + ("" if report.masked else ", though it has ruled out nothing yet")


def _policy_facts(config: Config, report: EnvReport) -> Iterator[tuple[str, str]]:
    """Raises `ConfigError` where training would be refused."""
    from asyncrl.runs.plan import measure_run  # it imports torch, which --leaks can do without

    size = measure_run(config, report.spec, report.traits, atari=report.is_atari)
    for index, (leaf, description) in enumerate(size.encoders.items()):
        yield "" if index else "encoders", f"{leaf}: {description}"
    if size.parameters:
        yield "parameters", f"{size.parameters:,}"
        yield "batch", f"{size.batch_steps:,} steps, {_size(size.batch_bytes)}"
        yield "checkpoint", _size(size.checkpoint_bytes)


def _problems(report: EnvReport) -> Iterator[str]:
    declared = {leaf.name: leaf.dtype for leaf in report.spec.observation.leaves}
    for name, dtype in report.wrong_dtypes.items():
        yield f"{name} comes as {dtype}, and its space says {declared[name]}. It is converted at each step."
    for name in report.out_of_bounds:
        yield f"{name} leaves the bounds of its space."
    if not report.repeatable:
        yield "One seed gave two results. Call super().reset(seed=seed), and sample from self.np_random."
    elif not report.varies:
        yield "Two seeds gave the same results. That is fine only if the env has no randomness."
    if report.traits.sharing and report.traits.sharing.disturbs:
        yield "Instances share state, in a module or a library. Each will need a process of its own."
    if not report.episodes:
        yield "No episode ended. If they never do, set max_episode_steps, or evaluate by steps."


def _suggestions(report: EnvReport, config: Config) -> Iterator[str]:
    """More envs help only while they wait. Those that compute need no more than keep the cores busy."""
    wanted = _WANTED_STEPS_PER_S * report.step_s
    if report.mode != "task":
        wanted = min(wanted, usable_cores() * report.step_s / max(report.step_s - report.waiting_s, 1e-9))
    num_envs = min(2 ** math.ceil(math.log2(max(1, wanted))), _MOST_SUGGESTED.get(report.mode, 1))
    yield f'runners.env_mode = "{report.mode}"'
    yield f"runners.num_envs = {max(num_envs, config.runners.num_envs)}"
    waits = report.own_host and report.waiting_s > report.step_s / 2
    if report.mode == "process" and (waits or (report.traits.sharing and report.traits.sharing.disturbs)):
        yield "runners.envs_per_host = 1"
    yield f"faults.step_timeout_s = {max(10, math.ceil(_SAFETY_FACTOR * report.slowest_step_s))}"
    yield f"faults.reset_timeout_s = {max(30, math.ceil(_SAFETY_FACTOR * report.reset_s))}"


def _duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    return f"{seconds * scale:.3g} {unit}"


def _size(size: int) -> str:
    unit, scale = ("GB", 1e9) if size >= 1e9 else ("MB", 1e6) if size >= 1e6 else ("KB", 1e3)
    return f"{size / scale:.3g} {unit}"
