"""The errors that asyncrl raises on purpose."""


class AsyncRLError(Exception):
    """Base of every error below. The message is written for the user."""


class ConfigError(AsyncRLError, ValueError):
    """A setting, an env name or an env's spaces cannot be used. The message is one line."""


class EnvError(AsyncRLError):
    """Env faults ended the run. The message holds the env's own traceback."""


class TrainingError(AsyncRLError):
    """The learner cannot go on."""


class FormatError(AsyncRLError, ValueError):
    """Stored or received bytes are damaged, foreign, or from a newer version."""


class RunnerLost(AsyncRLError):
    """A runner's process or node died or went silent. It ends the run only if that keeps happening."""
