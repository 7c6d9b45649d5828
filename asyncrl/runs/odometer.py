"""How far a run has come, over all of its launches."""

from asyncrl.actors.stopwatch import Stopwatch
from asyncrl.config import Config
from asyncrl.runs.checkpoints.files import Stored
from asyncrl.seeding import Stream, derive_seed


class Odometer:
    def __init__(self, config: Config, resumed: Stored | None) -> None:
        self.clock = Stopwatch()
        """The time spent training in this launch."""
        self.resumes = resumed.resumes + 1 if resumed else 0
        self.seed = derive_seed(config.seed, Stream.RESUME, self.resumes) if resumed else config.seed
        """The root of this launch's envs and actions, so that they repeat none from before."""
        self.earlier_steps = resumed.env_steps if resumed else 0
        """Those trained on. Any that were still on their way to the learner are taken again."""
        self._reported_steps = resumed.reported_steps if resumed else 0
        self.earlier_updates = resumed.updates if resumed else 0
        self._earlier_s = resumed.seconds if resumed else 0.0

    @property
    def seconds(self) -> float:
        return self._earlier_s + self.clock.seconds

    def env_steps(self, recorded: int) -> int:
        """The count that is reported, given the steps of this launch. A resume never makes it fall."""
        return max(self._reported_steps, self.earlier_steps + recorded)
