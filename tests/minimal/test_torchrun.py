"""Two real ranks, started by torchrun on the loopback interface, against minimal/ppo_mask.py in one process."""

import os
import subprocess
import sys

import pytest
import rank_worker
import torch
from minimal_toys import ROOT, run, weights
from torch.testing import assert_close

from minimal import ppo_mask, ppo_mask_torchrun

TWO_RANKS = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    two_ranks = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    words = [sys.executable, *two_ranks.split(), rank_worker.__file__]
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "PYTHONPATH": str(ROOT),
    }
    with subprocess.Popen(words, cwd=folder, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            _, errors = process.communicate(timeout=180)
        finally:
            process.terminate()  # on which torchrun stops its ranks, as it could not if it were killed
    assert process.returncode == 0, errors
    return folder


@pytest.fixture
def ranks(folder):
    return [torch.load(folder / f"records-{rank}.pt") for rank in range(2)]


def test_ranks_with_one_and_four_envs_update_as_one_process_with_five_does(ranks):
    expected = rank_worker.record_without_chance(ppo_mask, num_envs=5, **rank_worker.JOINED)
    assert len(expected["gradients"]) == 12
    for records in ranks:
        assert_close(records["joined"]["gradients"], expected["gradients"], atol=1e-5, rtol=0)
        assert_close(records["joined"]["weights"], expected["weights"], atol=1e-5, rtol=0)
    alone = rank_worker.record_without_chance(ppo_mask, num_envs=4, seed=2, **rank_worker.JOINED)
    assert torch.equal(alone["obs"], ranks[1]["joined"]["obs"])
    assert not torch.allclose(alone["gradients"][0], expected["gradients"][0], atol=1e-2)


@pytest.mark.parametrize("training", ["joined", "even", "uneven"])
def test_the_weights_stay_equal_across_ranks_that_see_different_data(ranks, training):
    one, other = (records[training] for records in ranks)
    assert torch.equal(one["weights"], other["weights"])
    assert not torch.equal(one["weights"][0], one["weights"][-1])
    assert not torch.equal(one["obs"], other["obs"])


def test_ranks_with_uneven_batches_end_their_epochs_early_together(ranks):
    one, other = (len(records["uneven"]["weights"]) for records in ranks)
    assert 10 * 4 < one == other < 10 * 4 * 4  # rollouts, minibatches, epochs


def test_ranks_with_different_flags_all_say_so(ranks):
    assert ranks[0]["error"] == "the ranks differ in total_timesteps: 64 and 128"
    assert ranks[1]["error"] == "the ranks differ in total_timesteps: 128 and 64"


def test_only_rank_0_writes_and_all_leave_the_group(folder, ranks):
    assert len(list(folder.glob("rank-0/runs/*/model.pt"))) == 3
    assert list(folder.glob("rank-1/*")) == []
    assert not any(records["group is left open"] for records in ranks)


def test_without_torchrun_it_is_ppo_mask():
    expected = run(ppo_mask)
    result = run(ppo_mask_torchrun)
    assert_close(weights(result), weights(expected))
    assert result["eval_return_mean"] == expected["eval_return_mean"]


def test_more_minibatches_than_steps_is_an_error():
    with pytest.raises(ValueError, match="--num-minibatches is more than the steps"):
        run(ppo_mask_torchrun, num_minibatches=33)
