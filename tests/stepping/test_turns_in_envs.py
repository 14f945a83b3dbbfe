"""A game is never trained as if it had one player, and its time limit never counts as an ending."""

import json
from contextlib import ExitStack

import gymnasium as gym
import numpy as np
import pytest
import torch
import toy_envs
from scripts import DQN, EVERY_SCRIPT, PPO_MASK, SELFPLAY, each

from mask_tools import Envs, InputError, Step, make_env


class ShowsTurn(gym.Wrapper):
    """`name` counts an episode's steps modulo `period`, as an attribute and, if asked, in `info`."""

    def __init__(self, env, name="current_player", period=2, in_info=False):
        super().__init__(env)
        self.name, self.period, self.in_info = name, period, in_info

    def shown(self, answer):
        *rest, info = answer
        if self.in_info:
            return *rest, info | {self.name: self.count % self.period}
        setattr(self, self.name, self.count % self.period)
        return *rest, info

    def reset(self, **keywords):
        self.count = 0
        return self.shown(self.env.reset(**keywords))

    def step(self, action):
        self.count += 1
        return self.shown(self.env.step(action))


def shows_turn(toy, **keywords):
    return ShowsTurn(make_env(toy if ":" in toy else f"toy_envs:{toy}", {}), **keywords)


def many(num_envs, mode, **keywords):
    makers = [lambda: ShowsTurn(toy_envs.Masked(place="info"), in_info=True, **keywords)] * num_envs
    return gym.vector.SyncVectorEnv(makers, autoreset_mode=mode)


def named(name, /, **kwargs):
    return {"env_id": name if ":" in name else f"{__name__}:{name}", "env_kwargs": json.dumps(kwargs)}


@each(EVERY_SCRIPT)
def test_an_env_whose_player_alternates_is_refused_unless_it_is_said_to_have_one(script, tmp_path):
    flags = named("shows_turn", toy=script.toy)
    with pytest.raises(InputError, match=r"`current_player` alternates.*self-play.*--one-player"):
        script.train(tmp_path, **flags)
    assert not (tmp_path / "checkpoint.pt").exists()
    assert script.train(tmp_path, one_player=True, eval_episodes=0, **flags)["global_step"] >= 64


@pytest.mark.parametrize(
    "flags",
    [
        named("shape_envs:Matches"),
        named("shape_envs:Matches", players=["north", "east", "south"]),
        named("shape_envs:MoverInInfo"),
        named("shape_envs:MoverNotAtReset"),
        named("shape_envs:Matches") | {"async_envs": True},
        named("many", mode="NextStep"),
        named("many", mode="SameStep", name="turn"),
    ],
    ids=str,
)
@each([PPO_MASK, DQN])
def test_the_mover_is_noticed_wherever_it_is_shown(script, flags, tmp_path):
    with pytest.raises(InputError, match="alternates"):
        script.train(tmp_path, **flags)


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        (PPO_MASK, named("shape_envs:Wanderer")),
        (PPO_MASK, named("many", mode="NextStep", name="turn", period=99)),
        (PPO_MASK, named("many", mode="SameStep", name="turn", period=99)),
        (DQN, named("shape_envs:Matches") | {"env_wrapper": ("mask_tools:HotSeat",)}),
        (SELFPLAY, named("shape_envs:MoverInInfo") | {"env_wrapper": ("mask_tools:HotSeat",)}),
        (PPO_MASK, named("shape_envs:Matches") | {"env_wrapper": ("mask_tools:HotSeat", "mask_tools:Versus")}),
        (PPO_MASK, named("shape_envs:MoverInInfo") | {"env_wrapper": ("mask_tools:HotSeat", "mask_tools:Versus")}),
    ],
    ids=lambda value: getattr(value, "name", str(value)),
)
def test_a_counter_of_turns_and_a_game_in_its_adapter_raise_no_alarm(script, flags, tmp_path):
    assert script.train(tmp_path, total_timesteps=300, **flags)["global_step"] >= 300


class Interrupted(toy_envs.Scripted):
    """A time limit ends it after a move each. With `empty_off_turn`, only the player to move has legal actions."""

    def __init__(self, empty_off_turn):
        super().__init__([(0, [1, 0]), (1, [0, 2])], truncate=True)
        self.empty_off_turn = empty_off_turn

    def action_masks(self):
        is_on_turn = self.agent_selection == self.possible_agents[self.turn % 2]
        return [is_on_turn or not self.empty_off_turn] * 2


@pytest.mark.parametrize("empty_off_turn", [False, True])
def test_each_player_of_a_game_that_is_cut_goes_on_from_its_own_last_state(empty_off_turn):
    with ExitStack() as stack:
        envs = Envs(SELFPLAY.module.Args(num_envs=1, **named("Interrupted", empty_off_turn=empty_off_turn)), 0, stack)
        steps = Step.stack([envs.step(torch.zeros(1, 1, dtype=torch.int64)) for _ in range(2)])
    moves = Step._make(field[steps.valid] for field in steps)
    assert moves.done.all() and not moves.terminated.any()
    assert moves.reward.tolist() == [1, 2]
    assert np.array_equal(moves.next_obs, [[2, 0], [2, 1]])  # (turn, observer)


def test_dqn_refuses_a_cut_game_that_shows_a_player_no_legal_action(tmp_path):
    assert DQN.train(tmp_path / "shown", **named("Interrupted", empty_off_turn=False))["global_step"] >= 64
    with pytest.raises(InputError, match=r"a time limit cut the episode.*to each player of a game"):
        DQN.train(tmp_path / "empty", **named("Interrupted", empty_off_turn=True))
