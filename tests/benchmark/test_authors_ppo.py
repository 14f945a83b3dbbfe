"""The authors' learner in benchmark/: its own maths by hand."""

import math

import numpy as np
import pytest
import torch
from scripts import HAS_ENGINE

from benchmark.peers.authors_ppo import (
    DEPARTURES,
    NVEC,
    Args,
    Step,
    actor_loss,
    done_our_way,
    gae,
    log_probs,
    sample,
    train,
)


def test_they_clip_each_component_and_add_the_sampled_choices_entropy():
    logprobs, old = torch.tensor([[0.5, 0.25]]).log(), torch.tensor([[0.25, 0.5]]).log()  # ratios of 2 and 1 / 2
    entropy, advantages = torch.tensor(3.0), torch.ones(1)
    their_entropy = -(0.5 * math.log(0.5) + 0.25 * math.log(0.25)) / 2
    theirs = actor_loss(logprobs, old, entropy, advantages, Args())
    assert theirs.item() == pytest.approx(-(1.2 + 0.5) / 2 + 0.01 * their_entropy)
    ours = actor_loss(logprobs, old, entropy, advantages, Args(ours=("ratio", "entropy")))
    assert ours.item() == pytest.approx(-1 - 0.05 * 3)


def test_only_we_bootstrap_at_the_time_limit():
    steps, values = [Step(0, None, None, 1.0, 1, False), Step(1, None, None, 0.0, 2, True)], [1.0, 2.0, 4.0]
    assert gae(steps, values, Args()) == pytest.approx([0.99 * 2 + 0.99 * 0.97 * -2, -2])
    assert gae(steps, values, Args(ours=("limit",)))[1] == pytest.approx(0.99 * 4 - 2)


def test_its_distribution_is_a_categorical_over_the_legal_values_of_each_component():
    rng = np.random.default_rng(0)
    logits, mask = rng.normal(size=sum(NVEC)).astype(np.float32), rng.random(sum(NVEC)) < 0.5
    mask[np.cumsum(NVEC) - 1] = True
    greedy = sample(logits * 1e6, mask, rng)
    logits, mask, action = (torch.tensor(x)[None] for x in (logits, mask, greedy))
    parts = [torch.distributions.Categorical(logits=x) for x in logits.masked_fill(~mask, -math.inf)[0].split(NVEC)]
    by_component, entropy = log_probs(logits, mask, action)
    assert greedy.tolist() == [part.mode.item() for part in parts]
    assert by_component[0].tolist() == pytest.approx([part.logits.max().item() for part in parts], abs=1e-5)
    assert entropy.item() == pytest.approx(sum(part.entropy().item() for part in parts), rel=1e-5)


def test_the_names_of_learners():
    assert (done_our_way("theirs"), done_our_way("ours")) == (set(), DEPARTURES)
    assert done_our_way("theirs+entropy+ratio") == {"ratio", "entropy"}
    assert set(DEPARTURES) - set(done_our_way("ours-inputs")) == {"inputs"}
    for name in ("theirs-ratio", "ours+ratio", "ours-ration", "mine"):
        with pytest.raises(SystemExit, match="a learner is like"):
            done_our_way(name)


@pytest.mark.skipif(not HAS_ENGINE, reason="needs the microRTS engine")
@pytest.mark.parametrize("learner", ["theirs", "ours-batches"])
def test_a_moment_of_training(learner):
    try:
        result = train(Args(ours=done_our_way(learner), total_timesteps=1))
    finally:
        torch.set_flush_denormal(False)
    assert 0 <= float(result["mask_removed"]) < 5 and 0 < abs(float(result["kl"])) < 1
