from pathlib import Path

from tests.conftest import cli

ENVS = """
import mmap
import numpy as np
from tests.toys import Constant

class Leaky(Constant):
    kept, cache = [], {}

    def __init__(self, leaks=False):
        super().__init__(length=None if leaks else 300)
        self.leaks = leaks

    def reset(self, **keywords):
        self.episode = []
        return super().reset()

    def step(self, action):
        self.cache.setdefault(min(self.t, 150), bytearray(1000))
        self.episode.append(np.ones(100))
        if self.leaks:
            self.kept.append(page := mmap.mmap(-1, 1 << 14))
            page.write(bytes(1 << 14))
        return super().step(action)
"""


def test_leaks_are_named_by_line_in_an_endless_env_and_caches_are_not():
    Path("envs.py").write_text(ENVS)
    leaky = cli("check", "envs.py:Leaky", "--leaks", "--leak-steps", 800, "--env-config.leaks", "true")
    assert (leaky.returncode, "800 steps and 0 episodes" in leaky.stdout) == (1, True)
    assert "envs.py:19: self.episode.append(np.ones(100))" in leaky.stdout
    assert ("outside Python" in leaky.stdout, "cache" in leaky.stdout) == (True, False)
    sound = cli("check", "envs.py:Leaky", "--leaks", "--leak-steps=800")
    assert (sound.returncode, "No memory kept growing" in sound.stdout) == (0, True)
