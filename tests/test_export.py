"""An exported file gives the policy's actions on the env's own states, in a process that has nothing of ours."""

import resource
import subprocess
import sys

import numpy as np
import pytest
import torch
import toy_envs
from gymnasium import spaces
from scripts import (
    DDPG,
    DQN,
    LSTM,
    PER_ACTION,
    PPO_BOUNDED,
    PPO_FULL,
    PPO_MASK,
    ROOT,
    SELFPLAY,
    TEAM,
    as_script,
    checkpoint,
    each,
)

from mask_tools import InputError, export, make_env, read_checkpoint
from mask_tools.exporting import examples, files, inputs

USER = """
import sys
import numpy as np

inputs = dict(np.load("states.npz"))
if sys.argv[1].endswith(".onnx"):
    sys.modules["torch"] = None
    import onnxruntime
    [actions] = onnxruntime.InferenceSession(sys.argv[1]).run(None, inputs)
else:
    import torch
    actions = torch.export.load(sys.argv[1]).module()(*map(torch.from_numpy, inputs.values())).numpy()
assert not {"mask_tools", "ppo_mask", "envs", "gymnasium"} & set(sys.modules)
np.save("actions.npy", actions)
"""


@pytest.fixture(autouse=True)
def fewer_states(monkeypatch):
    monkeypatch.setattr(examples, "MOST_STATES", 100)


def exported(run_dir, suffix=".pt2", **flags):
    """Exports the run, and gives a function from inputs by name to a list of outputs."""
    out = run_dir / f"policy{suffix}"
    export.main(export.Args(run_dir, out, **flags))
    return (files.onnx_runner if suffix == ".onnx" else files.pt2_runner)(out.read_bytes())


def visited(env, count):
    rng = np.random.default_rng(0)
    obs, _ = env.reset(seed=0)
    for _ in range(count):
        mask = np.array(env.unwrapped.action_masks(), bool)
        yield obs, mask
        parts = np.split(mask * rng.random(len(mask)), np.cumsum(getattr(env.action_space, "nvec", [0]))[:-1])
        obs, _, terminated, truncated, _ = env.step(np.squeeze([part.argmax() for part in parts])[()])
        if terminated or truncated:
            obs, _ = env.reset()


@pytest.mark.parametrize(
    ("script", "suffix", "env_id", "flags"),
    [
        (PPO_MASK, ".pt2", "envs:Packing-v0", {}),
        (PPO_MASK, ".onnx", "envs:Harvest-v0", {"sparse_obs": True}),
        (DQN, ".onnx", "envs:Maze-v0", {"dueling": True}),
        (PER_ACTION, ".onnx", "item_envs:Tolls", {"hidden_sizes": (8, 8)}),
        (PER_ACTION, ".pt2", "item_envs:Network", {"hidden_sizes": (8, 8)}),
        (PER_ACTION, ".onnx", "item_envs:Line", {"hidden_sizes": (8, 8), "attention": True}),
    ],
    ids=lambda value: getattr(value, "name", value if isinstance(value, str) else ""),
)
def test_a_file_plays_like_the_policy(script, suffix, env_id, flags, tmp_path):
    script.train(tmp_path, env_id=env_id, total_timesteps=200, eval_episodes=0, **flags)
    run = exported(tmp_path, suffix)

    policy = script.module.load(tmp_path)  # with no env
    expected, each_state = [], []
    for obs, mask in visited(make_env(env_id, {}), 200):
        expected.append(policy(obs, mask))
        each_state.append(inputs.named_inputs(policy.observations, obs) | {"mask": mask})
    states = examples.batched(each_state)
    states["mask"][-1] = False
    if script is PPO_MASK:
        np.savez(tmp_path / "states.npz", **states)
        subprocess.run([sys.executable, "-I", "-c", USER, f"policy{suffix}"], cwd=tmp_path, check=True)
    *actions, of_the_empty_mask = np.load(tmp_path / "actions.npy") if script is PPO_MASK else run(states)[0]
    assert np.array_equal(actions, expected[:-1])
    assert (of_the_empty_mask == -1).all()


def test_entries_of_every_kind_and_an_observation_of_nan(tmp_path):
    PPO_MASK.train(tmp_path, env_id="item_envs:Mixed", eval_episodes=0)
    given = {"clock": np.array([[1e9], [np.nan]]), "colours": np.ones((2, 5), np.int64), "day": np.array([3, 3])}
    given |= {"sizes": np.ones((2, 5, 2), np.float32), "mask": np.eye(5, dtype=bool)[[4, 0]]}
    assert exported(tmp_path, ".onnx")(given)[0].tolist() == [14, 9]  # its actions start at 10


def test_a_dicts_keys_may_be_the_names_of_operators_and_of_other_inputs(tmp_path, monkeypatch):
    keys = ["action", "cat", "index", "linear", "seat", "view"]
    monkeypatch.setitem(toy_envs.OBSERVATION_SPACES, "keys", spaces.Dict({key: spaces.Discrete(3) for key in keys}))
    PPO_MASK.train(tmp_path, env={"obs": "keys"}, eval_episodes=0)
    given = {key.replace("action", "obs_action"): np.array([2]) for key in keys} | {"mask": np.ones((1, 6), bool)}
    assert exported(tmp_path, ".onnx")(given)[0] == PPO_MASK.module.load(tmp_path)(dict.fromkeys(keys, 2), [1] * 6)


def change_checkpoint(run_dir, weights=None, **keys):
    stored = checkpoint(run_dir) | keys | {"probes": []}
    for name, value in (weights or {}).items():
        stored["state"]["agent"][name][:] = torch.as_tensor(value)
    torch.save(stored, run_dir / "checkpoint.pt")


@pytest.mark.parametrize("suffix", [".pt2", ".onnx"])
def test_a_run_that_samples_takes_its_noise_as_an_input(suffix, tmp_path, capsys):
    PPO_MASK.train(tmp_path, env={"n": 4, "obs": "discrete"}, eval_episodes=0, eval_sample=True)
    change_checkpoint(tmp_path, {"actor.2.weight": 0, "actor.2.bias": np.log([1, 9, 3, 4])})
    given = {"obs": np.zeros(4000, np.int64), "mask": np.tile([True, False, True, True], (4000, 1))}
    noise = np.random.default_rng(0).random((4000, 1, 4), np.float32)
    noise[0] = 1
    [actions] = exported(tmp_path, suffix)(given | {"noise": noise})
    assert np.bincount(actions) / 4000 == pytest.approx([1 / 8, 0, 3 / 8, 4 / 8], abs=0.02)
    assert "noise: float32 (batch, 1, 4)" in capsys.readouterr().out
    if suffix == ".pt2":
        assert set(exported(tmp_path, greedy=True)(given)[0]) == {3}


def test_a_game_takes_the_seat_only_if_it_needs_it(tmp_path):
    SELFPLAY.train(tmp_path, env_id="classic/tictactoe-v3", env_kwargs="{}", eval_episodes=0)
    given = {"observation": np.zeros((2, 3, 3, 2), np.int8), "mask": np.eye(9, dtype=bool)[[7, 2]]}
    assert exported(tmp_path, greedy=True, env_id="classic/tictactoe-v3")(given)[0].tolist() == [7, 2]

    # Seat i lights hidden unit i + 1, which votes for action i + 1.
    weights = {"actor_seat.weight": 100 * np.eye(3, 8), "actor.2.weight": 100 * np.eye(9, 8)}
    change_checkpoint(tmp_path, weights, needs_seat=True, greedy=True)
    given |= {"mask": np.ones((2, 9), bool), "seat": np.array([0, 1])}
    assert exported(tmp_path)(given)[0].tolist() == [1, 2]


def test_a_recurrent_policy_takes_its_memory_and_gives_the_next(tmp_path):
    LSTM.train(tmp_path, env={"nvec": [3, 5]}, lstm_size=4, eval_episodes=0)
    run, policy = exported(tmp_path, ".onnx"), LSTM.module.load(tmp_path)
    memory = np.zeros((1, 2, 4), np.float32)
    for obs, mask in visited(LSTM.make(nvec=[3, 5]), 20):
        [action], memory = run({"obs": obs[None], "mask": mask[None], "memory": memory})
        assert action.tolist() == policy(obs, mask).tolist()
    assert memory == pytest.approx(policy.player.memory.numpy(), abs=1e-5)


@pytest.mark.parametrize(("script", "suffix"), [(DDPG, ".onnx"), (PPO_BOUNDED, ".pt2")], ids=["ddpg", "ppo"])
def test_a_continuous_action_lies_between_its_bounds(script, suffix, tmp_path):
    script.train(tmp_path, eval_episodes=0)
    obs, low, high = np.float32([0.1, 0.2, 0.3]), np.array([-2.5, 3]), np.array([-2.0, 3])
    given = {"obs": np.array([obs, obs]), "low": np.array([low, high]), "high": np.array([high, low])}
    [[action, of_crossed_bounds]] = exported(tmp_path, suffix)(given)
    assert action == pytest.approx(script.module.load(tmp_path)(obs, low, high))
    assert -2.5 < action[0] < -2 and action[1] == 3 and np.isnan(of_crossed_bounds[0])


def test_sampling_that_no_input_can_drive_is_refused(tmp_path):
    PPO_BOUNDED.train(tmp_path, eval_episodes=0, eval_sample=True)
    with pytest.raises(InputError, match=r"plays by sampling.*--greedy"):
        exported(tmp_path)


def train_edited(tmp_path, old, new):
    text = PPO_MASK.path.read_text()
    assert old in text
    path = tmp_path / "mine.py"
    path.write_text(text.replace(old, new) + f"\nopen({str(tmp_path / 'executed')!r}, 'w').close()\n")
    edited = as_script(PPO_MASK, path.read_text())
    edited.module.__file__ = str(path)
    edited.train(tmp_path / "run", env_id="envs:Packing-v0", eval_episodes=0)
    (tmp_path / "executed").unlink()
    return export.Args(tmp_path / "run", tmp_path / "policy.pt2", path)


def test_an_edited_script_is_executed_only_when_it_is_named(tmp_path):
    args = train_edited(tmp_path, "nn.Tanh", "nn.ELU")
    with pytest.raises(InputError, match=r"differs from our ppo_mask\.py.*--script"):
        export.main(export.Args(args.run_dir, args.out))
    assert not (tmp_path / "executed").exists()
    export.main(args)
    assert args.out.exists()

    args.script.write_text("from mask_tools.released import add_released_names")
    with pytest.raises(InputError, match=r"CHANGELOG\.md"):
        export.main(args)


def test_a_file_that_plays_differently_is_not_written(tmp_path):
    old = "saved.policy(Agent(saved.obs_space, saved.nvec, saved.args))"
    outside_act = f"policy = {old}\n    policy.form.to_env = lambda action, mask: mask.argmax()\n    return policy"
    args = train_edited(tmp_path, f"return {old}", outside_act)
    args.out.write_text("the last good one")
    with pytest.raises(InputError, match="differs from the policy's"):
        export.main(args)
    assert args.out.read_text() == "the last good one"


def test_an_edit_that_branches_on_a_value_is_refused(tmp_path):
    args = train_edited(tmp_path, "dist.mode if greedy", "dist.mode if greedy and mask.any()")
    with pytest.raises(InputError, match="cannot trace"):
        export.main(args)


def test_a_checkpoint_without_spaces_needs_its_env(tmp_path):
    run_dir = ROOT / "tests/checkpoints/v2/ppo_mask"
    with pytest.raises(InputError, match="--env-id"):
        export.main(export.Args(run_dir, tmp_path / "policy.pt2"))
    flags = read_checkpoint(run_dir)["args"]
    export.main(export.Args(run_dir, tmp_path / "policy.pt2", env_id=flags["env_id"], env_kwargs=flags["env_kwargs"]))
    assert (tmp_path / "policy.pt2").exists()


def test_a_folder_that_cannot_be_written_gives_one_line_and_keeps_what_it_had(tmp_path):
    PPO_MASK.train(tmp_path / "run", eval_episodes=0)
    out = tmp_path / "policy.pt2"
    out.write_text("the last good one")
    with pytest.raises(InputError, match=r"^cannot write [^\n]*$"):
        export.main(export.Args(tmp_path / "run", out / "policy.pt2"))  # read-only would not stop root, but this does

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))  # a write fails halfway, as on a full disk
    try:
        with pytest.raises(InputError, match=r"^cannot write [^\n]*$"):
            export.main(export.Args(tmp_path / "run", out))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path.name for path in tmp_path.iterdir()} == {"run", out.name} and out.read_text() == "the last good one"


def test_what_is_too_large_for_a_file_is_refused(tmp_path, monkeypatch):
    PER_ACTION.train(tmp_path, env_id="item_envs:Network", eval_episodes=0)
    monkeypatch.setattr(files, "MOST_ONNX_BYTES", 100)
    with pytest.raises(InputError, match=r"at most 100: use \.pt2"):
        exported(tmp_path, ".onnx")
    monkeypatch.setattr(inputs, "MOST_NODES", 2)
    with pytest.raises(InputError, match="at most 2 nodes"):
        exported(tmp_path)
    assert not list(tmp_path.glob("*policy*"))


@each([PPO_FULL, TEAM])
def test_what_cannot_be_one_file_is_refused_with_the_reason(script, tmp_path):
    script.train(tmp_path, eval_episodes=0)
    with pytest.raises(InputError, match="cannot be one file: it"):
        exported(tmp_path)
