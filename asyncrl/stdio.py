"""Standard output that may be lost, to a closed pipe or a full disk, without stopping anything."""

import io
import os
import sys
from typing import Any


class _LossyFile(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data) or len(data)
        except OSError:
            return len(data)


def ignore_lost_output() -> None:
    """For the processes that are ours. From now on, what cannot be printed is dropped."""
    # Fill any closed standard descriptor, or the next file to be opened would take its place.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(spare, True)
    os.close(spare)
    for name, descriptor in (("stdout", 1), ("stderr", 2)):
        if (stream := getattr(sys, name)) is getattr(sys, f"__{name}__"):
            raw = _LossyFile(descriptor, "w", closefd=False)
            encoding = getattr(stream, "encoding", None)
            setattr(sys, name, io.TextIOWrapper(raw, encoding, "backslashreplace", write_through=True))
