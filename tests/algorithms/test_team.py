import itertools
import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from scripts import TEAM, checkpoint, scalars, spy
from team_envs import Overseen
from torch.utils.flop_counter import FlopCounterMode

from envs.crates import OPTIMAL_RETURN, ROUNDS, CratesEnv
from extras import ppo_team_mask
from extras.ppo_team_mask import ActorBatch, Agent, Args, CriticBatch, update
from mask_tools import InputError
from mask_tools.reading.teams import TeamObservations

LEARN = {"num_envs": 8, "num_steps": 32, "update_epochs": 4, "hidden_sizes": (32,), "learning_rate": 0.01}
LEARN |= {"total_timesteps": 2000, "eval_episodes": 24}


def agent_for(shape, nvec, **flags):
    return Agent(TeamObservations(spaces.Box(0, 1, shape), "auto").space, nvec, Args(**flags))


def without_a_state(units):
    return torch.nn.functional.pad(units.flatten(1), (0, 1))


def test_the_loss_by_hand():
    agent = agent_for((2, 1), [3], update_epochs=1, num_minibatches=1, unit_ids=False)
    for weight in agent.parameters():
        torch.nn.init.zeros_(weight)
    with torch.no_grad():
        agent.actor[-1].bias[0] = math.log(3)  # the chances become 3/4, 1/5 and 1/2: ratios of 1.5, 0.6 and 1
    masks = torch.tensor([[1, 1, 0], [1, 1, 1], [0, 1, 1]]).bool()
    logprobs = torch.tensor([1 / 2, 1 / 3, 1 / 2]).log()
    batch = ActorBatch(torch.ones(3, 1), masks, torch.tensor([[0], [2], [1]]), logprobs, torch.tensor([3.0, 3.0, 2.0]))
    team = CriticBatch(torch.ones(2, 3), torch.zeros(2), torch.tensor([3.0, 2.0]))

    metrics = update(agent, torch.optim.SGD(agent.parameters(), lr=0), batch, team, 1.0, agent.args)
    assert metrics["losses/policy_loss"].item() == pytest.approx(-(3 * 1.2 + 3 * 0.6 + 2 * 1) / 3)
    assert metrics["losses/value_loss"].item() == pytest.approx(0.5 * (3**2 + 2**2) / 2)
    entropies = [-sum(p * math.log(p) for p in chances) for chances in ([0.75, 0.25], [0.6, 0.2, 0.2], [0.5, 0.5])]
    assert metrics["losses/entropy"].item() == pytest.approx(np.mean(entropies))


def test_each_unit_that_decides_is_a_sample_with_the_advantage_of_its_teams_step(tmp_path, monkeypatch):
    calls = spy(monkeypatch, ppo_team_mask, "update")
    flags = {"gamma": 1, "gae_lambda": 1, "norm_reward": False, "num_envs": 1, "num_steps": 3, "total_timesteps": 3}
    TEAM.train(tmp_path, "team_envs:Shifts", **flags)
    [((_, _, (_, masks, _, logprobs, advantages), (_, values, returns), _, _), _)] = calls
    assert masks.int().tolist() == [[1, 1, 0], [1, 1, 1], [0, 1, 1]]
    assert logprobs.exp().tolist() == pytest.approx([1 / 2, 1 / 3, 1 / 2], abs=0.02)
    assert returns.tolist() == pytest.approx([7, 6, 4], abs=1e-5)
    assert advantages.tolist() == pytest.approx((returns - values)[[0, 0, 2]].tolist(), abs=1e-5)


def test_a_rollout_in_which_nobody_decides_goes_on_until_somebody_does(tmp_path):
    TEAM.train(tmp_path, "team_envs:Shifts", num_envs=1, num_steps=1, total_timesteps=3)
    losses = scalars(tmp_path)["losses/policy_loss"]
    assert len(losses) == 2 and np.isfinite(losses).all()


def test_a_team_that_never_decides_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("mask_tools.stepping.single.MOST_IDLE_STEPS", 100)
    with pytest.raises(InputError, match="no agent has had a legal action"):
        TEAM.train(tmp_path, "team_envs:Shifts", {"masks": [[[0, 0, 0], [0, 0, 0]]]}, num_envs=1)


def test_without_ids_permuting_the_units_permutes_the_actions():
    torch.manual_seed(0)
    agent = agent_for((5, 4), [6, 3], unit_ids=False)
    units = torch.randn(20, 5, 4)
    agent.update_statistics(without_a_state(units * torch.arange(1, 6)[:, None]))
    mask = torch.rand(20, 5, 9) < 0.7
    mask[..., [0, 6]] = True
    mask[:, 2] = False
    order = [3, 0, 4, 2, 1]
    actions = agent.act(without_a_state(units), mask, greedy=True)
    assert len(actions.unique()) > 2
    assert torch.equal(agent.act(without_a_state(units[:, order]), mask[:, order], greedy=True), actions[:, order])


def test_the_work_of_a_step_grows_with_the_units_that_decide_and_not_with_the_cells():
    def operations(size, deciding):
        agent = agent_for((size, size, 3), [4])
        mask = torch.zeros(1, size**2, 4).bool()
        mask[0, :deciding] = True
        with FlopCounterMode(display=False) as counter:
            agent.act(without_a_state(torch.zeros(1, size, size, 3)), mask)
        return counter.get_total_flops()

    assert operations(8, 0) == 0
    assert operations(8, 6) == operations(32, 6) == 3 * operations(8, 2) > 0


def test_the_window_of_a_unit_in_a_corner_by_hand():
    agent = agent_for((2, 3, 1), [2], sight=1)
    board = torch.tensor([[1.0, 2, 3], [4, 5, 6]])
    [view] = agent.actor_input(without_a_state(board[None]), torch.tensor([0]), torch.tensor([5]))
    cells, outside, position = view.split([9, 9, 2])
    assert cells.tolist() == [2, 3, 0, 5, 6, 0, 0, 0, 0]
    assert outside.tolist() == [0, 0, 1, 0, 0, 1, 1, 1, 1]
    assert position.tolist() == pytest.approx([1 / 2, 2 / 3])


@pytest.mark.parametrize("dtype", ["int8", "uint8", "bool"])
def test_a_board_of_bytes_stays_one_and_trains(dtype, tmp_path):
    env = TEAM.make("team_envs:Board", dtype=dtype)
    assert TeamObservations(env.observation_space, "auto").convert(env.reset(seed=0)[0]).dtype == dtype
    assert TEAM.train(tmp_path, "team_envs:Board", {"dtype": dtype})["global_step"] >= 64


def test_the_state_goes_to_the_critic_alone_and_a_loaded_policy_needs_none(tmp_path):
    TEAM.train(tmp_path, "team_envs:Overseen", **LEARN)
    policy = ppo_team_mask.load(tmp_path)
    units = {"observation": np.ones((2, 1), np.float32)}
    assert policy(units, np.array([[0, 1], [1, 0]])).tolist() == [1, 0]

    obs = torch.tensor(np.array([policy.observations.convert(units | {"state": [pay]}) for pay in Overseen.PAYS]))
    low, high = policy.agent.get_value(policy.agent.critic_input(obs)).tolist()
    assert low / high == pytest.approx(Overseen.PAYS[0] / Overseen.PAYS[1], abs=0.05)
    assert torch.equal(*policy.agent.actor_input(obs, torch.tensor([0, 1]), torch.tensor([0, 0])))


def test_units_that_see_the_same_take_different_roles_only_with_their_ids(tmp_path):
    assert TEAM.train(tmp_path / "ids", "team_envs:Doorway", **LEARN)["eval_return_mean"] == 1
    without = TEAM.train(tmp_path / "without", "team_envs:Doorway", unit_ids=False, **LEARN)
    assert without["eval_greedy_return_mean"] == 0 and without["eval_return_mean"] < 0.8  # a coin each gives 0.5


def test_a_rare_large_loss_counts_in_full(tmp_path):
    flags = LEARN | {"total_timesteps": 6000, "num_steps": 125, "log_info": ("expected",)}
    assert TEAM.train(tmp_path, "team_envs:ThinIce", **flags)["eval_expected_mean"] == 0.5


def test_the_first_illegal_action_that_an_env_reports_saves_and_stops_the_run(tmp_path):
    flags = {"env_wrapper": ("mask_tools:Team",), "num_envs": 1}
    with pytest.raises(InputError, match="is inverted"):
        TEAM.train(tmp_path / "stopped", "team_envs:InvertedAndReported", **flags)
    assert checkpoint(tmp_path / "stopped")["illegal_actions_reported"] == 1
    allowed = TEAM.train(tmp_path / "allowed", "team_envs:InvertedAndReported", allow_illegal=True, **flags)
    assert allowed["illegal_actions_reported"] >= 64


@pytest.mark.parametrize("masking", ["on", "naive", "off"])
def test_only_masking_off_sends_illegal_actions_and_only_masking_on_masks_the_loss(masking, tmp_path, monkeypatch):
    calls = spy(monkeypatch, ppo_team_mask, "update")
    TEAM.train(tmp_path, masking=masking)
    assert (sum(scalars(tmp_path)["masks/illegal_actions"]) > 0) == (masking == "off")
    assert all(batch.masks.all() == (masking != "on") for (_, _, batch, *_), _ in calls)


def test_the_optimum_of_crates_is_what_a_search_of_all_deals_finds():
    env = CratesEnv()
    env.reset(seed=0)
    best = []
    for reach in itertools.product([False, True], repeat=12):
        paying = [crate for crate in range(4) if sum(reach[crate::4]) >= 2]
        env.reach = np.reshape(reach, (3, 4))
        best.append(env.step(np.full(3, max(paying, default=0)))[1])
    assert ROUNDS * np.mean(best) == OPTIMAL_RETURN == 24.5


@pytest.mark.parametrize(
    ("env_id", "wrapper"),
    [("Guessing", "mask_tools:Team"), ("Smac", "mask_tools:Team"), ("Shared", 'mask_tools:Team{"reward": "shared"}')],
)
def test_each_interface_learns_and_counts_the_reward_once(env_id, wrapper, tmp_path):
    result = TEAM.train(tmp_path, f"team_envs:{env_id}", env_wrapper=(wrapper,), **LEARN)
    assert 7.8 <= result["eval_return_mean"] <= 8
    assert result.get("eval_win_mean", 1) > 0.9


def test_a_unit_on_a_board_learns_from_its_window_and_its_weights_run_on_a_larger_board(tmp_path):
    flags = LEARN | {"total_timesteps": 4000}
    blind = TEAM.train(tmp_path / "blind", "team_envs:Board", {"size": 8}, sight=0, **flags)
    assert blind["eval_return_mean"] < 5
    assert TEAM.train(tmp_path / "run", "team_envs:Board", {"size": 8}, sight=1, **flags)["eval_return_mean"] > 7.5
    larger = TEAM.train(tmp_path / "run", "team_envs:Board", {"size": 12}, eval_only=True, eval_episodes=20)
    assert larger["eval_return_mean"] > 7.5
