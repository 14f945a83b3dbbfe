"""The layers that fit a network to an env's spaces give the numbers of the plain torch that they stand for."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from scripts import PPO_FULL, PPO_MASK, checkpoint, each

from mask_tools import ByComponent, InputError, ObsNorm, input_layer

BOARD = spaces.Box(0, 1, (20, 20, 3), np.uint8, seed=0)


def test_components_are_padded_with_zeros():
    assert ByComponent([1, 3, 2])(torch.arange(1, 7)).tolist() == [[1, 0, 0], [2, 3, 4], [5, 6, 0]]
    assert ByComponent([2, 2])(torch.arange(8).view(2, 1, 4)).tolist() == [[[[0, 1], [2, 3]]], [[[4, 5], [6, 7]]]]


def test_sparse_inputs_are_the_dense_ones_in_another_order():
    obs = torch.tensor(np.array([BOARD.sample() for _ in range(40)]))
    obs[:, 10:] = obs[0, 10:]  # the second half of the board never varies
    dense, sparse = ObsNorm(BOARD), ObsNorm(BOARD, sparse=True)
    for normalise in dense, sparse:
        normalise.update(torch.where(torch.arange(20)[:, None, None] < 5, obs[0], obs))  # at first, the second quarter
        normalise.update(obs)
    assert sparse.varied.tolist() == [*range(300, 600), *range(300)]
    whole = dense(obs).flatten(1)
    assert not whole[:, 600:].any()
    layers = []
    for is_sparse in False, True:
        torch.manual_seed(0)
        layers.append(input_layer(BOARD, 8, sparse=is_sparse))
    reordered = torch.cat([whole[:, sparse.varied], whole[:, 600:]], 1)
    torch.testing.assert_close(layers[1](sparse(obs)), layers[0](reordered), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("num_envs", [16, 17])
def test_sparse_statistics_come_from_all_envs(num_envs):
    normalise = ObsNorm(spaces.Box(0, 99, (1,)), sparse=True)
    normalise.update(torch.arange(float(num_envs)).expand(60, -1)[..., None])  # each env shows its own number
    assert normalise.mean.item() == pytest.approx((num_envs - 1) / 2)


@each([PPO_MASK, PPO_FULL])
def test_a_sparse_run_resumes_and_loads_without_the_flag(script, tmp_path):
    trained = script.train(tmp_path, env={"obs": "hwc"}, sparse_obs=True)
    assert script.train(tmp_path, env={"obs": "hwc"}, eval_only=True) == trained
    script.train(tmp_path, env={"obs": "hwc"}, resume=True, total_timesteps=128)
    assert len(checkpoint(tmp_path)["state"]["agent"]["normalise._extra_state"]) > 0
    obs, _ = (env := script.make(obs="hwc")).reset(seed=0)
    assert env.allows(script.module.load(tmp_path, env)(obs, *script.legal(env)))
    with pytest.raises(InputError, match="--sparse-obs needs an array"):
        script.train(tmp_path / "cnn", env={"obs": "hwc"}, sparse_obs=True, cnn="hwc")
