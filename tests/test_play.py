"""Matches whose results are known beforehand, and a person at the terminal."""

import io
import re
import shlex
from dataclasses import replace

import numpy as np
import pettingzoo
import pytest
import tyro
from known_envs import Hands
from play_toys import Duel, Plot, TwoParts, first_legal
from scripts import ROOT, SELFPLAY

from envs.cards import CardsAEC
from mask_tools.adapters.players import PlayError
from mask_tools.errors import InputError
from mask_tools.play import Args, Game, Results, main, match

ZERO = "play_toys:always_zero"
ONE = "play_toys:always_one"


def counts(results):
    return [results.count(outcome) for outcome in ("win", "draw", "loss")]


@pytest.fixture
def typed(monkeypatch):
    return lambda *lines: monkeypatch.setattr("sys.stdin", io.StringIO("".join(f"{line}\n" for line in lines)))


@pytest.mark.parametrize(("count", "games"), [(0, 1), (0, 20), (7, 20), (20, 20), (801, 1000)])
def test_the_interval_ends_where_the_count_is_1_96_standard_deviations_away(count, games):
    played = [Game(0, "win" if i < count else "loss", 0.0, "", False) for i in range(games)]
    low, high = Results(played).interval("win")
    assert count - games * low == pytest.approx(1.96 * np.sqrt(games * low * (1 - low)), abs=1e-3)
    assert games * high - count == pytest.approx(1.96 * np.sqrt(games * high * (1 - high)), abs=1e-3)
    assert low < high


def test_results_are_the_first_players_from_both_seats():
    assert counts(match(Duel(), [ONE, ZERO], 4, mask_source="none")) == [4, 0, 0]
    assert counts(match(Duel(), [ZERO, ONE], 4, mask_source="none")) == [0, 0, 4]
    assert counts(match(Duel(), [ONE, ONE], 4, mask_source="none")) == [0, 4, 0]


def test_the_table_counts_games_in_which_a_player_never_moved():
    assert str(match(Plot([(0, (2, -1))]), ["random", "random"], 4)).splitlines() == [
        "seat    games  wins (95% interval)      draws                losses                   mean return",
        "all     4      2 = 50.0% (15.0-85.0)    0 = 0.0% (0.0-49.0)  2 = 50.0% (15.0-85.0)    0.500",
        "seat_0  2      2 = 100.0% (34.2-100.0)  0 = 0.0% (0.0-65.8)  0 = 0.0% (0.0-65.8)      2.000",
        "seat_1  2      0 = 0.0% (0.0-65.8)      0 = 0.0% (0.0-65.8)  2 = 100.0% (34.2-100.0)  -1.000",
    ]


def test_with_three_seats_all_rewards_count_and_a_shared_best_is_a_draw():
    plot = [(0, (1, 2, 0)), (1, (1, 0, 1), 0), (2, (0, 1, 0)), (2, (0, 0, 2))]
    results = match(Plot(plot), ["random", first_legal], 3)
    assert [game[:3] for game in results.games] == [("seat_0", "loss", 2), ("seat_1", "draw", 3), ("seat_2", "draw", 3)]


def test_every_player_sits_in_every_seat():
    sat = []

    def player(name):
        return lambda obs, mask: sat.append(name) or mask.argmax()

    game = Plot([(seat, (0, 0, 0)) for seat in range(3)])
    match(game, [player("a"), player("b"), player("c")], 3)
    match(game, [player("a"), player("b")], 3)
    assert "".join(sat) == "abc" + "cab" + "bca" + "abb" + "bab" + "bba"


def test_a_cut_game_is_judged_by_all_that_was_earned_so_far():
    results = match(Plot([(0, (1, 2)), (1, (4, 8)), (0, (99, 0))]), ["random", "random"], 2, max_moves=2)
    assert [game.total for game in results.games] == [5, 10]
    assert "2 games were cut" in str(results)


def test_one_seed_gives_one_match():
    first, again, other = (match(CardsAEC(), ["random", "random"], 4, seed) for seed in (5, 5, 6))
    assert first == again != other


def test_deterministic_players_are_told_that_they_repeat_themselves():
    assert "all the same" in str(match(Duel(), [ONE, ZERO], 20, mask_source="none"))
    varied = match(Duel(), [ONE, ZERO], 20, mask_source="none", random_moves=1)
    assert "all the same" not in str(varied)
    assert min(counts(varied)) > 0


def test_the_connect_four_players_rank_as_they_should_on_pettingzoos_game():
    game = pettingzoo.make("aec", "classic/connect_four-v3")
    assert match(game, ["envs.bots:win_or_block", "random"], 10).interval("win")[0] > 0.5
    assert match(game, ["envs.bots:depth_4", "envs.bots:win_or_block"], 24).interval("win")[0] > 0.5


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"players": ("random",)}, "give two players"),
        ({"players": ("random",) * 3}, "give two players"),
        ({"players": ("human", "human")}, "only one seat"),
        ({"players": ("random", "human"), "env_kwargs": '{"num_players": 3}'}, "only one seat"),
        ({"players": ("randon", "random")}, "cannot make the player randon"),
        ({"players": ("play_toys:always_zero", "random")}, "chose the illegal action 0"),
        ({"sample": True, "greedy": True}, "not both"),
        ({"games": 0}, "at least 1"),
        ({"seed": -1}, "at least 0"),
        ({"env_id": "Taxi-v4"}, "needs one PettingZoo AEC game"),
        ({"env_id": "envs.connect_four:ConnectFour"}, "needs one PettingZoo AEC game"),
        ({"env_id": "Nothing-v0"}, "cannot make --env-id"),
        ({"env_id": "classic/tictactoe-v3", "render": True}, "no text rendering"),
        ({"env_kwargs": "[]"}, "JSON object"),
        ({"env_wrapper": ("play_toys:Nothing",)}, "cannot apply --env-wrapper"),
    ],
)
def test_bad_flags_are_refused(flags, message):
    with pytest.raises(InputError, match=message):
        main(replace(Args("envs:CardsAEC-v0", ("random", "random")), **flags))


def test_the_manuals_matches_run(typed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    SELFPLAY.train("runs/cards", env_id="envs:CardsAEC-v0", env_kwargs="{}", eval_episodes=0)
    commands = re.findall(r"python -m mask_tools.play ([^`\n]*)", (ROOT / "docs/ppo_selfplay_mask.md").read_text())
    assert commands
    for words in commands:
        typed("quit")
        args = tyro.cli(Args, args=shlex.split(words))
        results = main(replace(args, games=2))
        assert len(results.games) == (0 if "human" in args.players else 2)


def test_a_saved_run_mixes_where_its_evaluation_chose_to_unless_it_is_told_to_be_greedy(tmp_path):
    flags = {"env_id": "play_toys:Pennies", "env_kwargs": "{}", "mask_source": "none"}
    SELFPLAY.train(tmp_path, total_timesteps=200, eval_episodes=50, **flags)
    args = Args(players=(f"{SELFPLAY.name}:{tmp_path}", ZERO), games=100, **flags)
    assert [0.25 < seat.rate("win") < 0.75 for seat in main(args).by_seat().values()] == [True, True]
    assert {seat.rate("win") for seat in main(replace(args, greedy=True)).by_seat().values()} <= {0, 1}


def test_a_run_that_was_trained_on_lists_of_actions_is_given_them(tmp_path):
    flags = {"env_id": "play_toys:Listed", "env_kwargs": "{}"}
    SELFPLAY.train(tmp_path, mask_indices=True, **flags)
    results = main(Args(players=(f"{SELFPLAY.name}:{tmp_path}", "random"), games=20, **flags))
    assert set("".join(game.moves for game in results.games)) == set("[0, 2]")


def test_a_game_that_would_give_wrong_returns_is_refused():
    with pytest.raises(PlayError, match="last reward would be lost"):
        match(Plot([(0, (1, 0))], vanish=True), ["random", "random"])
    with pytest.raises(PlayError, match="not all finite"):
        match(Plot([(0, (np.nan, 0))]), ["random", "random"])


def test_a_person_wins_tictactoe_after_slips_and_the_end_of_input_keeps_the_score(typed, capsys):
    typed(4, 4, "nine", "", 9, 2, 6)
    results = main(Args("classic/tictactoe-v3", ("human", "play_toys:first_legal")))
    shown = capsys.readouterr().out
    assert counts(results) == [1, 0, 0]
    assert "O 1 2\n3 X 5\n6 7 8\nLegal moves: 1, 2, 3, 5, 6, 7, 8\n" in shown
    assert re.findall("Sorry, '(.*)' is not", shown) == ["4", "nine", "", "9"]
    assert "O O X\n3 X 5\nX 7 8\nThat is a win for you" in shown
    assert "You are player_2.\nplayer_1 plays: 0\n\nYou are X.\nO 1 2\n" in shown
    assert "Thanks for playing" in shown


def test_connect_four_is_drawn_the_right_way_up(typed, capsys):
    typed(0, "QUIT")
    main(Args("classic/connect_four-v3", ("human", "play_toys:first_legal")))
    shown = capsys.readouterr().out
    assert ". . . . . . .\n" * 4 + "O . . . . . .\nX . . . . . .\n0 1 2 3 4 5 6\n" in shown
    assert "No game was finished" in shown


class Rigged(CardsAEC):
    def __init__(self, other_hand):
        super().__init__()
        self.other_hand = other_hand

    def reset(self, seed=None, options=None):
        super().reset(seed)
        self.game.hands = [[0, 0, 0, 2, 0, 0, 0, 1], list(self.other_hand)]
        self.game.mover = 0
        self.agent_selection = "player_0"


def test_cards_go_by_name_and_nothing_shown_depends_on_a_hidden_hand(typed, capsys):
    def transcript(other_hand):
        typed("K", "12", " 10  10", "a")
        assert counts(match(Rigged(other_hand), ["human", "envs.bots:shed_lowest"], 1)) == [1, 0, 0]
        return capsys.readouterr().out

    shown = transcript([1, 2, 0, 0, 0, 0, 0, 0])
    assert "player_1 has 3\nTo beat:     nothing\nYour hand:   10 10 A\nLegal moves: 10, 10 10, A\n" in shown
    assert "You play: 10 10\nplayer_1 plays: pass\n" in shown
    assert shown.count("Sorry") == 2
    assert shown == transcript([0, 0, 1, 0, 1, 1, 0, 0])


def test_the_table_is_shown_with_its_owner():
    game = Rigged([0, 0, 0, 0, 0, 3, 0, 0])
    game.reset()
    game.step(13)
    assert game.render_for("player_1").splitlines() == [
        "Laid so far: 10 10",
        "Cards left:  player_0 has 1",
        "To beat:     10 10 from player_0",
        "Your hand:   Q Q Q",
    ]


def test_an_unknown_game_shows_only_the_observation_unless_its_rendering_is_asked_for(typed, capsys):
    game = Plot([(1, (0, 0)), (0, (0, 1))])
    game.render = lambda: "every hand"
    for render in (False, True):
        typed(1, 2)
        assert counts(match(game, ["human", "random"], 1, render=render)) == [0, 0, 1]
        shown = capsys.readouterr().out
        assert ("every hand" in shown) == ("seat_1 plays" in shown) == render
        assert ("You observe:\n[1 0]" in shown) != render


def test_a_move_of_several_components_is_asked_for_part_by_part(typed, capsys):
    game = TwoParts()
    typed(5, 7, 1, 0)
    match(game, ["human", "random"], 1)
    assert game.actions[0] == [7, 0]
    assert capsys.readouterr().out.count("Sorry") == 2


def test_moves_whose_names_differ_only_in_case_stay_apart(typed):
    game = Plot([(0, (0, 0))])
    game.action_name = ["", "bxc3", "Bxc3"].__getitem__
    typed("bxc3", "bxc3 #1")
    match(game, ["human", "random"], 1)
    assert game.actions == [1]


class Partners(Hands):
    """A game of "match" in which each of the two players has a silent partner, who earns the same."""

    possible_agents = ["first", "second", "first's partner", "second's partner"]

    def move(self, action):
        super().move(action)
        if any(self.terminations.values()):
            self.rewards |= {f"{agent}'s partner": self.rewards[agent] for agent in ("first", "second")}


def test_a_win_that_is_shared_with_a_partner_is_a_win():
    """All show the same side, so the first and its partner always win."""
    by_seat = match(Partners("match"), [ZERO, ZERO], games=8).by_seat()
    assert [counts(results) for results in by_seat.values()] == [[2, 0, 0], [0, 0, 2], [2, 0, 0], [0, 0, 2]]
