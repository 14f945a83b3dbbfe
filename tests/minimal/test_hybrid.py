"""Mixed actions: the joint distribution, forced parts, budgets, and the bundled env's optimum."""

import itertools
import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Tuple
from minimal_toys import Mixed, Toy, register, run, updates, weights
from scipy import optimize, stats
from torch.testing import assert_close

from envs.machines import PRICES, MachinesEnv
from mask_tools.adapters.budget import Budget
from minimal import ppo_hybrid
from minimal.ppo_hybrid import Agent


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Spender(Toy):
    """Keeps the last action, and pays nothing."""

    def __init__(self, space=None, funds=1.0, **kwargs):
        super().__init__(**kwargs)
        self.action_space = Box(0, np.inf, (4,)) if space is None else space
        self.funds = funds

    def play(self, action):
        assert self.action_space.contains(action)
        self.last = action
        return 0.0


class Triangle(gym.Env):
    """Machine 0 or 2, then two amounts that add up to at most the machine's number plus 1."""

    action_space = Tuple([Discrete(3), Box(0, 3, ()), Box(0, 3, ())])

    def conditional_action_mask(self, prefix):
        return (0, prefix[0] + 1.0 - sum(prefix[1:])) if prefix else [1, 0, 1]


def opinionated(obs_size, space, even_split=0):
    """An agent whose parts are far from uniform, and depend strongly on the earlier ones."""
    agent = Agent(obs_size, space, even_split)
    for part in agent.parts:
        torch.nn.init.normal_(part.actor[-1].weight, std=0.3)
    return agent


@torch.no_grad()
def test_the_joint_density_integrates_to_one_and_is_the_one_that_is_sampled():
    agent = opinionated(1, Triangle.action_space)
    _, _, drawn = agent.act(torch.ones(4000, 1), [Triangle()] * 4000)
    total = 0.0
    mean = torch.zeros(3, dtype=torch.float64)
    for machine in (0, 2):
        size = machine + 1.0
        nodes, node_weights = map(torch.tensor, np.polynomial.legendre.leggauss(60))
        first_unit, second_unit = torch.cartesian_prod((nodes + 1) / 2, (nodes + 1) / 2).T
        first = size * first_unit
        second = (size - first) * second_unit
        area = torch.outer(node_weights, node_weights).flatten() / 4 * size * (size - first)  # round each point
        assert area.sum().item() == pytest.approx(size**2 / 2)

        limits = torch.tensor([[1, 0, 1, 0, size, 0, size - x] for x in first.tolist()], dtype=torch.float64)
        units = torch.stack([first_unit, second_unit], -1).float()
        action = torch.cat([torch.eye(3)[machine].expand(len(units), 3), units], -1)
        logprob, _, _ = agent.score(torch.ones(len(units), 1), limits, action)
        mass = logprob.exp() / (size * (size - first)) * area
        total += mass.sum().item()
        mean += mass @ torch.stack([torch.full_like(first, machine), first, second], -1)
    assert total == pytest.approx(1, abs=1e-3)
    assert np.mean(drawn, 0).tolist() == pytest.approx(mean.tolist(), abs=0.04)


def test_the_first_distribution_by_hand():
    """Uniform over two machines, times Beta(2, 2), whose density is 6u(1 - u), for each of two amounts."""
    agent = Agent(1, Triangle.action_space)
    limits = torch.tensor([[1, 0, 1, 0, 3, 0, 1.5]])
    logprob, entropy, _ = agent.score(torch.ones(1, 1), limits, torch.tensor([[0, 0, 1, 0.5, 0.25]]))
    assert logprob.exp().item() == pytest.approx(0.5 * 1.5 * 1.125, abs=0.02)
    assert entropy.item() == pytest.approx(math.log(2) + 2 * stats.beta(2, 2).entropy(), abs=0.01)


def test_a_later_part_sees_the_earlier_choices_even_where_its_limits_are_the_same():
    agent = opinionated(1, Tuple([Discrete(2), Box(0, 1, ()), Discrete(2)]))
    limits = torch.tensor([[1.0, 1, 0, 1, 1, 1]] * 2)

    def log_odds(*earlier):
        logprob, _, _ = agent.score(torch.ones(2, 1), limits, torch.tensor([[*earlier, 1, 0], [*earlier, 0, 1]]))
        return (logprob[0] - logprob[1]).item()

    assert abs(log_odds(1, 0, 0.1) - log_odds(0, 1, 0.1)) > 0.01
    assert abs(log_odds(1, 0, 0.1) - log_odds(1, 0, 0.9)) > 0.01


def test_forced_parts_add_nothing_to_the_loss():
    class Forced(gym.Env):
        action_space = Tuple([Discrete(3), Box(0, 9, (2,), np.float64), Box(0, 9, (2,), np.float64)])

        def conditional_action_mask(self, prefix):
            return [[0, 1, 0], (0.1, 0.1), ([1e6, 3], [1e6 + 1e-3, 3])][len(prefix)]

    agent = opinionated(1, Forced.action_space)
    action, limits, [(choice, forced, half_forced)] = agent.act(torch.ones(1, 1), [Forced()])
    assert (choice, forced.tolist(), half_forced[1]) == (1, [0.1, 0.1], 3)
    logprob, entropy, _ = agent.score(torch.ones(1, 1), limits, action)
    (logprob + entropy).backward()
    assert not any(weight.grad.any() for weight in agent.parts[:2].parameters())
    assert (agent.parts[2].actor[-1].bias.grad != 0).tolist() == [True, False, True, False]  # a, a, b, b


def test_the_update_scores_each_action_under_the_distribution_that_it_was_drawn_from(monkeypatch):
    drawn = []
    for kind in (ppo_hybrid.CategoricalMasked, ppo_hybrid.Beta):

        def sample(dist, original=kind.sample):
            value = original(dist)
            drawn.append(dist.log_prob(value).flatten())
            return value

        monkeypatch.setattr(kind, "sample", sample)
    monkeypatch.setattr(ppo_hybrid, "Agent", opinionated)
    [first] = updates(ppo_hybrid, total_timesteps=32, num_minibatches=1, eval_episodes=0)
    expected = torch.stack(drawn).view(8, 2, 4).sum(1).flatten()  # (num_steps, parts, num_envs)
    assert_close(first.b_logprobs, expected)
    assert_close(first.newlogprob, expected[first.mb_inds])


@pytest.mark.parametrize(
    ("choices", "shape"),
    [
        ([(0.0, 0.0), (0.0, 1e-9), (0.0, 0.1), (0.0, 1e6)], (1,)),
        ([(2.0, 5.0), (-5.0, -2.0), (0.7, 0.7000001)], (2, 2)),
        ([([0.0, -3.0], [0.1, -3.0]), ([7.0, 0.7], [9.0, 1.0])], (2,)),
    ],
    ids=["wealth", "away from zero", "by dimension"],
)
def test_it_stays_inside_the_bounds_even_when_the_policy_saturates(choices, shape):
    env_id = register(Mixed, choices=choices, shape=shape, start=-7)
    result = run(ppo_hybrid, env_id, learning_rate=1.0, total_timesteps=256, eval_episodes=10)
    assert all(weight.isfinite().all() for weight in weights(result).values())


def test_without_the_method_action_masks_covers_the_discrete_parts_and_boxes_keep_their_bounds():
    class Flat(Spender):
        def action_masks(self):
            return [0, 1, 0, 0, 1]

        def play(self, action):
            assert (action[0], action[2]) == (1, 7)
            return super().play(action)

    run(ppo_hybrid, register(Flat, space=Tuple([Discrete(2), Box(2, 5, (2,)), Discrete(3, start=5)])))
    with pytest.raises(ValueError, match="the mask must be 4 zeros and ones"):
        run(ppo_hybrid, register(Flat, space=Tuple([Discrete(2), Discrete(2)])))
    Flat.action_bounds = lambda env: (2, 3)
    with pytest.raises(ValueError, match=r"action_bounds\(\) is not read"):
        run(ppo_hybrid, register(Flat, space=Tuple([Discrete(2), Box(2, 5, (2,)), Discrete(3, start=5)])))


@pytest.mark.parametrize(
    ("env_id", "message"),
    [
        (register(Spender, space=Tuple([Discrete(2)])), r"conditional_action_mask\(prefix\) or action_masks\(\)"),
        (register(Spender, space=Dict(machine=Discrete(2))), "must be a Tuple"),
        (register(Spender, space=Tuple([MultiBinary(2)])), "a Discrete or a Box of floats"),
        (register(Spender, space=Tuple([Box(0, 5, (1,), int)])), "a Discrete or a Box of floats"),
        (register(Mixed, choices=[(1.0, 0.0)]), "finite with low <= high"),
        (register(Mixed, choices=[(0.0, math.inf)]), "finite with low <= high"),
        (register(Mixed, choices=[(0.0, [1.0, 2.0])]), r"must be \(low, high\) in its shape"),
        (register(Mixed, choices=[1.0]), r"must be \(low, high\) in its shape"),
    ],
)
def test_bad_input_is_an_error(env_id, message):
    with pytest.raises(ValueError, match=message):
        run(ppo_hybrid, env_id)


def test_it_learns_an_amount_that_depends_on_the_choice_and_not_with_a_learning_rate_of_zero():
    class Targets(Mixed):
        def play(self, action):
            choice, amount = action
            return 1 - abs(amount.item() - (0.9 if choice % 2 else 0.1)) / 0.4

    env_id = register(Targets, choices=[(0.0, 1.0)], length=1)
    flags = {"total_timesteps": 2048, "num_envs": 16, "update_epochs": 4, "eval_episodes": 30}
    assert run(ppo_hybrid, env_id, learning_rate=0.01, **flags)["eval_return_mean"] > 0.7
    assert run(ppo_hybrid, env_id, learning_rate=0.0, eval_episodes=30)["eval_return_mean"] < 0.1


@pytest.mark.parametrize(("even_split", "shares"), [(5, [1 / 5] * 4), (0, [1 / 2, 1 / 4, 1 / 8, 1 / 16])])
def test_the_first_policy_splits_a_budget_evenly_if_asked_to(even_split, shares):
    env = Budget(Spender(), 1.0)
    _, _, drawn = Agent(1, env.action_space, even_split).act(torch.ones(1000, 1), [env] * 1000)
    amounts = np.squeeze(drawn)
    assert amounts.mean(0).tolist() == pytest.approx(shares, abs=0.02)
    if even_split:  # a Dirichlet(2, 2, 2, 2, 2), so the spreads are equal too
        assert amounts.std(0).tolist() == pytest.approx([stats.beta(2, 8).std()] * 4, abs=0.015)


def test_a_budgets_bounds_by_hand():
    """Of 10, the later parts need 1 - 2. The first takes its own limit, 6, which leaves 4 + 2 for the second."""
    env = Budget(Spender(Box(np.float32([0, 1, -2]), np.float32([6, 9, 9]))), 10)
    assert env.conditional_action_mask(()) == (0, 6)
    assert env.conditional_action_mask((np.float32([6]),)) == pytest.approx((1, 6), abs=1e-4)
    assert env.conditional_action_mask((np.float32([6]), np.float32([5]))) == pytest.approx((-2, -1), abs=1e-4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("low", [0, -0.3])
def test_spending_all_that_is_allowed_never_overspends_in_any_order_of_adding(dtype, low):
    rng = np.random.default_rng(0)
    inner = Spender(Box(low, np.inf, (7,), dtype), length=1000)
    env = Budget(inner, "funds")
    env.reset()
    for inner.funds in [0.0, 1e6, *10 ** rng.uniform(-9, 6, 100)]:
        action = ()
        for unit in [*rng.random(6) / 2, 1]:
            least, most = env.conditional_action_mask(action)
            action += (ppo_hybrid.cast_inside(np.array([least + unit * (most - least)]), least, most, dtype),)
        env.step(action)
        totals = [float(total) for total in (inner.last.sum(), sum(inner.last[::-1]), math.fsum(inner.last))]
        assert inner.funds * (1 - 1e-5) + 1e-4 * low <= min(totals) <= max(totals) <= inner.funds


def test_a_budget_may_come_from_a_method_and_refuses_an_overspend():
    class Earning(Spender):
        def income(self):
            return np.array([self.steps + 1.0])

    env = Budget(Earning(), "income")
    env.reset()
    with pytest.raises(ValueError, match=r"more than the budget, 1\.0"):
        env.step(([0.5],) * 4)
    env.step(([0.25],) * 4)
    env.step(([0.5],) * 4)


@pytest.mark.parametrize(
    ("env", "budget", "message"),
    [
        (Spender(Discrete(2)), 1, "a Box of floats in one dimension"),
        (Spender(Box(0, 1, (2, 2))), 1, "a Box of floats in one dimension"),
        (Spender(Box(-np.inf, 1, (2,))), 1, "finite lower bounds"),
        (Spender(Box(1, 2, (2,))), 1, "at least the lower bounds' 2"),
        (Spender(), math.nan, "one finite number"),
        (Spender(funds=[1, 2]), "funds", "one finite number"),
        (Spender(), "fund", "no attribute or method 'fund'"),
        (gym.make("envs:Savings-v0"), 1, r"would ignore action_bounds\(\)"),
    ],
)
def test_a_bad_budget_is_an_error(env, budget, message):
    with pytest.raises(ValueError, match=message):
        Budget(env, budget).conditional_action_mask(())


def test_the_machines_optimum_is_earned_by_the_best_plan_that_a_numerical_solver_finds():
    env = MachinesEnv()
    env.reset(seed=3)
    fuel = env.fuel.copy()
    optimum = env.optimal_return()
    returns = []
    for machines in itertools.product(*(np.flatnonzero(row) for row in PRICES)):
        prices = PRICES[range(6), machines]
        uses = np.eye(3)[list(machines)].T  # (machines, jobs)
        left = {"type": "ineq", "fun": lambda roots, uses=uses: fuel - uses @ roots**2}
        plan = optimize.minimize(lambda roots, prices=prices: -prices @ roots, np.full(6, 0.1), constraints=left)
        env.reset(seed=3)
        returns.append(sum(env.step(job)[1] for job in zip(machines, plan.x**2 * (1 - 1e-4))))
    assert max(returns) == pytest.approx(optimum, rel=1e-4)


def test_the_machines_refuse_a_forbidden_action():
    env = MachinesEnv()
    env.reset(seed=0)
    assert env.conditional_action_mask(()).tolist() == [True, True, False]
    assert env.conditional_action_mask((1,)) == (0, env.fuel[1])
    with pytest.raises(ValueError, match="machine 2 cannot do job 0"):
        env.step((2, [0.0]))
    with pytest.raises(ValueError, match="machine 1 cannot burn"):
        env.step((1, [np.nextafter(env.fuel[1], 9)]))
