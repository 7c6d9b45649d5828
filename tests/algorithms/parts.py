"""Algorithms on networks that are small enough to work out by hand."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from msgspec.structs import replace

import asyncrl
from asyncrl.compute.tensors import copy_out
from asyncrl.envs.spaces import describe
from asyncrl.learner import PolicyLearner
from asyncrl.policies.weights import PolicySpec
from tests.episodes.test_codec import make_chunks

NUMBER = spaces.Box(-9, 9, (1,), np.float32)
CHOICE, THROTTLE = spaces.Discrete(2), spaces.Box(-1, 1, (1,), np.float32)


def learner_for(
    name,
    actions=CHOICE,
    *,
    observations=NUMBER,
    device="cpu",
    model=None,
    stop=None,
    compiler=None,
    **settings,
):
    """Its networks are linear unless `model` says otherwise, and it takes observations as they are."""
    config = asyncrl.Config(
        env="unused",
        stop=stop or {},
        algorithm={"name": name, "anneal": False, **settings},
        model={"hidden": [], "normalize_observations": False, **(model or {})},
    )
    config = replace(config, algorithm=config.algorithm.resolved(images=False, atari=False))
    policy = asyncrl.Policy(describe(observations, actions), PolicySpec.of(config), 0)

    def emit(event):
        if event.type == "warning":
            pytest.fail(event.message)

    return PolicyLearner(asyncrl.Setup(config, policy, torch.device(device), 0, 0, emit, compiler))


@torch.no_grad()
def set_layer(layer, bias, weight=0.0):
    layer.bias.copy_(torch.tensor(bias))
    layer.weight.copy_(torch.tensor(weight))


def columns(**values):
    return {name.replace("next_", "next "): torch.tensor(value) for name, value in values.items()}


def random_chunks(learner, steps, seed=0):
    random, policy = np.random.default_rng(seed), learner.policy
    observations = random.normal(size=(steps + 1, 1)).astype("f")
    chunks = make_chunks([steps], [None], observations, random.normal(size=steps))
    state = {name: np.zeros((steps + 1, *value.shape), "f") for name, value in policy.initial_state().items()}
    samples = chunks.samples if policy.spec.mask_size else {"action": observations[1:].clip(-1, 1)}
    return replace(chunks, inputs=state, samples=samples)


def train(learner, steps, env_steps=0):
    learner.learn(random_chunks(learner, steps, env_steps), env_steps, steps)


def weights_of(learner):
    return learner.policy.snapshot().state | copy_out(learner.state())
