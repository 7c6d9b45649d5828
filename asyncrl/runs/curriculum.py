"""Calls and values that reach the live training envs, and their replacements."""

import asyncio
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
import numpy as np

from asyncrl.envs.calls import EnvCall, set_attribute
from asyncrl.envs.identities import EnvIdentities
from asyncrl.runners.runner import RunnerHandle


class Curriculum:
    def __init__(self, by_runner: Sequence[EnvIdentities], runners: Collection[RunnerHandle]) -> None:
        """`runners` is the live collection of the healthy runners."""
        self._setup: dict[str, EnvCall] = {}
        self._values: dict[str, Any] = {}
        self._runners = runners
        self._changing = asyncio.Lock()
        for identities in by_runner:
            identities.setup = self._setup

    async def run(self, call: EnvCall, *, keep_as: str | None = None) -> list[Any]:
        """Run `call` on each live env. With `keep_as`, new envs get the last one of that name too."""
        if keep_as is None:
            return await self._call_all(call)
        async with self._changing:
            before = self._setup.copy()
            self._setup.pop(keep_as, None)
            self._setup[keep_as] = call  # first, so that no env that is built meanwhile misses it
            try:
                return await self._call_all(call)
            except BaseException:  # cancelled too: a call that may not work would break every new env
                self._setup.clear()
                self._setup.update(before)
                raise

    async def _call_all(self, call: EnvCall) -> list[Any]:
        return [result for runner in list(self._runners) for result in await runner.ask(call)]

    async def set_value(self, name: str, value: Any) -> None:
        await self.run(partial(set_attribute, name, value), keep_as=name)
        self._values[name] = value

    def restore(self, values: dict[str, Any]) -> None:
        self._values |= values
        self._setup |= {name: partial(set_attribute, name, value) for name, value in values.items()}

    def plain_values(self) -> dict[str, Any]:
        """The values that come back from a checkpoint unchanged."""
        plain = {}
        for name, value in self._values.items():
            value = value.item() if isinstance(value, np.generic) else value
            with suppress(TypeError, ValueError, OverflowError):
                if msgspec.msgpack.decode(msgspec.msgpack.encode(value)) == value:
                    plain[name] = value
        return plain
