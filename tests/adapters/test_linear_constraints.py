"""LinearConstraints gives exact intervals: checked by hand, against linprog, and on the actions that reach the env."""

import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linprog
from scripts import DDPG, PPO_BOUNDED

from benchmark.tasks.linear import Blend, ProjectedBlend
from mask_tools import InputError, LinearConstraints
from mask_tools.adapters import polytope


class Limited(gym.Env):
    observation_space = Box(0, 9, (1,))

    def __init__(self, space, **constraints):
        self.action_space, self.constraints = space, constraints

    def reset(self, *, seed=None, options=None):
        return np.float32([7]), {}

    def action_constraints(self):
        return self.constraints

    def step(self, action):
        assert self.action_space.contains(action)
        self.last = action
        return np.float32([7]), 0.0, True, False, {}


def shares(size=10, kind="eq"):
    return Limited(Box(0, np.inf, (size,)), **{f"A_{kind}": np.ones(size), f"b_{kind}": 1})


def adapted(env):
    env = LinearConstraints(env)
    env.reset()
    return env


def after(env, *amounts):
    return env.conditional_action_mask(tuple(np.array([amount]) for amount in amounts))


def play(env, units):
    action = []
    for unit in units:
        low, high = after(env, *action)
        action.append(min(low + unit * (high - low), high))
    env.step(tuple(np.array([amount]) for amount in action))
    return env.unwrapped.last


@pytest.fixture(params=["closed form", "linprog"])
def solver(request, monkeypatch):
    polytope.solver_for.cache_clear()
    if request.param == "linprog":
        monkeypatch.setattr(polytope, "eliminating_weights", lambda *_: None)
    yield request.param
    polytope.solver_for.cache_clear()


def test_intervals_by_hand(solver):
    """x + y + z = 1 with y <= x and z <= 0.5, so x + y >= 0.5. Each row alone would allow x = 0."""
    rows = {"A_ub": [[-1, 1, 0]], "b_ub": [0], "A_eq": [[1, 1, 1]], "b_eq": [1]}
    env = adapted(Limited(Box(0, np.float32([1, 1, 0.5])), **rows))
    assert after(env) == pytest.approx((0.25, 1), abs=1e-5)
    assert after(env, 0.4) == pytest.approx((0.1, 0.4), abs=1e-5)
    low, high = after(env, 0.4, 0.2)
    assert low == high == pytest.approx(0.4)


def test_a_set_that_only_its_rows_bound(solver):
    diamond = Limited(Box(-np.inf, np.inf, (2,)), A_ub=[[1, 1], [1, -1], [-1, 1], [-1, -1]], b_ub=[1] * 4)
    assert after(adapted(diamond), 0.25) == pytest.approx((-0.75, 0.75), abs=1e-4)


def test_on_random_polytopes_every_action_is_feasible_and_every_interval_is_that_of_linprog(solver):
    @settings(max_examples=100 if solver == "closed form" else 10, derandomize=True, deadline=None)
    @given(st.integers(0, 2**32), st.integers(1, 5), st.integers(0, 3), st.integers(0, 2), st.booleans())
    def check(seed, size, inequalities, equalities, is_single):
        rng, dtype = np.random.default_rng(seed), np.float32 if is_single else np.float64
        units = 2.0 ** rng.integers(-12, 12, size)
        low = rng.choice([0, -1, 0.5], size)
        high = low + rng.choice([0, 1, 1, 3], size)
        a = rng.integers(-2, 3, (inequalities + equalities, size))
        b = a @ rng.uniform(low, high) + rng.uniform(0.01, 1, len(a)) * (np.arange(len(a)) < inequalities)
        rows = {"A_ub": a[:inequalities], "b_ub": b[:inequalities], "A_eq": a[inequalities:], "b_eq": b[inequalities:]}
        scaled = {name: value / units if name[0] == "A" else value for name, value in rows.items()}
        env = adapted(Limited(Box(dtype(low * units), dtype(high * units), dtype=dtype), **scaled))

        action = play(env, [rng.choice([0, 1, rng.random()]) for _ in range(size)])
        assert (dtype(scaled["A_ub"]) @ action <= rows["b_ub"]).all() and (
            scaled["A_ub"] @ action <= rows["b_ub"]
        ).all()
        assert scaled["A_eq"] @ action == pytest.approx(rows["b_eq"], abs=1e-5)

        k = rng.integers(size)
        prefix = np.float64(play(env, [0.5] * size)[:k])
        bounds = [(x - 1e-6, x + 1e-6) for x in prefix / units[:k]] + [*zip(low[k:], high[k:])]
        ends = [sign * linprog(sign * np.eye(size)[k], bounds=bounds, **rows).fun for sign in (1, -1)]
        assert np.divide(after(env, *prefix), units[k]) == pytest.approx(ends, abs=1e-3)

    check()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("low", [0, -0.3])
def test_spending_all_that_is_allowed_never_overspends_in_any_order_of_adding(dtype, low):
    rng = np.random.default_rng(0)
    for funds in [0.0, 1e6, *10 ** rng.uniform(-9, 6, 30)]:
        env = adapted(Limited(Box(low, np.inf, (7,), dtype), A_ub=np.ones(7), b_ub=funds))
        sent = play(env, [*rng.random(6) / 2, 1])
        totals = [float(total) for total in (sent.sum(), sum(sent[::-1]), math.fsum(sent))]
        assert funds * (1 - 1e-5) + 1e-4 * low <= min(totals) <= max(totals) <= funds


@pytest.mark.parametrize(
    "env",
    [
        Limited(Box(0.1, 1, (10,)), A_eq=np.ones(10), b_eq=1),  # float32 rounds 0.1 up
        Limited(Box(0.1, 1, (10,)), A_ub=np.ones(10), b_ub=1),
        Limited(Box(0, 0.1, (10,), np.float64), A_ub=[np.ones(10), -np.ones(10)], b_ub=[1, -1]),
    ],
)
def test_a_set_of_one_point_is_not_lost_to_rounding(env):
    assert play(adapted(env), [1] * 10) == pytest.approx([0.1] * 10, abs=1e-5)


class Shop(Limited):
    """The prices depend on the supplier, of whom the second is closed. A delivery slot follows the amounts."""

    def __init__(self):
        parts = [("supplier", Discrete(3, start=1)), ("amounts", Box(0, 9, (2,))), ("slot", Discrete(2))]
        super().__init__(Dict(parts))

    def action_constraints(self, prefix):
        return {"A_ub": [[prefix[0], 2 * prefix[0]]], "b_ub": [6]}

    def conditional_action_mask(self, prefix):
        if len(prefix) == 2:
            return [prefix[1].sum() < 2, True]
        return ([0, 1], [5, 9]) if prefix else [1, 0, 1]


def test_beside_discrete_parts_the_constraints_and_the_envs_own_limits_all_hold():
    env = adapted(Shop())
    ask, one = env.conditional_action_mask, np.ones(1)
    assert ask(()) == [1, 0, 1]
    assert ask((1,)) == pytest.approx((0, 4), abs=1e-4)  # the second amount is at least 1
    assert ask((3,)) == pytest.approx((0, 0), abs=1e-4)
    assert ask((1, one)) == pytest.approx((1, 2.5), abs=1e-4)
    assert ask((1, one, one)) == [False, True]
    env.step((1, one, 2 * one, 1))
    assert {name: np.ravel(part).tolist() for name, part in env.unwrapped.last.items()} == {
        "supplier": [1],
        "amounts": [1, 2],
        "slot": [1],
    }


def test_a_flat_mask_and_moving_bounds_hold_too():
    inner = Limited(Tuple([Discrete(2), Box(0, 9, (1,)), Box(0, 9, (1,))]), A_eq=[1, 1], b_eq=1)
    inner.action_masks, inner.action_bounds = lambda: [0, 1], lambda: (0, [9, 0.1])
    env = adapted(inner)
    assert env.conditional_action_mask(()).tolist() == [False, True]
    low, high = env.conditional_action_mask((1,))
    assert (low, high) == pytest.approx((0.9, 1))
    env.step((1, np.array([low]), np.array(env.conditional_action_mask((1, np.array([low])))[1:])))
    assert 0.0999 < inner.last[2].item() <= 0.1  # though the nearest float32 is above it


@pytest.mark.parametrize(
    ("constraints", "message"),
    [
        ({"A_ub": [[1, 1], [-1, -2]], "b_ub": [1, -3]}, r"allow no action in the state .*\[7\.\].*'b_ub': \[1, -3\]"),
        ({"A_eq": [[1, 1], [2, 2]], "b_eq": [1, 3]}, "allow no action"),
        ({"A_ub": [[0, 0]], "b_ub": [-1]}, "allow no action"),
        ({"A_ub": [[1, 0]], "b_ub": [1]}, r"leave the amounts \[1\] unbounded in the state .*\[7\.\]"),
        ({"A_ub": [[1, -1], [-1, 1]], "b_ub": [1, 1]}, r"\[0, 1\] unbounded"),
        ({"A_ub": [[1, 1, 1]], "b_ub": [1]}, r"A_ub of shape \(rows, 2\)"),
        ({"A_ub": [[1, 1]]}, r"b_ub of shape \(rows,\)"),
        ({"A_eq": [[1, 1]], "b_eq": [math.nan]}, "finite numbers"),
        ({"A": [[1, 1]], "b": [1]}, "only the keys"),
    ],
)
def test_bad_constraints_are_named(constraints, message, solver):
    with pytest.raises(InputError, match=message):
        after(adapted(Limited(Box(0, np.inf, (2,)), **constraints)))


@pytest.mark.parametrize("script", [DDPG, PPO_BOUNDED], ids=["ddpg", "ppo"])
def test_constraints_are_never_ignored_unasked(script, tmp_path):
    with pytest.raises(InputError, match=r"would be ignored.*mask_tools:LinearConstraints"):
        script.train(tmp_path, "benchmark.tasks.linear:Blend")


@pytest.mark.parametrize(("kind", "share"), [("eq", 1 / 10), ("ub", 1 / 11)])
def test_an_untrained_policy_starts_near_the_centroid(kind, share, tmp_path):
    flags = {"env_wrapper": ("mask_tools:LinearConstraints",), "learning_rate": 0.0, "eval_episodes": 0}
    PPO_BOUNDED.train(tmp_path, "test_linear_constraints:shares", {"kind": kind}, total_timesteps=1, **flags)
    policy, env = PPO_BOUNDED.module.load(tmp_path), adapted(shares(kind=kind))
    assert np.ravel(policy([7], env.conditional_action_mask)) == pytest.approx([share] * 10, rel=0.1)
    torch.manual_seed(0)
    drawn = [policy([7], env.conditional_action_mask, deterministic=False) for _ in range(60)]
    assert np.mean(drawn, 0).ravel() == pytest.approx([share] * 10, rel=0.45)  # halving would give 0.5 to 0.001


def test_the_benchmarks_projection_is_the_nearest_feasible_blend():
    env = ProjectedBlend()
    env.reset(seed=0)
    wanted = np.array([0.0, 0.1, 0.6, 0.5, 0.6])
    nearest = env.project(wanted)
    assert env.violation(nearest) < 1e-6
    furthest_along = linprog(nearest - wanted, bounds=(0, 0.6), **env.limits()).x
    assert (wanted - nearest) @ (furthest_along - nearest) < 1e-6  # which holds only at the projection
    with pytest.raises(ValueError, match="off its specification"):
        Blend.step(env, wanted)
