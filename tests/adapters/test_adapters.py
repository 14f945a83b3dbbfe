"""Each adapter against values worked out by hand."""

import gymnasium as gym
import numpy as np
import pettingzoo
import pytest
import shape_envs
import torch
from gymnasium import spaces

import mask_tools
from envs.connect_four import ConnectFour
from mask_tools import (
    AgentDicts,
    BoundsInInfo,
    FlatActions,
    GameMaskInInfo,
    HotSeat,
    JointActions,
    MaskInInfo,
    OldGym,
    PlayerRows,
    TakeTurns,
)

ADAPTERS = [name for name in mask_tools.__all__ if ".adapters." in getattr(getattr(mask_tools, name), "__module__", "")]
FOUR = spaces.Discrete(4)


class Fixed(gym.Env):
    """Always gives the same info, but for none at its end, and keeps the action that it was sent."""

    observation_space = spaces.Discrete(1)

    def __init__(self, action_space, **info):
        self.action_space = action_space
        self.info = info

    def reset(self, *, seed=None, options=None):
        return 0, self.info

    def step(self, action):
        self.sent = action
        return 0, 0.0, True, False, {}


def turns(game, actions):
    """(agent, observation, reward since its last turn, whether it is done) at every turn of a whole game."""
    actions = iter(actions)
    seen = []
    game.reset(seed=0)
    for agent in game.agent_iter(100):
        obs, reward, terminated, truncated, _ = game.last()
        seen.append((agent, obs, reward, terminated or truncated))
        game.step(None if terminated or truncated else next(actions))
    return seen


def totals(game, actions):
    seen = turns(game, actions)
    return [sum(reward for agent, _, reward, _ in seen if agent == seat) for seat in game.possible_agents]


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_refuses_what_it_cannot_adapt(name):
    with pytest.raises((TypeError, ValueError), match=name):
        getattr(mask_tools, name)("no env")


@pytest.mark.parametrize(
    "space, raw, options, expected",
    [
        (FOUR, torch.tensor([[0.0, 1.0], [1.0, 0.0]]), {}, [0, 1, 1, 0]),
        (FOUR, [1, 0, 0, 0], {"invert": True}, [0, 1, 1, 1]),
        (FOUR, [0, -np.inf, -1e9, 0], {"form": "additive"}, [1, 0, 0, 1]),
        (FOUR, range(2), {"form": "indices"}, [1, 1, 0, 0]),
        (FOUR, [], {"form": "indices", "invert": True}, [1, 1, 1, 1]),
        (spaces.Discrete(3, start=-1), {-1, 1}, {"form": "indices"}, [1, 0, 1]),
        (spaces.MultiDiscrete([3, 2]), [[2, 0], [1]], {"form": "indices"}, [1, 0, 1, 0, 1]),
        (spaces.MultiDiscrete([3, 2]), ([0, 1, 0], [0, 0]), {"fill_empty": True}, [0, 1, 0, 1, 0]),
        (spaces.MultiDiscrete([3, 2]), [(2, 0), (0, 1)], {"form": "combinations"}, [[0, 1], [0, 0], [1, 0]]),
        (spaces.MultiBinary(2), [0, 1], {}, [1, 0, 1, 1]),
        (spaces.Box(2, 4, (1,), int), [1, 0, 0], {"invert": True}, [0, 1, 1]),
        (spaces.Box(254, 255, (2,), np.uint8), [[255], [254]], {"form": "indices"}, [0, 1, 1, 0]),
        (spaces.Dict(b=FOUR, a=spaces.Discrete(2)), {"a": None, "b": [3]}, {"form": "indices"}, [0, 0, 0, 1, 1, 1]),
    ],
)
def test_each_convention_becomes_a_plain_mask(space, raw, options, expected):
    env = MaskInInfo(Fixed(space, deep={"it": raw}), source="info:deep.it", **options)
    _, info = env.reset()
    assert info["action_mask"].dtype == bool
    assert info["action_mask"].tolist() == env.action_masks().tolist() == expected
    assert env.step(0)[4]["action_mask"].shape == np.shape(expected)  # the env gives none at its end


@pytest.mark.parametrize(
    "space, info, options, cause",
    [
        (FOUR, {}, {}, "no mask in"),
        (FOUR, {"action_mask": [1, 1, 0]}, {}, "expected 4 entries"),
        (FOUR, {"action_mask": [0, 1, 2, 3]}, {}, "zeros and ones"),
        (FOUR, {"action_mask": [1, 1, 0, 0]}, {"form": "additive"}, "0 and -inf"),
        (FOUR, {"action_mask": [1, 1, 0, 0]}, {"form": "indices"}, "twice"),
        (FOUR, {"action_mask": [-1]}, {"form": "indices"}, "outside"),
        (FOUR, {"action_mask": [1, 1, 0, 0], "valid_actions": [1, 0, 0, 0]}, {}, "disagree"),
        (FOUR, {}, {"form": "bits"}, "must be one of"),
        (spaces.MultiDiscrete([3, 2]), {"action_mask": [[1, 0], [1, 1, 0]]}, {}, "rows do not end"),
    ],
)
def test_a_mask_that_is_not_of_the_named_form_is_an_error(space, info, options, cause):
    with pytest.raises(ValueError, match=cause):
        MaskInInfo(Fixed(space, **info), **options).reset()


def test_a_stacked_mask_is_read_from_the_newest_frame_and_leaves_the_observation():
    doors = shape_envs.DeepKey()
    env = MaskInInfo(gym.wrappers.FrameStackObservation(doors, 3), source="obs:hall.action_mask")
    env.reset(seed=0)
    obs, _, _, _, info = env.step(doors.paying)
    assert np.array_equal(info["action_mask"], doors.open)
    assert obs.shape == env.observation_space.shape == (3, 2)


def test_a_minimal_script_trains_on_an_adapted_env(tmp_path, monkeypatch):
    from minimal import ppo_mask

    spec = gym.envs.registration.EnvSpec("Adapted-v0", lambda: MaskInInfo(shape_envs.Inverted(), invert=True))
    monkeypatch.setitem(gym.registry, spec.id, spec)
    monkeypatch.chdir(tmp_path)
    ppo_mask.train(ppo_mask.Args(env_id=spec.id, total_timesteps=100, num_envs=2, eval_episodes=2, cuda=False))


def test_a_games_mask_moves_to_the_info_of_the_player_on_turn():
    game = GameMaskInInfo(pettingzoo.make("aec", "classic/tictactoe-v3"))
    game.reset()
    game.step(4)
    obs, _, _, _, info = game.last()
    assert info["action_mask"].tolist() == [1, 1, 1, 1, 0, 1, 1, 1, 1]
    assert obs in game.observation_space("player_2")
    assert obs.shape == (3, 3, 2)


def test_nested_actions_are_flattened_and_put_together_again():
    inner = spaces.Dict(size=spaces.Discrete(2, start=7), lamps=spaces.MultiBinary(2))
    mask = ([0, 0, 1, 1], {"lamps": [1, 0], "size": None}, ([1, 0], [0, 1, 0]))
    fixed = Fixed(spaces.Tuple([FOUR, inner, spaces.MultiDiscrete([2, 3])]), action_mask=mask)
    env = FlatActions(fixed)
    assert env.action_space == spaces.MultiDiscrete([4, 2, 2, 2, 2, 3], start=[0, 7, 0, 0, 0, 0])
    assert env.reset()[1]["action_mask"].tolist() == [0, 0, 1, 1, 1, 1, 1, 1, 1, 0, 1, 0, 0, 1, 0]
    env.step(np.array([3, 8, 1, 0, 0, 1]))
    assert fixed.sent in fixed.action_space
    assert (fixed.sent[0], fixed.sent[1]["size"]) == (3, 8)
    assert (fixed.sent[1]["lamps"].tolist(), fixed.sent[2].tolist()) == ([1, 0], [0, 1])


def test_flat_actions_make_up_no_mask_and_take_no_box():
    env = FlatActions(Fixed(spaces.Tuple([FOUR, FOUR])))
    assert env.reset()[1]["action_mask"] is env.action_masks() is None
    with pytest.raises(TypeError, match="not Box"):
        FlatActions(Fixed(spaces.Tuple([FOUR, spaces.Box(0, 1)])))


@pytest.mark.parametrize("transpose", [False, True])
def test_only_the_listed_pairs_are_sent(transpose):
    table = np.array([[0, 1, 0], [1, 0, 1]])
    fixed = Fixed(spaces.MultiDiscrete([2, 3], start=[10, 0]), action_mask=table.T if transpose else table)
    env = JointActions(fixed, transpose=transpose)
    sent = []
    for action in np.flatnonzero(env.reset()[1]["action_mask"]):
        env.step(action)
        sent.append(fixed.sent.tolist())
    assert sent == [[10, 1], [11, 0], [11, 2]]
    with pytest.raises(ValueError, match="of shape"):
        JointActions(fixed, transpose=not transpose).reset()


@pytest.mark.parametrize("make", [shape_envs.Ancient, shape_envs.NoSeed, shape_envs.NoInfo, shape_envs.FourValues])
def test_an_old_env_is_seeded_and_ends_in_the_new_form(make):
    def episode(seed):
        env = OldGym(make())
        lamps, info = env.reset(seed=seed)
        assert env.action_space == spaces.Discrete(6)
        assert isinstance(info, dict)
        seen = []
        for _ in range(3):
            lamps, *outcome, _ = env.step(1 + 3 * lamps.argmax())
            seen.append([lamps.argmax(), *outcome])
        return seen

    assert [outcome for _, *outcome in episode(0)] == [[1, False, False], [1, False, False], [1, True, False]]
    assert [episode(seed) for seed in range(5)] == [episode(seed) for seed in range(5)]


def test_an_old_time_limit_truncates():
    fixed = Fixed(FOUR)
    fixed.step = lambda action: (0, 0.0, True, {"TimeLimit.truncated": True})
    env = OldGym(fixed)
    env.reset()
    assert env.step(0)[2:4] == (False, True)


class Till(gym.Env):
    """Pays the action, for four moves. The observation is the number of moves made."""

    observation_space = spaces.Discrete(5)
    action_space = spaces.Discrete(9)

    def __init__(self, order, pay=float):
        self.order = order
        self.pay = pay

    def reset(self, *, seed=None, options=None):
        self.moves = 0
        return 0, {"to_play": self.order[0]}

    def step(self, action):
        self.moves += 1
        over = self.moves == 4
        return self.moves, self.pay(action), over, False, {} if over else {"to_play": self.order[self.moves]}


def test_in_a_hot_seat_the_mover_is_paid_at_its_next_turn_even_if_it_moves_twice():
    assert turns(HotSeat(Till("XOOX")), [1, 2, 4, 8]) == [
        ("player_0", 0, 0, False),
        ("player_1", 1, 0, False),
        ("player_1", 2, 2, False),
        ("player_0", 3, 1, False),
        ("player_0", 3, 8, True),
        ("player_1", 2, 4, True),
    ]


@pytest.mark.parametrize(
    "order, pay, options, expected",
    [
        ("XOOX", float, {"reward": "zero_sum"}, [9 - 6, 6 - 9]),
        ("XOOX", float, {"reward": "shared"}, [15, 15]),
        ("XOOX", float, {"reward": "first", "players": ["O", "X"]}, [15, -15]),
        ("XOZX", float, {"reward": "zero_sum", "players": ["X", "O", "Z"]}, [9 - 3, 2 - 6.5, 4 - 5.5]),
        ([0, 1, 0, 1], lambda action: [action, 1], {}, [15, 4]),
        ([1, 0, 1, 0], lambda action: [action, 1], {"players": [0, 1]}, [15, 4]),
        ("XOOX", lambda action: {"O": action}, {}, [0, 15]),
    ],
)
def test_hot_seat_reward_options(order, pay, options, expected):
    assert totals(HotSeat(Till(order, pay), **options), [1, 2, 4, 8]) == expected


@pytest.mark.parametrize(
    "env, options, cause",
    [
        (Till("XOZX"), {}, "'Z' is not among the players"),
        (Till([1, 0, 1, 0], lambda action: [action, 1]), {}, "goes by seat"),
        (Till("XOOX"), {"reward": "mine"}, "must be one of"),
        (Till("XOOX"), {"player": "attr:typo"}, "who moves is not in attr:typo"),
    ],
)
def test_a_hot_seat_does_not_guess(env, options, cause):
    with pytest.raises(ValueError, match=cause):
        totals(HotSeat(env, **options), [1, 2, 4, 8])


class Bids(pettingzoo.ParallelEnv):
    """All bid at once, and each earns the others' bids and sees their sum. Cy leaves after one round of two."""

    possible_agents = ["ann", "bob", "cy"]

    def observation_space(self, agent):
        return spaces.Discrete(99)

    action_space = observation_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return dict.fromkeys(self.agents, 0), {}

    def step(self, bids):
        assert list(bids) == self.agents
        total = sum(bids.values())
        self.agents = ["ann", "bob"] if "cy" in bids else []
        rewards = {agent: total - bid for agent, bid in bids.items()}
        return dict.fromkeys(self.agents, total), rewards, {agent: agent not in self.agents for agent in bids}, {}, {}


class BidsAsDicts(Bids):
    observation_space = action_space = spaces.Discrete(99)


@pytest.mark.parametrize("game", [TakeTurns(Bids()), AgentDicts(BidsAsDicts())], ids=["parallel", "dicts"])
def test_players_who_move_at_once_see_no_move_of_the_round_and_get_their_own_rewards(game):
    seen = turns(game, [1, 2, 4, 8, 16])
    assert [turn for turn in seen if not turn[3]] == [
        ("ann", 0, 0, False),
        ("bob", 0, 0, False),
        ("cy", 0, 0, False),
        ("ann", 7, 6, False),
        ("bob", 7, 5, False),
    ]
    assert sorted((agent, reward) for agent, _, reward, done in seen if done) == [("ann", 16), ("bob", 8), ("cy", 3)]


class Latecomers(Bids):
    """Cy is out after one round but stays listed, Dee never joins, and `info` has an entry for nobody."""

    possible_agents = ["ann", "cy", "dee"]

    def reset(self, seed=None, options=None):
        self.agents = ["ann", "cy"]
        return dict.fromkeys(self.agents, 0), {}

    def step(self, bids):
        ends = {"ann": "cy" not in bids, "cy": True}
        return dict.fromkeys(self.agents, 1), bids, ends, {}, {"ann": {"own": 1}, "rounds": 3 - len(bids)}


def test_agents_that_stay_listed_or_never_join_do_not_stall_the_turns():
    game = TakeTurns(Latecomers())
    assert totals(game, [1, 2, 4]) == [5, 2, 0]
    game.reset()
    game.step(0)
    game.step(0)
    assert game.last()[-1] == {"rounds": 1, "own": 1}


def test_an_agent_that_vanishes_unfinished_is_an_error():
    env = Bids()
    env.step = lambda bids: (*Bids.step(env, bids)[:2], {}, {}, {})
    with pytest.raises(ValueError, match="'cy' left env"):
        turns(TakeTurns(env), [0, 0, 0])


class Script:
    """RLlib's older form, which plays back its steps."""

    _agent_ids = {"b", "a"}
    observation_space = action_space = spaces.Dict(a=FOUR, b=FOUR)

    def __init__(self, *steps):
        self.steps = iter(steps)

    def reset(self):
        return {"b": 0}

    def step(self, actions):
        return *next(self.steps), {}


def test_a_reward_reaches_an_agent_that_is_not_moving_or_is_out():
    game = AgentDicts(
        Script(
            ({"a": 1}, {"a": 1, "b": 2}, {"__all__": False}),
            ({"a": 2}, {"b": 4}, {"b": True}),
            ({}, {"a": 8, "b": 16}, {"__all__": True}),
        )
    )
    assert game.observation_space("a") == FOUR
    assert turns(game, [0, 0, 0]) == [
        ("b", 0, 0, False),
        ("a", 1, 1, False),
        ("a", 2, 0, False),
        ("a", 2, 8, True),
        ("b", 0, 22, True),
    ]


@pytest.mark.parametrize(
    "step, cause", [(({}, {}, {}), "no agent an observation"), (({"a": 0}, {"c": 1}, {}), "rewards must be a dict")]
)
def test_a_stalled_game_or_a_reward_for_nobody_is_an_error(step, cause):
    with pytest.raises(ValueError, match=cause):
        turns(AgentDicts(Script(step)), [0])


class RowForEachPlayer(gym.vector.VectorWrapper):
    """Connect Four as envpool lays it out. Player p's row is filled with 10 * game + p."""

    def reset(self, **keywords):
        return np.array([0, 1, 10, 11]), self.env.reset(**keywords)[1]

    def step(self, actions):
        _, rewards, *rest = self.env.step(actions)
        return np.array([0, 1, 10, 11]), rewards.ravel(), *rest


def test_player_rows_give_the_movers_observation_and_a_row_of_rewards_for_each_game():
    env = PlayerRows(RowForEachPlayer(ConnectFour(2)))
    assert env.reset()[0].tolist() == [0, 10]
    for actions in [[0, 0], [1, 0], [0, 0], [1, 0], [0, 0], [1, 0], [0, 1]]:
        obs, rewards, *_ = env.step(actions)
    assert obs.tolist() == [1, 11]
    assert rewards.tolist() == [[1, -1], [0, 0]]


def test_a_side_of_the_bounds_that_is_left_out_is_the_boxes():
    env = BoundsInInfo(Fixed(spaces.Box(-1, 9), cap={"now": 4}), high="info:cap.now")
    assert env.reset()[1]["action_bounds"] == (-1, 4)
    with pytest.raises(ValueError, match="no bound in info:typo"):
        BoundsInInfo(Fixed(spaces.Box(-1, 9)), low="info:typo").reset()
