"""The units of rewards and observations do not matter."""

import json
import shutil

import gymnasium as gym
import numpy as np
import pytest
import torch
from scripts import ALL, DDPG, DQN, PPO_MASK, checkpoint, each, episodes, spy
from unit_envs import learned_return

from mask_tools.stepping import one_copy, turns
from ppo_mask import Args, Normaliser, RewardScale, Row


def weights(run_dir):
    return [tensor.tolist() for tensor in checkpoint(run_dir)["state"]["agent"].values()]


def read_rewards_by(monkeypatch, function):
    for stepper in (one_copy, turns):
        monkeypatch.setattr(stepper, "as_reward", function)


def rewards_times(script, monkeypatch, factor):
    read_rewards_by(monkeypatch, lambda raw: factor * float(raw))


@each(ALL)
def test_rewards_in_another_unit_give_the_same_weights_and_raw_logs(script, tmp_path, monkeypatch):
    script.train(tmp_path / "plain")
    script.train(tmp_path / "plain, unscaled", norm_reward=False)
    rewards_times(script, monkeypatch, 2.0**20)  # a power of two, so that nothing is rounded differently
    script.train(tmp_path / "large")
    script.train(tmp_path / "large, unscaled", norm_reward=False)
    assert weights(tmp_path / "large") == weights(tmp_path / "plain")
    assert weights(tmp_path / "large, unscaled") != weights(tmp_path / "plain, unscaled")
    plain, large = ([float(row["return"]) for row in episodes(tmp_path / name)] for name in ("plain", "large"))
    assert large == [2.0**20 * value for value in plain]


@pytest.mark.parametrize("units", [{"reward_scale": 1e-6, "scale": 1e-4}, {"reward_scale": 1e6, "offset": 1.7e9}])
def test_odd_units_are_learned_and_are_not_without_the_scaling(units):
    quick = {"total_timesteps": 3000, "num_steps": 16, "eval_episodes": 32}
    assert learned_return("ppo_mask", units, 1, **quick) == pytest.approx(5)
    assert learned_return("ppo_mask", units, 1, **quick, enlarge_obs=False) < 4


def row(reward, done=False):
    return Row(None, None, np.array([reward]), np.array([done]), np.array([done]))


def test_the_scale_is_the_root_mean_square_of_the_discounted_return():
    scale = RewardScale(gamma=0.5, enabled=True)
    scale.update([row(2.0), row(4.0, done=True), row(-5.0)])  # returns 2, 5, and -5 in a new episode
    assert scale(np.array([3.0, -6.0])) == pytest.approx(np.array([3.0, -6.0]) / 18**0.5)


def test_a_rare_reward_is_scaled_to_ten_at_most():
    scale = RewardScale(gamma=0.9, enabled=True)
    scale.update([row(0.0)] * 9999)
    assert scale(np.zeros(1)) == 0
    scale.update([row(3.0)])
    assert scale(3.0) == pytest.approx(10)


@each([DQN, DDPG])
def test_the_replay_buffer_keeps_raw_rewards(script, tmp_path):
    script.train(tmp_path, "Forever", {"box": script is DDPG})
    column = script.module.Transitions._fields.index("rewards")
    assert set(torch.cat([piece[column] for piece in checkpoint(tmp_path)["state"]["replay"]["pieces"]]).tolist()) == {
        1
    }


def test_the_divisor_enlarges_small_inputs_and_leaves_one_hot_and_constant_ones():
    normalise = Normaliser(gym.spaces.Box(-np.inf, np.inf, (4,), np.float64), Args())
    normalise.update(np.array([[0, 0, 7, 10], [0, 0, 7, 30], [0, 0, 7, 10], [1e-4, 1, 7, 30]]))
    assert normalise.std.tolist() == pytest.approx([1e-4, 1, 1, 10])
    assert normalise.mean.dtype == normalise.std.dtype == torch.float32


def test_a_large_offset_is_taken_off_before_the_cast():
    normalise = Normaliser(gym.spaces.Box(-np.inf, np.inf, (1,), np.float64), Args())
    stamps = 1.7e9 + np.array([[0.0], [4.0]])  # float32 has steps of 128 there
    normalise.update(stamps)
    assert normalise(stamps).tolist() == [[-1], [1]]


def test_the_reward_scale_is_resumed(tmp_path):
    PPO_MASK.train(tmp_path / "first")
    shutil.copytree(tmp_path / "first", tmp_path / "resumed")
    PPO_MASK.train(tmp_path / "resumed", resume=True, total_timesteps=80)
    before, after = (checkpoint(tmp_path / name)["state"]["reward_scale"] for name in ("first", "resumed"))
    assert after["rows"] == before["rows"] + 3 * 8


def test_a_tiny_return_is_printed_with_its_digits(tmp_path, capsys):
    env = {"env_id": "unit_envs:Signals", "env_kwargs": json.dumps({"reward_scale": 1e-6})}
    result = PPO_MASK.train(tmp_path, **env)
    printed = capsys.readouterr().out.split("eval_return_mean: ")[1].split()[0]
    assert float(printed) == pytest.approx(result["eval_return_mean"], rel=1e-3, abs=0)
    assert float(printed) > 0


def test_without_clip_outliers_only_an_enlarged_input_is_clipped():
    normalise = Normaliser(gym.spaces.Box(-np.inf, np.inf, (2,), np.float64), Args(clip_outliers=False))
    normalise.update(np.array([[0, -1], [1e-8, 1]]))
    assert normalise(np.array([[1.0, 500.0]])).tolist() == [[10, 500]]


@each([DQN, DDPG])
def test_a_reward_that_suddenly_grows_never_meets_the_old_scale(script, tmp_path, monkeypatch):
    steps = iter(range(10**6))
    read_rewards_by(monkeypatch, lambda raw: 1e-5 if next(steps) < 40 else 1.0)
    scaled = spy(monkeypatch, script.module.RewardScale, "__call__")
    script.train(tmp_path, total_timesteps=100)
    assert max(raw.max() for (_, raw), _ in scaled) == 1
    assert max(rewards.max() for _, rewards in scaled) <= 10.001
