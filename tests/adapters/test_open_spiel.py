"""OpenSpiel's games as AEC envs, against their rules."""

import io
from collections import Counter

import numpy as np
import pytest
from pettingzoo.test import api_test

from mask_tools import OpenSpiel, make_env
from mask_tools.errors import InputError
from mask_tools.play import Args, main, match


def rewards_heard(game, actions, seed=0):
    """What `last` told each agent, at each of its turns."""
    game.reset(seed=seed)
    actions = iter(actions)
    heard = {agent: [] for agent in game.agents}
    for agent in game.agent_iter():
        _, reward, terminated, _, _ = game.last()
        heard[agent].append(reward)
        game.step(None if terminated else next(actions))
    return list(heard.values())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["kuhn_poker", "hex(board_size=3)", "turn_based_simultaneous_game(game=matrix_rps())"])
def test_it_keeps_pettingzoos_contract(name):
    api_test(OpenSpiel(name), num_cycles=20)


def test_a_win_and_a_loss_are_each_paid_once():
    assert rewards_heard(OpenSpiel("tic_tac_toe"), [0, 3, 1, 4, 2]) == [[0, 0, 0, 1], [0, 0, -1]]
    assert rewards_heard(OpenSpiel("kuhn_poker"), [1, 0]) == [[0, 1], [0, -1]]  # a bet and a fold


def test_rewards_along_the_way_come_at_their_step():
    # Up, right, and down into the cliff.
    assert rewards_heard(OpenSpiel("cliff_walking"), [1, 0, 3]) == [[0, -1, -1, -100]]


def test_a_poker_player_sees_its_own_card_and_the_order_of_the_bets():
    game = OpenSpiel("kuhn_poker")
    game.reset(seed=0)
    card = np.eye(3)[game.spiel_state.history()[0]].tolist()
    game.step(0)
    game.step(1)
    assert game.last()[0]["observation"].tolist() == [1, 0, *card, 1, 0, 0, 1, 0, 0]
    assert [game.observe(agent)["action_mask"].tolist() for agent in game.agents] == [[1, 1], [0, 0]]


def test_a_board_keeps_its_shape_and_an_illegal_move_never_reaches_it():
    game = OpenSpiel("tic_tac_toe")
    game.reset()
    before = game.last()[0]["observation"]
    game.step(4)
    with pytest.raises(ValueError, match="4 is illegal"):
        game.step(4)
    assert before.shape == (3, 3, 3)
    assert (before[0].sum(), game.last()[0]["observation"][0].sum()) == (9, 8)  # the empty squares


@pytest.mark.parametrize("name", ["leduc_poker", "negotiation"])  # the second deals from a generator of its own
def test_the_seed_alone_decides_the_deals(name):
    def deals(game, seed):
        return [game.reset(seed=None if number else seed) or str(game.spiel_state) for number in range(4)]

    game = OpenSpiel(name)
    assert deals(game, 1) == deals(game, 1) == deals(OpenSpiel(name), 1) != deals(OpenSpiel(name), 2)


def test_the_six_deals_of_kuhn_poker_are_equally_likely():
    game = OpenSpiel("kuhn_poker")
    deals = Counter(game.reset(seed=seed) or tuple(game.spiel_state.history()) for seed in range(600))
    assert len(deals) == 6 and min(deals.values()) > 70


def test_a_clone_plays_on_apart_and_cannot_foresee_the_dice():
    def rolls(game):
        for _ in range(20):
            game.step(0)
        return game.spiel_state.history()

    game, untouched = OpenSpiel("pig"), OpenSpiel("pig")
    game.reset(seed=0)
    untouched.reset(seed=0)
    assert rolls(game.clone()) != rolls(game) == rolls(untouched)

    game = OpenSpiel("tic_tac_toe")
    game.reset()
    twin = game.clone()
    for action in [0, 3, 1, 4, 2, None, None]:
        twin.step(action)
    assert (twin.agents, game.num_agents, game.last()[1:3]) == ([], 2, (0, False))
    assert game.last()[0]["action_mask"].all()


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("matrix_rps", r"do not take turns.*turn_based_simultaneous_game\(game=matrix_rps\(\)\)"),
        ("hexx", "has no game 'hexx'"),
        ("cribbage", "no tensor"),
    ],
)
def test_a_game_that_cannot_be_played_is_refused(name, cause):
    with pytest.raises(ValueError, match=cause):
        OpenSpiel(name)


def test_shimmys_wrapper_is_refused():
    pytest.importorskip("shimmy")
    with pytest.raises(InputError, match=r"mask_tools\.OpenSpiel"):
        make_env("shimmy:OpenSpielCompatibilityV0", {"game_name": "tic_tac_toe"})


def test_a_person_sees_the_games_own_board_and_move_names(monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("x(1,1)\nx(0,2)\nx(2,0)\n"))
    results = main(
        Args("mask_tools:OpenSpiel", ("human", "play_toys:first_legal"), env_kwargs='{"game": "tic_tac_toe"}')
    )
    assert results.count("win") == 1
    assert "player_1 plays: o(0,0)\n\no..\n.x.\n...\nLegal moves: x(0,1), x(0,2), " in capsys.readouterr().out


def test_a_person_is_not_told_a_hidden_move(monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("x(1,1)\n"))
    match(OpenSpiel("phantom_ttt"), ["human", "play_toys:first_legal"], 1)
    shown = capsys.readouterr().out
    assert "...\n.x.\n...\n" in shown
    assert "player_1 plays" not in shown
