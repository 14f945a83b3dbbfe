"""With default flags, each script finds the best play of tiny envs that mislead a common shortcut."""

import json

import numpy as np
import pytest
import torch
from known_envs import Hands, Lamp
from scripts import DDPG, DQN, EVERY_SCRIPT, LSTM, PPO_BOUNDED, PPO_FULL, PPO_MASK, SELFPLAY, each

from mask_tools import InputError, ObsNorm, RewardScale


def train(script, run_dir, name, steps, env=None, **flags):
    env = (env or {}) | ({"box": True} if script in (DDPG, PPO_BOUNDED) else {})
    flags |= {"env_id": f"known_envs:{name}", "env_kwargs": json.dumps(env), "total_timesteps": steps}
    return script.module.train(script.module.Args(**flags, run_dir=str(run_dir)))


def risk_taken(script, run_dir, sign, **flags):
    steps = 4000 if script is DDPG else 10_000
    return train(script, run_dir, "Insurance", steps, {"sign": sign}, log_info=("risk",), **flags)["eval_risk_mean"]


@each([PPO_MASK, PPO_FULL, LSTM, SELFPLAY, PPO_BOUNDED, DQN, DDPG])
def test_a_rare_loss_counts_in_full(script, tmp_path):
    assert risk_taken(script, tmp_path, sign=1) < 0.1


@each([PPO_MASK, DQN])
def test_a_rare_gain_counts_in_full(script, tmp_path):
    assert risk_taken(script, tmp_path, sign=-1) == 1


def test_clipped_rewards_would_take_the_risk(tmp_path, monkeypatch):
    monkeypatch.setattr(RewardScale, "__call__", lambda self, rewards: rewards.clamp(-10, 10))
    assert risk_taken(PPO_MASK, tmp_path, sign=1) == 1


@each(EVERY_SCRIPT)
def test_all_scripts_discount_alike_and_none_standardises_advantages(script):
    assert script.module.Args.gamma == 0.99 and not getattr(script.module.Args, "norm_adv", False)


@pytest.mark.parametrize(("flags", "expected"), [({}, 2), ({"gamma": 0.95}, 1)])
def test_dqn_waits_for_the_larger_reward(flags, expected, tmp_path):
    quick = {"target_network_frequency": 200, "batch_size": 64, "hidden_sizes": (32, 32), "eval_episodes": 1}
    assert train(DQN, tmp_path, "Orchard", 16_000, **quick, **flags)["eval_return_mean"] == expected


def test_ddpg_waits_for_the_larger_reward(tmp_path):
    assert train(DDPG, tmp_path, "Orchard", 10_000, batch_size=64, eval_episodes=1)["eval_return_mean"] > 1.9


@pytest.mark.parametrize(
    ("script", "flags", "glitch", "steps"),
    [
        (PPO_MASK, {}, {"reward": -1e7}, 32_000),
        (PPO_MASK, {}, {"obs": -9999}, 6000),
        (DQN, {"batch_size": 64, "hidden_sizes": (32,)}, {"reward": -1e7}, 28_000),
        (DQN, {"batch_size": 64, "hidden_sizes": (32,)}, {"obs": -9999}, 6000),
    ],
)
def test_one_glitch_is_outlived(script, flags, glitch, steps, tmp_path):
    Lamp.steps = 0
    assert train(script, tmp_path, "Lamp", steps, glitch, **flags)["eval_return_mean"] == 4


def test_a_range_that_took_in_the_glitch_would_hide_the_lamp(tmp_path, monkeypatch):
    monkeypatch.setattr(ObsNorm, "_widened_range", lambda *_, can_stray: (np.full(2, -9999.0), np.ones(2)))
    Lamp.steps = 0
    assert train(PPO_MASK, tmp_path, "Lamp", 6000, {"obs": -9999})["eval_return_mean"] < 3.5


def test_rare_large_inputs_stay_apart(tmp_path):
    train(PPO_MASK, tmp_path, "Freight", 14_000, eval_episodes=0)
    van, lorry = PPO_MASK.module.load(tmp_path).agent.normalise(torch.tensor([[300.0], [600.0]]))
    assert lorry / van == pytest.approx(2, abs=0.05)


def test_a_loaded_policy_mixes_where_a_fixed_one_would_be_beaten(tmp_path):
    train(SELFPLAY, tmp_path, "Hands", 10_000, {"rules": "match"})
    policy = SELFPLAY.module.load(tmp_path)
    torch.manual_seed(0)
    assert 0.2 < np.mean([policy(np.eye(2)[0], [1, 1]) for _ in range(200)]) < 0.8
    assert len({policy(np.eye(2)[0], [1, 1], deterministic=True) for _ in range(20)}) == 1


@each([SELFPLAY, DQN])
def test_a_team_is_scored_together_and_not_beside_random_teammates(script, tmp_path):
    steps = 30_000 if script is SELFPLAY else 6000
    assert train(script, tmp_path, "Hands", steps, {"rules": "agree"})["eval_return_mean"] == 1


@each([SELFPLAY, DQN])
def test_seats_with_different_goals_are_told_apart(script, tmp_path):
    """Scoring every time earns 3/4 against random play. Without knowing the seat, 1/4 is the most."""
    result = train(script, tmp_path, "Hands", 60_000 if script is SELFPLAY else 10_000, {"rules": "roles", "sides": 4})
    assert result["eval_return_mean"] == pytest.approx(0.75, abs=0.1) and result["eval_loss_rate"] == 0
    lamp, mask = np.eye(4)[2], [1] * 4
    policy = script.module.load(tmp_path)
    assert [policy(lamp, mask, seat=seat) for seat in (0, 1)] == [2, 3]
    with pytest.raises(InputError, match="seats have different goals"):
        policy(lamp, mask)

    game = Hands("roles", 4)
    policy = script.module.load(tmp_path, game)  # which then reads the mover off the game
    game.reset(seed=0)
    for agent in game.possible_agents:
        game.step(policy(game.observe(agent), mask))
    assert game.shown == game.lamp and game.rewards["first"] == 0
