"""Settings that have been given, and that do nothing without another."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import fields

from asyncrl.config.schema import Config


def unused_settings(config: Config) -> Iterator[str]:
    """A sentence for each that differs from its default."""
    model, algorithm, faults = config.model, config.algorithm, config.faults
    no_memory, no_self_play = not model.memory, not config.multi_agent.self_play
    replaces_mlps = model.network is not None and algorithm.head in ("stochastic", "q")
    no_penalty = faults.interrupted_episodes != "terminate"
    no_lag = config.deterministic and algorithm.max_policy_lag > 0
    rules: list[tuple[Any, str, bool, str]] = [
        (model, "memory_size", no_memory, 'without model.memory = "lstm"'),
        (model, "sequence_steps", no_memory, 'without model.memory = "lstm"'),
        (model, "initial_std", algorithm.head in ("q", "squashed"), "with this algorithm"),
        (model, "hidden", replaces_mlps, "with model.network"),
        (faults, "penalty", no_penalty, 'without faults.interrupted_episodes = "terminate"'),
        (faults, "outage_s", not faults.restart_envs, "with faults.restart_envs = false"),
        (algorithm, "allow_torn", not algorithm.plays_back, "without algorithm.recording"),
        (config.multi_agent, "pool_size", no_self_play, "without multi_agent.self_play"),
        (config.multi_agent, "snapshot_batches", no_self_play, "without multi_agent.self_play"),
        (algorithm, "max_policy_lag", no_lag, "with deterministic"),
    ]
    for section, name, is_idle, condition in rules:
        defaults = {field.name: field.default for field in fields(section)}
        if is_idle and name in defaults and getattr(section, name) != defaults[name]:
            yield f"{section.path_of(name)} does nothing {condition}"
