"""The units of rewards and observations do not matter."""

import json
import shutil

import pytest
import torch
from scripts import ALL, DDPG, DQN, PPO_MASK, checkpoint, each, episodes, spy
from unit_envs import learned_return

from mask_tools.stepping import single, turns


def weights(run_dir):
    return [tensor.tolist() for tensor in checkpoint(run_dir)["state"]["agent"].values()]


def read_rewards_by(monkeypatch, function):
    for stepper in (single, turns):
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
    assert learned_return("ppo_mask", units, 1, **quick, norm_obs=False) < 4


@each([DQN, DDPG])
def test_the_replay_buffer_keeps_raw_rewards(script, tmp_path):
    script.train(tmp_path, "Forever", {"box": script is DDPG})
    column = 3 if script is DQN else 5
    assert set(torch.cat([piece[column] for piece in checkpoint(tmp_path)["state"]["replay"]["pieces"]]).tolist()) == {
        1
    }


def test_the_reward_scale_is_resumed(tmp_path):
    PPO_MASK.train(tmp_path / "first")
    shutil.copytree(tmp_path / "first", tmp_path / "resumed")
    PPO_MASK.train(tmp_path / "resumed", resume=True, total_timesteps=80)
    before, after = (checkpoint(tmp_path / name)["state"]["reward_scale"] for name in ("first", "resumed"))
    assert after["blocks"][0, 0] == before["blocks"][0, 0] + 3 * 8


def test_a_tiny_return_is_printed_with_its_digits(tmp_path, capsys):
    env = {"env_id": "unit_envs:Signals", "env_kwargs": json.dumps({"reward_scale": 1e-6})}
    result = PPO_MASK.train(tmp_path, **env)
    printed = capsys.readouterr().out.split("eval_return_mean: ")[1].split()[0]
    assert float(printed) == pytest.approx(result["eval_return_mean"], rel=1e-3, abs=0)
    assert float(printed) > 0


@each([DQN, DDPG])
def test_a_reward_that_suddenly_grows_never_meets_the_old_scale(script, tmp_path, monkeypatch):
    steps = iter(range(10**6))
    read_rewards_by(monkeypatch, lambda raw: 1e-5 if next(steps) < 40 else 1.0)
    scaled = spy(monkeypatch, script.module.RewardScale, "__call__")
    script.train(tmp_path, total_timesteps=100)
    assert max(raw.max() for (_, raw), _ in scaled) == 1
    assert max(rewards.max() for _, rewards in scaled) < 10
