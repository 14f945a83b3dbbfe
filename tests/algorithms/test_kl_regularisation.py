"""Self-play's KL regularisation towards a reference policy, and its log barrier."""

import math

import pytest
import torch
from scripts import SELFPLAY, checkpoint, scalars, spy

from extras import ppo_selfplay_mask
from mask_tools import ByComponent


def masked_kl(p, q, mask, nvec):
    p, q, mask = map(ByComponent(nvec), (p, q, mask))
    return ppo_selfplay_mask.masked_kl(*(ppo_selfplay_mask.CategoricalMasked(logits, mask) for logits in (p, q)))


def test_the_kl_is_over_the_legal_actions_alone():
    logits = torch.tensor([[0.0, 50.0, 0.0]], requires_grad=True)  # legal: 1/2, 1/2
    reference = torch.tensor([[math.log(3), -50.0, 0.0]])  # legal: 3/4, 1/4
    kl = masked_kl(logits, reference, torch.tensor([[True, False, True]]), [3])
    assert kl.item() == pytest.approx(0.5 * math.log(2 / 3) + 0.5 * math.log(2))
    kl.backward()
    assert logits.grad[0].tolist() == pytest.approx([-math.log(3) / 4, 0, math.log(3) / 4])


def test_components_add_up_and_a_forced_one_adds_nothing():
    logits = torch.tensor([[0.0, 0.0, 7.0, -7.0]])
    reference = torch.tensor([[math.log(3), 0.0, -7.0, 7.0]])
    kl = masked_kl(logits, reference, torch.tensor([[True, True, True, False]]), [2, 2])
    assert kl.item() == pytest.approx(0.5 * math.log(4 / 3))


def test_a_large_weight_holds_the_policy_near_the_reference(tmp_path):
    flags = {"total_timesteps": 600, "learning_rate": 0.01, "anneal_lr": False}
    SELFPLAY.train(tmp_path / "held", kl_coef=100.0, **flags)
    SELFPLAY.train(tmp_path / "free", kl_coef=1e-9, **flags)
    held, free = (sum(scalars(tmp_path / name)["losses/reference_kl"][-10:]) for name in ("held", "free"))
    assert held < free / 10


def test_the_barrier_lifts_a_dropped_move_and_leaves_an_illegal_one():
    logits = torch.tensor([[0.0, 9.0, -200.0]], requires_grad=True)  # legal: 1, 0
    barrier = masked_kl(torch.zeros(1, 3), logits, torch.tensor([[True, False, True]]), [3])
    assert barrier.item() == pytest.approx(100 - math.log(2))
    barrier.backward()
    assert logits.grad[0].tolist() == pytest.approx([0.5, 0, -0.5])  # the policy minus uniform play


def test_a_strong_barrier_keeps_the_entropy_up(tmp_path):
    flags = {
        "env_id": "benchmark.tasks.batched_games:kuhn",
        "env_kwargs": "{}",
        "num_envs": 32,
        "total_timesteps": 10_000,
    }
    flags |= {"learning_rate": 0.01, "anneal_lr": False, "ent_coef": 0.0}
    SELFPLAY.train(tmp_path / "held", barrier_coef=10.0, **flags)
    SELFPLAY.train(tmp_path / "free", **flags)
    held, free = (sum(scalars(tmp_path / name)["losses/entropy"][-10:]) for name in ("held", "free"))
    assert free < held / 2


def test_the_reference_is_refreshed_when_due_and_saved(tmp_path):
    def reference_is_current(name, every):
        SELFPLAY.train(tmp_path / name, kl_coef=0.2, reference_every=every)
        state = checkpoint(tmp_path / name)["state"]
        return torch.equal(state["reference"]["actor.0.weight"], state["agent"]["actor.0.weight"])

    assert reference_is_current("often", 1)
    assert not reference_is_current("never", 1000)


def test_the_reference_stays_one_policy_while_the_statistics_move(tmp_path, monkeypatch):
    updates = spy(monkeypatch, SELFPLAY.module, "update")
    scores = spy(monkeypatch, SELFPLAY.module.Agent, "get_logits")
    SELFPLAY.train(tmp_path, kl_coef=0.2, eval_episodes=0)
    agent, _, batch, *_ = updates[-1][0]
    [(reference, inputs, _)] = [arguments for arguments, logits in scores if logits is batch[-1]]
    assert reference is not agent and not torch.allclose(inputs, batch[0], atol=0.01)
