"""The state of each of a pool's slots, for the monitor."""

import time

import numpy as np
from msgspec.structs import replace

from asyncrl.config import Faults
from asyncrl.envs.env_state import EnvState, Health
from asyncrl.envs.hosts.host import deadline_s
from asyncrl.envs.identities import EnvIdentities
from asyncrl.envs.supervisor import EnvSupervisor
from asyncrl.live import SlotState, SlotStatus

_SLOT_STATES: dict[Health, SlotState] = {
    Health.UP: "ok",
    Health.BUILDING: "building",
    Health.DOWN: "down",
    Health.RETIRED: "retired",
}
_SMOOTHING = 0.3
_STUCK_STEPS, _STUCK_SHARE = 10, 0.5
_LEAST_STUCK_S = {"step": 1.0, "close": 1.0, "reset": 5.0, "create": 30.0}


class SlotStatusReader:
    def __init__(self, supervisor: EnvSupervisor, identities: EnvIdentities, faults: Faults) -> None:
        self._supervisor, self._identities, self._faults = supervisor, identities, faults
        self._step_s = np.zeros(len(identities))

    def read(self) -> list[SlotStatus]:
        supervisor, latest = self._supervisor, self._supervisor.memory.heartbeat.step_s
        self._step_s += (latest - self._step_s) * np.where(self._step_s > 0, _SMOOTHING, 1)
        rows = {env.index: self._row(env) for env in supervisor.envs}
        for host in supervisor.hosts:
            if host.busy and (row := rows.get((call := host.current_call()).index)):
                row.phase, row.busy_s = call.phase, time.monotonic() - call.since
                row.deadline_s = deadline_s(self._faults, call.phase)
                usual_s = max(_LEAST_STUCK_S[call.phase], _STUCK_STEPS * (row.step_s or 0))
                if row.busy_s > min(usual_s, _STUCK_SHARE * row.deadline_s):
                    for index in rows.keys() & host.indices:
                        rows[index].state = "blocked"
                    row.state = "stuck"
        width = supervisor.spec.width if supervisor.spec else 1
        first = self._identities.slots(width).start
        return [
            replace(row, env_index=first + slot, **self._progress(slot))
            for index, row in rows.items()
            for slot in range(index * width, (index + 1) * width)
        ]

    def _progress(self, slot: int) -> dict[str, int]:
        history = self._supervisor.history
        return (
            {"steps": history.steps.item(slot), "episode_steps": history.episode_steps(slot)}
            if history
            else {}
        )

    def _row(self, env: EnvState) -> SlotStatus:
        identity = self._identities.identities[env.index]
        return SlotStatus(
            env_index=identity.env_index,
            worker_index=identity.worker_index,
            in_evaluation=identity.in_evaluation,
            state=_SLOT_STATES[env.health],
            step_s=self._step_s.item(env.index) or None,
        )
