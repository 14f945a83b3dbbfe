import functools

import gymnasium as gym
import numpy as np
import pettingzoo
import pytest

from benchmark.judges.exact import (
    consumption_error,
    exploitability,
    farthest_insertion,
    least_consumption_error,
    taxi_return,
    tictactoe_losses,
    tictactoe_observation,
)
from envs.savings import SavingsEnv
from mask_tools import OpenSpiel

GAMMA = 0.95
# Three squares are in a row exactly when their numbers in a magic square sum to 15.
MAGIC = (2, 7, 6, 9, 5, 1, 4, 3, 8)


def first_legal(obs, mask, seat=None):
    return mask.argmax()


def uniform(obs, mask, seat):
    return mask / mask.sum()


def test_the_optimal_taxi_policy_returns_7_93():
    table = gym.make("Taxi-v4").unwrapped.P
    outcomes = np.array([[table[state][action][0] for action in range(6)] for state in range(500)])
    _, next_state, reward, terminated = outcomes.transpose(2, 0, 1)
    q = np.zeros((500, 6))
    for _ in range(200):
        q = reward + (1 - terminated) * q.max(axis=1)[next_state.astype(int)]
    assert taxi_return(lambda obs, mask: np.where(mask, q[obs], -np.inf).argmax()) == pytest.approx(7.93)


def test_a_taxi_that_never_delivers_pays_for_200_steps():
    assert taxi_return(first_legal) == -200
    assert taxi_return(lambda obs, mask: 5) == -2000  # dropping off nobody costs 10


def test_farthest_insertion_goes_round_a_rectangle_and_then_takes_the_cheapest_detour():
    # The corners come first, for 14. The inner city replaces the bottom side of 4 with two legs of sqrt(5).
    cities = np.array([[2, 1], [0, 0], [4, 3], [4, 0], [0, 3]])
    assert farthest_insertion(cities) == pytest.approx(10 + 2 * 5**0.5)


def test_farthest_insertion_is_as_far_above_the_optimum_as_published():
    """On 20 uniform cities the optimum is about 3.83, and Kwon et al. (2020) put this rule 2.4% above it."""
    lengths = [farthest_insertion(cities) for cities in np.random.default_rng(0).random((300, 20, 2))]
    assert np.mean(lengths) == pytest.approx(3.83 * 1.024, abs=0.04)


def has_row(squares):
    return any(MAGIC[a] + MAGIC[b] + MAGIC[c] == 15 for a in squares for b in squares for c in squares if a < b < c)


def held(obs):
    return [frozenset(np.flatnonzero(obs["observation"][..., plane]).tolist()) for plane in (0, 1)]


@functools.cache
def minimax(mine, theirs):
    """(the value for the player to move, its best square)"""
    if has_row(theirs):
        return -1, None
    free = set(range(9)) - mine - theirs
    return max(((-minimax(theirs, mine | {square})[0], square) for square in free), default=(0, None))


def test_minimax_never_loses_at_tictactoe():
    assert tictactoe_losses(lambda obs, mask, seat: minimax(*held(obs))[1]) == (0, 0)


def test_a_flaw_in_one_seat_shows_in_that_seat_only():
    def policy(obs, mask, seat):
        mine, theirs = held(obs)
        assert seat == (len(mine) + len(theirs)) % 2
        return 1 if (mine, theirs) == (set(), {4}) else minimax(mine, theirs)[1]  # an edge loses to the centre

    first, second = tictactoe_losses(policy)
    assert first == 0 and second > 0


def test_a_bad_player_loses_as_many_lines_as_in_the_real_env_whose_boards_are_the_same():
    env = pettingzoo.make("aec", "classic/tictactoe-v3").unwrapped

    def losses(moves, seat):
        env.reset()
        for square in moves:
            env.step(square)
        obs, _, terminated, _, _ = env.last()
        if terminated:
            return int(env.rewards[env.possible_agents[seat]] < 0)
        ours = tictactoe_observation(frozenset(moves[-2::-2]), frozenset(moves[::-2]))
        assert ours.keys() == obs.keys()
        for key in obs:
            np.testing.assert_array_equal(ours[key], obs[key], strict=True)
        free = np.flatnonzero(obs["action_mask"]).tolist()
        return sum(losses([*moves, square], seat) for square in (free[:1] if len(moves) % 2 == seat else free))

    expected = losses([], 0), losses([], 1)
    assert min(expected) > 0
    assert tictactoe_losses(first_legal) == expected


def test_playing_on_a_taken_square_is_an_error():
    with pytest.raises(ValueError, match="chose square 0"):
        tictactoe_losses(lambda obs, mask, seat: 0)


@pytest.mark.parametrize(("share", "error"), [(0.715, 0), (0.5, 0.215 / 0.715), (1, 0.285 / 0.715)])
def test_the_consumption_error_of_a_share_is_its_distance_from_the_closed_form(share, error):
    env = gym.make("envs:Savings-v0")
    assert consumption_error(lambda obs, low, high: share * high, env, GAMMA, episodes=3) == pytest.approx(error)


def test_the_exact_rule_read_off_the_observation_has_no_error_with_a_wage():
    env = SavingsEnv(wage=0.2)

    def policy(obs, low, high):
        return np.clip(env.optimal_consumption(np.exp(obs), GAMMA), low, high)

    assert consumption_error(policy, env, GAMMA, episodes=10) < 1e-6


def test_no_constant_share_comes_close_on_the_states_that_it_visits_itself():
    env, shares = SavingsEnv(wage=0.2), np.linspace(0.05, 1, 20)
    errors = [consumption_error(lambda obs, low, high, share=share: share * high, env, GAMMA) for share in shares]
    assert (np.argmin(errors), min(errors)) == (19, pytest.approx(0.16, abs=0.005))
    assert least_consumption_error(env, GAMMA) == min(errors)
    assert least_consumption_error(SavingsEnv(), GAMMA) == pytest.approx(0)


@pytest.mark.parametrize(("game_name", "expected"), [("kuhn_poker", 0.4583), ("leduc_poker", 2.3736)])
def test_uniform_poker_has_its_known_exploitability(game_name, expected):
    assert exploitability(OpenSpiel(game_name), uniform) == pytest.approx(expected, abs=1e-4)


def kuhn_equilibrium(obs, mask, seat):
    """The equilibrium in which the first player never opens. The tensor is seat (2), card (3), then the bets."""
    card, bets = obs["observation"][2:5].argmax(), obs["observation"][5:].reshape(3, 2)
    assert obs["observation"][seat] == 1
    history = "".join("pb"[turn.argmax()] for turn in bets if turn.any())
    bet = {"": (0, 0, 0), "p": (1 / 3, 0, 1), "b": (0, 1 / 3, 1), "pb": (0, 1 / 3, 1)}[history][card]
    return np.array([1 - bet, bet], dtype=np.float32)


def test_an_equilibrium_of_kuhn_poker_cannot_be_exploited():
    assert exploitability(OpenSpiel("kuhn_poker"), kuhn_equilibrium) == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("probs", [lambda mask: np.ones(3) / 3, lambda mask: mask, lambda mask: mask * np.nan])
def test_probabilities_that_are_no_distribution_over_legal_actions_are_an_error(probs):
    with pytest.raises(ValueError, match="distribution over the legal actions"):
        exploitability(OpenSpiel("leduc_poker"), lambda obs, mask, seat: probs(mask))
