from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import asyncrl
from asyncrl.envs.spaces import describe
from asyncrl.policies.export import export_policy
from asyncrl.policies.lstm import CONTINUES, STATE
from asyncrl.policies.weights import PolicySpec
from tests import toys
from tests.conftest import small

INLINE = {"env_mode": "inline"}
RAW = {"normalize_observations": False}
HISTORY = {"env_to_policy": [{"name": "frame_stack", "frames": 2}, "previous_action", "previous_reward"]}
OWN = """
import torch
from torch import nn
from torch.nn.functional import one_hot

class Encoder(nn.Module):
    def __init__(self, space, width=5):
        super().__init__()
        self.layer = nn.Linear(space["noise"].shape[0], width)

    def forward(self, observation):
        return torch.cat([self.layer(observation["noise"]), one_hot(observation["target"], 4)], 1)

class Network(Encoder):
    def __init__(self, space, outputs):
        super().__init__(space)
        self.head = nn.Linear(9, outputs + 1)

    def forward(self, observation):
        both = self.head(super().forward(observation))
        return both[:, 1:], both[:, 0]
"""


def test_history_follows_the_episode_across_chunks_and_restarts(batches):
    env_config = {"length": 5, "faults": [{"probability": 0.03}]}
    asyncrl.run(small(toys.faulty, env_config=env_config, connectors=HISTORY, model=RAW, runners=INLINE))
    for batch in batches:
        now, stack, rows = batch.observations["observation"], batch.inputs["observation"], batch.step_rows
        before = now - np.minimum(now[:, 3:], 1) * [0, 0, 0, 1]
        np.testing.assert_array_equal(stack, np.stack([before, now], 1))
        np.testing.assert_array_equal(batch.inputs["previous reward"], now[:, 3] > 0)
        np.testing.assert_array_equal(batch.inputs["previous action"][rows + 1], batch.samples["action"])
        assert not batch.inputs["previous action"][now[:, 3] == 0].any()


def test_the_lstms_state_is_carried_across_chunks_and_cleared_at_ends_and_restarts(batches):
    env_config = {"length": 9, "faults": [{"probability": 0.02}]}
    model = {"memory": "lstm", "memory_size": 8, "sequence_steps": 5, **RAW}
    asyncrl.run(
        small(toys.faulty, env_config=env_config, model=model, algorithm={"learning_rate": 0}, runners=INLINE)
    )
    network = asyncrl.load_policy("run").network
    for batch in batches:
        states, observations = (
            torch.tensor(batch.inputs[STATE]),
            torch.tensor(batch.observations["observation"]),
        )
        rows, is_first = torch.tensor(batch.step_rows), observations[:, 3] == 0
        assert not states[is_first].any()
        assert states[observations[:, 3] > 1].any(1).all()
        inputs = {"observation": observations[rows], STATE: states[rows]}
        outputs, after = network(inputs, with_state=True)
        torch.testing.assert_close(after[STATE], states[rows + 1])
        # Unrolled for training, it gives what it gave when acting, without the states inside a run.
        continues = rows == rows.roll(1) + 1
        inputs[STATE] = inputs[STATE] * ~(continues & (torch.arange(len(rows)) % 5 > 0))[:, None]
        torch.testing.assert_close(network.forward(inputs | {CONTINUES: continues}), outputs)


class Recall(toys.Constant):
    """Shows a bit at the start, and pays for repeating it two steps later."""

    def reset(self, *, seed=None, options=None):
        self.t, self.bit = 0, seed % 2
        return np.float32([self.bit]), {}

    def step(self, action):
        self.t += 1
        return np.float32([0.5]), float(self.t == 3 and action == self.bit), self.t == 3, False, {}


@pytest.mark.parametrize(
    "settings",
    [
        {"model": {"memory": "lstm"}, "algorithm": {"name": "ppo", "batch_steps": 256, "epochs": 4}},
        {
            "model": {"memory": "lstm"},
            "algorithm": {"name": "impala", "batch_steps": 128, "minibatch_size": 32, "learning_rate": 0.005},
        },
        {"connectors": {"env_to_policy": "frame_stack"}, "algorithm": {"name": "dqn", "warmup_steps": 256}},
    ],
)
def test_a_policy_with_memory_learns_and_is_usable_once_loaded_or_exported(settings):
    fixed = {"run_dir": "run", "runners": INLINE, "deterministic": True, "evaluation": {"interval_steps": 0}}
    asyncrl.run(asyncrl.Config(env=Recall, stop={"env_steps": 3000}, **fixed, **settings))
    policy = asyncrl.load_policy("run")
    for bit in (0, 1, 0):
        policy.reset()
        assert [policy.act([seen]) for seen in (bit, 0.5, 0.5)][-1] == bit
    if settings["algorithm"]["name"] != "impala":
        Path("policy.pt2").write_bytes(export_policy(policy, "pt2"))
        exported = torch.export.load("policy.pt2").module()
        memory = torch.zeros(
            2, sum(value.numel() for value in policy.initial_state().values()), dtype=torch.float64
        )
        for seen in ([[0.0], [1.0]], [[0.5]] * 2, [[0.5]] * 2):
            actions, memory = exported(torch.tensor(seen), torch.zeros(2), memory)
        assert actions.tolist() == [0, 1]


class Doubled(asyncrl.Connector):
    def forward(self, columns):
        return {"observation": 2 * columns["observation"]}


class Seen(asyncrl.Connector):
    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.tensor(0))

    def forward(self, columns):
        return {}

    def learn(self, columns):
        self.steps += len(columns["observation"])


class Negated(asyncrl.Connector):
    def forward(self, columns):
        return {"action": -columns["action"]}


class Curious(asyncrl.Connector):
    def forward(self, columns):
        return {"reward": columns["next observation"][:, 3]}


def test_own_connectors_run_in_order_and_their_state_is_saved(batches):
    connectors = {"env_to_policy": [Doubled(), Seen()], "policy_to_env": Negated(), "to_learner": Curious()}
    for steps in (128, 256):
        config = small(toys.Ledger, connectors=connectors, runners=INLINE, stop={"env_steps": steps})
        assert asyncrl.run(config).episode_return == 3
    with pytest.raises(asyncrl.ConfigError, match="pass the config"):
        asyncrl.load_policy("run")
    _, seen, normalize = asyncrl.load_policy("run", config=config).from_env.steps
    acted_on = np.concatenate([batch.observations["observation"][batch.step_rows] for batch in batches])
    assert seen.steps == 256
    np.testing.assert_allclose(normalize.scales[0].mean, 2 * acted_on.mean(0))
    np.testing.assert_allclose(batches[0].actions["action"], -2 * batches[0].samples["action"].clip(-1, 1))
    assert set(batches[0].rewards) == {1, 2, 3}


@pytest.mark.parametrize(
    ("algorithm", "model"),
    [
        ("ppo", {"encoder": {"name": "own.py:Encoder", "width": 3}}),
        ("dqn", {"encoder": "own.py:Encoder"}),
        ("ppo", {"network": "own.py:Network"}),
    ],
)
def test_own_modules_learn_and_load_only_when_allowed(algorithm, model):
    Path("own.py").write_text(OWN)
    settings = {"name": algorithm, "batch_steps": 256, "learning_rate": 0.02} | (
        {"warmup_steps": 256} if algorithm == "dqn" else {}
    )
    state = torch.get_rng_state()
    config = asyncrl.Config(
        env=toys.Masked,
        run_dir="run",
        model=model,
        algorithm=settings,
        runners=INLINE,
        deterministic=True,
        stop={"env_steps": 3000},
        evaluation={"interval_steps": 10**6},
    )
    assert asyncrl.run(config).eval_return == 4
    assert (torch.get_rng_state() == state).all()
    with pytest.raises(asyncrl.ConfigError, match="allow_imports"):
        asyncrl.load_policy("run")
    observation = {"target": 2, "noise": [1e6, 1e6], "action_mask": [1, 1, 1, 1]}
    assert asyncrl.load_policy("run", allow_imports=True).act(observation) == 4


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ({"encoder": lambda space: nn.Linear(7, 2)}, "model.encoder fails on a batch"),
        ({"encoder": lambda space: nn.Flatten(0)}, r"features of shape \(batch"),
        ({"network": lambda space, outputs: nn.Linear(1, 5)}, r"outputs of shape \(batch, 2\)"),
        ({"encoder": lambda: None}, "cannot call"),
    ],
)
def test_a_module_that_does_not_fit_is_refused(model, words):
    with pytest.raises(asyncrl.ConfigError, match=words):
        asyncrl.Policy(
            describe(spaces.Box(0, 1, (1,)), spaces.Discrete(2)), PolicySpec(asyncrl.Model(**model)), 0
        )


@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_frozen_layers_stay_frozen_and_a_changed_module_is_refused(name):
    widths = [3]

    def encoder(space):
        frozen = nn.Linear(4, widths[0]).requires_grad_(False)
        frozen.weight.fill_(0.5)
        return nn.Sequential(frozen, nn.Linear(widths[0], 2))

    algorithm = {"name": name, "batch_steps": 32} | (
        {"warmup_steps": 0, "batch_size": 8} if name == "sac" else {}
    )
    settings = {
        "env": toys.Ledger,
        "model": {"encoder": encoder},
        "algorithm": algorithm,
        "runners": INLINE,
        "run_dir": "run",
    }
    layers = []
    for steps in (32, 64):
        asyncrl.run(config := asyncrl.Config(**settings, stop={"env_steps": steps}))
        layers.append(asyncrl.load_policy("run", config=config).network.encoder.module)
    assert ((layers[1][0].weight == 0.5).all(), (layers[1][1].weight == layers[0][1].weight).all()) == (
        True,
        False,
    )
    widths[0] = 1
    with pytest.raises(asyncrl.ConfigError, match="has changed since"):
        asyncrl.run(config)


@pytest.mark.parametrize(("pipeline", "column"), [("env_to_policy", "observation"), ("to_learner", "reward")])
def test_a_connector_that_gives_the_wrong_shape_is_named(pipeline, column):
    class Widen(asyncrl.Connector):
        def forward(self, columns):
            return {column: columns[column][:, None]}

    with pytest.raises(asyncrl.ConfigError, match=f"{pipeline}: Widen gave"):
        asyncrl.run(small(toys.Constant, connectors={pipeline: Widen}, runners=INLINE))
