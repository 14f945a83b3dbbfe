"""A run remembers its settings, and changes none of them without a word."""

import json
import sys
from dataclasses import asdict

import programs
import pytest
import torch
from programs import again, main, wrapped
from scripts import (
    ALL,
    DDPG,
    DQN,
    EVERY_SCRIPT,
    PPO_BOUNDED,
    PPO_MASK,
    checkpoint,
    command_line,
    each,
    fingerprint,
)
from toy_envs import Tolerant

from mask_tools import InputError

FOR_THIS_TIME = {"resume", "eval_only", "capture_video", "cuda"}
NAME_CODE = {"env_id", "env_wrapper", "eval_opponent"}


def parse(script, run_dir, *words):
    return asdict(programs.parse(script, "--run-dir", run_dir, *words))


def store(run_dir, /, **flags):
    saved = checkpoint(run_dir)
    saved["args"] |= flags
    torch.save(saved, run_dir / "checkpoint.pt")


def another(name, value):
    """A value that the flag takes, other than `value`."""
    special = {"masking": "naive" if value == "on" else "partial", "bounding": "clip", "cnn": "hwc"}
    special |= {"target_kl": 0.5, "ent_coef": 0.5, "wandb_entity": "team", "init_from": "other", "eval_opponent": "a:b"}
    if name in special:
        return special[name]
    if isinstance(value, tuple):
        return (3, 3, 3) if name == "hidden_sizes" else ("word",)
    return not value if isinstance(value, bool) else value + ("x" if isinstance(value, str) else 1)


@each(ALL)
def test_every_flag_comes_from_the_checkpoint_but_those_for_this_time_and_those_that_name_code(script, tmp_path):
    script.train(tmp_path)
    defaults = asdict(script.module.Args(run_dir=str(tmp_path)))
    stored = {name: another(name, value) for name, value in defaults.items()}
    store(tmp_path, **stored)
    own = {name: defaults[name] for name in FOR_THIS_TIME | NAME_CODE | {"run_dir"} if name in defaults}
    assert parse(script, tmp_path, "--resume") == stored | own | {"resume": True}
    own |= {name: value for name, value in defaults.items() if name.startswith("eval_")}
    assert parse(script, tmp_path, "--eval-only") == stored | own | {"eval_only": True}


def test_a_given_flag_wins_even_at_its_default_value(tmp_path):
    PPO_MASK.train(tmp_path, gamma=0.5, anneal_lr=False, target_kl=0.1, log_info=("left",))
    words = ["--gamma", str(PPO_MASK.module.Args.gamma), "--anneal_lr", "--target-kl", "None", "--log-info"]
    given, defaults = parse(PPO_MASK, tmp_path, "--resume", *words), asdict(PPO_MASK.module.Args())
    for name in ("gamma", "anneal_lr", "target_kl", "log_info"):
        assert given[name] == defaults[name] != checkpoint(tmp_path)["args"][name]


def test_a_forgotten_mask_source_sends_no_forbidden_action(tmp_path, monkeypatch):
    monkeypatch.setattr(Tolerant, "forbidden", 0)
    monkeypatch.setattr(Tolerant, "action_masks", lambda self: [True] * self.nvec[0], raising=False)  # a decoy
    env = {"place": "info", "key": "legal", "n": 8}
    trained = PPO_MASK.train(tmp_path, "Tolerant", env, mask_source="info:legal")
    again(PPO_MASK, tmp_path, "toy_envs:Tolerant", eval_only=True, eval_episodes=4)
    assert json.loads((tmp_path / "eval.json").read_text()) == trained
    again(PPO_MASK, tmp_path, "toy_envs:Tolerant", resume=True, total_timesteps=128)
    assert checkpoint(tmp_path)["global_step"] >= 128 and Tolerant.forbidden == 0
    again(PPO_MASK, tmp_path, "toy_envs:Tolerant", eval_only=True, mask_source="auto")
    assert Tolerant.forbidden > 0


@pytest.mark.parametrize("flag", ["env_id", "env_wrapper"])
def test_a_checkpoint_never_chooses_code_to_import(flag, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    PPO_MASK.train(tmp_path / "run")
    store(tmp_path / "run", **{flag: "planted:Env" if flag == "env_id" else ("planted:Env",)})
    given = ["--env-id", "toy_envs:Masked"] if flag == "env_wrapper" else []
    with pytest.raises(SystemExit, match=r"was trained with --env-id .*planted:Env"):
        main(PPO_MASK, ["--resume", "--run-dir", str(tmp_path / "run"), *given])
    assert "planted" not in sys.modules


@each([PPO_MASK])
def test_each_changed_setting_is_printed_from_python_too_and_an_old_result_is_set_aside(script, tmp_path, capsys):
    first = script.train(tmp_path, **wrapped(script, "Breaks", at=0))
    changed = wrapped(script, "Breaks", how="raise", at=2) | {"gamma": 0.5, "hidden_sizes": (3,)}
    with pytest.raises(ConnectionError):
        script.train(tmp_path, resume=True, total_timesteps=128, **changed)
    printed = dict(line.split(": ", 1) for line in capsys.readouterr().out.splitlines() if line.startswith("--"))
    assert printed.keys() == {"--env-kwargs", "--total-timesteps", "--gamma", "--hidden-sizes"}
    assert printed["--total-timesteps"] == "stored 64, given 128; the given value is used"
    assert printed["--hidden-sizes"] == "stored (8,), given (3,); the stored value is used"
    assert not (tmp_path / "result.json").exists()
    assert json.loads((tmp_path / "result-before-resume.json").read_text()) == first


@each([PPO_MASK])
def test_a_count_may_be_written_as_1e6(script, tmp_path):
    steps = parse(script, tmp_path, "--total-timesteps", "1e6")["total_timesteps"]
    assert steps == 1_000_000 and type(steps) is int


@pytest.mark.parametrize("word", ["many", "nan", "inf", "1e999", "2.7"])
def test_a_count_that_is_no_whole_number_is_refused_by_name(word, capsys):
    with pytest.raises(SystemExit):
        main(PPO_MASK, command_line({"num_envs": word}))
    assert "--num-envs" in capsys.readouterr().err


@each(EVERY_SCRIPT)
@pytest.mark.parametrize("count", [2.7, float("inf")])
def test_from_python_too(script, count, tmp_path):
    with pytest.raises(InputError, match="--num-envs must be a whole number"):
        script.train(tmp_path, num_envs=count)


@each([script for script in EVERY_SCRIPT if script not in (DQN, DDPG, PPO_BOUNDED)])
def test_ent_coef_on_a_resume_takes_the_place_of_the_stored_bonus(script, tmp_path):
    ends = []
    for i, flags in enumerate([{"ent_coef": 0.05}, {"ent_coef": 0.05, "mask_ent_coef": 0}, {"ent_coef": 0}]):
        script.train(tmp_path / str(i), total_timesteps=1, eval_episodes=0)
        again(script, tmp_path / str(i), script.env_flags()["env_id"], resume=True, total_timesteps=48, **flags)
        ends.append(fingerprint(tmp_path / str(i)))
    assert ends[0] == ends[1] != ends[2]
