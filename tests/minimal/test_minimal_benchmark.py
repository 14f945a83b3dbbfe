"""The benchmark judges the policy that a minimal script saved."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from minimal_toys import TOYS, each, register, run

from benchmark.judges import minimal_policies
from minimal import ddpg_bounded, dqn_mask, ppo_mask


@each(ppo_mask, dqn_mask, ddpg_bounded)
def test_a_loaded_policy_earns_the_scripts_own_evaluation_return(script):
    env_id = register(TOYS[script], length=40)
    result = run(script, env_id, eval_episodes=1)
    env = gym.make(env_id).unwrapped
    policy = minimal_policies.load(script, Path(result["run_dir"]), env)
    obs, _ = env.reset(seed=1 + 4)  # the evaluation's first seed follows those of the four training envs
    total = 0.0
    for _ in range(40):
        allowed = [np.array([bound]) for bound in env.bounds] if script is ddpg_bounded else [env.action_masks()]
        obs, reward, *_ = env.step(policy(obs, *allowed))
        total += reward
    assert total == pytest.approx(result.get("eval_greedy_return_mean", result["eval_return_mean"]))
