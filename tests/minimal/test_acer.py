"""ACER's targets, correction and trust region against values worked by hand, and what its loop stores and learns."""

import math
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from minimal_toys import ByMethod, register, run, same_weights, updates, weights
from torch import nn, tensor
from torch.testing import assert_close

from benchmark.judges import exact, minimal_policies
from envs.maze import MazeEnv
from minimal import acer_mask
from minimal.acer_mask import Agent, Args, acer_losses, bias_correction, retrace, trust_region


@pytest.mark.parametrize(
    ("dones", "expected"),
    [
        # 3 + 0.5 * 8 = 7; then 2 + 0.5 * (6 + min(1, 4) * (7 - 5)) = 6; then 1 + 0.5 * (4 + 0.5 * (6 - 2)) = 4
        ([False, False, False], [4.0, 6.0, 7.0]),
        # The second step takes nothing from the third: 2 + 0.5 * 6 = 5; then 1 + 0.5 * (4 + 0.5 * (5 - 2)) = 3.75
        ([False, True, False], [3.75, 5.0, 7.0]),
    ],
)
def test_retrace_by_hand(dones, expected):
    data = SimpleNamespace(rewards=tensor([[1.0, 2.0, 3.0]]), dones=tensor([dones]))
    q_taken = tensor([[9.0, 2.0, 5.0]])
    next_values = tensor([[4.0, 6.0, 8.0]])
    assert retrace(data, q_taken, next_values, rho=tensor([[0.1, 0.5, 4.0]]), gamma=0.5).tolist() == [expected]


def test_the_correction_by_hand():
    """rho is 8, 2 / 9 and 0 / 0. With c = 2, the first weighs 0.8 * (8 - 2) / 8 = 0.6 times its advantage."""
    correction = bias_correction(tensor([0.8, 0.2, 0.0]), tensor([0.1, 0.9, 0.0]), tensor([3.0, -12.0, 1e9]), 2.0)
    assert correction.tolist() == [pytest.approx(1.8), 0, 0]


@pytest.mark.parametrize(("delta", "expected"), [(1.0, [-1.0, 1.0, 0.0]), (6.0, [-4.0, 0.0, 0.0])])
def test_the_trust_region_by_hand(delta, expected):
    """g = (-4, 0) and k = (-1.5, -0.5), so k.g = 6 and |k|^2 = 2.5. With delta = 1 the step is g - 2k."""
    direction = trust_region(tensor([-2.0, 0.0, 0.0]), tensor([0.5, 0.5, 0.0]), tensor([0.75, 0.25, 0.0]), delta)
    assert direction.tolist() == pytest.approx(expected)


def table_agent(logits, q_values):
    """An agent that gives these outputs for the observation [1]."""
    agent = Agent(1, len(logits))
    agent.actor = nn.Linear(1, len(logits), bias=False)
    agent.critic = nn.Linear(1, len(logits), bias=False)
    agent.actor.weight.data = tensor(logits).unsqueeze(1)
    agent.critic.weight.data = tensor(q_values).unsqueeze(1)
    return agent


def one_step(action, reward, mu, next_mask):
    fields = {"observations": [1.0], "masks": [True, True, False], "mu": mu, "actions": action, "rewards": reward}
    fields |= {"dones": True, "next_observations": [1.0], "next_masks": next_mask}
    return SimpleNamespace(**{name: tensor([[value]]) for name, value in fields.items()})


@pytest.mark.parametrize("truncation", [0.5, 2.0, 100.0])
def test_the_corrected_gradient_is_unbiased_for_any_truncation(truncation):
    """With pi = (0.8, 0.2) and the true Q = (1, 6), V = 2 and the logits' gradient is pi * (Q - V) = (-0.8, 0.8)."""
    agent = table_agent([math.log(4), 0.0, 9.0], [1.0, 6.0, 1e9])
    mu = [0.1, 0.9, 0.0]
    for action, reward in enumerate([1.0, 6.0]):
        data = one_step(action, reward, mu, [False] * 3)
        pg_loss, _, _ = acer_losses(agent, agent, data, Args(truncation=truncation, trust_delta=math.inf))
        (mu[action] * pg_loss).backward()
    assert (-agent.actor.weight.grad).flatten().tolist() == [pytest.approx(-0.8), pytest.approx(0.8), 0]


@pytest.mark.parametrize(("next_mask", "target"), [([False, True, True], 1 + 0.5 * 8), ([False] * 3, 1)])
def test_the_next_value_is_the_mean_of_q_under_the_next_mask(next_mask, target):
    agent = table_agent([5.0, 0.0, 0.0], [0.0, 6.0, 10.0])
    _, v_loss, _ = acer_losses(agent, agent, one_step(0, 1.0, [0.5, 0.5, 0.0], next_mask), Args(gamma=0.5))
    assert v_loss.item() == pytest.approx(0.5 * target**2)


def test_the_loss_keeps_to_the_region_round_the_masked_average_policy():
    """The case worked by hand above: the direction (-1, 1) gives the logits a gradient of (-0.5, 0.5)."""
    agent = table_agent([0.0, 0.0, 0.0], [0.0, 0.0, 0.0])
    average_agent = table_agent([math.log(3), 0.0, 50.0], [0.0, 0.0, 0.0])
    pg_loss, _, _ = acer_losses(agent, average_agent, one_step(0, -2.0, [0.5, 0.5, 0.0], [False] * 3), Args())
    pg_loss.backward()
    assert (-agent.actor.weight.grad).flatten().tolist() == [pytest.approx(-0.5), pytest.approx(0.5), 0]


def test_a_legal_action_whose_probability_underflows_gives_finite_gradients():
    agent = table_agent([-200.0, 0.0, 0.0], [1.0, 2.0, 3.0])
    average_agent = table_agent([0.0, 0.0, 0.0], [0.0, 0.0, 0.0])
    for action in (0, 1):
        sum(acer_losses(agent, average_agent, one_step(action, -9.0, [0.5, 0.5, 0.0], [True] * 3), Args())).backward()
    assert agent.actor.weight.grad.isfinite().all()


@pytest.mark.parametrize("value", [1e9, math.inf])
def test_an_illegal_actions_q_value_and_logit_change_nothing(value, monkeypatch):
    class Visible(ByMethod):
        observation_space = gym.spaces.Box(0, 1, (4,))

        def observe(self):
            return self.mask().astype(np.float32)

    def poisoned(legal):
        def build(*sizes):
            agent = Agent(*sizes)
            for network in (agent.actor, agent.critic):
                network.register_forward_hook(lambda _, x, output: output.masked_fill(x[0] == legal, value))
            return agent

        return build

    env_id = register(Visible, terminates=False)
    expected = weights(run(acer_mask, env_id, truncation=0.5, trust_delta=0.01))
    monkeypatch.setattr(acer_mask, "Agent", poisoned(legal=0))
    assert same_weights(expected, weights(run(acer_mask, env_id, truncation=0.5, trust_delta=0.01)))
    if value == 1e9:
        monkeypatch.setattr(acer_mask, "Agent", poisoned(legal=1))
        assert not same_weights(expected, weights(run(acer_mask, env_id, truncation=0.5, trust_delta=0.01)))


def test_mu_is_the_masked_distribution_that_was_sampled_and_is_kept_for_replay():
    seen = updates(acer_mask, only=["agent", "data"], learning_rate=0.1, total_timesteps=96, replay_ratio=2)
    first = seen[0].data
    assert_close(first.mu, first.masks / 2, atol=0.02, rtol=0)
    assert not first.mu[~first.masks].any()
    fresh = [update.data for update in seen[::3]]
    for update in seen[::3]:
        assert_close(update.data.mu, update.agent.get_distribution(update.data.observations, update.data.masks).probs)
    stored = [row.tolist() for data in fresh for row in data.mu]
    replayed = [row.tolist() for update in seen[-2:] for row in update.data.mu]
    assert all(row in stored for row in replayed)
    assert any(row not in stored[-4:] for row in replayed)


def test_the_average_policy_follows_at_the_rate_tau():
    first, second = updates(acer_mask, only=["agent", "average_agent"], tau=0.25, total_timesteps=32)
    expected = 0.75 * first.agent.actor[-1].weight + 0.25 * second.agent.actor[-1].weight
    assert_close(second.average_agent.actor[-1].weight, expected)


@pytest.mark.parametrize("terminates", [True, False])
def test_the_last_step_of_an_episode_leads_to_its_own_final_state(terminates):
    class Counting(ByMethod):
        def draw(self):
            super().draw()
            self.parts = [np.arange(4) == self.steps]

    env_id = register(Counting, space=gym.spaces.Discrete(4, start=-7), length=2, terminates=terminates)
    data = updates(acer_mask, env_id, only=["data"])[-1].data
    assert data.observations[0, :, 0].tolist() == [0, 1] * 4
    assert data.dones[0].tolist() == [False, True] * 4
    assert data.next_masks[0].tolist() == [[0, 1, 0, 0], [0, 0, not terminates, 0]] * 4
    assert terminates or data.next_observations[0, :, 0].tolist() == [1, 2] * 4


def test_it_learns_the_shortest_ways_through_a_maze_and_not_with_a_learning_rate_of_zero():
    env_id = register(MazeEnv, size=4, on_illegal="raise")
    env = gym.make(env_id)

    def exact_return(name, **flags):
        result = run(acer_mask, env_id, exp_name=name, num_envs=16, replay_ratio=4, **flags)
        return exact.maze_return(minimal_policies.load(acer_mask, Path(result["run_dir"]), env), env)

    assert exact_return("learner", total_timesteps=5000, learning_rate=0.01) == env.unwrapped.optimal_return()
    assert exact_return("control", learning_rate=0.0) < 2 * env.unwrapped.optimal_return()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"env_id": "CartPole-v1"}, "no action mask"),
        ({"env_id": "Pendulum-v1"}, "must be Discrete"),
        ({"buffer_size": 31}, "--buffer-size must hold a rollout"),
        ({"truncation": math.inf}, "--truncation must be positive and finite"),
    ],
)
def test_bad_input_is_an_error(flags, message):
    with pytest.raises(ValueError, match=message):
        run(acer_mask, **flags)
    assert not list(Path().glob("runs/*/model.pt"))
