"""The optimum of Machines-v0, and its refusals."""

import itertools

import numpy as np
import pytest
from scipy import optimize

from envs.machines import PRICES, MachinesEnv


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
