"""A place where tasks can be held."""

import asyncio


class Gate:
    """Closed for as long as anybody has a reason to hold it."""

    def __init__(self) -> None:
        self.reasons: set[str] = set()
        self._open = asyncio.Event()
        self._open.set()

    @property
    def closed(self) -> bool:
        return bool(self.reasons)

    def hold(self, reason: str) -> None:
        self.reasons.add(reason)
        self._open.clear()

    def release(self, reason: str) -> None:
        self.reasons.discard(reason)
        if not self.reasons:
            self._open.set()

    async def wait(self) -> None:
        while self.reasons:
            await self._open.wait()
