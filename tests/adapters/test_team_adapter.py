"""Team, on each interface. In every env here the best action is the last legal one."""

import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv

from mask_tools import Team


def play(env):
    """The rewards of one episode, how it ended, and its last info."""
    _, info = env.reset(seed=3)
    rewards = []
    while True:
        best = [[np.flatnonzero(row).max(initial=0)] for row in info["action_mask"]]
        _, reward, terminated, truncated, info = env.step(np.array(best))
        rewards.append(reward)
        if terminated or truncated:
            return rewards, "terminated" if terminated else "truncated", info


class Rowers:
    """SMAC's getters. Two rowers each earn their action, of which 2 is forbidden to the first, for three strokes."""

    def __init__(self, answer):
        self.answer = answer

    def get_env_info(self):
        return {"n_agents": 2, "n_actions": 3, "obs_shape": 1}

    def get_obs(self):
        return [[self.strokes]] * 2

    def get_state(self):
        return [self.strokes]

    def get_avail_actions(self):
        return [[1, 1, 0], [1, 1, 1]]

    def reset(self, seed=None):
        self.seed_given, self.strokes = seed, 0
        return self.get_obs(), {}

    def step(self, actions):
        self.strokes += 1
        return self.answer(actions, self.strokes == 3)


@pytest.mark.parametrize(
    ("answer", "end"),
    [
        (lambda paid, over: (sum(paid), over, {}), "terminated"),
        (lambda paid, over: (sum(paid), over, {"episode_limit": over}), "truncated"),
        (lambda paid, over: (None, sum(paid), over, False, {}), "terminated"),
        (lambda paid, over: (None, paid, over, False, {}), "terminated"),
        (lambda paid, over: (None, paid, [False, False], [over, over], {}), "truncated"),
    ],
)
def test_smacs_getters_go_with_three_values_or_five_and_one_reward_or_one_each(answer, end):
    rowers = Rowers(answer)
    assert play(Team(rowers))[:2] == ([3, 3, 3], end)
    assert rowers.seed_given == 3


class Climbers(ParallelEnv):
    """Those on the rope are each told how many pulled (action 1). Ann falls after two of four steps, and is told 0."""

    possible_agents = ["ann", "bob", "cy"]

    def __init__(self, stays_listed=True, keeps_mask=True):
        self.stays_listed, self.keeps_mask = stays_listed, keeps_mask

    def observation_space(self, agent):
        return spaces.Discrete(5)

    def action_space(self, agent):
        return spaces.Discrete(3 if agent == "cy" else 2)

    def show(self):
        infos = {agent: {"action_mask": [1, 1, 0] if agent == "cy" else [1, 1]} for agent in self.roped}
        if self.keeps_mask and "ann" not in self.roped:
            infos["ann"] = {"action_mask": [1, 0]}
        return dict.fromkeys(self.possible_agents, self.steps), infos | {"height": self.height, "sky": {"wind": 2}}

    def reset(self, seed=None, options=None):
        self.agents = self.roped = list(self.possible_agents)
        self.steps = self.height = 0
        return self.show()

    def step(self, actions):
        assert list(actions) == self.agents
        pulled = sum(actions[agent] for agent in self.roped)
        rewards = {agent: pulled * (agent in self.roped) for agent in self.possible_agents}
        self.steps += 1
        self.height += pulled
        self.roped = self.possible_agents[self.steps >= 2 :]
        done = {agent: self.steps == 4 or agent not in self.roped for agent in self.possible_agents}
        self.agents = self.agents if self.stays_listed else self.roped
        obs, infos = self.show()
        return obs, rewards, done, dict.fromkeys(done, False), infos


@pytest.mark.parametrize("keywords", [{}, {"stays_listed": False}, {"keeps_mask": False}])
def test_an_agent_that_is_out_has_no_say_in_the_shared_reward(keywords):
    assert play(Team(Climbers(**keywords), reward="shared"))[:2] == ([3, 3, 2, 2], "terminated")
    assert play(Team(Climbers(**keywords), reward="sum"))[0] == [9, 9, 4, 4]


def test_rewards_that_differ_are_not_taken_as_shared():
    with pytest.raises(ValueError, match="not one shared reward"):
        play(Team(Rowers(lambda paid, over: (None, paid, over, False, {})), reward="shared"))


def test_entries_of_info_that_belong_to_no_agent_are_kept():
    rewards, _, info = play(Team(Climbers(), reward="shared"))
    assert (info["height"], info["sky"]) == (sum(rewards), {"wind": 2})


def test_rows_are_padded_and_one_who_has_left_is_not_asked():
    env = Team(Climbers(stays_listed=False))
    assert env.reset()[1]["action_mask"].tolist() == [[1, 1, 0]] * 3
    env.step(np.ones((3, 1), int))
    obs, *_, info = env.step(np.ones((3, 1), int))
    assert info["action_mask"].tolist() == [[0, 0, 0], [1, 1, 0], [1, 1, 0]]
    assert obs["observation"].tolist() == [[0, 0, 1, 0, 0]] * 3
