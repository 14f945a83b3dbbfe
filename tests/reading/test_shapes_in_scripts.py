"""What the scripts do themselves about an env's shape: masks, nested keys, wrappers and moving Boxes."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import shape_envs
from gymnasium import spaces
from scripts import DDPG, DQN, PPO_BOUNDED, PPO_FULL, PPO_MASK, SELFPLAY, each, episodes, fingerprint

from mask_tools import InputError
from mask_tools.reading.actions import Actions
from mask_tools.reading.observations import Observations

ONE_PLAYER = [PPO_MASK, PPO_FULL, DQN]
BOUNDED = [DDPG, PPO_BOUNDED]
BITS = np.array([1, 0, 1, 1, 0, 0, 0, 1, 1, 1, 0, 1])
STACK = 'gymnasium.wrappers:FrameStackObservation{"stack_size": 2}'


def named(name, *wrappers, **kwargs):
    return {"env_id": f"shape_envs:{name}", "env_kwargs": json.dumps(kwargs), "env_wrapper": wrappers}


def limit(steps):
    return f'gymnasium.wrappers:TimeLimit{{"max_episode_steps": {steps}}}'


@pytest.mark.parametrize(
    "space, shape",
    [
        (spaces.Discrete(12), (3, 4)),
        (spaces.Discrete(12), (12, 1)),
        (spaces.Discrete(12), (2, 3, 2)),
        (spaces.MultiDiscrete([4, 2, 4, 2]), (1, 12)),
        (spaces.MultiDiscrete([4, 2, 4, 2]), (2, 6)),
        (spaces.MultiDiscrete([[4, 2], [4, 2]]), (2, 6)),
        (spaces.MultiDiscrete([4, 4, 4]), (3, 4)),
        (spaces.MultiBinary(6), (6, 2)),
    ],
)
def test_a_mask_of_the_right_size_is_read_row_by_row_alone_and_in_a_batch(space, shape):
    assert Actions(space).mask(BITS.reshape(shape)).tolist() == BITS.tolist()
    batch = np.array([BITS, 1 - BITS, BITS[::-1]])
    masks = Actions(space).mask(batch.reshape(3, *shape), np.array([True, False, True]))
    assert masks.tolist() == batch[::2].tolist()


@pytest.mark.parametrize(
    "space, shape",
    [
        (spaces.MultiDiscrete([4, 4, 4]), (4, 3)),  # a column for each component
        (spaces.MultiDiscrete([4, 2, 4, 2]), (3, 4)),
        (spaces.MultiDiscrete([3, 4]), (3, 4)),  # a table of pairs
        (spaces.MultiBinary(6), (2, 6)),
        (spaces.Discrete(6), (2, 6)),  # stacked frames
    ],
)
def test_a_mask_in_a_doubtful_shape_is_refused_with_no_false_hint(space, shape):
    with pytest.raises(InputError, match="expected") as refusal:
        Actions(space).mask(BITS.reshape(shape))
    assert "--mask-indices" not in str(refusal.value)


@pytest.mark.parametrize("shape", [3, (3, 1)])
def test_one_entry_a_switch_means_that_it_may_be_on(shape):
    assert Actions(spaces.MultiBinary(shape)).mask([1, 0, 1]).tolist() == [1, 1, 1, 0, 1, 1]


def test_a_list_of_switches_is_refused_and_never_forces_them_on():
    with pytest.raises(InputError, match="--mask-indices expects"):
        Actions(spaces.MultiBinary(3), mask_indices=True).mask([1, 0, 1])


@each([PPO_MASK, PPO_FULL])
def test_switches_train_and_the_script_says_how_it_read_them(script, tmp_path, capsys):
    script.train_flat(tmp_path, **named("Levers"))  # which raises at a masked switch
    assert "may be on" in capsys.readouterr().out


@each(ONE_PLAYER)
def test_a_shaped_or_nested_mask_gives_the_run_of_a_plain_one(script, tmp_path):
    script.train_flat(tmp_path / "plain", **named("Doors"))
    script.train_flat(tmp_path / "shaped", **named("Shaped"))
    script.train_flat(tmp_path / "nested", **named("DeepKey"), mask_source="obs:hall.action_mask")
    assert fingerprint(tmp_path / "shaped") == fingerprint(tmp_path / "plain") == fingerprint(tmp_path / "nested")


def test_a_nested_mask_never_reaches_the_network():
    env = shape_envs.DeepKey()
    obs, _ = env.reset(seed=0)
    assert Observations(env.observation_space, "obs:hall.action_mask")(obs).tolist() == obs["hall"]["lamps"].tolist()


@each([PPO_MASK])
def test_wrappers_get_their_keywords_and_a_resume_needs_the_same_ones(script, tmp_path):
    script.train_flat(tmp_path, **named("Doors", limit(2)))
    before = fingerprint(tmp_path)
    assert {episode["length"] for episode in episodes(tmp_path)} == {"2"}
    for wrappers in ([], [limit(1)], [limit(2), STACK]):
        with pytest.raises(InputError, match=r'trained with .*TimeLimit\{"max_episode_steps": 2\}\', not'):
            script.train_flat(tmp_path, **named("Doors", *wrappers), resume=True)
    assert fingerprint(tmp_path) == before
    result = script.train_flat(tmp_path, **named("Doors", limit(2)), resume=True, total_timesteps=128)
    assert result["global_step"] >= 128


def test_wrappers_apply_in_order_and_stack_frames_once_the_mask_is_out_of_the_observation(tmp_path, capsys):
    out = 'mask_tools:MaskInInfo{"source": "obs:mask"}'
    PPO_MASK.train(tmp_path / "right", **named("OtherKey", out, STACK))
    assert "the network has 4 inputs" in capsys.readouterr().out
    with pytest.raises(InputError, match=r"(?s)expected a mask of 6.*mask_tools.doctor"):
        PPO_MASK.train(tmp_path / "wrong", **named("OtherKey", STACK), mask_source="obs:mask")


@pytest.mark.parametrize(
    "wrapper, cause",
    [
        ("TimeLimit", "expected module:Name"),
        ("gymnasium.wrappers:Missing", "expected module:Name"),
        ("no_such_module:Name", "No module named"),
        ("gymnasium.wrappers:TimeLimit", "max_episode_steps"),
        ("gymnasium.wrappers:TimeLimit{max_episode_steps: 2}", "JSONDecodeError"),
    ],
)
def test_a_wrapper_that_cannot_be_applied_is_named(wrapper, cause, tmp_path):
    with pytest.raises(InputError, match=f"cannot apply --env-wrapper .*{cause}"):
        PPO_MASK.train(tmp_path, **named("Doors", wrapper))


def test_a_second_wrapper_flag_does_not_silently_replace_the_first(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["ppo_mask.py", "--env-wrapper", limit(2), "--env-wrapper", STACK])
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # so that it is put back
    with pytest.raises(InputError, match="give --env-wrapper once"):
        PPO_MASK.module.Args.from_command_line()


@each(BOUNDED)
@pytest.mark.parametrize("name", ["BoxReplaced", "BoxEdited"])
def test_a_box_that_moves_is_followed_and_is_an_error_if_said_to_be_fixed(script, name, tmp_path):
    assert script.train(tmp_path / "space", **named(name), bounds_source="space")["eval_return_mean"] > 0
    with pytest.raises(InputError, match=r"Box has moved.*--bounds-source space"):
        script.train(tmp_path / "none", **named(name), bounds_source="none")


@each([PPO_MASK, DDPG])
@pytest.mark.parametrize("name", ["Bare", "FourValues", "NoSeed", "NoInfo", "Relay", "SideBySide", "NeedsConfig"])
def test_a_message_about_an_env_points_to_the_doctor_and_says_how_to_get_it(script, name, tmp_path):
    with pytest.raises(InputError, match=r"mask_tools.doctor.*pip install") as refusal:
        script.train(tmp_path, **named(name))
    assert ("--env-kwargs" in str(refusal.value)) == (name == "NeedsConfig")


@pytest.mark.parametrize("env_id", ["envs.mine:Mine", "envs:Mine-v0", "envs.maze:MazeEnv"])
def test_a_users_folder_that_our_envs_hides_is_refused(env_id, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("envs").mkdir()  # with no __init__.py, any real package of that name wins
    Path("envs/mine.py").write_text("from shape_envs import Doors as Mine")
    Path("envs/maze.py").write_text("from shape_envs import Doors as MazeEnv")
    with pytest.raises(InputError, match=r"envs.__init__\.py.*an __init__\.py"):
        PPO_MASK.train(tmp_path / "run", env_id=env_id)


@pytest.mark.parametrize("lacking", ["no_such_simulator", "depot"])  # the second begins like the env's own name
def test_a_module_that_the_env_lacks_is_named_alone(lacking, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    package = tmp_path / f"depots_{lacking}"
    package.mkdir()
    (package / "__init__.py").touch()
    (package / "yard.py").write_text(f"import {lacking}")
    with pytest.raises(InputError, match=f"No module named '{lacking}' .*yard.py:1") as refusal:
        PPO_MASK.train(tmp_path / "run", env_id=f"{package.name}.yard:Yard")
    assert "__init__.py" not in str(refusal.value)


def through_shimmy():
    import pyspiel
    import shimmy

    return shimmy.OpenSpielCompatibilityV0(pyspiel.load_game("tic_tac_toe"))


@pytest.mark.parametrize(("script", "wrappers"), [(DQN, ()), (SELFPLAY, ()), (PPO_MASK, ("mask_tools:Versus",))])
def test_openspiel_through_shimmy_is_refused_with_the_adapter_to_use(script, wrappers, tmp_path):
    pytest.importorskip("pyspiel")
    pytest.importorskip("shimmy")
    with pytest.raises(InputError, match=r"wrong rewards.*mask_tools\.OpenSpiel"):
        script.train(tmp_path, env_id=f"{__name__}:through_shimmy", env_kwargs="{}", env_wrapper=wrappers)
