"""Envs and folders as users bring them to a minimal script: each gives the plain env's run, or an error."""

import json
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Dict, MultiBinary, MultiDiscrete
from minimal_toys import TOYS, ByInfo, ByMethod, Unmasked, each, register, run, same_weights, weights

from minimal import acer_mask, dqn_mask, ppo_mask, ppo_mask_torchrun

FLAT = (ppo_mask, ppo_mask_torchrun, dqn_mask, acer_mask)
NO_TRAINING = {"total_timesteps": 0, "eval_episodes": 0}


def outcome(script, toy, **kwargs):
    """The evaluation's return and the weights, after a short run."""
    result = run(script, register(toy, **kwargs))
    return result["eval_return_mean"], {name: weight.tolist() for name, weight in weights(result).items()}


class Both(ByMethod, ByInfo):
    pass


class InObservation(Unmasked):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.observation_space = Dict(state=self.observation_space, action_mask=MultiBinary(int(self.nvec.sum())))

    def observe(self):
        return {"state": super().observe(), "action_mask": self.mask()}


@each(*FLAT)
@pytest.mark.parametrize("toy", [ByInfo, InObservation])
@pytest.mark.parametrize("from_step", [0, 2])
def test_a_method_that_allows_more_than_the_envs_other_mask_is_an_error(script, toy, from_step):
    class Looser(toy):
        def action_masks(self):
            return self.mask() | (self.steps >= from_step)

    with pytest.raises(ValueError, match=r'action_masks\(\) and the "action_mask" entry disagree'):
        outcome(script, Looser)


@each(*FLAT)
def test_masks_that_agree_give_the_same_run_as_one_in_whatever_form_and_on_whichever_steps(script):
    class Sometimes(ByMethod):
        def info(self):
            return {"action_mask": self.mask().astype(int).tolist()} if self.cue else {}

    assert outcome(script, Both) == outcome(script, Sometimes) == outcome(script, ByMethod)


def test_ragged_masks_that_agree_are_no_error():
    space = MultiDiscrete([3, 2])
    ragged = outcome(ppo_mask, Both, space=space, form=lambda mask: (mask[:3], mask[3:]))
    assert ragged == outcome(ppo_mask, ByMethod, space=space)


@each(*FLAT)
def test_a_mask_in_a_dict_observation_is_obeyed(script):
    class AlsoByMethod(InObservation, ByMethod):
        pass

    assert outcome(script, InObservation) == outcome(script, AlsoByMethod)


@each(*FLAT)
def test_a_mask_of_none_at_an_ending_can_stand_beside_an_array_at_a_time_limit(script):
    class Either(ByInfo):
        def draw(self):
            super().draw()
            self.terminates = bool(self.cue)

    class NoneAtTheEnd(Either):
        def info(self):
            return {"action_mask": None} if self.over and self.terminates else super().info()

    assert outcome(script, NoneAtTheEnd, form=np.int8) == outcome(script, Either)


@each(*TOYS)
def test_an_env_that_speaks_in_tensors_gives_the_same_run(script):
    class InTensors(TOYS[script]):
        def step(self, action):
            obs, *numbers, info = super().step(action)
            reward, terminated, truncated = (torch.tensor(np.array(number)) for number in numbers)
            return obs, reward, terminated, truncated, info

        def observe(self):
            return torch.tensor(super().observe())

        def mask(self):
            return torch.tensor(super().mask())

        def action_bounds(self):
            return torch.tensor(super().action_bounds())

    for terminates in (True, False):
        assert outcome(script, InTensors, terminates=terminates) == outcome(script, TOYS[script], terminates=terminates)


@each(*FLAT)
@pytest.mark.parametrize("toy", [ByInfo, Both])
def test_a_tensor_in_info_is_a_mask_too(script, toy):
    assert outcome(script, toy, form=torch.tensor) == outcome(script, ByInfo)


@each(*TOYS)
def test_a_busy_info_or_the_envs_own_statistics_change_nothing(script):
    class Busy(TOYS[script]):
        def info(self):
            either = [
                {"path": np.zeros(2), "goal": 3, "last": {"by": 1}},
                {"path": np.zeros(5), "goal": None, "last": "nobody", "final_obs": 0, "final_info": 0},
            ]
            return {"episode": 7} | either[self.cue]

    def recorded(**kwargs):
        return gym.wrappers.RecordEpisodeStatistics(TOYS[script](**kwargs))

    recorded.metadata = Busy.metadata
    assert outcome(script, Busy) == outcome(script, recorded) == outcome(script, TOYS[script])


@each(*TOYS)
def test_env_kwargs_reach_every_env_in_training_and_evaluation(script):
    lengths = []

    class Paying(TOYS[script]):
        def play(self, action):
            lengths.append(self.length)
            return 1.0

    result = run(script, register(Paying), env_kwargs=json.dumps({"length": 5}))
    assert set(lengths) == {5}
    assert result["eval_return_mean"] == 5


def test_env_kwargs_reach_the_filmed_env_too():
    lengths = []

    class Noting(ByMethod):
        def draw(self):
            super().draw()
            lengths.append(self.length)

    run(ppo_mask, register(Noting), env_kwargs='{"length": 5}', capture_video=True, run_dir="film", **NO_TRAINING)
    assert lengths == [5] * 4


@each(*TOYS)
def test_env_kwargs_that_are_not_json_leave_no_folder(script):
    with pytest.raises(json.JSONDecodeError):
        run(script, register(TOYS[script]), env_kwargs="length=5")
    assert not list(Path().iterdir())


@each(*TOYS)
def test_runs_started_in_one_second_get_a_folder_each(script, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1e9)
    env_id = register(TOYS[script])
    first, second = (run(script, env_id, **NO_TRAINING) for _ in range(2))
    assert first["run_dir"] != second["run_dir"]
    assert same_weights(weights(first), weights(second))  # so the names do not come from the seed


@each(*TOYS)
@pytest.mark.parametrize("left", ["*", "model.pt", "events.*"], ids=["finished", "weights only", "under way"])
def test_a_run_dir_may_hold_other_files_but_not_another_run(script, left):
    env_id = register(TOYS[script])
    folder = Path("my runs/one")
    folder.mkdir(parents=True)
    (folder / "job.log").write_text("started")
    assert run(script, env_id, run_dir=str(folder), **NO_TRAINING)["run_dir"] == str(folder)
    for path in set(folder.iterdir()) - set(folder.glob(left)):
        path.unlink()
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(FileExistsError, match="holds another run: choose another --run-dir"):
        run(script, env_id, run_dir=str(folder), seed=2)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
    assert not Path("runs").exists()
