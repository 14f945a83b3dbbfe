"""The bonus is the entropy as a share of its maximum under the mask, unless --ent-coef asks for the plain one."""

import math

import pytest
import torch
from scripts import MASKED_PPO, checkpoint, each, fingerprint, scalars, spy


@each(MASKED_PPO)
@pytest.mark.parametrize(("nvec", "divisor"), [([6, 8], math.log(3 * 4)), ([4, 2], 1)])
def test_the_weight_is_divided_by_the_largest_entropy_or_by_1(script, nvec, divisor, tmp_path):
    """The toy env allows half of each component."""

    def weights(name, **flags):
        script.train(tmp_path / name, env={"nvec": nvec}, anneal_lr=False, learning_rate=0.02, eval_episodes=0, **flags)
        return torch.cat([tensor.ravel().float() for tensor in checkpoint(tmp_path / name)["state"]["agent"].values()])

    share = weights("share", mask_ent_coef=0.5)
    assert torch.allclose(share, weights("plain", ent_coef=0.5 / divisor), atol=1e-4)
    assert not torch.allclose(share, weights("double", ent_coef=1 / divisor), atol=1e-4)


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
