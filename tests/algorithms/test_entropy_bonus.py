"""The entropy counts as a share of its maximum under the mask, unless --ent-coef asks for the plain bonus."""

import math

import pytest
import torch
from scripts import LSTM, MASKED_PPO, PPO_FULL, PPO_MASK, SELFPLAY, checkpoint, each, fingerprint, scalars, spy


@each([PPO_MASK, PPO_FULL, LSTM])
@pytest.mark.parametrize(("nvec", "most", "divisor"), [([6, 8], math.log(12), math.log(12)), ([4, 2], math.log(2), 1)])
def test_the_loss_is_half_the_squared_share_of_the_entropy_that_is_given_up(
    script, nvec, most, divisor, tmp_path, monkeypatch
):
    """The toy env allows half of each component. Each entropy is set to 0.1, and its gradient is recorded."""
    gradients = []

    def entropy(dist):
        entropies = torch.full(dist.logits.shape[:-1], 0.1, requires_grad=True)
        entropies.register_hook(lambda gradient: gradients.append(gradient[..., 0].sum().item()))
        return entropies

    monkeypatch.setattr(script.module.CategoricalMasked, "entropy", entropy)
    script.train(tmp_path, env={"nvec": nvec}, anneal_lr=False, mask_ent_coef=0.5, eval_episodes=0)
    assert gradients and gradients == pytest.approx([-0.5 * (most - 0.2) / divisor**2] * len(gradients), rel=1e-4)


def test_self_play_divides_the_plain_bonus_by_the_largest_entropy(tmp_path):
    def weights(name, **flags):
        SELFPLAY.train(tmp_path / name, env={"nvec": [6, 8]}, anneal_lr=False, learning_rate=0.02, **flags)
        return torch.cat([tensor.ravel().float() for tensor in checkpoint(tmp_path / name)["state"]["agent"].values()])

    share = weights("share", mask_ent_coef=0.5)
    assert torch.allclose(share, weights("plain", ent_coef=0.5 / math.log(12)), atol=1e-4)
    assert not torch.allclose(share, weights("double", ent_coef=1 / math.log(12)), atol=1e-4)


@each(MASKED_PPO)
def test_a_given_ent_coef_is_the_whole_bonus(script, tmp_path):
    script.train(tmp_path / "given", ent_coef=0.0, mask_ent_coef=5.0)
    script.train(tmp_path / "none", mask_ent_coef=0.0)
    script.train(tmp_path / "share", mask_ent_coef=5.0)
    assert fingerprint(tmp_path / "given") == fingerprint(tmp_path / "none") != fingerprint(tmp_path / "share")


@each(MASKED_PPO)
def test_the_weight_anneals_with_the_learning_rate(script, tmp_path, monkeypatch):
    updates = spy(monkeypatch, script.module, "update")
    script.train(tmp_path, learning_rate=0.01)
    shares = [arguments[-2] for arguments, _ in updates]
    assert shares[0] == 1 > shares[-1]
    assert [0.01 * share for share in shares] == pytest.approx(scalars(tmp_path)["charts/learning_rate"])
