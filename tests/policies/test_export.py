import multiprocessing.resource_tracker
import pickle
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces

import asyncrl
from asyncrl.policies.export import export_policy
from tests import toys
from tests.conftest import cli, python, small

WITHOUT_ASYNCRL = """
import pickle, sys, torch
sys.modules["asyncrl"] = None
policy = torch.export.load("run/policy.pt2").module()
observations = pickle.load(open("observations.pickle", "rb"))
batch = {key: torch.from_numpy(value) for key, value in observations.items()}
print(policy(batch).tolist() + policy({key: value[:1] for key, value in batch.items()}).tolist())
"""


def stacked(observations):
    return {
        key: np.stack([observation[key] for observation in observations]) for key in sorted(observations[0])
    }


def test_an_export_acts_like_the_policy_where_asyncrl_cannot_be_imported():
    asyncrl.run(small(toys.Masked))
    assert cli("export", "run").stdout == "run/policy.pt2\n"
    observations = [toys.Masked().reset(seed=seed)[0] for seed in range(50)]
    Path("observations.pickle").write_bytes(pickle.dumps(stacked(observations)))
    expected = [int(asyncrl.load_policy("run").act(observation)) for observation in observations]
    assert python("-c", WITHOUT_ASYNCRL).stdout == f"{expected + expected[:1]}\n"


@pytest.fixture(scope="module")
def resource_tracker():
    """Where tqdm is installed, the exporter starts this process of Python's, which is no leftover of ours."""
    multiprocessing.resource_tracker.ensure_running()


@pytest.mark.usefixtures("resource_tracker")
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("case", ["hybrid", "info mask"])
def test_onnx_acts_like_the_policy(case):
    if case == "hybrid":
        env_config = {
            "observation_space": spaces.Dict(
                v=spaces.Box(50, 60, (3,)), i=spaces.Box(0, 255, (8, 8, 3), np.uint8)
            ),
            "action_space": spaces.Tuple([spaces.Box(2, 5, (2,)), spaces.MultiDiscrete([2, 3])]),
        }
    else:
        env_config = {"where": "info"}
    env_class = toys.Sampled if case == "hybrid" else toys.Masked
    asyncrl.run(small(env_class, env_config=env_config))
    policy = asyncrl.load_policy("run")
    observations, infos = zip(*(env_class(**env_config).reset(seed=seed) for seed in range(5)), strict=True)
    inputs = {f"observation.{key}": value for key, value in stacked(observations).items()}
    inputs |= {key: value.astype(bool) for key, value in stacked(infos).items()}
    outputs = onnxruntime.InferenceSession(export_policy(policy, "onnx")).run(None, inputs)
    for row, (observation, info) in enumerate(zip(observations, infos, strict=True)):
        action = policy.act(observation, info)
        for output, part in zip(outputs, action if case == "hybrid" else [action], strict=True):
            np.testing.assert_allclose(output[row], part, atol=1e-5)
