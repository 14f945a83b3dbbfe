"""Envs whose every transition is known without the scripts, single and batched."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

PLACE = spaces.Box(0, 99, (2,))  # distance walked, and steps taken
STRIDES = spaces.Discrete(3)


def legal(place):
    """One stride of the three is barred, and another one after each step."""
    return np.arange(3) != place[..., 1:] % 3


def rule(place, stride):
    """(next place, reward, terminated, truncated), for one env or many."""
    after = np.stack([place[..., 0] + stride, place[..., 1] + 1], -1).astype(np.float32)
    return after, 1.0 + stride + after[..., 0] / 8, after[..., 0] >= 4, after[..., 1] >= 3


class Walker:
    """Shows the mask in the place that `where` names."""

    def set_up(self, where):
        self.where = where
        if where == "method":
            self.action_masks = lambda: legal(self.place)
        return spaces.Dict(place=PLACE, action_mask=spaces.MultiBinary(3)) if where == "obs" else PLACE

    def show(self):
        mask = legal(self.place).astype(np.int8)
        obs = {"place": self.place.copy(), "action_mask": mask} if self.where == "obs" else self.place.copy()
        return obs, {"walked": self.place[..., 0].copy()} | ({"action_mask": mask} if self.where == "info" else {})


class Walk(Walker, gym.Env):
    action_space = STRIDES

    def __init__(self, where="info"):
        self.observation_space = self.set_up(where)

    def reset(self, *, seed=None, options=None):
        self.place = np.zeros(2, np.float32)
        return self.show()

    def step(self, stride):
        assert legal(self.place)[stride]
        self.place, reward, terminated, truncated = rule(self.place, stride)
        obs, info = self.show()
        return obs, reward, bool(terminated), bool(truncated), info


class Walks(Walker, gym.vector.VectorEnv):
    single_action_space = STRIDES

    def __init__(self, num_envs, where="info", mode="NextStep", declared=None, final_obs=True, strict=True):
        self.strict = strict
        self.num_envs = num_envs
        self.same_step = mode == "SameStep"
        self.gives_final_obs = final_obs
        self.metadata = {} if declared == "nothing" else {"autoreset_mode": AutoresetMode(declared or mode)}
        self.single_observation_space = self.set_up(where)
        self.observation_space = gym.vector.utils.batch_space(self.single_observation_space, num_envs)
        self.action_space = gym.vector.utils.batch_space(STRIDES, num_envs)

    def reset(self, *, seed=None, options=None):
        self.place = np.zeros((self.num_envs, 2), np.float32)
        self.over = np.zeros(self.num_envs, bool)
        return self.show()

    def step(self, strides):
        live = ~self.over
        assert legal(self.place)[np.arange(self.num_envs), strides][live].all() or not self.strict
        self.place, rewards, terminated, truncated = rule(self.place, strides)
        ended = (terminated | truncated) & live
        final = dict(zip(("final_obs", "final_info"), self.show())) if self.same_step and self.gives_final_obs else {}
        self.place[ended if self.same_step else self.over] = 0
        self.over = ended & (not self.same_step)
        obs, info = self.show()
        return obs, rewards * live, terminated & live, truncated & live, info | final


def synced(num_envs, where="info", mode="NextStep"):
    return gym.vector.SyncVectorEnv([lambda: Walk(where)] * num_envs, autoreset_mode=AutoresetMode(mode))


def taxed(num_envs):
    """Gymnasium's wrapper also charges for the step that only resets."""
    return gym.wrappers.vector.TransformReward(Walks(num_envs), lambda rewards: rewards - 100)


class Ledger(gym.vector.VectorEnv):
    """A game of chance for three. Anyone may move next, and all are paid at every move. Each turn sees a new number.

    `settled` gives for each number what its player earned until its next turn, and that turn's number or None.
    """

    single_observation_space = spaces.Box(0, np.inf, (1,))
    single_action_space = STRIDES
    settled = {}

    def __init__(self, num_envs, mode="NextStep", first_seat=0, truncates=False):
        self.truncates = truncates
        self.num_envs = num_envs
        self.same_step = mode == "SameStep"
        self.first_seat = first_seat
        self.metadata = {"autoreset_mode": AutoresetMode(mode)}
        self.observation_space = gym.vector.utils.batch_space(self.single_observation_space, num_envs)
        self.action_space = gym.vector.utils.batch_space(STRIDES, num_envs)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.numbers = np.arange(self.num_envs)
        self.settled.clear()
        self.open = [{} for _ in range(self.num_envs)]  # player -> [its last decision's number, earned since]
        self.over = np.zeros(self.num_envs, bool)
        return self.deal()

    def deal(self):
        self.numbers = self.numbers + self.num_envs
        movers = self.np_random.integers(3, size=self.num_envs)
        for game in np.flatnonzero(~self.over):
            if movers[game] in self.open[game]:
                number, earned = self.open[game][movers[game]]
                self.settled[number] = (earned, self.numbers[game])
            self.open[game][movers[game]] = [self.numbers[game], 0.0]
        info = {"current_player": movers + self.first_seat, "action_mask": np.ones((self.num_envs, 3), bool)}
        return self.numbers[:, None].astype(np.float32), info

    def step(self, actions):
        live = ~self.over
        rewards = self.np_random.integers(-4, 5, (self.num_envs, 3)) * live[:, None]
        ended = live & (self.np_random.random(self.num_envs) < 0.2)
        for game, decisions in enumerate(self.open):
            for player, decision in decisions.items():
                decision[1] += rewards[game, player]
            if ended[game]:
                self.settled.update({number: (earned, None) for number, earned in decisions.values()})
                decisions.clear()
        self.over = ended & (not self.same_step)
        obs, info = self.deal()
        return obs, rewards, ended & (not self.truncates), ended & self.truncates, info
