"""The masked categorical. All masked PPO scripts hold the same text of it, so one copy is tested."""

import inspect
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sb3_contrib.common.maskable.distributions import MaskableMultiCategoricalDistribution

from mask_tools import ByComponent, mask_metrics
from ppo_mask import CategoricalMasked

SIZES, SEEDS = st.lists(st.integers(1, 7), min_size=1, max_size=5), st.integers(0, 2**31)


def distribution(logits, mask, nvec):
    return CategoricalMasked(ByComponent(nvec)(logits), ByComponent(nvec)(mask))


def sample(logits, mask, nvec, rng):
    dist = distribution(torch.tensor(logits), torch.tensor(mask), nvec)
    if rng is None:
        return dist.mode.numpy()
    torch.manual_seed(rng.integers(2**31))
    return dist.sample().numpy()


def log_prob_and_entropy(logits, mask, nvec, action):
    dist = distribution(logits, mask, nvec)
    return dist.log_prob(action).sum(-1), dist.entropy().sum(-1)


def random_case(nvec, seed, batch=(6,), scale=3.0):
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, scale, (*batch, sum(nvec))).astype("f")
    ranks = [rng.random((*batch, n)) for n in nvec]
    mask = np.concatenate([(rank > 0.5) | (rank == rank.max(-1, keepdims=True)) for rank in ranks], -1)
    action = sample(logits, mask, nvec, rng)
    return torch.tensor(logits, requires_grad=True), torch.tensor(mask), torch.tensor(action)


@pytest.mark.parametrize("logits", [[-1.0, 0.0, -2.0], [-1e9, 0.0, -2e9], [-3e38, 3e38, -3.1e38]])
def test_a_legal_action_wins_however_low_its_logit(logits):
    logits, mask = np.array([logits] * 200, "f"), np.array([[True, False, True]] * 200)
    assert set(sample(logits, mask, [3], None).ravel()) == {0}
    assert set(sample(logits, mask, [3], np.random.default_rng(0)).ravel()) <= {0, 2}


def test_hand_worked_values():
    logits, mask = torch.tensor([math.log(1), 50, math.log(3), 7, 7]), torch.tensor([1, 0, 1, 1, 1]).bool()
    logprob, entropy = log_prob_and_entropy(logits, mask, [3, 2], torch.tensor([2, 0]))
    assert logprob.item() == pytest.approx(math.log(3 / 4 * 1 / 2))
    assert entropy.item() == pytest.approx(math.log(4) / 4 + math.log(4 / 3) * 3 / 4 + math.log(2))


def test_draws_follow_the_probabilities():
    logits, mask = np.log([[1, 99, 3, 1, 4]] * 40_000), np.array([[1, 0, 1, 1, 1]] * 40_000, bool)
    action = sample(logits, mask, [3, 2], np.random.default_rng(0))
    frequencies = np.bincount(action[:, 0] * 2 + action[:, 1]) / len(action)
    assert frequencies == pytest.approx(np.outer([0.25, 0, 0.75], [0.2, 0.8]).ravel(), abs=0.008)
    assert not frequencies[2:4].any()


def test_a_forced_action_costs_nothing():
    logits = torch.tensor([5.0, -3.0, 1.0], requires_grad=True)
    logprob, entropy = log_prob_and_entropy(logits, torch.tensor([False, True, False]), [3], torch.tensor([1]))
    (logprob + entropy).backward()
    assert (logprob.item(), entropy.item(), logits.grad.tolist()) == (0, 0, [0, 0, 0])


@given(SIZES, SEEDS, st.sampled_from([0.1, 30.0, 1e9]))
def test_illegal_actions_have_probability_and_gradient_exactly_zero(nvec, seed, scale):
    logits, mask, action = random_case(nvec, seed, scale=scale)
    logprob, entropy = log_prob_and_entropy(logits, mask, nvec, action)
    (logprob + entropy).sum().backward()
    assert logprob.isfinite().all() and logits.grad.isfinite().all() and not logits.grad[~mask].any()
    for first in range(nvec[0]):
        action[:, 0] = first
        assert not log_prob_and_entropy(logits, mask, nvec, action)[0].exp()[~mask[:, first]].any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_many_peaked_logits_stay_finite(dtype):
    logits, mask, action = random_case([1400], 0, scale=60.0)
    logprob, entropy = log_prob_and_entropy(logits.to(dtype), mask, [1400], action)
    (logprob + entropy).sum().backward()
    assert logprob.isfinite().all() and (entropy >= 0).all() and logits.grad.isfinite().all()


def test_any_leading_shape_is_a_batch():
    logits, mask, action = random_case([5], 0, batch=(2, 3, 4))
    assert [tuple(x.shape) for x in log_prob_and_entropy(logits, mask, [5], action)] == [(2, 3, 4)] * 2


@given(SIZES, SEEDS)
def test_sb3_contrib_agrees(nvec, seed):
    logits, mask, action = random_case(nvec, seed)
    theirs = MaskableMultiCategoricalDistribution(nvec).proba_distribution(logits)
    theirs.apply_masking(mask)
    ours = log_prob_and_entropy(logits, mask, nvec, action)
    torch.testing.assert_close(ours, (theirs.log_prob(action), theirs.entropy()), atol=1e-5, rtol=1e-5)


def test_mask_metrics_by_hand():
    masks, actions = torch.tensor([[1, 0, 1, 1, 0], [1, 1, 1, 1, 1]]).bool(), torch.tensor([[1, 0], [0, 1]])
    metrics = mask_metrics(torch.zeros(2, 5), masks, [3, 2], actions)
    assert [float(value) for value in metrics.values()] == pytest.approx([0.8, (1 - 2 / 3 * 1 / 2) / 2, 1])


def test_the_smallest_uniform_draw_still_gives_a_legal_action(monkeypatch):
    monkeypatch.setattr(torch, "rand_like", torch.zeros_like)
    assert CategoricalMasked(torch.zeros(3), torch.tensor([False, False, True])).sample() == 2


def test_the_class_works_when_lifted_out_of_its_script():
    imports = "import torch\nfrom torch import Tensor\nfrom torch.distributions import Categorical\n"
    exec(imports + inspect.getsource(CategoricalMasked), lifted := {})
    dist = lifted["CategoricalMasked"](torch.zeros(3), torch.tensor([False, True, True]))
    assert [dist.log_prob(dist.sample()).item(), dist.entropy().item()] == pytest.approx([-math.log(2), math.log(2)])
