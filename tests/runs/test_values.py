"""Odd values from an env are learned from, or refused by name. None is changed in silence."""

import json
import multiprocessing
import re

import numpy as np
import pytest
import torch
import toy_envs
from gymnasium import spaces
from programs import wrapped
from scripts import ALL, DQN, PPO_MASK, SELFPLAY, checkpoint, each, episodes, spy

from mask_tools import Envs
from mask_tools.errors import InputError
from mask_tools.reading.actions import Actions
from mask_tools.stepping.building import build

MASKED = [script for script in ALL if script.toy != "Bounded"]
LEARNING = {
    PPO_MASK.name: {"total_timesteps": 640, "num_steps": 8, "update_epochs": 2, "learning_rate": 0.01},
    DQN.name: {"total_timesteps": 640, "learning_starts": 128, "batch_size": 32, "target_network_frequency": 100},
}


def lamp_return(script, run_dir, env, **flags):
    """In units of the pay: 4 is the best."""
    flags = LEARNING[script.name] | {"num_envs": 16, "hidden_sizes": (32,), "eval_episodes": 16} | flags
    result = script.train(run_dir, env_id="run_envs:Lamp", env_kwargs=json.dumps(env), **flags)
    return result["eval_return_mean"] / env.get("pay", 1)


@each([PPO_MASK, DQN])
@pytest.mark.parametrize(
    ("env", "control"),
    [
        ({"pay": 1e6}, {"learning_rate": 0.0}),
        ({"pay": 1e-6}, {"norm_reward": False}),
        ({"brightness": 1e-4}, {"norm_obs": False}),
        ({"brightness": 30, "offset": 1.7e9}, {"norm_obs": False}),
    ],
    ids=["huge rewards", "tiny rewards", "tiny observations", "timestamps"],
)
def test_it_learns_in_any_unit_and_its_control_does_not(script, env, control, tmp_path):
    assert lamp_return(script, tmp_path / "scaled", env) == pytest.approx(4)
    assert lamp_return(script, tmp_path / "control", env, **control) < 3.8


@each(ALL)
def test_the_unit_of_the_rewards_changes_no_weight_and_tiny_returns_are_printed(script, tmp_path, capsys):
    for power in (20, -20):  # a power of 2 rounds nothing
        result = script.train(tmp_path / str(power), **wrapped(script, "Scaled", scale=2.0**power))
    huge, tiny = (checkpoint(tmp_path / name)["state"]["agent"] for name in ("20", "-20"))
    torch.testing.assert_close(huge, tiny, rtol=0, atol=0)
    printed = re.findall("eval_return_mean: (.*)", capsys.readouterr().out)[-1]
    assert 0 < result["eval_return_mean"] < 1e-5 and float(printed) == pytest.approx(
        result["eval_return_mean"], 1e-4, 0
    )


@each([PPO_MASK])
@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        ("int32", [0, 0.9], "holds 0.9, which int32 cannot hold"),
        ("uint8", [256, 0], "holds 256, which uint8 cannot hold"),
        ("uint8", [-1, 0], "holds -1, which uint8 cannot hold"),
        ("discrete", 1.5, "holds 1.5, which int64 cannot hold"),
        ("dict", {"level": 3, "pixels": [0, 0]}, r"observation level is outside Discrete\(3\): 3"),
        ("dict", {"level": 0, "pixels": [0, 300]}, "observation pixels holds 300, which uint8 cannot hold"),
        ("float32", [0, 1e20], r"observation holds .* a huge number: 1\S*e\+20"),
    ],
)
def test_an_observation_that_its_space_cannot_hold_is_named(script, space, value, message, tmp_path):
    with pytest.raises(InputError, match=f"env 0, step 0: .*{message}"):
        script.train(tmp_path, **wrapped(script, "Shows", space=space, value=value))


@pytest.mark.parametrize(
    ("space", "value"), [("int32", [1.0, 0.0]), ("discrete", 2.0), ("int32", [7, -7]), ("float32", [7.5, -7.5])]
)
def test_whole_floats_and_values_outside_a_box_reach_the_network_as_they_are(space, value, tmp_path, monkeypatch):
    seen = spy(monkeypatch, PPO_MASK.module.Agent, "act")
    PPO_MASK.train(tmp_path, **wrapped(PPO_MASK, "Shows", space=space, value=value))
    assert seen and all(obs.tolist() == [value] * 3 for (_, obs, *_), _ in seen)


@each([PPO_MASK, DQN])
def test_an_env_that_draws_when_it_is_built_repeats_with_its_seed_in_workers_and_under_eval_only(script, tmp_path):
    flags = wrapped(script, "DrawnWhenBuilt") | {"log_info": ("python", "numpy", "torch"), "num_envs": 2}
    trained = script.train(tmp_path / "here", **flags)["eval_return_mean"]
    assert script.train(tmp_path / "workers", async_envs=True, **flags)["eval_return_mean"] == trained
    assert script.train(tmp_path / "here", eval_only=True, **flags)["eval_return_mean"] == trained
    assert episodes(tmp_path / "here") == episodes(tmp_path / "workers")
    script.train(tmp_path / "here", resume=True, total_timesteps=100, **flags)
    script.train(tmp_path / "other", seed=2, **flags)
    for generator in flags["log_info"]:  # one price for each env, which a resume keeps
        prices, other_seeds = ({row[generator] for row in episodes(tmp_path / name)} for name in ("here", "other"))
        assert len(prices) == 2 and prices.isdisjoint(other_seeds)


@each([script for script in MASKED if script is not SELFPLAY])
def test_an_empty_mask_on_a_truncated_step_is_an_ending_if_asked(script, tmp_path, monkeypatch):
    monkeypatch.setattr(toy_envs.Forever, "action_masks", lambda self: [self.t < 3, False])
    steps = spy(monkeypatch, Envs, "step")
    for asked in [True] if script is DQN else [True, False]:  # DQN could not value that state, and refuses
        steps.clear()
        script.train_flat(tmp_path / str(asked), "Forever", {"limit": 3}, end_on_empty_mask=asked)
        assert {bool(ended) for _, row in steps for ended in row.terminated[row.done]} == {asked}


@pytest.mark.parametrize(("dtype", "kind"), [(np.int64, int), (np.int32, np.int32), (np.uint8, np.uint8)])
def test_a_discrete_action_is_a_python_int_unless_its_space_says_otherwise(dtype, kind):
    action = Actions(spaces.Discrete(4, start=1, dtype=dtype)).to_env(np.array([2]))
    assert action == 3 and type(action) is kind


@each([PPO_MASK])
def test_cuda_is_not_touched_before_the_workers_are_forked(script, tmp_path, monkeypatch):
    events, start = [], multiprocessing.Process.start
    monkeypatch.setattr(multiprocessing.Process, "start", lambda process: (events.append("fork"), start(process)))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(events.append("cuda")))
    script.train(tmp_path, cuda=True, async_envs=True, num_envs=1, eval_every=8, total_timesteps=8)
    assert events[:2] == ["fork", "fork"] and set(events[2:]) == {"cuda"}


@each([DQN, SELFPLAY])
def test_a_games_metadata_reaches_the_video_recorder(script, tmp_path, monkeypatch):
    monkeypatch.setattr(toy_envs.Solo, "metadata", {"name": "toy", "render_modes": ["rgb_array"], "render_fps": 7})
    args = script.module.Args(**SELFPLAY.env_flags(), capture_video=True, run_dir=str(tmp_path))
    assert build(args, seed=0, records=True).frames_per_sec == 7
