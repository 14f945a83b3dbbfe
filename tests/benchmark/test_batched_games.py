"""The batched games of the benchmark, move for move against the games that their runs are judged on."""

import numpy as np
import pettingzoo
import pyspiel
import pytest

from benchmark.tasks import batched_games
from mask_tools import OpenSpiel


def random_moves(obs, rng):
    return np.where(obs["action_mask"], rng.random(obs["action_mask"].shape), -1).argmax(-1)


def test_tictactoe_is_pettingzoos():
    env, rng = batched_games.tictactoe(1), np.random.default_rng(0)
    theirs = pettingzoo.make("aec", "classic/tictactoe-v3")
    obs, info = env.reset(seed=0)
    assert len(env.over) == 5478  # the known number of positions
    for _ in range(50):
        theirs.reset()
        over = False
        while not over:
            assert theirs.agent_selection == theirs.possible_agents[info["current_player"][0]]
            for key, value in theirs.observe(theirs.agent_selection).items():
                assert np.array_equal(obs[key][0], value)
            [move] = random_moves(obs, rng)
            theirs.step(move)
            obs, [rewards], [over], _, info = env.step([move])
            assert rewards.tolist() == list(theirs.rewards.values())
            assert over == all(theirs.terminations.values())


@pytest.mark.parametrize(("name", "information_states"), [("kuhn", 12), ("leduc", 936)])
def test_poker_has_openspiels_information_states_and_value_of_random_play(name, information_states):
    env, rng = getattr(batched_games, name)(4096), np.random.default_rng(0)
    assert len(np.unique(env.shown["observation"], axis=0)) == information_states
    theirs = OpenSpiel(f"{name}_poker")
    for seed in range(20):
        theirs.reset(seed=seed)
        seen = theirs.observe(theirs.agent_selection)
        same = (env.shown["observation"] == seen["observation"]).all(1)
        assert same.any() and (env.shown["action_mask"][same] == seen["action_mask"]).all()
    game = pyspiel.load_game(f"{name}_poker")
    exact = pyspiel.expected_returns(game.new_initial_state(), pyspiel.UniformRandomPolicy(game), -1, True)
    obs, _ = env.reset(seed=0)
    returns = []
    for _ in range(100):
        obs, rewards, over, _, _ = env.step(random_moves(obs, rng))
        returns += rewards[over, 0].tolist()
    assert np.mean(returns) == pytest.approx(exact[0], abs=4 * np.std(returns) / len(returns) ** 0.5)


def test_an_illegal_move_is_refused():
    env = batched_games.leduc(2)
    env.reset(seed=0)
    with pytest.raises(ValueError, match="illegal move in game 1"):
        env.step([1, 0])  # nobody may fold before a bet
