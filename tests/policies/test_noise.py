from itertools import groupby

import numpy as np
import pytest

import asyncrl
from asyncrl.policies.noise import Noise
from tests import toys
from tests.algorithms.test_replay import config


def normal(rows, random):
    return {"action": random.standard_normal(rows)}


def test_noise_is_kept_for_k_steps_with_a_chance_that_falls_as_its_square():
    noise, slots = Noise(np.random.default_rng(0), 3), np.arange(50)
    steps = np.stack([noise.next(slots, normal)["action"] for _ in range(1000)])
    lengths = [len(list(run)) for slot in steps.T for _, run in groupby(slot)]
    assert np.bincount(lengths) / len(lengths) == pytest.approx(np.array([0, 36, 9, 4]) / 49, abs=0.01)
    assert (steps.mean(), steps.std()) == pytest.approx((0, 1), abs=0.02)


def test_each_slot_has_its_own_noise_whenever_it_acts():
    random = np.random.default_rng(0)
    noise, owners = Noise(random, 100), {}
    for count in range(1, 200):
        slots = random.permutation(1 + count // 10)[: random.integers(1, 9)]
        for slot, value in zip(slots, noise.next(slots, normal)["action"], strict=True):
            assert owners.setdefault(value, slot) == slot
    assert len(owners) < 500


class Turns(toys.Constant):
    """Its return is the share of its steps at which the action changed."""

    def reset(self, **options):
        self.actions = []
        return super().reset(**options)

    def step(self, action):
        self.actions.append(action)
        is_over = len(self.actions) == 200
        share = float(np.diff(self.actions).astype(bool).mean()) if is_over else 0.0
        return np.ones(1, "f"), share, is_over, False, {}


@pytest.mark.parametrize(("noise_steps", "share"), [(1, 0.5), (100, 0.16)])
def test_random_actions_are_kept_in_training_and_not_in_evaluation(noise_steps, share):
    algorithm = {"name": "dqn", "warmup_steps": 10**6, "noise_steps": noise_steps}
    evaluation = {"interval_steps": 10**6, "greedy": False}
    summary = asyncrl.run(config(Turns, algorithm, 4096, evaluation=evaluation))
    assert (summary.episode_return, summary.eval_return) == pytest.approx((share, 0.5), abs=0.06)
