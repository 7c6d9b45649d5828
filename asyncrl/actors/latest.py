"""A channel that keeps only its newest value."""

import asyncio
from typing import Generic, TypeVar

T = TypeVar("T")


class Latest(Generic[T]):
    """One task publishes values, and any number read the newest. Publishing never blocks."""

    def __init__(self) -> None:
        self.value: T | None = None
        self._published = asyncio.Event()

    def publish(self, value: T) -> None:
        self.value = value
        self._published.set()

    async def get(self) -> T:
        """Return the newest value, waiting for the first one if need be."""
        await self._published.wait()
        assert self.value is not None
        return self.value
