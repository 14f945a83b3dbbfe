"""What every script promises about runs, envs and checkpoints, checked in this process."""

import json
import re

import numpy as np
import pytest
import torch
from moviepy import VideoFileClip
from scripts import (
    ALL,
    DDPG,
    DQN,
    EVERY_SCRIPT,
    PPO_BOUNDED,
    PPO_MASK,
    STEPPERS,
    checkpoint,
    each,
    episodes,
    fingerprint,
    scalars,
    spy,
)
from toy_envs import OBSERVATION_SPACES

from mask_tools.errors import InputError
from mask_tools.runs.folder import only_writer
from mask_tools.stepping.stepper import Stepper


@each(EVERY_SCRIPT)
def test_the_seed_decides_the_run(script, tmp_path):
    results = [script.train(tmp_path / name, seed=seed) for name, seed in (("a", 1), ("b", 1), ("c", 2))]
    assert fingerprint(tmp_path / "a") == fingerprint(tmp_path / "b") != fingerprint(tmp_path / "c")
    assert results[0]["eval_return_mean"] == results[1]["eval_return_mean"]


@each(STEPPERS)
def test_workers_give_the_same_run_on_an_env_that_holds_a_lock(script, tmp_path):
    here, there = script.train(tmp_path / "here"), script.train(tmp_path / "there", async_envs=True)
    assert fingerprint(tmp_path / "here") == fingerprint(tmp_path / "there")
    assert here["eval_return_mean"] == there["eval_return_mean"]


@each(ALL)
def test_an_env_that_reuses_its_buffers_gives_the_same_run(script, tmp_path):
    script.train(tmp_path / "fresh", **script.flat_mask)
    script.train(tmp_path / "reused", env={"reuse": True}, **script.flat_mask)
    assert fingerprint(tmp_path / "fresh") == fingerprint(tmp_path / "reused")


@each(ALL)
def test_the_run_folder_holds_the_result_the_episodes_and_the_tags(script, tmp_path):
    result = script.train(tmp_path, num_envs=1, log_info=("steps",))
    assert json.loads((tmp_path / "result.json").read_text()) == result
    assert result["global_step"] >= 64 and result["sps"] > 0 and result["eval_return_std"] >= 0
    rows = episodes(tmp_path)
    # The env counts its own steps, so this shows that global_step counts steps and not resets.
    assert [row["step"] for row in rows] == [row["steps"] for row in rows]
    assert [int(row["step"]) for row in rows] == np.cumsum([int(row["length"]) for row in rows]).tolist()
    ppo = "value_loss policy_loss entropy old_approx_kl approx_kl clipfrac explained_variance"
    losses = {DQN.name: "td_loss q_values", DDPG.name: "qf1_values qf1_loss actor_loss"}.get(script.name, ppo)
    tags = scalars(tmp_path)
    assert {tag for tag in tags if tag.startswith("losses/")} == {f"losses/{name}" for name in losses.split()}
    assert {"charts/episodic_return", "charts/episodic_length", "charts/SPS", "eval/return_mean"} <= set(tags)
    if script.toy == "Bounded":
        assert set(tags["bounds/on_bound_share"]) == {0}
    else:
        assert set(tags["masks/illegal_actions"]) == {0} and set(tags["masks/legal_share"]) == {0.5}
        assert 0.2 < np.mean(tags["masks/illegal_probability"]) < 0.8


@each([PPO_MASK])
def test_the_default_folder_is_a_portable_run_name(script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script.module.train(script.module.Args(**script.flags("", exp_name="trial", seed=7) | {"run_dir": None}))
    [folder] = (tmp_path / "runs").iterdir()
    assert re.fullmatch(r"toy_envs-\w+__trial__7__\d+", folder.name)


@each([PPO_MASK])
def test_saving_and_evaluation_can_be_left_out(script, tmp_path):
    assert script.train(tmp_path, save_model=False, eval_episodes=0)["eval_return_mean"] is None
    assert not (tmp_path / "checkpoint.pt").exists()
    with pytest.raises(InputError, match="is taken"):
        script.train(tmp_path, resume=True)


@pytest.mark.parametrize("obs", [name for name in OBSERVATION_SPACES if name != "text"])
@each(ALL)
def test_each_kind_of_observation_trains_and_loads(script, obs, tmp_path):
    script.train(tmp_path, env={"obs": obs}, cnn=obs if obs in ("chw", "hwc") else "none", total_timesteps=32)
    env = script.make(obs=obs)
    policy, env = script.module.load(tmp_path, env), getattr(env, "inner", env)
    for seed in range(5):
        seen, _ = env.reset(seed=seed)
        action = policy(seen, *script.legal(env))
        assert env.action_space.contains(action) and env.allows(action)


@each([PPO_MASK])
def test_another_run_is_not_overwritten(script, tmp_path):
    script.train(tmp_path)
    before = fingerprint(tmp_path)
    with pytest.raises(InputError, match="is taken"):
        script.train(tmp_path, seed=2)
    assert fingerprint(tmp_path) == before


@each(ALL)
def test_resume_goes_on_with_the_stored_network_and_new_seeds(script, tmp_path, capsys, monkeypatch):
    restarts = spy(monkeypatch, Stepper, "reset")
    first = script.train(tmp_path, resume=True, eval_episodes=0)
    assert "starting from the beginning" in capsys.readouterr().out
    before, played = checkpoint(tmp_path), episodes(tmp_path)
    with open(tmp_path / "episodes.csv", "a") as file:
        file.write("999,1.0,3\n10")  # logged after the checkpoint, then killed in mid-line
    second = script.train(tmp_path, resume=True, total_timesteps=160, hidden_sizes=(5, 5), log_info=("left",))
    after, rows = checkpoint(tmp_path), episodes(tmp_path)
    assert first["global_step"] < 160 <= second["global_step"] == after["global_step"]
    assert after["args"]["hidden_sizes"] == (8,)
    assert rows[: len(played)] == [row | {"left": ""} for row in played] and rows[-1]["left"] == "0"
    assert [int(row["step"]) for row in rows] == sorted(int(row["step"]) for row in rows)
    seeds = [args[1] for args, _ in restarts if args[1]]  # of three envs: training, training, evaluation
    assert len(set(seeds[:9])) == 9
    for name in (name for name in after["state"] if "optimizer" in name):
        assert after["state"][name]["state"][0]["step"] > 2 * before["state"][name]["state"][0]["step"] - 2


@each(EVERY_SCRIPT)
def test_resuming_a_finished_run_restores_all_and_changes_nothing(script, tmp_path):
    first = script.train(tmp_path)
    before = checkpoint(tmp_path)
    assert script.train(tmp_path, resume=True) == first
    torch.set_printoptions(profile="full")
    for state in (before["state"], after := checkpoint(tmp_path)["state"]):
        for part in state.values():
            part.pop("param_groups", None)  # the learning rate is worked out afresh for each update
    assert str(after) == str(before["state"])


@each(EVERY_SCRIPT)
def test_eval_only_repeats_the_evaluation_and_leaves_the_run_alone(script, tmp_path):
    trained = script.train(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert script.train(tmp_path, eval_only=True, hidden_sizes=(3,), total_timesteps=999) == trained
    assert json.loads((tmp_path / "eval.json").read_text()) == trained
    assert {path: path.read_bytes() for path in before} == before


class Payload:
    def __reduce__(self):
        return print, ("the checkpoint ran code",)


@pytest.mark.parametrize("damage", ["truncated", "foreign", "tensor", "code", "other script", "newer"])
@each([PPO_MASK])
def test_a_bad_checkpoint_is_named_and_kept(script, damage, tmp_path, capsys):
    script.train(tmp_path)
    path, good = tmp_path / "checkpoint.pt", checkpoint(tmp_path)
    if damage == "truncated":
        path.write_bytes(path.read_bytes()[:1000])
    else:
        changes = {"code": {"args": Payload()}, "other script": {"script": "sac"}, "newer": {"format_version": 99}}
        others = {"foreign": torch.nn.Linear(1, 1).state_dict(), "tensor": torch.zeros(3)}
        torch.save(others[damage] if damage in others else good | changes[damage], path)
    before = path.read_bytes()
    message = {"other script": "is from sac", "newer": "in format 99"}.get(damage, "damaged or is not a masked-rl")
    for flags in ({"resume": True}, {"eval_only": True}):
        with pytest.raises(InputError, match=message):
            script.train(tmp_path, **flags)
    assert path.read_bytes() == before and "ran code" not in capsys.readouterr().out


@each(ALL)
def test_a_checkpoint_is_refused_for_another_env(script, tmp_path):
    script.train(tmp_path)
    before = fingerprint(tmp_path)
    with pytest.raises(InputError, match="trained with --env-id toy_envs:"):
        script.train(tmp_path, resume=True, env_id="Taxi-v4")
    with pytest.raises(InputError, match="trained on other spaces"):
        script.train(tmp_path, env={"obs": "float64"}, resume=True, total_timesteps=200)
    assert fingerprint(tmp_path) == before


@each([PPO_MASK])
def test_a_failed_save_leaves_the_old_checkpoint_whole(script, tmp_path, monkeypatch):
    script.train(tmp_path)
    before = (tmp_path / "checkpoint.pt").read_bytes()

    def disk_full(content, file):
        file.write(b"half")
        raise OSError("no space left")

    monkeypatch.setattr(torch, "save", disk_full)
    with pytest.raises(OSError, match="no space"):
        script.train(tmp_path, resume=True, total_timesteps=128)
    assert (tmp_path / "checkpoint.pt").read_bytes() == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"env_id": "Nope-v0"}, "cannot make --env-id Nope-v0"),
        ({"env_id": "no_such_module:Env"}, "No module named 'no_such_module'"),
        ({"env_id": "envs:Nope-v0"}, "looked up in .*envs/__init__.py"),
        ({"env_id": "envs:Maze-v0", "env_kwargs": '{"sise": 3}'}, "unexpected keyword argument 'sise'"),
        ({"env_id": "builtins:dict"}, "Gymnasium env"),
        ({"env_kwargs": "size=3"}, "--env-kwargs takes a JSON object"),
        ({"env_kwargs": "[3]"}, "--env-kwargs takes a JSON object"),
        ({"env": {"obs": "text", "place": "method"}}, "cannot learn from the observation space"),
        ({"num_envs": 0}, "--num-envs must be from 1"),
        ({"gamma": 1.5}, "--gamma must be from 0 to 1"),
        ({"learning_rate": float("nan")}, "--learning-rate must be"),
        ({"learning_rate": np.float64(0.1)}, "--learning-rate is a NumPy scalar"),
        ({"hidden_sizes": ()}, "--hidden-sizes"),
        ({"cnn": "chw"}, "--cnn needs a Box observation with 3 dimensions"),
        ({"eval_only": True}, "there is no .*checkpoint.pt"),
    ],
)
@each([PPO_MASK])
def test_wrong_input_is_named_before_anything_is_written(script, flags, message, tmp_path):
    with pytest.raises(InputError, match=message):
        script.train(tmp_path / "run", **flags)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("flags", [{"env_id": "Nope-v0"}, {"cnn": "chw"}], ids=["in the env", "in the network"])
@each([PPO_MASK, DQN, DDPG])
def test_a_failed_start_keeps_the_empty_folder_that_the_user_made(script, flags, tmp_path):
    with pytest.raises(InputError, match=r"Nope-v0|--cnn"):
        script.train(tmp_path, **flags)
    assert list(tmp_path.iterdir()) == []


@each(STEPPERS)
def test_a_missing_info_key_warns_and_leaves_its_cell_empty(script, tmp_path):
    with pytest.warns(UserWarning, match=r"--log-info \['stepz'\] .* \['left', 'steps'\]"):
        script.train(tmp_path, log_info=("stepz",))
    assert {row["stepz"] for row in episodes(tmp_path)} == {""}


@each([PPO_MASK])
def test_a_folder_that_has_a_writer_or_is_unwritable_is_refused(script, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="cannot be written"):
        script.train(tmp_path / "file" / "run")
    with only_writer(tmp_path / "run", is_ours=True), pytest.raises(InputError, match="another process"):
        script.train(tmp_path / "run", resume=True)


@each([PPO_MASK])
def test_a_checkpoint_still_loads_after_a_user_removes_a_flag(script, tmp_path):
    script.train(tmp_path)
    saved = checkpoint(tmp_path)
    saved["args"]["removed_since"] = 1
    torch.save(saved, tmp_path / "checkpoint.pt")
    assert callable(script.module.load(tmp_path, script.make()))


@pytest.mark.parametrize("async_envs", [False, True])
@pytest.mark.parametrize(
    ("fault", "message"),
    [("nan_obs", "observation holds NaN"), ("nan_reward", "reward is nan"), ("obs_shape", r"has shape \(2,\)")],
)
@each([PPO_MASK, DDPG])
def test_a_broken_contract_names_the_env_and_step_and_keeps_the_checkpoint(
    script, fault, message, async_envs, tmp_path
):
    flags = {"num_envs": 1, "total_timesteps": 500, "checkpoint_seconds": 0, "async_envs": async_envs}
    with pytest.raises(InputError, match=f"env 0, step (39|40): .*{message}"):
        script.train(tmp_path, env={"fault": fault, "fault_at": 40}, **flags)
    assert checkpoint(tmp_path)["global_step"] <= 40
    assert script.train(tmp_path, resume=True)["global_step"] >= 64


@each(EVERY_SCRIPT)
def test_a_diverged_network_is_named_and_never_acts_or_is_saved(script, tmp_path):
    script.train(tmp_path)
    before = (tmp_path / "checkpoint.pt").read_bytes()
    with pytest.raises(InputError, match="diverged"):
        script.train(tmp_path, resume=True, total_timesteps=500, learning_rate=float("inf"))
    assert (tmp_path / "checkpoint.pt").read_bytes() == before


@each(EVERY_SCRIPT)
def test_one_env_and_the_shortest_rollout_work(script, tmp_path):
    flags = {} if script in (DQN, DDPG) else {"num_steps": 1, "clip_vloss": True, "target_kl": 0.01}
    assert script.train(tmp_path, num_envs=1, total_timesteps=24, **flags)["global_step"] == 24


@each([PPO_MASK, DDPG])
def test_video_is_recorded(script, tmp_path):
    script.train(tmp_path, capture_video=True, total_timesteps=3, eval_episodes=0)
    assert all(sizes := [path.stat().st_size for path in tmp_path.glob("videos/*.mp4")]) and sizes
    script.train(tmp_path, capture_video=True, eval_only=True, eval_episodes=1)
    [video] = tmp_path.glob("videos/eval-*.mp4")
    with VideoFileClip(video) as clip:
        assert clip.n_frames >= 3  # the shortest episode


@each(ALL)
def test_the_wrong_kind_of_env_points_to_the_right_script(script, tmp_path):
    bounded = script in (DDPG, PPO_BOUNDED)
    with pytest.raises(InputError, match="ppo_mask.py" if bounded else "ddpg_bounded.py"):
        script.train(tmp_path, PPO_MASK.toy if bounded else DDPG.toy)
    if not script.module.Args.takes_games:
        with pytest.raises(InputError, match=r"dqn_mask\.py or extras/ppo_selfplay_mask\.py"):
            script.train(tmp_path, env_id="classic/tictactoe-v3")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@each(ALL)
def test_a_run_moves_from_a_gpu_to_a_cpu_and_back(script, tmp_path):
    for steps, cuda in ((64, True), (128, False), (192, True)):
        assert script.train(tmp_path, cuda=cuda, resume=True, total_timesteps=steps)["global_step"] >= steps
