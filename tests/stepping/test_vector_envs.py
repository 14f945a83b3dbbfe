"""Each transition belongs to its env and its episode, or the run says that it cannot tell."""

import json
import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from scripts import DQN, PPO_FULL, PPO_MASK, SELFPLAY, each, episodes, spy

from mask_tools import BatchJointActions, InputError
from mask_tools.reading.arrays import part_of

BATCHED = [PPO_MASK, DQN, SELFPLAY]


class Keys(gym.Env):
    """Two keys of four fit, and another one is an error. Only the last step pays."""

    observation_space = spaces.Box(0, 1, (4,), np.float64)
    action_space = spaces.Discrete(4)

    def __init__(self, lengths=(5,), place="info"):
        self.lengths, self.place = lengths, place

    def show(self):
        obs = self.np_random.random(4)
        self.fits = obs > np.median(obs)
        if self.place == "attr":
            self.action_mask = self.fits
        return obs, {"action_mask": self.fits} if self.place == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.length = 0, self.np_random.choice(self.lengths)
        return self.show()

    def step(self, action):
        assert self.fits[action]
        self.steps += 1
        obs, info = self.show()
        ended = self.steps == self.length
        return obs, float(ended), ended, False, info | ({"luck": 7.0} if ended and obs[0] < 0.5 else {})


def keys(num_envs, mode="NextStep", workers=False, **kwargs):
    vector = gym.vector.AsyncVectorEnv if workers else gym.vector.SyncVectorEnv
    return vector([lambda: Keys(**kwargs)] * num_envs, autoreset_mode=mode)


class Shuffled(gym.vector.VectorWrapper):
    """Like envpool with several threads."""

    rng = np.random.default_rng(0)

    def shuffled(self, *arrays, info):
        order = self.rng.permutation(self.num_envs)
        return *(array[order] for array in arrays), {key: info[key][order] for key in info} | {"env_id": order}

    def reset(self, **keywords):
        obs, info = self.env.reset(**keywords)
        return self.shuffled(obs, info=info)

    def step(self, actions):
        *arrays, info = self.env.step(actions)
        return self.shuffled(*arrays, info=info)


def shuffled(num_envs):
    return Shuffled(keys(num_envs, lengths=(2, 3, 4)))


class SeededWhenBuilt(gym.vector.VectorWrapper):
    """Like envpool, it ignores the seed of a reset. `starts` has the first observation after each."""

    starts = []

    def __init__(self, num_envs, seed=0):
        super().__init__(keys(num_envs))
        self.env.reset(seed=seed)

    def reset(self, **keywords):
        obs, info = self.env.reset()
        self.first = obs[0, 0]
        return obs, info

    def step(self, actions):
        if self.first is not None:
            self.starts.append(self.first)
        self.first = None
        return self.env.step(actions)


def cannot_be_seeded(num_envs):
    return SeededWhenBuilt(num_envs)


class Shrinks(gym.Env):
    observation_space = spaces.Discrete(1)

    def __init__(self, how):
        self.how, self.action_space = how, spaces.Discrete(int(np.random.randint(2, 99)) if how == "by env" else 5)

    def reset(self, *, seed=None, options=None):
        return 0, {"action_mask": np.ones(self.action_space.n, bool)}

    def step(self, action):
        assert self.action_space.contains(action)
        if self.how == "in place":
            self.action_space.n = np.int64(2)
        elif self.how == "replaced":
            self.action_space = spaces.Discrete(2)
        return 0, 0.0, False, False, self.reset()[1]


class Mends(gym.Wrapper):
    """An adapter over an env whose own mask is inverted."""

    mask_source = "info:action_mask"

    def action_mask_of(self, *rest_and_info):
        *rest, info = rest_and_info
        self.unwrapped.action_mask = ~info["action_mask"]
        return *rest, info

    def reset(self, **keywords):
        return self.action_mask_of(*self.env.reset(**keywords))

    def step(self, action):
        return self.action_mask_of(*self.env.step(action))


def train(script, run_dir, env, kwargs=None, **flags):
    return script.train(run_dir, env_id=f"{__name__}:{env}", env_kwargs=json.dumps(kwargs or {}), **flags)


@each(BATCHED)
def test_rows_in_the_order_of_completion_give_the_same_run(script, tmp_path):
    train(script, tmp_path / "shuffled", "shuffled")
    train(script, tmp_path / "plain", "keys", {"lengths": (2, 3, 4)})
    assert episodes(tmp_path / "shuffled") == episodes(tmp_path / "plain")


@each([PPO_MASK, PPO_FULL, DQN])
@pytest.mark.parametrize(("how", "source"), [("in place", "none"), ("replaced", "none"), ("by env", "none")])
def test_an_action_space_that_changes_size_is_refused(script, how, source, tmp_path):
    with pytest.raises(InputError, match="keep the largest space, and mask"):
        train(script, tmp_path, "Shrinks", {"how": how}, mask_source=source)


def test_a_mask_that_shrinks_with_its_space_gets_the_same_advice(tmp_path):
    with pytest.raises(InputError, match="keep the largest space, and mask"):
        train(PPO_MASK, tmp_path, "Shrinks", {"how": "replaced"})


def test_an_env_that_is_seeded_only_when_built_gets_seeds_as_any_other(tmp_path):
    SeededWhenBuilt.starts.clear()
    flags = {"eval_episodes": 3, "eval_every": 50, "resume": True}
    train(PPO_MASK, tmp_path, "SeededWhenBuilt", **flags)
    training, *evaluations = SeededWhenBuilt.starts
    assert len(set(evaluations)) == 1 and training not in evaluations
    SeededWhenBuilt.starts.clear()
    train(PPO_MASK, tmp_path, "SeededWhenBuilt", total_timesteps=128, **flags)
    resumed, *later_evaluations = SeededWhenBuilt.starts
    assert resumed not in (training, evaluations[0]) and set(later_evaluations) == set(evaluations)


def test_an_env_that_cannot_be_seeded_is_evaluated_on_other_problems_than_its_first(tmp_path):
    SeededWhenBuilt.starts.clear()
    train(PPO_MASK, tmp_path, "cannot_be_seeded")
    training, *evaluations = SeededWhenBuilt.starts
    assert evaluations and training not in evaluations


class DrawsItsMap(SeededWhenBuilt):
    """It takes no seed at all, and draws when it is built what all its episodes share."""

    def __init__(self, num_envs):
        super().__init__(num_envs, seed=None)
        self.map = np.random.default_rng().random()

    def reset(self, **keywords):
        answer = super().reset()
        self.first = self.map
        return answer


def test_one_that_draws_its_map_when_it_is_built_is_evaluated_on_another(tmp_path):
    SeededWhenBuilt.starts.clear()
    train(PPO_MASK, tmp_path, "DrawsItsMap")
    training, *evaluations = SeededWhenBuilt.starts
    assert evaluations and training not in evaluations


class LikeEnvpool(Shuffled):
    """It declares no autoreset mode."""

    metadata = {}

    def __init__(self, num_envs):
        super().__init__(keys(num_envs, lengths=(2, 3, 4)))

    def shuffled(self, *arrays, info):
        return super().shuffled(*arrays, info=info | {"elapsed_step": np.zeros(self.num_envs)})


@each(BATCHED)
def test_envpool_is_known_to_reset_in_the_next_step(script, tmp_path):
    train(script, tmp_path, "LikeEnvpool")
    assert {(row["return"], row["length"]) for row in episodes(tmp_path)} == {("1.0", length) for length in "234"}


class Cells(gym.Env):
    """One cell of a 2 x 3 board is free, and pays. Rows and columns count from 1, in a Box of integers."""

    observation_space = spaces.Dict(noise=spaces.Box(0, 1, (1,)), action_mask=spaces.MultiBinary((2, 3)))
    action_space = spaces.Box(1, np.array([2, 3]), dtype=np.int32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.free = (np.arange(6) == self.np_random.integers(6)).reshape(2, 3)
        return {"noise": np.zeros(1, np.float32), "action_mask": self.free.astype(np.int8)}, {}

    def step(self, action):
        assert self.action_space.contains(action)
        reward = float(self.free[tuple(action - 1)])
        return self.reset()[0], reward, True, False, {}


def cells(num_envs):
    return gym.vector.SyncVectorEnv([Cells] * num_envs)


@each(BATCHED)
def test_a_table_over_a_box_of_integers_trains_with_the_adapter_that_the_refusal_names(script, tmp_path):
    with pytest.raises(InputError, match=r"table of combinations.*BatchJointActions"):
        train(script, tmp_path, "cells")
    train(script, tmp_path, "cells", env_wrapper=("mask_tools:BatchJointActions",))
    assert {row["return"] for row in episodes(tmp_path)} == {"1.0"}


def test_a_transposed_table_is_refused():
    with pytest.raises(ValueError, match=r"must have the shape \[2, 3\], not \(3, 2\)"):
        BatchJointActions(cells(1)).convert(np.ones((1, 3, 2)))


def test_the_real_envpool_trains(tmp_path):
    pytest.importorskip("envpool")
    flags = {"env_id": "envpool:make_gymnasium", "env_kwargs": '{"task_id": "CartPole-v1", "num_envs": 4}'}
    PPO_MASK.train(tmp_path, mask_source="none", total_timesteps=400, **flags)
    rows = episodes(tmp_path)
    assert rows and all(float(row["return"]) == int(row["length"]) for row in rows)  # it pays 1 a step


@pytest.mark.parametrize("workers", [False, True])
@pytest.mark.parametrize("source", ["auto", "attr:action_mask"])
def test_the_mask_may_be_an_attribute_of_a_vector_envs_parts(workers, source, tmp_path, capsys):
    train(PPO_MASK, tmp_path, "keys", {"place": "attr", "workers": workers}, mask_source=source)
    assert "legal actions from attr:action_mask" in capsys.readouterr().out


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_an_info_key_that_only_some_envs_give_is_empty_for_the_rest(mode, tmp_path):
    with warnings.catch_warnings(action="ignore"):
        train(PPO_MASK, tmp_path, "keys", {"mode": mode}, log_info=("luck",), total_timesteps=200)
    assert {row["luck"] for row in episodes(tmp_path)} == {"7.0", ""}


def test_one_envs_part_of_a_list_does_not_touch_the_others():
    class Untouchable:
        def __array__(self, *args, **keywords):
            raise AssertionError

    assert part_of([Untouchable(), 4, None], 1) == 4


def test_an_adapters_mask_counts_unless_a_wrapper_of_the_users_lies_around_it(tmp_path):
    mends, limit = f"{__name__}:Mends", 'gymnasium.wrappers:TimeLimit{"max_episode_steps": 9}'
    assert train(PPO_MASK, tmp_path / "a", "Keys", env_wrapper=(mends, limit))["eval_return_mean"] == 1
    with pytest.raises(InputError, match="disagree"):
        train(PPO_MASK, tmp_path / "b", "Keys", env_wrapper=(mends, "gymnasium:Wrapper"))


def test_self_play_bootstraps_the_time_limit_that_a_batched_env_hides(tmp_path, monkeypatch):
    """With frozen weights, its advantages are those of ppo_mask.py, which are tested against hand-worked values."""
    flags = {"learning_rate": 0.0, "total_timesteps": 1, "gae_lambda": 0.9, "eval_episodes": 0}
    advantages = []
    for script, column in ((PPO_MASK, 5), (SELFPLAY, 6)):
        updates = spy(monkeypatch, script.module, "update")
        script.train(tmp_path / script.name, env_id="batched_envs:Walks", env_kwargs='{"mode": "SameStep"}', **flags)
        advantages.append(updates[0][0][2][column].tolist())
    assert advantages[1] == pytest.approx(advantages[0], abs=1e-5)
