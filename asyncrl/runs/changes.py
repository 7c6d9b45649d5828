"""The settings of a run's launches, and what has changed between two of them."""

import tomllib
from collections.abc import Iterator, Mapping
from typing import Any

from asyncrl.config.serialization import NAMING, short_name

_ENV = "env_config."
_WHAT_IS_EVALUATED = (
    _ENV,
    *(f"evaluation.{key}" for key in ("env", "duration", "greedy", "opponent")),
    *(f"multi_agent.{key}" for key in ("frozen", "sides", "self_play")),
    "faults.interrupted_episodes",
    "faults.penalty",
)


def by_path(record: bytes) -> dict[str, Any]:
    """The settings in a run's TOML record, by their dotted paths. None, if it has been spoilt by hand."""
    try:
        return dict(_flattened(tomllib.loads(record.decode("utf-8-sig")), ""))
    except (ValueError, RecursionError):
        return {}


class Changes:
    def __init__(self, earlier: dict[str, Any], now: dict[str, Any]) -> None:
        paths = (earlier.keys() | now.keys()) - {"run_dir"} if earlier else set()
        pairs = {path: (_shown(earlier, path), _shown(now, path)) for path in sorted(paths)}
        self._pairs = {path: pair for path, pair in pairs.items() if pair[0] != pair[1]}

    def __bool__(self) -> bool:
        return bool(self._pairs)

    def __str__(self) -> str:
        return "; ".join(f"{path} from {old:.80} to {new:.80}" for path, (old, new) in self._pairs.items())

    @property
    def of_env(self) -> bool:
        return any(path.startswith(_ENV) for path in self._pairs)

    @property
    def of_task(self) -> bool:
        """Whether returns from before can no longer be compared with those to come."""
        return any(path.startswith(_WHAT_IS_EVALUATED) for path in self._pairs)


def _flattened(table: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if key in NAMING and _ENV not in prefix:
            yield prefix + key, short_name(value)
        elif isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _shown(settings: dict[str, Any], path: str) -> str:
    return repr(settings[path]) if path in settings else "unset"
