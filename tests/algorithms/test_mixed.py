"""extras/ppo_bounded.py on actions of discrete and Box parts. The envs raise on an illegal action."""

import math

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, Text, Tuple
from mixed_envs import Dials, Pumps
from scipy import stats
from scripts import DDPG, PPO_BOUNDED, fingerprint, scalars

from envs.restock import RestockEnv
from extras.ppo_bounded import Agent, Args, load
from mask_tools import InputError
from mask_tools.reading.forms import Mixed
from mask_tools.reading.parts import Parts

PARTS = [Discrete(3), Box(0, 3, (1,)), Box(0, 3, (1,))]


def train(run_dir, name="Pumps", env=None, **flags):
    return PPO_BOUNDED.train(run_dir, f"mixed_envs:{name}", env, **flags)


def opinionated():
    """An agent whose parts are far from uniform, and depend strongly on the earlier ones."""
    torch.manual_seed(0)
    agent = Agent(Discrete(1), PARTS, Args())
    for actor in agent.actor:
        torch.nn.init.normal_(actor.mlp[-1].weight, std=0.3)
    return agent


def triangle(prefix):
    """Machine 0 or 2, then two amounts that add up to at most the machine's number plus 1."""
    if prefix.shape[1] == 0:
        high = torch.tensor([1.0, 0, 1], dtype=torch.float64).expand(len(prefix), 3)
    else:
        high = 1 + 2 * prefix[:, 2:3] - prefix[:, 3:].sum(1, keepdim=True)
    return torch.stack([0 * high, high], 1)


def test_the_first_distribution_by_hand():
    """Uniform over two machines, times Beta(2, 2), whose density is 6u(1 - u), for each of two amounts."""
    torch.manual_seed(0)
    bounds, units = torch.tensor([[[0.0] * 5, [1, 0, 1, 3, 1.5]]]), torch.tensor([[0, 0, 1, 0.5, 0.25]])
    logprob, entropy = Agent(Discrete(1), PARTS, Args()).log_prob_and_entropy(torch.zeros(1).long(), bounds, units)
    assert logprob.exp().item() == pytest.approx(0.5 * 1.5 * 1.125, abs=0.02)
    assert entropy.item() == pytest.approx(math.log(2) + 2 * stats.beta(2, 2).entropy(), abs=0.01)


@torch.no_grad()
def test_the_joint_density_integrates_to_one_and_is_the_one_that_is_sampled():
    agent = opinionated()
    nodes, weights = map(torch.tensor, np.polynomial.legendre.leggauss(60))
    grid, area = torch.cartesian_prod(nodes, nodes) / 2 + 0.5, torch.outer(weights, weights).flatten() / 4
    total, mean = 0, 0
    for machine in (0, 2):
        units = action = torch.eye(3).double()[machine].expand(len(grid), 3)
        bounds = [triangle(action[:, :0])]
        for unit in grid.split(1, -1):
            bounds.append(triangle(action))
            units, action = torch.cat([units, unit], -1), torch.cat([action, unit * bounds[-1][:, 1]], -1)
        logprob, _ = agent.log_prob_and_entropy(torch.zeros(len(grid)).long(), torch.cat(bounds, -1), units.float())
        total, mean = total + logprob.exp().double() @ area, mean + (logprob.exp() * area) @ action
    assert total.item() == pytest.approx(1, abs=1e-3)
    assert agent.act(torch.zeros(8000).long(), triangle).mean(0).tolist() == pytest.approx(mean.tolist(), abs=0.03)


def test_forced_parts_add_nothing_to_the_loss():
    agent = opinionated()
    bounds, units = torch.tensor([[[0, 0, 0, 2, 1], [0, 1, 0, 2, 3.0]]]), torch.tensor([[0, 1, 0, 0.3, 0.3]])
    sum(agent.log_prob_and_entropy(torch.zeros(1).long(), bounds, units)).backward()
    assert [any(weight.grad.any() for weight in actor.parameters()) for actor in agent.actor] == [False, False, True]


@pytest.mark.parametrize("blind", [False, True])
def test_an_amount_that_depends_on_the_choice_is_learned_but_only_by_seeing_the_choice(blind, tmp_path, monkeypatch):
    if blind:
        seeing = Agent.distribution
        monkeypatch.setattr(Agent, "distribution", lambda agent, k, x, prefix, b: seeing(agent, k, x, 0 * prefix, b))
    flags = {"num_envs": 16, "update_epochs": 4, "learning_rate": 0.02, "hidden_sizes": (16,), "gamma": 0.0}
    score = train(tmp_path, env={"working": 1}, total_timesteps=2000, eval_episodes=32, **flags)["eval_return_mean"]
    assert score < 2 if blind else score > 2.8


def test_a_tuple_a_dict_and_workers_give_one_run_that_loads_and_resumes(tmp_path):
    train(tmp_path / "tuple")
    train(tmp_path / "dict", env={"as_dict": True}, async_envs=True)
    assert fingerprint(tmp_path / "tuple") == fingerprint(tmp_path / "dict")
    assert scalars(tmp_path / "dict")["masks/legal_share"][0] == pytest.approx(0.4)
    assert train(tmp_path / "dict", env={"as_dict": True}, resume=True, total_timesteps=96)["global_step"] == 96
    policy, env = load(tmp_path / "dict"), Pumps(as_dict=True)
    for seed in range(10):
        env.step(policy(env.reset(seed=seed)[0], env.conditional_action_mask, deterministic=seed < 5))
    with pytest.raises(InputError, match=r"give it env\.conditional_action_mask"):
        policy(env.reset()[0], [1] * 5)


@pytest.mark.parametrize(
    "mask", [[0, 1, 0, 0, 1, 1, 0], [None, [0, 1, 0, 0, 1], None, [1, 0]], [[0, 1], [0, 0, 1], [1, 0]]]
)
def test_a_flat_mask_covers_the_discrete_parts_and_bounds_the_boxes(mask, tmp_path):
    train(tmp_path, "Dials", {"mask": mask, "high": 2.1})
    env = Dials(high=2.1)
    env.step(load(tmp_path)([0], mask, *env.action_bounds()))


@pytest.mark.parametrize(
    ("name", "env", "message"),
    [
        ("Pumps", {"fault": "crossed"}, r"for part 1, after the prefix \(-?\d,\): .* low <= high"),
        ("Pumps", {"fault": "mask", "as_dict": True}, r"expected bounds .* in the order \['pump', 'amount'\]"),
        ("Dials", {}, "no action bounds .* --bounds-source none.*conditional_action_mask"),
        ("Dials", {"high": 3, "mask": None}, "no action mask"),
        ("Dials", {"high": 3, "mask": [1, 1]}, "expected a mask of 7"),
        ("Dials", {"high": 3, "mask": [1, 1, 0, 0, 0, 1, 1]}, "the mask is empty"),
    ],
)
def test_bad_masks_and_bounds_are_named(name, env, message, tmp_path):
    with pytest.raises(InputError, match=message):
        train(tmp_path, name, env)


def test_a_wrong_space_or_script_is_named(tmp_path):
    with pytest.raises(InputError, match="part 1 of the action is Text"):
        Parts(Tuple([Box(0, 1), Text(3)]))
    with pytest.raises(InputError, match="has 201 parts"):
        Mixed(Discrete(1), Tuple([Box(0, 1)] * 201), "none and none", Args())
    with pytest.raises(InputError, match=r"use extras/ppo_bounded\.py"):
        DDPG.train(tmp_path, "mixed_envs:Pumps")


def test_restock_by_hand():
    """The wholesaler's fee leaves 450 of 600. Ten at 8 leave 370, for 23.125 at 16."""
    env = RestockEnv()
    env.reset(seed=0)
    env.suppliers[:] = True
    ten = np.float32([10])
    assert env.conditional_action_mask((1, ten)) == (0, 23.125)
    with pytest.raises(ValueError, match="cannot order"):
        env.step((1, ten, np.float32([23.2]), 0 * ten))
    obs, profit, *_ = env.step((1, ten, 0 * ten, 0 * ten))
    assert (profit, obs.tolist()) == (160 - 230, [0, 0, 0, 530, 1])  # a demand of about 30 takes all ten
