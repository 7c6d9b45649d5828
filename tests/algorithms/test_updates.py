"""Each algorithm's update, on values that are worked out by hand."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from msgspec.structs import replace

import asyncrl
from asyncrl import End
from asyncrl.algorithms.reward_scale import RewardScale
from tests.algorithms.parts import THROTTLE, columns, learner_for, set_layer, train
from tests.episodes.test_codec import make_chunks

LOG_DENSITY_AT_MEAN = -0.5 * math.log(2 * math.pi)


def one_step_episodes(rewards, probabilities):
    """Each observation is 0, so only biases count. The actions are 0, 1, 0, and so on."""
    count = len(rewards)
    chunks = make_chunks([1] * count, [End.TERMINATED] * count, np.zeros((2 * count, 1), "f"), rewards)
    return replace(chunks, log_probs=np.log(np.float32(probabilities)))


def metrics_after(learner, chunks):
    learner.learn(chunks, 0, chunks.steps)
    return learner.metrics


def step(algorithm, block, **instead):
    with torch.no_grad():
        minibatch = algorithm.prepare(block) | instead
    return {name: value.detach() for name, value in algorithm.step(minibatch).items()}


def test_ppo_gains_nothing_beyond_the_clip():
    """Adam's first step moves the logits to (0.5, -0.5), so the ratios are then 1.462 and 0.538."""
    learner = learner_for("ppo", epochs=2, learning_rate=0.5, clip=0.2)
    metrics = metrics_after(learner, one_step_episodes([1, -1], [0.5, 0.5]))
    assert metrics["policy_loss"] == pytest.approx(-(1.2 - 0.8) / 2, abs=1e-4)
    assert metrics["clip_fraction"] == 1
    assert metrics["approx_kl"] == pytest.approx(-(math.log(1.4621) + math.log(0.5379)) / 2, abs=1e-3)


@pytest.mark.parametrize(("probability", "weight"), [(0.5, 1), (0.25, 2), (0.01, 4)])
def test_ppo_weights_a_lagged_step_by_how_much_likelier_it_is_now(probability, weight):
    metrics = metrics_after(learner_for("ppo", epochs=1), one_step_episodes([1, -1], [probability, 0.5]))
    assert metrics["policy_loss"] == pytest.approx(-(weight - 1) / 2, abs=1e-5)


def test_impala_weights_each_error_by_its_capped_ratio():
    """The ratios are 0.8, 2 and 2, so the returns are 0.8, 1 and -1: 0.267 on average, give or take 0.899."""
    learner = learner_for("impala")
    set_layer(learner.policy.network.actor.output, [math.log(0.8), math.log(0.2)])
    metrics = metrics_after(learner, one_step_episodes([1, 1, -1], [1, 0.1, 0.4]))
    gain = (0.5333 * math.log(0.8) + 0.7333 * math.log(0.2) - 1.2667 * math.log(0.8)) / 3 / 0.8994
    assert metrics["policy_loss"] == pytest.approx(-gain, abs=1e-3)
    assert metrics["value_loss"] == pytest.approx((0.8**2 + 1 + 1) / 3 / 0.8994**2, abs=1e-3)
    assert metrics["capped_fraction"] == pytest.approx(2 / 3)


@pytest.mark.parametrize(
    ("name", "settings", "returns"),
    [
        ("ppo", {"gae_lambda": 0.5}, [1 + 0.5 * 0.5 * 4, 4]),
        ("impala", {"trace_lambda": 0.5, "max_trace": 1.5}, [1 + 0.5 * 0.5 * 1.5 * 4, 4]),
    ],
)
def test_value_targets_look_ahead_as_far_as_the_settings_say(name, settings, returns):
    """The values are 0, and each action is twice as likely as it was."""
    algorithm = learner_for(name, gamma=0.5, **settings).algorithm
    chunks = make_chunks([2], [End.TERMINATED], np.zeros((3, 1), "f"), [1, 4])
    chunks = replace(chunks, log_probs=np.log(np.float32([0.25, 0.25])))
    steps, _ = algorithm.prepare(asyncrl.Batch.from_chunks(chunks, algorithm.device))
    assert algorithm.policy.network.critic.values(steps["value_targets"]).tolist() == pytest.approx(returns)


@pytest.mark.parametrize("name", ["ppo", "impala"])
def test_the_value_loss_and_the_entropy_bonus_have_their_weights(name):
    """With no advantage, the gradient is that of 0.3 * (value - 0) ** 2 - 0.1 * entropy."""
    learner = learner_for(name, entropy_coef=0.1, value_coef=0.3, learning_rate=0, max_grad_norm=1e6)
    network = learner.policy.network
    set_layer(network.actor.output, [math.log(0.8), math.log(0.2)])
    set_layer(network.critic.layers.output, [2.0])
    metrics_after(learner, one_step_episodes([0, 0], [0.8, 0.2]))
    slope = 0.1 * 0.8 * 0.2 * math.log(4)
    assert network.actor.output.bias.grad.tolist() == pytest.approx([slope, -slope], abs=1e-6)
    output = network.critic.layers.output.bias
    assert output.grad.item() == pytest.approx(0.3 * 2 * output.item(), rel=1e-4)


@pytest.mark.parametrize("name", ["ppo", "impala"])
def test_a_masked_action_has_no_probability_in_the_loss(name):
    learner = learner_for(name, spaces.Discrete(3), learning_rate=0)
    masks = np.tile([True, True, False], (4, 1))
    metrics = metrics_after(learner, replace(one_step_episodes([1, -1], [0.5, 0.5]), masks=masks))
    assert metrics["entropy"] == pytest.approx(math.log(2))
    assert learner.policy.network.actor.output.bias.grad[2] == 0
    assert metrics.get("approx_kl", 0) == pytest.approx(0, abs=1e-6)


def test_cloning_minimises_the_log_loss_among_the_allowed_actions():
    learner = learner_for("bc", spaces.Discrete(3), recording="unused")
    set_layer(learner.policy.network.actor.output, [0.0, math.log(3), math.log(4)])
    masks = [[True, True, True], [True, True, False]]
    metrics = step(learner.algorithm, columns(observation=[[0.0], [0.0]], action=[2, 1], masks=masks))
    assert metrics["policy_loss"] == pytest.approx(-(math.log(4 / 8) + math.log(3 / 4)) / 2)


def dqn_with(online, target, **settings):
    """Both are Q-values, which a dueling head makes of their mean and of themselves."""
    algorithm = learner_for("dqn", batch_size=2, **settings).algorithm
    for network, q_values in ((algorithm.policy.network, online), (algorithm.target.network, target)):
        set_layer(network.actor.output, [sum(q_values) / 2, *q_values])
    return algorithm


def transitions(**others):
    zeros = [[0.0], [0.0]]
    usual = {"rewards": [1.0, 2.0], "discounts": [0.5, 0.0], "weights": [1.0, 1.0], "action": [0, 1]}
    return columns(observation=zeros, next_observation=zeros, **usual | others)


def test_dqn_takes_the_target_value_of_the_online_networks_choice():
    metrics = step(dqn_with([1.0, 3.0], [10.0, 4.0]), transitions())
    assert metrics["q_loss"] == pytest.approx(((1 - (1 + 0.5 * 4)) ** 2 + (3 - 2) ** 2) / 2)


def test_dqn_bootstraps_only_from_allowed_actions():
    metrics = step(dqn_with([1.0, 3.0], [10.0, 4.0]), transitions(next_masks=[[True, False]] * 2))
    assert metrics["q_loss"] == pytest.approx(((1 - (1 + 0.5 * 10)) ** 2 + (3 - 2) ** 2) / 2)


def test_dqn_weights_each_error_by_its_importance():
    metrics = step(dqn_with([1.0, 3.0], [10.0, 4.0], priority_exponent=0.5), transitions(weights=[0.25, 1.0]))
    assert metrics["q_loss"] == pytest.approx((0.25 * 2**2 + 1**2) / 2)
    assert metrics["errors"].abs().tolist() == pytest.approx([2, 1])


def test_dqns_target_is_copied_at_its_interval_and_not_before():
    algorithm = dqn_with([1.0, 3.0], [10.0, 4.0], target_interval=2, learning_rate=0)
    losses = [step(algorithm, transitions())["q_loss"].item() for _ in range(3)]
    assert losses == pytest.approx([2.5, 2.5, ((1 - (1 + 0.5 * 3)) ** 2 + 1) / 2])


def sac_after_a_step(**settings):
    """The actor's normal is the standard one, and the noise is 0. So each action that it samples is 0."""
    learner = learner_for("sac", THROTTLE, initial_temperature=2, learning_rate=0.01, **settings)
    algorithm = learner.algorithm
    set_layer(learner.policy.network.actor.output, [0.0, 0.0])
    for critics, values in ((algorithm.critics, (1.0, 3.0)), (algorithm.target.network, (10.0, 4.0))):
        for head, value, slope in zip(critics.heads, values, (1.0, -2.0), strict=True):
            set_layer(head.output, [value], [[0.0, slope]])
    learner.learn(replace(one_step_episodes([1], [1]), samples={"action": np.zeros((1, 1), "f")}), 0, 0)
    block = transitions(action=[[0.5], [0.0]], weights=[0.25, 1.0])
    return algorithm, step(algorithm, block, noise=torch.zeros(2, 2, 1))


def test_sacs_critics_aim_at_the_soft_value_of_the_lower_target():
    _, metrics = sac_after_a_step()
    target = 1 + 0.5 * (4 - 2 * LOG_DENSITY_AT_MEAN)
    first, second = (1.5 - target) ** 2 + (2 - target) ** 2, (1 - 2) ** 2 + (3 - 2) ** 2
    assert metrics["q_loss"] == pytest.approx((0.25 * first + second) / 4)


def test_sacs_critics_bootstrap_from_the_action_in_the_next_observation():
    """The actor's mean is the observation, and the target's value is the action."""
    algorithm = learner_for("sac", THROTTLE, initial_temperature=1e-9).algorithm
    set_layer(algorithm.policy.network.actor.output, [0.0, 0.0], [[1.0], [0.0]])
    for head, target in zip(algorithm.critics.heads, algorithm.target.network.heads, strict=True):
        set_layer(head.output, [0.0])
        set_layer(target.output, [0.0], [[0.0, 1.0]])
    block = transitions(action=[[0.0], [0.0]]) | columns(next_observation=[[0.5], [0.5]])
    metrics = step(algorithm, block, noise=torch.zeros(2, 2, 1))
    assert metrics["errors"].tolist() == pytest.approx([-(1 + 0.5 * math.tanh(0.5)), -2])


def test_sacs_actor_climbs_the_lower_critic_and_its_own_entropy():
    algorithm, metrics = sac_after_a_step()
    assert (metrics["q_mean"], metrics["entropy"]) == pytest.approx((1, -LOG_DENSITY_AT_MEAN))
    assert algorithm.policy.network.actor.output.bias.grad.tolist() == pytest.approx([-1, -2])


@pytest.mark.parametrize(("target_entropy", "change"), [(None, -0.01), (3, 0.01)])
def test_sacs_temperature_rises_only_while_the_entropy_is_too_low(target_entropy, change):
    algorithm, _ = sac_after_a_step(target_entropy=target_entropy)
    assert algorithm.log_temperature.item() == pytest.approx(math.log(2) + change, abs=1e-5)


def test_sacs_targets_move_by_tau():
    algorithm, _ = sac_after_a_step(tau=0.25)
    online, target = (
        net.heads[0].output.bias.item() for net in (algorithm.critics, algorithm.target.network)
    )
    assert (online, target) == pytest.approx((1.01, 0.75 * 10 + 0.25 * 1.01), abs=1e-4)


@pytest.mark.parametrize("n_step", [1, 2])
@pytest.mark.parametrize(("name", "atoms"), [("dqn", None), ("sac", 1), ("sac", 21)])
def test_a_reward_three_steps_ahead_is_discounted_twice(name, atoms, n_step):
    sac = {
        "tau": 0.2,
        "initial_temperature": 1e-9,
        "atoms": atoms,
        "learning_rate": 0.1 if atoms != 1 else 0.01,
    }
    own = {"target_interval": 16} if name == "dqn" else sac
    settings = {"gamma": 0.5, "n_step": n_step, "warmup_steps": 0, "batch_size": 16, "learning_rate": 0.01}
    actions = THROTTLE if name == "sac" else spaces.Discrete(1)
    learner = learner_for(
        name, actions, observations=spaces.Discrete(4), updates_per_step=1, **settings | own
    )
    chunks = make_chunks([3] * 9, [End.TERMINATED] * 9, np.tile(np.arange(4), 9), [0, 0, 1] * 9)
    samples = np.linspace(-1, 1, 27, dtype="f")[:, None] if name == "sac" else np.zeros(27, int)
    learner.learn(replace(chunks, samples={"action": samples}, masks=chunks.masks[:, :1]), 0, 400)
    states = {"observation": torch.arange(3)}
    if name == "dqn":
        q_values = learner.policy.network(states)
    else:
        q_values = learner.algorithm.values.means(learner.algorithm.critics(states, torch.zeros(3, 1)))
    assert q_values.mean(1).tolist() == pytest.approx([0.25, 0.5, 1], abs=0.03)


class ReportsRewardsAsErrors(asyncrl.ReplayAlgorithm):
    def step(self, minibatch):
        self.minibatch = minibatch
        return {"errors": minibatch["rewards"]}


def test_errors_become_priorities_and_those_become_weights():
    settings = {"priority_exponent": 1, "warmup_steps": 0, "batch_size": 4000}
    learner = learner_for(ReportsRewardsAsErrors, **settings)
    learner.learn(one_step_episodes([1, -4], [1, 1]), 0, 1)
    learner.learn(make_chunks([0], [End.CRASHED], np.zeros((1, 1), "f")), 1, 1)
    rewards, weights = (learner.algorithm.minibatch[name] for name in ("rewards", "weights"))
    assert (rewards == -4).float().mean() == pytest.approx(0.8, abs=0.03)
    assert weights.tolist() == pytest.approx(torch.where(rewards == -4, 0.25**0.4, 1).tolist(), abs=1e-4)


def test_the_importance_exponent_rises_to_1_over_the_run():
    settings = {"priority_exponent": 1, "warmup_steps": 0, "batch_size": 400}
    learner = learner_for(ReportsRewardsAsErrors, stop={"env_steps": 10}, **settings)
    learner.learn(one_step_episodes([1, -4], [1, 1]), 0, 1)
    learner.learn(make_chunks([0], [End.CRASHED], np.zeros((1, 1), "f")), 5, 1)
    assert learner.algorithm.minibatch["weights"].min() == pytest.approx(0.25**0.7, abs=1e-4)


def test_a_larger_unit_of_reward_shrinks_every_value_and_the_temperature_alike():
    ppo, sac = learner_for("ppo").algorithm, sac_after_a_step()[0]
    dqn, with_atoms = dqn_with([1.0, 3.0], [10.0, 4.0]), learner_for("sac", THROTTLE, atoms=2).algorithm
    critic, inputs = ppo.policy.network.critic, columns(observation=[[1.0]])
    critic.targets(torch.tensor([2.0, 8.0], dtype=torch.float64))

    def values():
        with torch.no_grad():
            q_values = [net(inputs, torch.ones(1, 1)) for net in (sac.critics, sac.target)]
            q_values.append(with_atoms.values.means(with_atoms.critics(inputs, torch.ones(1, 1))))
            q_values += [net(inputs) for net in (dqn.policy.network, dqn.target)]
            others = critic.values(torch.tensor([[0.0], [1.0]])), sac.log_temperature.exp()
            return torch.cat([value.flatten().float() for value in (*q_values, *others)])

    before = values()
    for algorithm in (ppo, sac, with_atoms, dqn):
        algorithm.scale_values(0.25)
    torch.testing.assert_close(values(), 0.25 * before)


def test_a_batch_is_normalised_as_it_was_for_acting_and_to_within_10_deviations():
    class Looking(asyncrl.Algorithm):
        def update(self, batch, env_steps):
            self.seen = batch.inputs["observation"][:, 0].tolist()
            return {}

    learner = learner_for(Looking, model={"normalize_observations": True})
    for observations in ([1, 5, 0], [7, 103, -97]):  # the first two have a mean of 3, and a deviation of 2
        learner.learn(make_chunks([2], [None], np.float32(observations)[:, None]), 0, 2)
    assert learner.algorithm.seen == pytest.approx([2, 10, -10])


def test_schedules_stand_where_the_batch_began():
    """Adam's first step is as long as its rate."""
    learner = learner_for("ppo", epochs=1, learning_rate=[[0, 0.5], [100, 0.1]])
    learner.learn(one_step_episodes([1, -1], [0.5, 0.5]), 50, 2)
    assert learner.policy.network.actor.output.bias.tolist() == pytest.approx([0.3, -0.3], abs=1e-3)


def test_the_entropy_of_a_normal():
    learner = learner_for("ppo", THROTTLE, model={"initial_std": 2}, learning_rate=0)
    train(learner, 4)
    assert learner.metrics["entropy"] == pytest.approx(0.5 * math.log(2 * math.pi * math.e * 4))


def test_a_lone_huge_reward_is_trained_on_as_100_times_the_usual():
    scale = RewardScale(has_unit=False)
    scale.learn(one_step_episodes([2, -2, 2, -1e6], [1] * 4))
    assert scale.apply(np.array([2, -1e6])).tolist() == [2, -200]
    assert scale.apply(np.array([1e6]), summed=3).tolist() == [600]
