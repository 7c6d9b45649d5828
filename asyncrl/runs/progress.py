"""Builds a run's start and progress events, and its status, from its counters and the machine's."""

import os
import socket
import time
from contextlib import suppress

import psutil
import torch
from msgspec.structs import asdict

from asyncrl.config import Config
from asyncrl.config.serialization import name_of
from asyncrl.episodes.episode import mean_metrics
from asyncrl.events import Progress, RunStart, SystemUse, Update
from asyncrl.learner import Learner
from asyncrl.live import SlotStatus, Stage, Status
from asyncrl.machine import usable_cores
from asyncrl.runs.run import Run

_SHORTEST_SPAN_S = 0.5
_SHARE_OF_TIME = 0.003
_SHORTEST_GAP_S = 1.0


class ProgressReporter:
    def __init__(self, run: Run, learner: Learner) -> None:
        self.meter = UsageMeter(learner.device)
        self._run = run
        self._learner = learner
        self._earlier = self._previous = run.counters.seconds, run.counters.env_steps(0)
        self._slots: dict[int, SlotStatus] = {}

    @property
    def has_updated(self) -> bool:
        return self._learner.state.updates > self._run.counters.earlier_updates

    def run_start(self, config: Config) -> RunStart:
        return RunStart(
            env=name_of(config.env),
            algorithm=name_of(config.algorithm.name).rpartition(":")[2],
            device=str(self._learner.device),
            parameters=self._learner.parameter_count,
            encoders=self._learner.encoders(),
            env_steps=self._run.counters.earlier_steps,
            seconds=self._run.counters.seconds,
            run_dir=str(self._run.folder.path),
            stop={key: limit for key, limit in asdict(config.stop).items() if limit is not None},
            num_envs=0 if config.algorithm.plays_back else config.runners.num_envs,
            env_mode=self._run.launchers.training.mode,
            placement=config.runners.placement,
            max_policy_lag=config.algorithm.max_policy_lag,
            host=socket.gethostname(),
            pid=os.getpid(),
            process_start=psutil.Process().create_time(),
        )

    def update(self) -> Update:
        state, counts = self._learner.state, self._run.stats.counts
        metrics = self._learner.metrics
        return Update(state.env_steps, state.updates, counts.episodes, counts.episode_return, metrics)

    def progress(self, *, final: bool = False) -> Progress:
        runner_group, learner, counts = self._run.runner_group, self._learner, self._run.stats.counts
        seconds, env_steps = now = self._run.counters.seconds, self._run.env_steps
        if seconds - self._previous[0] >= _SHORTEST_SPAN_S:  # a speed over a moment would be noise
            self._earlier, self._previous = self._previous, now
        then, steps_then = self._earlier
        return Progress(
            env_steps=env_steps,
            updates=learner.state.updates,
            seconds=seconds,
            steps_per_s=0.0 if runner_group.paused else (env_steps - steps_then) / max(seconds - then, 1e-9),
            episodes=counts.episodes,
            episode_return=counts.episode_return,
            episode_length=counts.episode_length,
            lost_episodes=counts.lost_episodes,
            fault_rate=counts.fault_rate,
            env_faults=counts.env_faults,
            env_timeouts=counts.env_timeouts,
            env_restarts=counts.env_restarts,
            healthy_envs=sum(runner.healthy for runner in runner_group.runners),
            healthy_runners=len(runner_group.runners),
            runner_restarts=counts.runner_restarts,
            policy_lag=learner.policy_lag,
            late_steps=learner.late_steps,
            paced_s=runner_group.rate_limiter.held_back.seconds,
            acting_s=runner_group.acting_s,
            learning_s=learner.busy.seconds,
            queue=runner_group.queue.statistics(),
            system=self.meter.latest,
            metrics=learner.metrics | mean_metrics(counts.recent) | self._run.hooks.logged,
            paused=runner_group.paused,
            final=final,
        )

    def status(self) -> Status:
        """The slots of a runner that is restarting are down. Once the run stops, they stay as they were."""
        run = self._run
        stage: Stage = "finishing"
        if run.stop_reason is None:
            stage = "paused" if run.runner_group.paused else "training" if self.has_updated else "starting"
            for slot in self._slots.values():
                slot.state, slot.phase, slot.busy_s = "down", None, 0.0
        for runner in run.runner_group.runners:
            self._slots |= {slot.env_index: slot for slot in runner.slots()}
        training = [run.stats.with_history(slot) for slot in self._slots.values()]
        run.stats.update_awaited(training)
        evaluation = [run.stats.with_history(slot) for slot in run.evaluator.slots()]
        return Status(stage=stage, env_steps=run.env_steps, slots=training + evaluation)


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
