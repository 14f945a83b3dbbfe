"""The one `look_up`, on each kind of env."""

from types import MappingProxyType, SimpleNamespace

import gymnasium as gym
from pettingzoo import AECEnv
from pettingzoo.utils import BaseWrapper

from mask_tools.reading.places import look_up


class Lamp(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)
    _lit = (0, 1)

    def legal(self):
        return [1, 0]


class Duel(AECEnv):
    _hands = {"north": [1, 0], "south": [0, 1]}

    def legal(self, agent):
        return self._hands[agent]


def test_keys_are_found_at_any_depth_and_may_hold_dots():
    obs = ({"board": 1}, MappingProxyType({"masks": [2, 3]}))
    assert look_up("obs:1.masks.1", None, obs, {}) == 3
    assert look_up("info:players.id", None, obs, {"players": {}, "players.id": 4}) == 4
    assert look_up("obs:0.board.corner", None, obs, {}) is None


def test_methods_and_attributes_are_found_under_wrappers_and_told_apart():
    env = gym.Wrapper(gym.Wrapper(Lamp()))
    found = [look_up(source, env, None, {}) for source in ("method:legal", "attr:_lit", "attr:legal", "method:_lit")]
    assert found == [[1, 0], (0, 1), None, None]
    assert look_up("attr:mask", SimpleNamespace(mask=5), None, {}) == 5
    assert look_up("attr:mask", None, None, {}) is None


def test_a_game_answers_for_the_agent_who_moves():
    game = BaseWrapper(Duel())
    assert look_up("method:legal", game, None, {}, "south") == [0, 1]
    assert look_up("attr:_hands", game, None, {}, "north") == [1, 0]


def test_a_vector_env_answers_for_each_of_its_envs_unless_a_wrapper_does():
    envs = gym.vector.VectorWrapper(gym.vector.SyncVectorEnv([Lamp, Lamp]))
    assert look_up("method:legal", envs, None, {}) == ([1, 0], [1, 0])
    assert look_up("attr:legal", envs, None, {}) is None
    envs.legal = lambda: "the wrapper's"
    assert look_up("method:legal", gym.vector.VectorWrapper(envs), None, {}) == "the wrapper's"
