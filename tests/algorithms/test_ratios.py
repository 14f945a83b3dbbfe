"""At a learning rate of 0 the policy never changes, so PPO's ratios are 1 if the update masks as sampling did."""

import re
from dataclasses import fields

import pytest
import torch
from scripts import ROOT, Script, as_script

PATHS = sorted(path for folder in (".", "extras", "minimal") for path in (ROOT / folder).glob("ppo_*.py"))
FLAGS = {"learning_rate": 0.0, "total_timesteps": 96, "num_envs": 4, "num_steps": 12, "eval_episodes": 0, "cuda": False}
OWN_FLAGS = {
    # A move that waits into the next rollout meets newer statistics there, and its ratio rightly says so.
    "ppo_selfplay_mask": {"norm_obs": False},
    "ppo_bounded": {"env_id": "envs:Restock-v0"},
}
each_ppo = pytest.mark.parametrize("path", PATHS, ids=lambda path: str(path.relative_to(ROOT)))


def ratios_of(path, source, folder, monkeypatch):
    source, count = re.subn(r"(?m)^( +)ratio = logratio\.exp\(\)$", r"\g<0>\n\1RATIOS.append(ratio.detach())", source)
    assert count == 1
    module = as_script(Script(path.stem, "", {}), source).module
    module.RATIOS = []
    flags = FLAGS | OWN_FLAGS.get(path.stem, {})
    monkeypatch.chdir(folder)
    module.train(module.Args(**{field.name: flags[field.name] for field in fields(module.Args) if field.name in flags}))
    return torch.cat(module.RATIOS)


def without_the_mask_in_the_update(source):
    """Only the update computes gradients."""
    removal = "        mask = torch.ones_like(mask) if torch.is_grad_enabled() else mask\n"
    return re.sub(r"(?m)^        self\.mask = mask\b", lambda line: removal + line[0], source)


def test_there_are_ten():
    assert len(PATHS) == 10


@each_ppo
def test_every_ratio_is_1(path, tmp_path, monkeypatch):
    ratios = ratios_of(path, path.read_text(), tmp_path, monkeypatch)
    assert len(ratios) >= 96 and (ratios - 1).abs().max() < 1e-4


@each_ppo
def test_they_are_not_once_the_mask_is_removed_from_the_update(path, tmp_path, monkeypatch):
    ratios = ratios_of(path, without_the_mask_in_the_update(path.read_text()), tmp_path, monkeypatch)
    assert (ratios - 1).abs().max() > 0.1
