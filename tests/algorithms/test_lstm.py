"""Memory. That the update replays the sampled log-probabilities, across episodes too, is in test_ppo.py."""

import pytest
import torch
from gymnasium import spaces
from scripts import LSTM, PPO_MASK, each, spy

from benchmark.tasks import Cue
from extras import ppo_lstm_mask


def test_no_memory_leaks_into_the_next_episode_or_another_env():
    torch.manual_seed(0)
    net = ppo_lstm_mask.Recurrent(spaces.Box(0, 1, (3,)), 2, ppo_lstm_mask.Args(), 1.0)
    obs, memory, never = torch.randn(7, 2, 3), torch.randn(2, 2, 64), torch.zeros(7, 2).bool()
    wipe = never.clone()
    wipe[2, 0] = True
    together, _ = net(obs, wipe, memory)
    first, _ = net(obs[:3, :1], never[:3, :1], memory[:1])
    second, _ = net(obs[3:, :1], never[3:, :1], torch.zeros(1, 2, 64))
    other, _ = net(obs[:, 1:], never[:, 1:], memory[1:])
    torch.testing.assert_close(together, torch.cat([torch.cat([first, second]), other], 1))


def test_a_time_limit_bootstraps_with_the_memory_that_the_episode_ended_in(tmp_path, monkeypatch):
    updates = spy(monkeypatch, ppo_lstm_mask, "update")
    flags = {"num_envs": 1, "num_steps": 3, "gamma": 0.5, "gae_lambda": 0.0, "learning_rate": 0.0, "norm_reward": False}
    LSTM.train(tmp_path, "Counter", {"limit": 4}, **flags)  # rollouts end at every point of an episode
    agent = updates[0][0][0]
    values, _ = agent.critic(torch.arange(5)[:, None], torch.zeros(5, 1).bool(), torch.zeros(1, 2, 64))
    for (_, _, (obs, *_, value, advantage), *_), _ in updates:
        torch.testing.assert_close(value + advantage, 1 + 0.5 * values.view(-1)[obs + 1])


@each([LSTM, PPO_MASK])
def test_only_memory_carries_a_cue_to_a_later_masked_choice(script, tmp_path):
    flags = {"env_id": "benchmark.tasks:Cue", "env_kwargs": '{"delay": 2}', "total_timesteps": 8000, "num_steps": 16}
    score = script.module.train(script.module.Args(**flags, run_dir=str(tmp_path)))["eval_return_mean"]
    assert score == pytest.approx(1 if script is LSTM else 0.5, abs=0.05 if script is LSTM else 0.15)
    if script is LSTM:
        policy = ppo_lstm_mask.load(tmp_path, Cue())
        for cue in (0, 1, 1, 0):
            policy.reset()
            assert policy.player.memory is None
            for obs in (cue, 2, 2):
                policy(obs, [1, 1, 0, 0])
            assert policy(3, [0, 0, 1, 1]) == 2 + cue
