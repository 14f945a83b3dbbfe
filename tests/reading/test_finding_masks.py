"""Every place and form of a flat mask, in every script that reads one. The envs raise on an illegal action."""

import json

import gymnasium as gym
import numpy as np
import pytest
import toy_envs
from gymnasium import spaces
from gymnasium.spaces import Discrete
from scripts import DQN, MASKED_PPO, PPO_FULL, PPO_MASK, SELFPLAY, checkpoint, each, episodes, fingerprint, scalars

from mask_tools.errors import InputError
from mask_tools.reading.actions import Actions

MASKED = [PPO_MASK, PPO_FULL, DQN]  # they share the reading of masks with all the others


@each([PPO_MASK, DQN])
def test_one_mask_gives_one_run_wherever_and_however_it_is_offered(script, tmp_path, capsys):
    ways = [
        ({}, {}, "method:action_masks"),
        ({"key": "valid_action_mask", "form": "list"}, {}, "method:valid_action_mask"),
        ({"place": "obs", "form": "float"}, {}, "obs:action_mask"),
        ({"place": "obs", "key": "valid_actions"}, {}, "obs:valid_actions"),
        ({"place": "info", "form": "int8"}, {}, "info:action_mask"),
        ({"place": "info", "key": "valid_actions", "form": "indices"}, {"mask_indices": True}, "info:valid_actions"),
        ({"place": "attr", "form": "tensor"}, {}, "attr:action_mask"),
        ({"place": "tuple"}, {"mask_source": "obs:1"}, "obs:1"),
        *(
            ({"place": at, "key": "ok"}, {"mask_source": f"{at}:ok"}, f"{at}:ok")
            for at in ("method", "obs", "info", "attr")
        ),
    ]
    for i, (env, flags, source) in enumerate(ways):
        script.train_flat(tmp_path / str(i), env=env, **flags)
        assert f"legal actions from {source}\n" in capsys.readouterr().out
        assert fingerprint(tmp_path / str(i)) == fingerprint(tmp_path / "0")


@each(MASKED)
@pytest.mark.parametrize("outer", [None, "action_masks", "valid_action_mask"])
def test_a_method_is_found_under_wrappers_and_the_outermost_wins(script, outer, tmp_path):
    flags = {"mask_source": f"method:{outer}"} if script is SELFPLAY and outer else {}  # Solo flattens the wrappers
    script.train_flat(tmp_path, "wrapped", {"outer": outer}, **flags)
    assert checkpoint(tmp_path)["source"] == f"method:{outer or 'action_masks'}"


@each(MASKED)
def test_two_masks_that_disagree_ask_which(script, tmp_path):
    with pytest.raises(InputError, match=r"method:action_masks and obs:action_mask disagree.*--mask-source"):
        script.train_flat(tmp_path, "two_masks")
    assert script.train_flat(tmp_path, "two_masks", mask_source="obs:action_mask")["global_step"] >= 64


@each([PPO_MASK, PPO_FULL])
@pytest.mark.parametrize(
    ("env", "flags", "message"),
    [
        ({"place": "nowhere"}, {}, r"method:action_masks, .*obs:valid_actions, .*attr:action_mask\. reset\(\) must"),
        ({"place": "info", "key": "action_maks"}, {}, "no action mask in .*info:action_mask.*--mask-source none"),
        ({"place": "info"}, {"mask_source": "info:action_maks"}, r"no action mask in info:action_maks\."),
        ({}, {"mask_source": "action_masks"}, "with --mask-source method:NAME"),
        ({"form": "short"}, {}, "expected a mask of 6 zeros and ones.* found 5 values"),
        ({"form": "additive"}, {}, "zeros and ones, 1 for legal, found 6 values .*-inf"),
        ({"form": "indices"}, {}, "found 3 values .*--mask-indices"),
        ({"form": "int8"}, {"mask_indices": True}, r"--mask-indices expects distinct actions of Discrete\(6\)"),
        ({"place": "info", "fault": "missing", "fault_at": 1}, {}, "step 0: the mask is missing from info:action_mask"),
        ({"fault": "empty", "fault_at": 0}, {}, "env 0, step 0: the mask is empty.* Allow one value"),
        ({"fault": "empty", "fault_at": 1}, {"async_envs": True}, "env 0, step 3: the mask is empty"),
    ],
)
def test_a_missing_or_wrong_mask_is_an_error_that_says_what_helps(script, env, flags, message, tmp_path):
    with pytest.raises(InputError, match=message):
        script.train_flat(tmp_path, env=env, **flags)


def test_a_boolean_mask_of_two_actions_is_not_taken_for_a_list_of_them():
    actions = Actions(Discrete(2), mask_indices=True)
    assert actions.mask_from_indices([1]).tolist() == [False, True]
    with pytest.raises(InputError, match="expects distinct actions"):
        actions.mask_from_indices([True, False])


@each(MASKED)
def test_training_unmasked_must_be_asked_for(script, tmp_path):
    toy_envs.Tolerant.forbidden = 0
    script.train_flat(tmp_path / "masked", "Tolerant")
    assert toy_envs.Tolerant.forbidden == 0
    script.train_flat(tmp_path / "unmasked", "Tolerant", mask_source="none")
    assert toy_envs.Tolerant.forbidden > 10


@each([PPO_MASK, PPO_FULL])  # DQN needs the mask after a time limit
def test_an_empty_mask_is_fine_at_the_end_of_an_episode(script, tmp_path):
    assert np.isfinite(script.train_flat(tmp_path, env={"fault": "empty_at_end"})["eval_return_mean"])


@each(MASKED)
def test_an_empty_mask_can_be_taken_as_the_end(script, tmp_path, monkeypatch):
    monkeypatch.setattr(toy_envs.Forever, "action_masks", lambda self: [self.t < 3, False])
    script.train_flat(tmp_path, "Forever", end_on_empty_mask=True)
    assert {row["length"] for row in episodes(tmp_path)} == {"3"}


@each(MASKED)
@pytest.mark.parametrize(
    ("env", "async_envs"),
    [
        ({"n": 1296, "place": "obs", "key": "valid_actions", "obs": "int32"}, False),
        ({"n": 100, "place": "obs", "form": "float"}, True),
        ({"start": -3}, False),
    ],
)
def test_every_weight_matrix_trains_and_no_illegal_action_is_sent(script, env, async_envs, tmp_path):
    script.train_flat(tmp_path / "frozen", env=env, learning_rate=0.0)
    script.train_flat(tmp_path / "trained", env=env, async_envs=async_envs)
    frozen, trained = (checkpoint(tmp_path / name)["state"]["agent"] for name in ("frozen", "trained"))
    assert all(not frozen[name].equal(trained[name]) for name in trained if "weight" in name)


@each(MASKED_PPO)
@pytest.mark.parametrize(
    "space", [{"nvec": [4]}, {"nvec": [3, 2]}, {"nvec": [3, 2], "start": [0, -1]}, {"nvec": [4, 4]}]
)
def test_a_mask_per_component_gives_the_same_run_as_a_flat_one(script, space, tmp_path):
    script.train_flat(tmp_path / "flat", env=space)
    script.train_flat(tmp_path / "ragged", env=space | {"form": "ragged"})
    script.train_flat(tmp_path / "listed", env=space | {"form": "ragged_indices"}, mask_indices=True)
    assert fingerprint(tmp_path / "flat") == fingerprint(tmp_path / "ragged") == fingerprint(tmp_path / "listed")


@each(MASKED_PPO)
def test_multibinary_takes_two_entries_a_bit(script, tmp_path):
    script.train_flat(tmp_path, env={"n": 3, "binary": True})
    policy = script.module.load(tmp_path, script.make("Masked", n=3, binary=True))
    assert policy(np.zeros(3), [0, 1, 1, 0, 0, 1]).tolist() == [1, 0, 1]


class Numbered(gym.ActionWrapper):
    """The same actions as a Box of integers that starts at `low`."""

    def __init__(self, env, low, dtype):
        super().__init__(env)
        self.low = low
        high = np.ravel(env.nvec) - 1 + low
        self.action_space = spaces.Box(low, high.astype(dtype).reshape(env.action_space.shape), dtype=dtype)

    def action(self, action):
        assert self.action_space.contains(action)
        return (action.astype(int) - self.low)[()]


def numbered(low, dtype, game, **kwargs):
    env = Numbered(toy_envs.Conditional(**kwargs), low, dtype)
    return toy_envs.Solo(env) if game else env


@pytest.mark.parametrize(
    ("script", "space", "low", "dtype"),
    [
        *((script, {"nvec": [3, 2]}, -1, "int32") for script in MASKED_PPO),
        (PPO_MASK, {"nvec": [256]}, 0, "uint8"),
        (DQN, {"n": 6}, 2, "int32"),
    ],
)
def test_a_box_of_integers_gives_the_run_of_the_discrete_space(script, space, low, dtype, tmp_path):
    kwargs = json.dumps(space | {"low": low, "dtype": dtype, "game": script is SELFPLAY})
    script.train(tmp_path / "box", env_id=f"{__name__}:numbered", env_kwargs=kwargs)
    script.train(tmp_path / "plain", "Conditional", space)
    assert fingerprint(tmp_path / "box") == fingerprint(tmp_path / "plain")
    nvec = space.get("nvec", [6])
    only_the_last = np.concatenate([np.arange(n) == n - 1 for n in nvec])
    action = script.module.load(tmp_path / "box")(np.zeros(3), only_the_last)
    assert action.dtype == dtype and action.ravel().tolist() == [low + n - 1 for n in nvec]


def test_a_box_of_integers_needs_no_mask_if_that_is_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr(toy_envs.Conditional, "allows", lambda *_: True)
    flags = {"env_id": f"{__name__}:numbered", "env_kwargs": '{"low": 1, "dtype": "int32", "game": false}'}
    PPO_MASK.train(tmp_path, mask_source="none", **flags)
    assert set(scalars(tmp_path)["masks/legal_share"]) == {1}


@each([*MASKED_PPO, DQN])
def test_a_loaded_policy_obeys_and_checks_the_mask(script, tmp_path):
    script.train_flat(tmp_path)
    policy = script.module.load(tmp_path, script.make("Masked"))
    assert [policy(np.zeros(3), mask) for mask in np.eye(6)] == list(range(6))
    if script is not DQN:
        assert {policy(np.zeros(3), [0, 1, 0, 1, 0, 0], deterministic=False) for _ in range(100)} == {1, 3}
    for mask, message in (([0] * 6, "empty"), ([1] * 5, "expected a mask of 6"), (None, "found None")):
        with pytest.raises(InputError, match=message):
            policy(np.zeros(3), mask)


def test_ragged_parts_of_the_wrong_sizes_are_refused_even_if_their_total_fits():
    with pytest.raises(InputError, match=r"of sizes \[3, 2\], found \[2, 3\]"):
        Actions(spaces.MultiDiscrete([3, 2])).mask([[1, 0], [1, 0, 0]])


def test_a_method_that_needs_an_argument_is_not_taken_for_the_mask(tmp_path):
    PPO_MASK.train(tmp_path, env_id="Taxi-v4", eval_episodes=0)
    assert checkpoint(tmp_path)["source"] == "info:action_mask"


def test_a_mask_under_another_name_is_shown_and_a_file_name_does_for_a_module(tmp_path):
    with pytest.raises(InputError, match=r"its info is \{'legal': array"):
        PPO_MASK.train(tmp_path, env={"place": "info", "key": "legal"}, env_id="toy_envs.py:Masked")
