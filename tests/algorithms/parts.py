"""Algorithms on networks that are small enough to work out by hand."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from msgspec.structs import replace

import asyncrl
from asyncrl.envs.spaces import describe
from asyncrl.learner.pupil import Pupil
from asyncrl.policies.weights import Design

NUMBER = spaces.Box(-9, 9, (1,), np.float32)
CHOICE, THROTTLE = spaces.Discrete(2), spaces.Box(-1, 1, (1,), np.float32)


def learner_for(name, actions=CHOICE, *, observations=NUMBER, device="cpu", model=None, **settings):
    """Its networks are linear unless `model` says otherwise, and it takes observations as they are."""
    config = asyncrl.Config(
        env="unused",
        algorithm={"name": name, "anneal": False, **settings},
        model={"hidden": [], "normalize_observations": False, **(model or {})},
    )
    config = replace(config, algorithm=config.algorithm.resolved(images=False, atari=False))
    policy = asyncrl.Policy(describe(observations, actions), Design.of(config), 0)

    def emit(event):
        if event.type == "warning":
            pytest.fail(event.message)

    return Pupil(asyncrl.Setup(config, policy, torch.device(device), 0, 0, emit))


@torch.no_grad()
def set_layer(layer, bias, weight=0.0):
    layer.bias.copy_(torch.tensor(bias))
    layer.weight.copy_(torch.tensor(weight))


def columns(**values):
    return {name.replace("next_", "next "): torch.tensor(value) for name, value in values.items()}
