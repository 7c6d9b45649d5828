"""What a run takes of the machine."""

import time
from contextlib import suppress

import psutil
import torch

from asyncrl.events import SystemUse
from asyncrl.machine import usable_cores

_SHARE_OF_TIME = 0.003
_SHORTEST_GAP_S = 1.0


class UsageMeter:
    """Measures this process and all of its descendants. With hundreds of hosts, it does so less often."""

    def __init__(self, device: torch.device) -> None:
        self.latest: SystemUse | None = None
        self._device = device
        self._cpu_s: dict[int, float] = {}
        self._measured, self._due = 0.0, 0.0

    def refresh(self) -> None:
        """Blocks on /proc."""
        now, began = time.monotonic(), time.thread_time()
        if now < self._due:
            return
        trainer, cpu_s, memory = psutil.Process(), {}, 0
        for process in (trainer, *trainer.children(recursive=True)):
            with suppress(psutil.Error):
                cpu_s[process.pid] = sum(process.cpu_times()[:2])
                # Hosts are forks, whose shared pages RSS would count many times.
                usage = process.memory_info() if process is trainer else process.memory_full_info()
                memory += getattr(usage, "pss", usage.rss)
        if self._cpu_s:
            spent_s = sum(max(0, total - self._cpu_s.get(pid, 0)) for pid, total in cpu_s.items())
            cores = usable_cores()
            share = min(1, spent_s / (now - self._measured) / cores)
            self.latest = SystemUse(cores=cores, cpu_percent=100 * share, memory_mb=memory / 1e6)
            if self._device.type == "cuda":
                self.latest.gpu_memory_mb = torch.cuda.memory_reserved(self._device) / 1e6
                with suppress(Exception):  # it needs NVIDIA's nvidia-ml-py, which has errors of its own
                    self.latest.gpu_percent = torch.cuda.utilization(self._device)
        self._cpu_s, self._measured = cpu_s, now
        self._due = now + max(_SHORTEST_GAP_S, (time.thread_time() - began) / _SHARE_OF_TIME)
