"""The two scalers, on hand-worked values. One glitch spoils neither, while a rare value that recurs counts in full."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from mask_tools import ObsNorm, RewardScale, Step

QUICKLY = settings(max_examples=30, derandomize=True, deadline=None)
FAR = st.sampled_from([-1e12, -9999.0, 1e4, 1e7])
UNITS = st.sampled_from([1e-6, 1.0, 1e3])


def steps(rewards, done=False, valid=True):
    """`rewards` is (num_steps, num_envs)."""
    rewards = torch.tensor(np.array(rewards), dtype=torch.float32)
    done, valid = (torch.tensor(flags).expand_as(rewards) for flags in (done, valid))
    return Step._make([None] * len(Step._fields))._replace(reward=rewards, done=done, valid=valid)


def scale_after(rollouts, gamma=0.9, **keywords):
    scale = RewardScale(gamma, **keywords)
    for rewards in rollouts:
        scale.update(steps(rewards))
    return scale


def test_the_scale_is_the_root_mean_square_of_the_discounted_return():
    scale = RewardScale(gamma=0.5)
    done, valid = [[False], [False], [True], [False]], [[True], [False], [True], [True]]
    scale.update(steps([[2], [0], [4], [-5]], done, valid))  # returns 2, none, 5, and -5 in a new episode
    assert scale(torch.tensor([3.0, -6e9])).tolist() == pytest.approx([3 / 18**0.5, -6e9 / 18**0.5])


def test_the_scale_follows_the_last_20_rollouts():
    rollouts = [np.full((10, 100), 50.0)] * 5 + [np.full((10, 100), 2.0)] * 20
    assert scale_after(rollouts, gamma=0).scale == 2
    assert scale_after(rollouts[:-1], gamma=0).scale == pytest.approx(((50**2 + 19 * 2**2) / 20) ** 0.5)
    assert scale_after(rollouts + [np.zeros((10, 100))] * 30, gamma=0).scale > 0


@QUICKLY
@given(FAR, UNITS, st.sampled_from([0, 3]), st.sampled_from([0, 100_000]))
def test_a_lone_reward_counts_at_first_and_is_then_forgotten(far, unit, rollout, window):
    rollouts = unit * np.random.default_rng(0).integers(2, size=(25, 10, 100))
    spoiled = rollouts.astype(float)
    spoiled[rollout, 5, 0] = far * unit
    both = torch.tensor([unit, far * unit])
    ordinary, glitch = scale_after(spoiled[:10], window=window)(both)
    assert glitch / ordinary == pytest.approx(far)
    expected = scale_after(rollouts, window=window)(both)[0].item()
    assert scale_after(spoiled, window=window)(both).tolist() == pytest.approx([expected, 0], rel=0.03)


def test_a_rare_reward_that_has_come_twice_is_never_forgotten():
    rollouts = np.full((60, 10, 100), -0.01)
    rollouts[[0, 25], 0, 0] = 1000
    jackpot, step = scale_after(rollouts, window=100_000)(torch.tensor([1000, -0.01]))
    assert jackpot / step == pytest.approx(-100_000)


def normaliser_after(batches, **keywords):
    normalise = ObsNorm(spaces.Box(-np.inf, np.inf, np.shape(batches[0])[1:]), **keywords)
    for batch in batches:
        normalise.update(torch.tensor(batch))
    return normalise


def test_the_divisor_enlarges_small_inputs_and_leaves_one_hot_and_constant_ones():
    normalise = normaliser_after([np.array([[0, 0, 7, 10], [0, 0, 7, 30], [0, 0, 7, 10], [1e-4, 1, 7, 30]] * 5)])
    assert normalise.std.tolist() == pytest.approx([1e-4, 1, 1, 10])


def test_a_large_offset_is_taken_off_before_the_cast():
    stamps = 1.7e9 + np.array([[0.0], [4.0]] * 5)  # float32 has steps of 128 there
    assert normaliser_after([stamps])(torch.tensor(stamps[:2])).tolist() == [[-1], [1]]


@QUICKLY
@given(FAR, UNITS, st.sampled_from([1, 16]), st.integers(0, 3), st.sampled_from([slice(1), slice(16)]))
def test_an_input_of_any_sign_at_any_time_in_one_env_or_all_is_outlived(far, unit, num_envs, batch, rows):
    rng = np.random.default_rng(0)
    batches = [unit * rng.integers(2, size=(size, 3)).astype(np.float32) for size in (num_envs, 1000, 1000, 1000)]
    batches[batch][rows] = far * unit
    off, on = normaliser_after(batches)(torch.tensor([[0, 0, 0], [unit] * 3]))
    assert (on - off).min() > 0.45 and on.abs().max() < 2


def test_ordinary_inputs_get_their_plain_mean_and_deviation():
    batches = np.random.default_rng(0).normal([5, -2], [30, 4], (5, 1000, 2))
    normalise = normaliser_after(batches)
    assert normalise.mean.tolist() == pytest.approx(batches[1:].mean((0, 1)), abs=1e-4)  # the first is provisional
    assert normalise.std.tolist() == pytest.approx(batches[1:].std((0, 1)), rel=1e-3)


def test_a_rare_large_input_that_keeps_coming_is_taken_in_and_no_longer_clamped():
    batch = np.zeros((1000, 1))
    batch[500] = 1000
    assert [normaliser_after([batch] * visits).high.item() for visits in (2, 3, 4, 12)] == [1, 2, 4, 1000]
    inputs = torch.tensor([[500.0], [1000.0], [1e9]])
    assert normaliser_after([batch] * 12)(inputs).ravel().tolist() == pytest.approx([5, 10, 10], abs=0.01)


def test_items_share_the_statistics_of_each_feature():
    batch = np.array([[[0, 10.0], [4, 30]]] * 5)  # two items of two features
    assert normaliser_after([batch], items=True)(torch.tensor(batch[0])).tolist() == [[-1, -1], [1, 1]]
    assert not normaliser_after([batch])(torch.tensor(batch[0])).any()
