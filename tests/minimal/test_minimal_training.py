"""What the minimal scripts' loops store, learn and refuse. The toy envs raise on any forbidden action."""

import math
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from gymnasium.wrappers import TransformReward
from minimal_toys import (
    TOYS,
    ByInfo,
    ByMethod,
    ByPrefix,
    Interval,
    Unmasked,
    each,
    register,
    run,
    same_weights,
    updates,
    weights,
)

from minimal import acer_mask, ddpg_bounded, dqn_mask, ppo_full_mask, ppo_mask, ppo_mask_torchrun

PPO = (ppo_mask, ppo_full_mask)
MASKED = (ppo_mask, ppo_full_mask, dqn_mask)
FLAT = (ppo_mask, dqn_mask)
LONGER = {
    ppo_mask: {"total_timesteps": 512, "num_minibatches": 1, "update_epochs": 4},
    ppo_full_mask: {"total_timesteps": 512, "num_minibatches": 1, "update_epochs": 4},
    dqn_mask: {"total_timesteps": 800, "target_network_frequency": 8},
    ddpg_bounded: {"total_timesteps": 1200, "learning_starts": 400, "tau": 1.0},
}


@each()
def test_it_learns_to_follow_a_cue_and_not_with_a_learning_rate_of_zero(script):
    class Cue(TOYS[script]):
        observation_space = Discrete(8)  # four signs for each cue, so that no first weights are right by luck

        def draw(self):
            super().draw()
            self.parts = [np.array([True, True, False, False]), np.array([True, False, True])]
            self.bounds = (-1.0, 2.0)

        def observe(self):
            return 4 * self.cue + int(self.np_random.integers(4))

        def mask(self):
            return np.concatenate(self.parts[: len(self.nvec)])

    env_id = register(Cue, length=1)
    assert run(script, env_id, learning_rate=0.01, eval_episodes=30, **LONGER[script])["eval_return_mean"] > 0.75
    assert run(script, env_id, learning_rate=0.0, eval_episodes=30)["eval_return_mean"] < 0.75


@each()
@pytest.mark.parametrize(("terminates", "low", "high"), [(False, 9, 11), (True, 2, 4.5)], ids=["limit", "ending"])
def test_a_reward_of_one_for_ever_is_worth_ten_under_a_time_limit(script, terminates, low, high):
    class Constant(TOYS[script]):
        def play(self, action):
            return 1.0

        def observe(self):
            return np.ones(2, np.float32)

    env_id = register(Constant, length=5, terminates=terminates)
    values = {dqn_mask: "old_val", ddpg_bounded: "qf1_values"}.get(script, "newvalue")
    last = updates(script, env_id, only=[values], gamma=0.9, learning_rate=0.02, norm_reward=False, **LONGER[script])[
        -1
    ]
    assert low < getattr(last, values).mean() < high


@each(*PPO)
def test_the_update_scores_each_action_under_the_distribution_that_it_was_drawn_from(script, monkeypatch):
    drawn = []

    def sample(dist):
        action = torch.distributions.Categorical.sample(dist)
        drawn.append(dist.probs[range(4), action].log())
        return action

    monkeypatch.setattr(script.CategoricalMasked, "sample", sample)
    env_id = register(TOYS[script], space=MultiDiscrete([4, 6]))
    [first] = updates(script, env_id, total_timesteps=32, num_minibatches=1, eval_episodes=0)
    expected = torch.stack(drawn).view(8, 2, 4).sum(1).flatten()  # (num_steps, components, num_envs)
    torch.testing.assert_close(first.b_logprobs, expected)
    torch.testing.assert_close(first.newlogprob, expected[first.mb_inds])
    assert expected.exp().tolist() == pytest.approx([1 / 6] * 32, abs=0.02)  # unmasked, it would be 1 / 24


@each(*PPO)
@pytest.mark.parametrize("terminates", [True, False])
def test_ppo_learns_only_from_decisions_and_each_return_stops_with_its_episode(script, terminates):
    class Counting(TOYS[script]):
        def play(self, action):
            return self.steps + 1.0

        def observe(self):
            return np.array([self.steps, 0], np.float32)

    env_id = register(Counting, length=2, terminates=terminates)
    first = updates(script, env_id, num_envs=1, total_timesteps=8, gamma=0.5, gae_lambda=1.0)[0]
    assert first.b_obs[:, 0].tolist() == [0, 1] * 4
    rest = 0 if terminates else first.agent.get_value(torch.tensor([2.0, 0.0])).item()
    rms = math.sqrt((1**2 + 2**2) / 2)  # it scales the rewards, and not the value of the rest
    expected = [(1 + 0.5 * 2) / rms + 0.25 * rest, 2 / rms + 0.5 * rest]
    assert first.b_returns.tolist() == pytest.approx(expected * 4, abs=1e-5)


def test_dqn_stores_the_final_observation_and_mask_at_a_time_limit():
    class Counting(ByMethod):
        def draw(self):
            super().draw()
            self.parts = [np.arange(4) == self.steps]

    data = updates(dqn_mask, register(Counting, length=2, terminates=False), batch_size=64)[-1].data
    steps = data.observations[:, 0].long()
    assert set(steps.tolist()) == {0, 1}
    assert torch.equal(data.next_observations[:, 0].long(), steps + 1)
    assert torch.equal(data.next_masks, torch.eye(4, dtype=torch.bool)[steps + 1])
    assert not data.terminations.any()


def test_ddpg_stores_the_final_observation_and_bounds_at_a_time_limit():
    class Growing(Interval):
        def draw(self):
            super().draw()
            self.bounds = (0.0, float(self.steps))

    data = updates(ddpg_bounded, register(Growing, length=2, terminates=False), batch_size=64)[-1].data
    steps = data.observations[:, 0]
    assert set(steps.tolist()) == {0, 1}
    assert torch.equal(data.next_observations[:, 0], steps + 1)
    torch.testing.assert_close(data.next_observations[:, -1], (steps + 1).log1p())
    assert not data.terminations.any()


@pytest.mark.parametrize(
    ("choices", "shape"),
    [
        ([(0.0, 0.0), (0.0, 1e-9), (0.0, 0.1), (0.0, 1e6)], (1,)),
        ([(2.0, 5.0), (-5.0, -2.0)], (2, 2)),
        ([([0.0, -3.0], [0.1, -3.0]), ([7.0, 0.7], [9.0, 1.0])], (2,)),
    ],
    ids=["wealth", "away from zero", "by dimension"],
)
def test_ddpg_stays_inside_the_bounds_even_when_its_actor_saturates(choices, shape):
    result = run(ddpg_bounded, register(Interval, choices=choices, shape=shape), learning_rate=1.0, eval_episodes=10)
    assert all(weight.isfinite().all() for weight in weights(result).values())


def test_a_unit_action_is_rescaled_between_the_bounds():
    class Checking(Interval):
        def play(self, action):
            return float(action.tolist() == [3.5, -3.0])

    env = ddpg_bounded.UnitActions(Checking(choices=[([2.0, -4.0], [5.0, 0.0])], shape=(2,)))
    env.reset()
    _, reward, *_ = env.step(np.array([0.5, 0.25]))
    assert reward == 1


@each(*FLAT)
def test_every_source_and_form_of_a_mask_gives_the_same_run(script):
    expected = weights(run(script))
    forms = [lambda mask: mask.astype(np.int8), lambda mask: mask.astype(np.float32), np.ndarray.tolist]
    for toy in (ByMethod, ByInfo):
        for form in forms:
            assert same_weights(expected, weights(run(script, register(toy, form=form))))
    assert not same_weights(expected, weights(run(script, seed=2)))


@pytest.mark.parametrize(("script", "toy"), [(ppo_mask, ByMethod), (ppo_mask, ByInfo), (ppo_full_mask, ByPrefix)])
def test_ragged_masks_give_the_same_run_as_flat_ones(script, toy):
    space = MultiDiscrete([3, 2])
    flat = weights(run(script, register(toy, space=space)))
    ragged = weights(run(script, register(toy, space=space, form=lambda mask: (mask[:3], mask[3:]))))
    assert same_weights(flat, ragged)


@each(*FLAT)
def test_the_outermost_action_masks_wins(script):
    class Corrected(gym.Wrapper):
        def action_masks(self):
            return ~self.env.action_masks()

    gym.register("MinimalCorrected-v0", lambda: Corrected(ByMethod(form=np.logical_not)))
    run(script, "MinimalCorrected-v0")
    del gym.registry["MinimalCorrected-v0"]


@pytest.mark.parametrize(
    ("script", "space"),
    [
        (ppo_mask, Discrete(4, start=-7)),
        (dqn_mask, Discrete(4, start=-7)),
        (ppo_mask, MultiDiscrete([4])),
        (ppo_full_mask, MultiDiscrete([4])),
        (ppo_mask, MultiDiscrete([3, 2], start=[0, -1])),
        (ppo_mask, MultiDiscrete([[3, 2], [2, 4]])),
    ],
)
def test_actions_arrive_in_the_spaces_own_shape_and_numbering(script, space):
    run(script, register(TOYS[script], space=space))


def test_conditional_masks_give_only_the_legal_pairs_with_probabilities_that_sum_to_one():
    played = set()

    class Unlike(ByPrefix):
        def conditional_action_mask(self, prefix):
            return [1, 1] if len(prefix) == 0 else [prefix[0] == 6, prefix[0] == 5]

        def play(self, action):
            played.add(tuple(action.tolist()))
            return 0.0

    agent = updates(ppo_full_mask, register(Unlike, space=MultiDiscrete([2, 2], start=[5, -1])))[-1].agent
    assert played == {(5, 0), (6, -1)}
    masks = torch.tensor([[1, 1, 0, 1], [1, 1, 1, 0]])
    logprob, _, _ = agent.score(torch.ones(2, 2), masks, torch.tensor([[0, 1], [1, 0]]))
    assert logprob.exp().sum().item() == pytest.approx(1)


def test_a_parameter_that_does_not_apply_is_forced_to_its_first_value():
    class Unused(ByPrefix):
        def mask(self):
            return [1, 1, 1, 1, 0, 0, 0]

        def play(self, action):
            assert action[1] == 0
            return 0.0

    run(ppo_full_mask, register(Unused))


@each(*FLAT)
@pytest.mark.parametrize("last", [{}, {"action_mask": np.zeros(4, bool)}], ids=["missing", "empty"])
def test_an_ending_needs_no_mask(script, last):
    class Ending(ByInfo):
        def info(self):
            return last.copy() if self.over else super().info()

    expected = weights(run(script))
    assert same_weights(expected, weights(run(script, register(Ending))))


def stuck_at_a_time_limit(script):
    class Stuck(TOYS[script]):
        def mask(self):
            return super().mask() & (not self.over)

    return register(Stuck, terminates=False)


@each(*PPO, ppo_mask_torchrun)
def test_ppo_needs_no_mask_at_a_time_limit(script):
    expected = weights(run(script, register(TOYS[script], terminates=False)))
    assert same_weights(expected, weights(run(script, stuck_at_a_time_limit(script))))


@each(dqn_mask, acer_mask)
def test_an_empty_mask_at_a_time_limit_is_refused_where_it_would_count_as_an_ending(script):
    with pytest.raises(ValueError, match="the mask is empty at a time limit"):
        run(script, stuck_at_a_time_limit(script))


def test_dqn_takes_an_ending_without_a_mask_beside_a_time_limit_with_one():
    class Either(ByInfo):
        def draw(self):
            super().draw()
            self.terminates = bool(self.cue)

        def info(self):
            return {"action_mask": None} if self.over and self.terminates else super().info()

    run(dqn_mask, register(Either))


@each()
def test_nothing_is_asked_of_an_env_that_has_ended(script):
    class Closed(TOYS[script]):
        def mask(self):
            assert not self.over
            return super().mask()

        def action_bounds(self):
            assert not self.over
            return super().action_bounds()

    run(script, register(Closed))


@pytest.mark.parametrize(("script", "toy"), [*TOYS.items(), (ppo_mask, ByInfo), (dqn_mask, ByInfo)])
def test_an_env_that_reuses_its_buffers_gives_the_same_run(script, toy):
    class Reusing(toy):
        def reused(self, name, values):
            buffer = vars(self).setdefault(name, values)
            buffer[:] = values
            return buffer

        def observe(self):
            return self.reused("obs_buffer", super().observe())

        def mask(self):
            return self.reused("mask_buffer", super().mask())

        def action_bounds(self):
            return self.reused("bounds_buffer", np.array(self.bounds)[:, None])

    expected = weights(run(script, register(toy, terminates=False)))
    assert same_weights(expected, weights(run(script, register(Reusing, terminates=False))))


@each()
def test_a_dict_observation_gives_the_same_run_as_its_parts_side_by_side(script):
    class Split(TOYS[script]):
        observation_space = Dict(a=Box(0, 100, (1, 1), np.int32), b=Box(0, 1, (1,), bool))

        def observe(self):
            return {"a": np.array([[self.steps]], np.int32), "b": np.array([self.cue], bool)}

    expected = weights(run(script, register(TOYS[script], terminates=False)))
    assert same_weights(expected, weights(run(script, register(Split, terminates=False))))


@pytest.mark.parametrize(
    ("script", "env_id", "message"),
    [
        (ppo_mask, "CartPole-v1", r'action_masks\(\) or info\["action_mask"\]'),
        (dqn_mask, "CartPole-v1", r'action_masks\(\) or info\["action_mask"\]'),
        (ppo_full_mask, register(Unmasked, space=MultiDiscrete([2, 2])), r"conditional_action_mask\(prefix\)"),
        (ddpg_bounded, "Pendulum-v1", r"action_bounds\(\)"),
        (ppo_mask, "Pendulum-v1", "must be Discrete or MultiDiscrete"),
        (dqn_mask, "Pendulum-v1", "must be Discrete"),
        (ppo_full_mask, "Taxi-v4", "must be MultiDiscrete"),
        (ddpg_bounded, "Taxi-v4", "must be a Box"),
        (ddpg_bounded, register(Interval, dtype=int), "must be a Box of floats"),
    ],
)
def test_an_env_without_a_mask_or_with_other_actions_is_an_error(script, env_id, message):
    with pytest.raises(ValueError, match=message):
        run(script, env_id)


@each(*MASKED)
@pytest.mark.parametrize(
    ("form", "message"),
    [
        pytest.param(lambda mask: mask[:-1], "mask .*must be", id="too short"),
        pytest.param(lambda mask: np.where(mask, 0, -np.inf), "mask .*must be", id="0 and -inf"),
        pytest.param(lambda mask: list(range(len(mask))), "mask .*must be", id="action numbers"),
        pytest.param(np.zeros_like, "the mask is empty", id="empty"),
    ],
)
def test_a_wrong_mask_is_an_error(script, form, message):
    with pytest.raises(ValueError, match=message):
        run(script, register(TOYS[script], form=form))


@pytest.mark.parametrize("bounds", [(1.0, 0.0), (0.0, math.inf), (math.nan, 1.0)])
def test_wrong_bounds_are_an_error(bounds):
    with pytest.raises(ValueError, match="the bounds must be finite with low <= high"):
        run(ddpg_bounded, register(Interval, choices=[bounds]))


@each()
@pytest.mark.parametrize("broken", ["observation", "reward"])
def test_nan_is_an_error_and_never_a_forbidden_action(script, broken):
    class Broken(TOYS[script]):
        def observe(self):
            return super().observe() * (math.nan if broken == "observation" else 1)

        def play(self, action):
            return super().play(action) * (math.nan if broken == "reward" else 1)

    with pytest.raises(ValueError, match=r"not finite|nan"):
        run(script, register(Broken))


@each(*PPO)
def test_target_kl_ends_the_epochs_early(script):
    flags = {"total_timesteps": 32, "update_epochs": 3}
    assert len(updates(script, **flags)) == 6
    assert len(updates(script, target_kl=1e-12, **flags)) == 2


@each(*TOYS)
def test_the_evaluation_return_stays_raw_when_an_edit_scales_the_rewards(script, monkeypatch):
    class Constant(TOYS[script]):
        def play(self, action):
            return 100.0

    make_env = script.make_env
    monkeypatch.setattr(script, "make_env", lambda *a, **k: TransformReward(make_env(*a, **k), lambda r: r / 100))
    assert run(script, register(Constant), total_timesteps=0)["eval_return_mean"] == 300


def test_ppo_gives_the_same_run_when_an_edit_moves_the_envs_into_processes(monkeypatch):
    flags = {"num_envs": 2, "total_timesteps": 16, "eval_episodes": 0}
    expected = weights(run(ppo_mask, **flags))
    monkeypatch.setattr(gym.vector, "SyncVectorEnv", partial(gym.vector.AsyncVectorEnv, context="fork"))
    assert same_weights(expected, weights(run(ppo_mask, **flags)))
