"""What all PPO scripts must get right, and the ablations of ppo_mask.py."""

import numpy as np
import pytest
import torch
import toy_envs
from gymnasium.spaces import Discrete
from scripts import MASKED_PPO, PPO_BOUNDED, PPO_FULL, PPO_MASK, SELFPLAY, each, scalars, spy

import ppo_mask
from benchmark.judges.exact import maze_return
from envs.maze import MazeEnv
from mask_tools import InputError, Step


def test_gae_by_hand():
    # An episode that runs out of time after two steps, then one that terminates after one, then a new one.
    terminated, done = torch.tensor([[0, 0, 1, 0], [0, 1, 1, 0]]).bool()
    steps = Step._make([None] * len(Step._fields))._replace(terminated=terminated, done=done)
    rewards, values, next_values = torch.tensor([[1, 2, 3, 1], [1, 2, 8, 2], [2, 4, 16, 6.0]])
    advantages = ppo_mask.gae(steps, rewards, values, next_values, ppo_mask.Args(gamma=0.5, gae_lambda=0.5))
    assert advantages.tolist() == [(1 + 1 - 1) + 0.25 * 2, 2 + 2 - 2, 3 - 8, 1 + 3 - 2]


def one_update(logits, mask, logprob, advantage, nvec=None, **flags):
    """Of a policy with these logits in each state, where action 0 was taken and the critic said 0 and now says 1."""
    nvec = nvec or [len(logits[0])]
    args = ppo_mask.Args(num_minibatches=1, update_epochs=1, max_grad_norm=99, ent_coef=0.0, **flags)
    agent = ppo_mask.Agent(Discrete(len(logits)), nvec, args)
    agent.actor = torch.nn.Embedding.from_pretrained(torch.as_tensor(logits), freeze=False)
    agent.critic = torch.nn.Embedding.from_pretrained(torch.ones(len(logits), 1))
    states, actions = torch.arange(len(logits)), torch.zeros(len(logits), len(nvec)).long()
    batch = [
        states,
        torch.tensor(mask).bool(),
        actions,
        torch.as_tensor(logprob),
        0.0 * states,
        torch.tensor(advantage),
    ]
    return ppo_mask.update(
        agent, torch.optim.SGD(agent.parameters(), 0), ppo_mask.Batch(*batch), 1, args
    ), agent.actor.weight.grad


def test_clipped_losses_by_hand():
    ratios = torch.tensor([2, 0.5, 2, 0.5])
    metrics, _ = one_update([[0.0]] * 4, [[1]] * 4, -ratios.log(), [1, 1, -1, -1.0], clip_vloss=True)
    assert metrics["losses/policy_loss"].item() == pytest.approx(-(1.2 + 0.5 - 2 - 0.8) / 4)
    assert metrics["losses/value_loss"].item() == pytest.approx(0.5 * (0.8**2 + 2**2) / 2)


def test_the_gradient_of_learn_mask_is_the_unmasked_policy_less_the_masked_one():
    logits = torch.tensor([[0.5, 0.5, 0.2, 0.3, 0.5]]).log()
    _, gradient = one_update(logits, [[1, 0, 1, 1, 0]], [0.0], [0.0], [2, 3], learn_mask=True, learn_mask_coef=1)
    assert gradient[0].tolist() == pytest.approx([-0.5, 0.5, -0.2, -0.3, 0.5])
    _, gradient = one_update([[-1e4, 0.0]], [[1, 0]], [0.0], [0.0], learn_mask=True, learn_mask_coef=1)
    assert gradient.tolist() == [[-1, 1]]  # finite, though the legal action has no chance


def drawn_and_scored(script, monkeypatch, tmp_path, **flags):
    """The log-probabilities that a frozen, sharp policy drew from, and those that its updates then used. Sorted."""
    module = script.module
    layer_init = module.layer_init
    monkeypatch.setattr(module, "layer_init", lambda layer, std=None: layer_init(layer, 4.0))
    draws, scores = (spy(monkeypatch, module.CategoricalMasked, name) for name in ("sample", "log_prob"))
    script.train(tmp_path, env={"nvec": [4, 6]}, learning_rate=0.0, eval_episodes=0, total_timesteps=150, **flags)
    drawn = torch.cat([dist.logits.gather(-1, action[..., None]).ravel() for (dist,), action in draws])
    scored = torch.cat([logprob.ravel() for _, logprob in scores if logprob.requires_grad]).detach()
    return np.sort(drawn), np.sort(scored)


@each(MASKED_PPO)
def test_the_update_scores_each_decision_as_it_was_drawn(script, monkeypatch, tmp_path):
    drawn, scored = drawn_and_scored(script, monkeypatch, tmp_path)
    assert drawn.std() > 0.1
    assert scored == pytest.approx(drawn, abs=1e-4)


def test_naive_masking_scores_another_distribution(monkeypatch, tmp_path):
    drawn, scored = drawn_and_scored(PPO_MASK, monkeypatch, tmp_path, masking="naive")
    assert np.abs(scored - drawn).mean() > 0.5


@each([*MASKED_PPO, PPO_BOUNDED])
@pytest.mark.parametrize(("terminate", "value"), [(False, 10), (True, 2.63)])
def test_a_time_limit_bootstraps_and_an_ending_does_not(script, terminate, value, monkeypatch, tmp_path):
    """With an ending, the five steps are worth 4.10, 3.44, 2.71, 1.9 and 1: 2.63 on average."""
    updates = spy(monkeypatch, script.module, "update")
    flags = {"gamma": 0.9, "gae_lambda": 1.0, "learning_rate": 0.1, "update_epochs": 4, "num_minibatches": 1}
    flags["norm_reward"] = False
    env = {"terminate": terminate, "box": script is PPO_BOUNDED}
    script.train(tmp_path, "Forever", env, total_timesteps=1200, num_steps=12, num_envs=2, **flags, **script.flat_mask)
    batch = updates[-1][0][2]
    values = batch[-3 if script is SELFPLAY else -2]
    assert values.mean().item() == pytest.approx(value, abs=0.3)


def test_the_ablations_send_illegal_actions_only_when_asked_and_count_them(tmp_path):
    def forbidden(name, **flags):
        toy_envs.Tolerant.forbidden = 0
        return PPO_MASK.train(tmp_path / name, "Tolerant", **flags), toy_envs.Tolerant.forbidden

    assert forbidden("naive", masking="naive", eval_sample=True)[1] == 0
    _, count = forbidden("off", masking="off")  # whose evaluation is masked
    assert sum(scalars(tmp_path / "off")["masks/illegal_actions"]) == count > 10
    result, count = forbidden("removed", eval_unmasked=True)
    assert count > 0 and result["eval_unmasked_return_mean"] != result["eval_return_mean"]


@pytest.mark.parametrize("masking", ["on", "off"])
def test_it_learns_sb3_contribs_env_quickly_only_with_the_mask(masking, tmp_path):
    env = {"env_id": "sb3_contrib.common.envs:InvalidActionEnvDiscrete"}
    env["env_kwargs"] = '{"dim": 60, "n_invalid_actions": 57}'
    flags = {"total_timesteps": 6000, "num_steps": 16, "gamma": 0.5, "eval_episodes": 0}
    ppo_mask.train(ppo_mask.Args(**env, **flags, masking=masking, run_dir=str(tmp_path)))
    final = scalars(tmp_path)["charts/episodic_return"][-1]
    assert final > 70 if masking == "on" else final < 30  # masked random play gets 33


@pytest.mark.parametrize("learning_rate", [3e-3, 0.0])
def test_it_finds_the_shortest_paths_of_a_small_maze(learning_rate, tmp_path):
    flags = {"env_kwargs": '{"size": 4, "on_illegal": "raise"}', "total_timesteps": 12_000, "num_steps": 32}
    ppo_mask.train(ppo_mask.Args(**flags, learning_rate=learning_rate, run_dir=str(tmp_path), eval_episodes=0))
    ratio = maze_return(ppo_mask.load(tmp_path, env := MazeEnv(4)), env) / env.optimal_return()
    assert ratio < 1.05 if learning_rate else ratio > 2


@each([PPO_MASK, PPO_FULL])
def test_or_gymnasiums_knapsack_runs_as_it_is(script, tmp_path):
    pytest.importorskip("or_gymnasium")
    assert (
        script.train_flat(tmp_path, env_id="or_gymnasium:Knapsack-v0", end_on_empty_mask=True)["eval_return_mean"] > 0
    )


def test_the_evaluation_averages_the_numeric_info_keys(tmp_path):
    with pytest.warns(UserWarning, match="absent"):
        result = PPO_MASK.train(tmp_path, "Tolerant", log_info=("left", "absent"), eval_unmasked=True)
    assert result["eval_left_mean"] == result["eval_unmasked_left_mean"] == 0 and "eval_absent_mean" not in result


@pytest.mark.parametrize("learn_mask", [True, False])
def test_only_with_learn_mask_does_the_unmasked_policy_avoid_walls(learn_mask, tmp_path):
    flags = {"env_id": "envs:MazeLocal-v0", "total_timesteps": 6000, "num_steps": 16, "eval_episodes": 16}
    args = ppo_mask.Args(**flags, learn_mask=learn_mask, learn_mask_coef=0.5, eval_unmasked=True, run_dir=str(tmp_path))
    rate = ppo_mask.train(args)["eval_unmasked_illegal_rate"]
    assert rate < 0.05 if learn_mask else rate > 0.3


@pytest.mark.parametrize("masking", ["naive", "off"])
def test_learn_mask_is_refused_where_the_loss_has_no_masks(masking, tmp_path):
    with pytest.raises(InputError, match="--learn-mask needs"):
        PPO_MASK.train(tmp_path, learn_mask=True, masking=masking)


def test_the_illegal_rate_is_the_share_of_unmasked_actions_that_the_mask_forbids(tmp_path):
    result = PPO_MASK.train(
        tmp_path, "Tolerant", {"nvec": [3, 4]}, learning_rate=0.0, eval_episodes=150, eval_unmasked=True
    )
    assert result["eval_unmasked_illegal_rate"] == pytest.approx(1 - 1 / 3 * 2 / 4, abs=0.05)


@each([*MASKED_PPO, PPO_BOUNDED])
@pytest.mark.parametrize("terminate", [False, True])
def test_nothing_is_learned_from_an_episodes_last_state(script, terminate, monkeypatch, tmp_path):
    updates = spy(monkeypatch, script.module, "update")
    env = {"limit": 2, "terminate": terminate, "box": script is PPO_BOUNDED}
    result = script.train(tmp_path, "Counter", env, **script.flat_mask)
    obs = torch.cat([args[2][0].ravel() for args, _ in updates])
    assert len(obs) == result["global_step"] and set(obs.tolist()) == {0, 1}
