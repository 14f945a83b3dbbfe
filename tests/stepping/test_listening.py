"""An env's own report of an illegal action is heard, whatever our reading of its mask says."""

import json
import re

import gymnasium as gym
import numpy as np
import pytest
import torch
import toy_envs
from gymnasium import spaces
from pettingzoo.utils import BaseWrapper
from scripts import DQN, EVERY_SCRIPT, PPO_FULL, PPO_MASK, SELFPLAY, checkpoint, each, scalars

from mask_tools.errors import InputError
from mask_tools.reading.complaints import complaints
from mask_tools.stepping.making import make_env

REPORT = "reports that the action"


class Doors(gym.Env):
    """One door of three is locked. The env counts the tries of it, and reports each."""

    observation_space = spaces.Discrete(3)
    action_space = spaces.Discrete(3, start=5)
    tries = 0

    def __init__(self, inverted=False):
        self.inverted = inverted

    def show(self):
        self.locked = int(self.np_random.integers(3))
        return self.locked, {"action_mask": (np.arange(3) == self.locked) == self.inverted}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.show()

    def step(self, action):
        tried = action - 5 == self.locked
        Doors.tries += tried
        self.steps += 1
        obs, info = self.show()
        return obs, 0.0, self.steps == 3, False, info | ({"illegal_action": 1} if tried else {})


def many_doors(num_envs, mode, inverted=True):
    return gym.vector.SyncVectorEnv([lambda: Doors(inverted)] * num_envs, autoreset_mode=mode)


class Grumbles(gym.Wrapper):
    def step(self, action):
        *rest, info = self.env.step(action)
        return *rest, info | {"invalid_action": np.array([False, True])}


class FirstSeatGrumbles(BaseWrapper):
    """The report stays in that seat's info for the rest of the game."""

    def step(self, action):
        mover = self.agent_selection
        super().step(action)
        if mover == "player_1" and action is not None:
            Doors.tries += 1
            self.unwrapped.infos[mover] = {"illegal_move": True}


def grumbling_toy(toy, game):
    env = Grumbles(make_env(toy if ":" in toy else f"toy_envs:{toy}", {}))
    return toy_envs.Solo(env) if game else env


def grumbling_game():
    return FirstSeatGrumbles(make_env("classic/tictactoe-v3", {}))


def train(script, run_dir, env, kwargs, **flags):
    Doors.tries = 0
    return script.train(run_dir, env_id=f"{__name__}:{env}", env_kwargs=json.dumps(kwargs), **flags)


@pytest.mark.parametrize(
    "value", [True, 1, 2.0, np.True_, np.array([0, 1]), [[0], [0, 1]], torch.tensor(True), "occupied", {"x": True}]
)
def test_a_report_may_take_any_form(value):
    assert complaints({"illegal_action": value, "other": True}) == ["illegal_action"]


@pytest.mark.parametrize("value", [False, 0, None, "", [], np.zeros(2), [None, None], {"x": False, "_x": True}])
def test_an_empty_report_is_none(value):
    assert complaints({"illegal_action": value}) == []


INVERTED = pytest.mark.parametrize(
    ("env", "kwargs"),
    [("Doors", {"inverted": True}), ("many_doors", {"mode": "NextStep"}), ("many_doors", {"mode": "SameStep"})],
)


@each([PPO_MASK, DQN])
@INVERTED
@pytest.mark.parametrize("async_envs", [False, True])
def test_the_first_report_saves_and_stops_the_run(script, env, kwargs, async_envs, tmp_path):
    with pytest.raises(InputError, match=r"(?s)info:action_mask.*inverted.*--allow-illegal") as caught:
        train(script, tmp_path, env, kwargs, async_envs=async_envs)
    action, mask = re.search(r"action (\d) was illegal.* gave \[(.*?)\]", str(caught.value)).groups()
    assert mask.split() == ["1" if door == action else "0" for door in "567"]
    assert Doors.tries <= 3 and checkpoint(tmp_path)["illegal_actions_reported"] == 1


@each([PPO_MASK, DQN])
@INVERTED
def test_a_run_that_allows_them_counts_as_the_env_does(script, env, kwargs, tmp_path):
    result = train(script, tmp_path, env, kwargs, eval_every=30, allow_illegal=True)
    assert result["illegal_actions_reported"] == Doors.tries > 64
    assert sum(scalars(tmp_path)["masks/illegal_actions_reported"]) >= result["global_step"]


@each(EVERY_SCRIPT)
def test_every_script_stops_and_goes_on_only_if_allowed(script, tmp_path):
    kwargs = {"toy": script.toy, "game": script is SELFPLAY}
    with pytest.raises(InputError, match=REPORT) as caught:
        train(script, tmp_path, "grumbling_toy", kwargs)
    if script is PPO_FULL:  # the answers that it was given, not the flat stand-in of ones
        assert "0" in str(caught.value).partition("gave [")[2].partition("]")[0]
    assert "go on with" in caught.value.__notes__[0] and not (tmp_path / "result.json").exists()
    result = train(script, tmp_path, "grumbling_toy", kwargs, resume=True, allow_illegal=True, eval_episodes=0)
    assert result["illegal_actions_reported"] == 1 + result["global_step"]


@each([PPO_MASK, DQN])
def test_a_report_in_the_evaluation_leaves_the_model_and_no_score(script, tmp_path):
    trained = train(script, tmp_path, "Doors", {}, eval_episodes=0)
    with pytest.raises(InputError, match=REPORT):
        train(script, tmp_path, "Doors", {"inverted": True}, eval_only=True)
    with pytest.raises(InputError, match=REPORT):
        train(script, tmp_path, "Doors", {"inverted": True}, resume=True)  # with nothing left to train
    assert checkpoint(tmp_path)["global_step"] == trained["global_step"]
    assert not (tmp_path / "eval.json").exists() and not (tmp_path / "result.json").exists()


def test_the_count_crosses_workers_and_a_resume(tmp_path):
    flags = {"eval_episodes": 0, "async_envs": True, "resume": True, "allow_illegal": True}
    train(PPO_MASK, tmp_path, "Doors", {"inverted": True}, **flags)
    result = train(PPO_MASK, tmp_path, "Doors", {"inverted": True}, total_timesteps=128, **flags)
    assert result["illegal_actions_reported"] == result["global_step"] >= 128


def test_in_a_game_the_report_is_the_movers_and_counts_once(tmp_path):
    result = train(SELFPLAY, tmp_path, "grumbling_game", {}, allow_illegal=True)
    assert result["illegal_actions_reported"] == Doors.tries > 0


@pytest.mark.parametrize("flags", [{}, {"masking": "off"}, {"mask_source": "none"}, {"eval_unmasked": True}])
def test_a_right_mask_and_the_ablations_raise_no_alarm(flags, tmp_path):
    assert train(PPO_MASK, tmp_path, "Doors", {}, **flags)["illegal_actions_reported"] == 0
    assert (Doors.tries > 0) == bool(flags)


@pytest.mark.parametrize(("script", "masking"), [(PPO_MASK, "naive"), (PPO_MASK, "off"), (PPO_FULL, "partial")])
def test_an_ablation_goes_on_and_counts(script, masking, tmp_path):
    result = train(script, tmp_path, "Doors", {"inverted": True}, masking=masking)
    assert result["illegal_actions_reported"] == Doors.tries > 0
