"""--eval-opponent, in the three scripts that play games."""

import numpy as np
import pytest
import torch
from scripts import ALPHAZERO, DQN, SELFPLAY, each, scalars

from envs import bots
from envs.tictactoe import TicTacToe
from mask_tools import InputError, OpenSpiel, make_env
from mask_tools.play import match

GAME = "envs:TicTacToe-v0"


@each([DQN, ALPHAZERO])
def test_the_headline_is_that_of_a_match(script, tmp_path):
    """Both players are deterministic, so two games tell all."""
    result = script.train(tmp_path, GAME, eval_opponent="search_envs:lowest", eval_every=32)
    played = match(TicTacToe(), [f"{script.name}:{tmp_path}", "search_envs:lowest"], 2, simulations=2)
    assert [result[f"eval_seat_{seat}_win_rate"] for seat in (0, 1)] == [game.total > 0 for game in played.games]
    assert result["eval_return_mean"] == np.mean([game.total for game in played.games])
    assert "eval/random_win_rate" in scalars(tmp_path)
    best = torch.load(tmp_path / "best.pt")
    assert best["rank"][1] == best["eval_return_mean"] == max(scalars(tmp_path)["eval/episodic_return"])


@pytest.mark.parametrize("env_id", ["classic/connect_four-v3", "envs.connect_four:ConnectFour"])
def test_an_untrained_policy_loses_to_a_search_but_not_to_random_play(tmp_path, env_id):
    flags = {"env_id": env_id, "env_kwargs": "{}", "eval_episodes": 8, "num_envs": 8}
    result = SELFPLAY.train(tmp_path, eval_opponent="envs.bots:depth_4", **flags)
    assert result["eval_win_rate"] < 0.1 and result["eval_random_win_rate"] > 0.25


@pytest.mark.parametrize(("name", "in_workers"), [("Counts", False), ("Counts", True), ("peeks_at_the_game", False)])
def test_each_game_has_an_opponent_of_its_own(tmp_path, name, in_workers):
    flags = {"eval_opponent": f"search_envs:{name}", "async_envs": in_workers, "eval_episodes": 10}
    assert SELFPLAY.train(tmp_path, GAME, **flags)["eval_episodes_cut"] == 0  # the opponents assert the rest


def test_two_deterministic_players_do_not_repeat_one_game(tmp_path):
    result = DQN.train(tmp_path, GAME, eval_opponent="search_envs:peeks_at_the_game", eval_episodes=30)
    assert 0 < result["eval_seat_0_win_rate"] < 1


def test_a_saved_run_is_an_opponent_and_a_new_one_resets_the_best(tmp_path):
    DQN.train(tmp_path / "first", GAME)
    SELFPLAY.train(tmp_path / "second", GAME, eval_every=32)
    flags = {"resume": True, "total_timesteps": 128, "eval_every": 32}
    SELFPLAY.train(tmp_path / "second", GAME, eval_opponent=f"dqn_mask:{tmp_path / 'first'}", **flags)
    assert (tmp_path / "second/best-before-resume.pt").exists()


@pytest.mark.parametrize(
    ("env_id", "name", "error"),
    [(GAME, "envs.bots:nobody", InputError), (GAME, "envs.bots:depth_4", ValueError), ("Masked", "random", InputError)],
)
def test_an_opponent_that_cannot_play_fails_before_training(tmp_path, env_id, name, error):
    with pytest.raises(error):
        DQN.train(tmp_path / "run", env_id, eval_opponent=name)
    assert not (tmp_path / "run").exists()


def test_the_bots_read_openspiel_s_board_as_pettingzoo_s():
    games = [OpenSpiel("connect_four"), make_env("classic/connect_four-v3", {})]
    for game in games:
        game.reset()
    for column in (0, 0, 5, 3, 3):
        for game in games:
            game.step(column)
        assert bots.bitboards(games[0].last()[0]) == bots.bitboards(games[1].last()[0])
