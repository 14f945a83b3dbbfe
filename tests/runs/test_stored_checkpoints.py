"""Checkpoints that users have stored must go on loading and resuming.

tests/checkpoints holds tiny runs of each script in each format; `v3-final` was written by release 0.3.0 itself. Never
remake a released format's. A new format's are written by `PYTHONPATH=.:tests python THIS_FILE`.
"""

import contextlib
import json
import re
import shutil
import tempfile
from dataclasses import replace

import numpy as np
import pytest
import torch
from scripts import (
    ALPHAZERO,
    DDPG,
    DQN,
    EVERY_SCRIPT,
    LSTM,
    PER_ACTION,
    PPO_BOUNDED,
    PPO_FULL,
    PPO_MASK,
    ROOT,
    SELFPLAY,
    TEAM,
    checkpoint,
)

from mask_tools.runs.migrations import FORMAT_VERSION

FOLDER = ROOT / "tests/checkpoints"
DEEP = {"hidden_sizes": (8, 4)}
CASES = {script.name.removeprefix("extras."): (script, {}, {}) for script in EVERY_SCRIPT} | {
    "alphazero_mask": (ALPHAZERO, {}, DEEP),
    "ppo_mask_sparse": (PPO_MASK, {"obs": "hwc"}, {"sparse_obs": True}),
    "ppo_mask_cnn": (PPO_MASK, {"obs": "hwc"}, {"cnn": "hwc", "hidden_sizes": (2,)}),
    "ppo_mask_embedding": (PPO_MASK, {"obs": "discrete", "nvec": [4, 6]}, {}),
    "ppo_mask_deep": (PPO_MASK, {"obs": "hwc"}, DEEP),
    "ppo_full_mask_deep": (PPO_FULL, {}, DEEP),
    "dqn_mask_dueling": (DQN, {}, DEEP | {"dueling": True}),
    "dqn_mask_embedding": (DQN, {"obs": "discrete"}, DEEP),
    "ddpg_bounded_clip": (DDPG, {}, DEEP | {"bounding": "clip"}),
    "ppo_bounded_deep": (PPO_BOUNDED, {}, DEEP),
    "ppo_selfplay_mask_relu": (SELFPLAY, {}, DEEP | {"relu": True, "kl_coef": 0.1}),
    "ppo_lstm_mask": (LSTM, {}, {"lstm_size": 4}),
    "ppo_lstm_mask_deep": (LSTM, {}, DEEP | {"lstm_size": 4}),
    "ppo_team_mask_ids": (TEAM, {}, DEEP | {"unit_ids": True}),
    "ppo_per_action_attention": (PER_ACTION, {}, DEEP | {"attention": True}),
    "ppo_per_action_graph": (replace(PER_ACTION, toy="item_envs:Tangle"), {}, {"hidden_sizes": (8, 8, 8)}),
}
STORED = sorted(path.parent for path in FOLDER.glob("*/*/checkpoint.pt"))


def actions(script, keywords, run_dir, **style):
    env = script.make(**keywords)
    policy, env = script.module.load(run_dir, env), getattr(env, "inner", env)
    return [np.ravel(policy(env.reset(seed=seed)[0], *script.legal(env), **style)).tolist() for seed in range(12)]


def learned(part):
    """The numbers in a stored part that no format may lose, in their order and whatever their names."""
    if "param_groups" in part:
        weights = part["state"].values()
        return [torch.cat([weight[key].ravel() for weight in weights]) for key in ("exp_avg", "exp_avg_sq")]
    if "moments" in part:
        return list(part["moments"])
    if "pieces" in part:
        return [torch.cat(pieces) for pieces in zip(*part["pieces"])]
    if "columns" in part:
        return part["columns"]
    if "squares" in part:
        peak = min(filter(None, part.get("peaks") or [part["largest"]]))
        return [max((part["squares"] / part["rows"]) ** 0.5, peak / 10)]
    if "blocks" in part:
        return [part["scale"]]
    names = [name for name in part if re.search(r"weight|bias|blocks|\.mean|\.std", name)]
    names = [name for name in names if not re.search("seat|edge", name)]  # which earlier formats lack
    return [part[name] for name in sorted(names, key=lambda name: name.partition(".")[0])]


def test_the_current_format_has_a_checkpoint_of_every_case():
    for name in CASES:
        assert FOLDER / f"v{FORMAT_VERSION}" / name in STORED


@pytest.mark.parametrize("stored", STORED, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_a_stored_run_acts_as_it_did_opens_whole_and_goes_on(stored, tmp_path):
    script, keywords, _ = CASES[stored.name]
    run_dir, before = shutil.copytree(stored, tmp_path / "run"), checkpoint(stored)
    expected = json.loads((stored / "actions.json").read_text())
    style = {"deterministic": True} if before["format_version"] >= 4 else {}  # earlier runs were greedy unasked
    np.testing.assert_allclose(actions(script, keywords, run_dir, **style), expected, atol=1e-5)

    script.train(run_dir, env=keywords, resume=True, total_timesteps=1, eval_episodes=0)  # loads and saves every part
    after = checkpoint(run_dir)
    assert after.keys() >= before.keys() and after["format_version"] == FORMAT_VERSION
    np.testing.assert_allclose(actions(script, keywords, run_dir, deterministic=True), expected, atol=1e-5)
    for name, part in before["state"].items():
        old = learned(part)
        new = learned(after["state"][name])[: len(old)]  # the replay buffer of DQN has gained a column
        torch.testing.assert_close(new, old, rtol=0, atol=0)
    assert script.train(run_dir, env=keywords, resume=True, total_timesteps=128)["global_step"] >= 128


if __name__ == "__main__":
    for name, (script, keywords, flags) in CASES.items():
        if (folder := FOLDER / f"v{FORMAT_VERSION}" / name).exists():
            continue
        folder.mkdir(parents=True)
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            script.train("run", env=keywords, learning_rate=0.03, **flags)
            shutil.copy("run/checkpoint.pt", folder)
        (folder / "actions.json").write_text(json.dumps(actions(script, keywords, folder, deterministic=True)) + "\n")
