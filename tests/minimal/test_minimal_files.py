"""Each minimal script is one file that runs alone, with CleanRL's flags and tags, and agrees with its neighbours."""

import ast
import os
import re
import runpy
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
import tyro
from minimal_toys import ROOT, TOYS, each, run
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from minimal import ddpg_bounded, dqn_mask, ppo_full_mask, ppo_mask

FILES = sorted(ROOT.glob("minimal/*.py"))
# The algorithms themselves. Any other name means the same text wherever it appears.
MAY_DIFFER = {"Args", "Agent", "QNetwork", "make_env", "mlp", "evaluate", "train"}
SHORT = ["--total-timesteps", "64", "--num-envs", "2", "--eval-episodes", "1"]
LAST_LINE = r"(^|\n)eval_return_mean: -?[\d.]+\n$"

FLAGS = "exp-name seed torch-deterministic cuda track wandb-project-name wandb-entity capture-video save-model env-id "
FLAGS += "total-timesteps learning-rate num-envs gamma"
PPO_FLAGS = "num-steps anneal-lr gae-lambda num-minibatches update-epochs norm-adv clip-coef clip-vloss ent-coef "
PPO_FLAGS += "vf-coef max-grad-norm target-kl"
REPLAY_FLAGS = "buffer-size tau batch-size learning-starts"
OWN_FLAGS = {
    ppo_mask: PPO_FLAGS,
    ppo_full_mask: PPO_FLAGS,
    dqn_mask: f"{REPLAY_FLAGS} target-network-frequency start-e end-e exploration-fraction train-frequency",
    ddpg_bounded: f"{REPLAY_FLAGS} exploration-noise policy-frequency",
}
PPO_LOSSES = "value_loss policy_loss entropy old_approx_kl approx_kl clipfrac explained_variance"
LOSSES = {
    ppo_mask: PPO_LOSSES,
    ppo_full_mask: PPO_LOSSES,
    dqn_mask: "td_loss q_values",
    ddpg_bounded: "qf1_values qf1_loss actor_loss",
}


def test_shared_definitions_are_the_same_text_in_every_file():
    texts = defaultdict(set)
    for path in FILES:
        source = path.read_text()
        for node in ast.parse(source).body:
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                texts[node.name].add(ast.get_source_segment(source, node))
    assert {"CategoricalMasked", "layer_init", "ReplayBuffer"} <= texts.keys()
    assert {name for name in texts if len(texts[name]) > 1} <= MAY_DIFFER | {"Tidy"}
    assert len(texts["Tidy"]) == 4  # for a flat mask, one that a time limit needs too, conditional masks, and bounds


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_importing_has_no_side_effects(path, capsys):
    def state():
        generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()
        return generators, torch.get_num_threads(), list(sys.path), dict(os.environ), os.listdir()

    before = state()
    runpy.run_path(str(path))
    assert state() == before
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_it_imports_only_the_standard_library_and_its_dependencies(path):
    nodes = list(ast.walk(ast.parse(path.read_text())))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += ["." if node.level else node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    packages = {name.partition(".")[0] for name in names}
    assert packages - sys.stdlib_module_names == {"gymnasium", "numpy", "torch", "tyro", "wandb"}


@each(*TOYS)
def test_a_copy_run_as_a_program_trains_and_prints_its_evaluation(script, monkeypatch, capsys):
    """In this process, since starting one takes seconds."""
    copy = shutil.copy(script.__file__, ".")
    monkeypatch.setattr(sys, "argv", [copy, *SHORT, "--no_cuda"])
    monkeypatch.setattr(sys, "path", sys.path.copy())
    runpy.run_path(copy, run_name="__main__")
    assert re.search(LAST_LINE, capsys.readouterr().out)
    assert len(list(Path().glob("runs/*/model.pt"))) == 1


def run_alone(script, *flags):
    """Runs a copy in the current folder, which is empty, and returns what it printed."""
    copy = shutil.copy(script.__file__, ".")
    environment = os.environ | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "PYTHONPATH": ""}
    if script.Args().env_id.startswith("envs:"):
        environment["PYTHONPATH"] = str(ROOT)
    words = [sys.executable, copy, *SHORT, *flags]
    process = subprocess.run(words, env=environment, capture_output=True, text=True, timeout=120)
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_a_lone_copy_of_ppo_does_so_in_its_own_process_and_tracks_the_run_with_its_code():
    assert re.search(LAST_LINE, run_alone(ppo_mask, "--no-cuda", "--track"))
    [folder] = Path().glob("wandb/offline-run-*")
    [record] = folder.glob("*.wandb")
    assert b"Taxi-v4__minimal_ppo_mask__1__" in record.read_bytes()
    assert b"episodic_return" in record.read_bytes() or b"SPS" in record.read_bytes()
    assert list(folder.glob("files/code/**/ppo_mask.py"))


@each()
def test_it_takes_cleanrls_flags(script, capsys):
    with pytest.raises(SystemExit):
        tyro.cli(script.Args, args=["--help"])
    offered = set(re.findall(r"--([a-z-]+)", capsys.readouterr().out))
    assert set(f"{FLAGS} {OWN_FLAGS[script]}".split()) <= offered


@each()
def test_it_logs_cleanrls_tags_and_a_progress_line(script, capsys):
    flags = {"train_frequency": 2, "learning_starts": 380} if script in (dqn_mask, ddpg_bounded) else {}
    result = run(script, total_timesteps=400, **flags)
    events = EventAccumulator(result["run_dir"]).Reload()
    charts = {f"charts/{name}" for name in ("episodic_return", "episodic_length", "SPS", "learning_rate")}
    losses = {f"losses/{name}" for name in LOSSES[script].split()}
    assert charts | losses <= set(events.Tags()["scalars"])
    assert events.Tags()["tensors"] == ["hyperparameters/text_summary"]
    assert {event.value for event in events.Scalars("charts/episodic_length")} == {3}
    assert events.Scalars("eval/return_mean")[0].value == pytest.approx(result["eval_return_mean"])
    assert f"global_step={result['global_step']}, episodic_return=" in capsys.readouterr().out


@each()
def test_video_and_weights_are_written_only_when_asked_for(script):
    short = {"total_timesteps": 4, "eval_episodes": 0} | ({"num_steps": 1} if "ppo" in script.__name__ else {})
    video = Path(run(script, capture_video=True, save_model=False, **short)["run_dir"])
    assert list(video.glob("videos/*.mp4"))
    assert not (video / "model.pt").exists()
    model = Path(run(script, **short)["run_dir"])
    assert not (model / "videos").exists()
    assert (model / "model.pt").exists()
