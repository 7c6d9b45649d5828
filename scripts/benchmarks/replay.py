"""What a sample from the replay buffer costs at two sizes, and the memory of a million Atari steps."""

import argparse
import timeit

import numpy as np

from asyncrl import End, Episode
from asyncrl.episodes.buffer import EpisodesBuffer

SMALL, LARGE, EPISODE_STEPS = 10_000, 1_000_000, 500


def filled(capacity, priority_exponent):
    random = np.random.default_rng(0)
    buffer = EpisodesBuffer(capacity, seed=0, priority_exponent=priority_exponent)
    observations = random.random((EPISODE_STEPS + 1, 4), np.float32)
    actions, rewards = random.integers(2, size=EPISODE_STEPS), random.random(EPISODE_STEPS)
    buffer.add(
        Episode(id=index, observations=observations, actions=actions, rewards=rewards, end=End.TERMINATED)
        for index in range(capacity // EPISODE_STEPS + 1)
    )
    keys = buffer.sample(capacity // 10).keys
    buffer.update_priorities(keys, random.random(len(keys)))
    return buffer


def microseconds(sample, buffer):
    return min(timeit.repeat(lambda: sample(buffer), number=5, repeat=20)) / 5 * 1e6


def atari_bytes():
    frames = np.random.default_rng(0).integers(256, size=(36, 84, 84), dtype=np.uint8)
    stacks = np.stack([frames[step : step + 4] for step in range(33)])
    buffer = EpisodesBuffer(LARGE)
    buffer.add(Episode(id=0, observations=stacks, actions=np.zeros(32, int), rewards=np.zeros(32)))
    return buffer.nbytes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=256, help="steps in a sample")
    size = parser.parse_args().size

    uniform, prioritised = ([filled(steps, exponent) for steps in (SMALL, LARGE)] for exponent in (0, 0.6))
    samplers = {
        "uniform": (uniform, lambda buffer: buffer.sample(size)),
        "3-step": (uniform, lambda buffer: buffer.sample(size, n_step=3)),
        "prioritised": (prioritised, lambda buffer: buffer.sample(size)),
        "sequences": (uniform, lambda buffer: buffer.sample_sequences(max(1, size // 16), 16)),
        "episodes": (uniform, lambda buffer: buffer.sample_episodes(max(1, size // EPISODE_STEPS))),
    }
    print(f"{'sampler':<14}{SMALL:>12,}{LARGE:>12,}  ratio (at most 3)")
    for name, (buffers, sample) in samplers.items():
        small, large = (microseconds(sample, buffer) for buffer in buffers)
        print(f"{name:<14}{small:>9,.0f} us{large:>9,.0f} us  {large / small:.2f}", flush=True)
    print(f"{LARGE:,} Atari steps: {atari_bytes() / 1e9:.2f} GB (at most 8)")


if __name__ == "__main__":
    main()
