import numpy as np
import pytest
import torch
from gymnasium import spaces
from scripts import DDPG, DQN, checkpoint, each, scalars, spy

import dqn_mask
from benchmark.judges.exact import maze_return
from envs.maze import MazeEnv
from mask_tools import InputError
from mask_tools.runs.replay import Ring


def stored(run_dir):
    """The columns of a run's replay buffer."""
    return [torch.cat(pieces) for pieces in zip(*checkpoint(run_dir)["state"]["replay"]["pieces"])]


@pytest.mark.parametrize("epsilon", [0, 1])
def test_each_env_acts_under_its_own_mask(epsilon):
    q_values, mask = torch.tensor([[5, -1], [-1, 5.0]]), torch.tensor([[0, 1], [1, 0]]).bool()
    for _ in range(20):
        assert dqn_mask.epsilon_greedy(q_values, mask, epsilon).tolist() == [[1], [0]]


def test_exploration_is_uniform_over_legal_actions():
    q_values, mask = torch.tensor([[9, 1, 0, 0.0]] * 30_000), torch.tensor([[0, 1, 1, 1]] * 30_000).bool()
    torch.manual_seed(0)
    actions = dqn_mask.epsilon_greedy(q_values, mask, 0.3)
    assert np.bincount(actions.ravel()) / 30_000 == pytest.approx([0, 0.8, 0.1, 0.1], abs=0.01)


def agent_with_outputs(outputs, args):
    agent = dqn_mask.Agent(spaces.Discrete(1), [len(outputs) - args.dueling], 1, args)
    torch.nn.init.zeros_(agent.q_network.layers[-1].weight)
    agent.q_network.layers[-1].bias.data = torch.tensor(outputs).float()
    return agent


@pytest.mark.parametrize(
    ("online_q", "double_q", "mask", "terminated", "expected"),
    [
        ([1, 100], False, [1, 0], False, 0.9),
        ([-5, 7], True, [1, 0], False, 0.9),  # the online network prefers the illegal action too
        ([7, -5], True, [1, 1], False, 0.9),  # the target network's value of the online network's choice
        ([7, -5], False, [1, 1], False, 90),
        ([1, 100], True, [1, 1], True, 0),
        ([1, 100], True, [0, 0], True, 0),
    ],
)
def test_targets_by_hand(online_q, double_q, mask, terminated, expected):
    args = dqn_mask.Args(gamma=0.9, double_q=double_q)
    agent, target = agent_with_outputs(online_q, args), agent_with_outputs([1, 100], args)
    batch = dqn_mask.Batch(*(torch.tensor([x]) for x in (0, 0, [0], 2.0, list(map(bool, mask)), terminated, 0)))
    metrics = dqn_mask.update(agent, target, torch.optim.SGD(agent.parameters(), 0), batch, args)
    assert metrics["losses/td_loss"].item() == pytest.approx((2 + expected - online_q[0]) ** 2)


def test_a_dueling_head_stays_finite_and_keeps_its_ranking_under_a_mask():
    agent, zero = agent_with_outputs([10, 1, 2, 6], dqn_mask.Args(dueling=True)), torch.zeros(1).long()
    assert agent(zero, zero).tolist() == [[8, 9, 13]]
    assert agent.act(zero, torch.tensor([[True, True, False]]), zero).item() == 1


def test_states_whose_embeddings_are_all_negative_can_still_be_told_apart():
    agent = dqn_mask.Agent(spaces.Discrete(2), [3], 1, dqn_mask.Args())
    agent.q_network.input_layer.weight.data.abs_().neg_()
    first, second = agent(torch.arange(2), torch.zeros(2).long())
    assert not first.allclose(second, atol=1e-4)


def test_a_time_limit_is_stored_with_its_final_observation_and_mask(tmp_path, monkeypatch):
    monkeypatch.setattr("toy_envs.Counter.action_masks", lambda self: [self.t < 2, self.t == 2])
    DQN.train(tmp_path, "Counter", {"limit": 2}, num_envs=1, total_timesteps=4)
    obs, next_obs, _, rewards, next_masks, terminated, _ = stored(tmp_path)
    assert (obs.tolist(), next_obs.tolist(), rewards.tolist()) == ([0, 1, 0, 1], [1, 2, 1, 2], [1] * 4)
    assert next_masks.tolist() == [[True, False], [False, True]] * 2 and not terminated.any()


@each([DQN, DDPG])
@pytest.mark.parametrize(("terminate", "value"), [(False, 10), (True, 1 / (1 - 0.9 * 0.8))])
def test_a_time_limit_bootstraps_and_an_ending_does_not(script, terminate, value, tmp_path):
    flags = {"gamma": 0.9, "learning_rate": 0.05, "tau": 1.0, "batch_size": 64, "train_frequency": 4}
    flags["norm_reward"] = False
    flags |= {"target_network_frequency": 8} if script is DQN else {"learning_rate": 0.01, "exploration_noise": 1.0}
    script.train(tmp_path, "Forever", {"terminate": terminate, "box": script is DDPG}, total_timesteps=1600, **flags)
    assert scalars(tmp_path)["losses/q_values" if script is DQN else "losses/qf1_values"][-1] == pytest.approx(
        value, abs=0.4
    )


@each([DQN, DDPG])
@pytest.mark.parametrize("num_envs", [1, 7, 40])
def test_update_counts_do_not_depend_on_the_number_of_envs(script, num_envs, tmp_path, monkeypatch):
    samples, lerps = spy(monkeypatch, script.module.ReplayBuffer, "sample"), spy(monkeypatch, torch.Tensor, "lerp_")
    flags = {"tau": 0.123} | ({"target_network_frequency": 16} if script is DQN else {"policy_frequency": 2})
    steps = script.train(tmp_path, num_envs=num_envs, total_timesteps=200, **flags)["global_step"]
    moves = sum(weight == 0.123 for (_, _, weight), _ in lerps) / (4 if script is DQN else 8)  # tensors of weights
    assert (len(samples), moves) == ((steps - 16) // 8, (steps - 16) // 16)


def test_epsilon_by_hand():
    args = dqn_mask.Args(total_timesteps=1000, learning_starts=100, start_e=0.9, end_e=0.1, exploration_fraction=0.4)
    assert [dqn_mask.epsilon_at(step, args) for step in (99, 100, 300, 900)] == pytest.approx([1, 0.7, 0.3, 0.1])


@pytest.mark.parametrize("flags", [{}, {"double_q": False}, {"dueling": True}, {"mask_target": False}])
def test_only_an_unmasked_target_walks_into_the_mirage(flags, tmp_path):
    DQN.train(tmp_path, "Mirage", total_timesteps=1500, learning_rate=0.02, target_network_frequency=50, **flags)
    policy = dqn_mask.load(tmp_path, DQN.make("Mirage"))
    assert policy(0, [1, 1]) == (0 if flags.get("mask_target", True) else 1)


@pytest.mark.parametrize("learning_rate", [5e-3, 0.0])
def test_it_finds_the_shortest_paths_of_a_small_maze(learning_rate, tmp_path):
    flags = {"env_kwargs": '{"size": 4, "on_illegal": "raise"}', "total_timesteps": 6000, "learning_starts": 500}
    flags |= {"target_network_frequency": 200, "batch_size": 64, "eval_episodes": 0}
    dqn_mask.train(dqn_mask.Args(**flags, learning_rate=learning_rate, run_dir=str(tmp_path)))
    ratio = maze_return(dqn_mask.load(tmp_path, env := MazeEnv(4)), env) / env.optimal_return()
    assert ratio < 1.05 if learning_rate else ratio > 2


@pytest.mark.parametrize(("capacity", "kept"), [(5, [3, 4, 5, 6, 7]), (2, [6, 7]), (9, [3, 4, 5, 6, 7])])
def test_a_restored_buffer_keeps_the_newest_and_goes_on_evicting_the_oldest(capacity, kept):
    old, new = Ring(5), Ring(capacity)
    for start in (0, 4):
        old.add(np.arange(start, start + 4, dtype=np.int8))
    new.load_state_dict(old.state_dict())
    [drawn] = new.take(np.arange(len(kept)))
    assert sorted(set(drawn)) == kept and drawn.dtype == np.int8
    new.add(np.array([8], np.int8))
    assert sorted(set(new.take(np.arange(min(capacity, 6)))[0])) == [*kept, 8][-capacity:]


def test_a_connect_four_transition_takes_196_bytes(tmp_path):
    DQN.train(tmp_path, env_id="classic/connect_four-v3", eval_episodes=0)
    assert sum(column[:1].nbytes for column in stored(tmp_path)) == 2 * 84 + 7 + 8 + 4 + 1 + 8


def test_other_action_spaces_point_to_ppo(tmp_path):
    with pytest.raises(InputError, match=r"DQN needs Discrete .* ppo_mask\.py"):
        DQN.train(tmp_path, env={"nvec": [2, 3]})
