"""Training, loading and playing with a search, and the envs that it must refuse."""

import json
import pickle

import gymnasium as gym
import numpy as np
import pytest
import search_envs
from scripts import checkpoint, fingerprint

from benchmark.judges.exact import tictactoe_observation
from envs.tictactoe import TicTacToe
from extras import alphazero_mask as alphazero
from mask_tools import InputError, OpenSpiel, make_env
from mask_tools.checks.plan import SELF_PLAY, Plan
from mask_tools.doctor import with_search
from mask_tools.play import match
from mask_tools.searching.copies import copy_of

QUICK = {"total_timesteps": 32, "num_envs": 8, "num_steps": 4, "hidden_sizes": (16,), "channels": 4, "cuda": False}
SPIEL = "mask_tools:OpenSpiel"


def train(folder, env_id="envs:TicTacToe-v0", env=None, **flags):
    flags = QUICK | {"eval_episodes": 2, "eval_simulations": 4, "simulations": 4, "batch_size": 32} | flags
    return alphazero.train(
        alphazero.Args(env_id=env_id, env_kwargs=json.dumps(env or {}), run_dir=str(folder), **flags)
    )


@pytest.fixture(scope="module")
def untrained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("untrained")
    train(folder, learning_rate=0.0)
    return folder


@pytest.mark.parametrize(("pay", "learning_rate", "opens"), [(1e4, 0.01, 1), (1e-4, 0.01, 1), (1.0, 0.0, 0)])
def test_the_network_learns_a_puzzle_in_any_unit(tmp_path, pay, learning_rate, opens):
    flags = {"total_timesteps": 1000, "num_envs": 16, "learning_rate": learning_rate, "opening_moves": 0}
    result = train(tmp_path, "search_envs:Lock", {"pay": pay}, **flags)
    assert result["eval_network_return_mean"] == opens * pay


def test_it_learns_whom_to_trust_among_three_players(tmp_path):
    flags = {"total_timesteps": 1500, "num_envs": 16, "learning_rate": 0.01, "opening_moves": 4, "buffer_size": 128}
    train(tmp_path, "search_envs:three_players", **flags)
    policy, game = alphazero.load(tmp_path), search_envs.three_players()
    game.reset()
    while not game.last()[2]:
        game.step(policy(game.last()[0], game.action_masks(), seat=game.agent_selection))
    assert game.moves == (1, 3, 0)


@pytest.mark.parametrize(
    ("env_id", "env", "cause"),
    [
        (SPIEL, {"game": "kuhn_poker"}, "hidden information"),
        (SPIEL, {"game": "phantom_ttt"}, "hidden information"),
        (SPIEL, {"game": "pig"}, "has chance"),
        ("classic/leduc_holdem-v4", {}, "chance"),
        ("classic/rps-v2", {}, "chance or hidden state"),
        ("search_envs:Pennies", {}, "chance or hidden state"),
        ("search_envs:SecretCode", {}, "chance or hidden state"),
        ("search_envs:SecretWhenBuilt", {}, "chance or hidden state"),
        ("search_envs:SecretFromAList", {}, "chance or hidden state"),
        ("search_envs:DieDeepInside", {}, "chance"),
        *[("search_envs:Dice", {"source": name}, "chance") for name in ("own", "numpy", "python")],
    ],
)
def test_a_search_that_would_peek_is_refused_even_if_vouched_for(tmp_path, env_id, env, cause):
    source = "none" if "rps" in env_id else "auto"
    with pytest.raises(InputError, match=f"{cause}.*ppo_selfplay_mask.py"):
        train(
            tmp_path / "run",
            env_id,
            env,
            perfect_information=True,
            mask_source=source,
            num_envs=300 if "List" in env_id else 8,
        )
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("env_id", "cause"),
    [
        ("envs:CardsAEC-v0", "ppo_selfplay_mask.py"),
        ("search_envs:NeverTheSame", "--perfect-information"),
        ("search_envs:ShallowClone", "shares nothing"),
        ("search_envs:ForgetfulClone", "played otherwise"),
        ("search_envs:SharesWhatResetChanges", "played otherwise"),
        ("search_envs:WritesThroughAView", "played otherwise"),
        ("search_envs:closes_over_the_env", "played otherwise"),
        ("search_envs:HoldsALock", r"Give the env a clone\(\)"),
        ("envs.connect_four:ConnectFour", "batched"),
    ],
)
def test_an_env_that_cannot_be_searched_is_refused(tmp_path, env_id, cause):
    with pytest.raises(InputError, match=cause):
        train(tmp_path, env_id)


@pytest.mark.parametrize(
    ("env_id", "flags"),
    [
        ("classic/tictactoe-v3", {}),
        ("classic/connect_four-v3", {}),
        ("search_envs:NeverTheSame", {"perfect_information": True}),
        ("search_envs:HoldsALockButClones", {"env_wrapper": ('gymnasium.wrappers:TimeLimit{"max_episode_steps": 3}',)}),
    ],
)
def test_these_are_copied_and_trained(tmp_path, env_id, flags):
    assert train(tmp_path, env_id, **flags)["global_step"] == 32


def test_a_copy_cannot_foresee_the_draws_of_the_env():
    env = gym.wrappers.TimeLimit(search_envs.Dice(), 9)
    env.reset(seed=1)
    foreseen = copy_of(env).np_random.random()
    assert env.np_random.random() == np.random.default_rng(1).random() != foreseen


@pytest.mark.parametrize("make", [TicTacToe, lambda: make_env("classic/tictactoe-v3", {})])
def test_an_untrained_search_blocks_and_leaves_the_game_as_it_was(untrained, make):
    game = make()
    game.reset()
    for square in (2, 4, 5):
        game.step(square)
    assert alphazero.load(untrained).search(game, simulations=200) == 8
    expected = tictactoe_observation(frozenset([4]), frozenset([2, 5]))
    assert all(np.array_equal(game.last()[0][key], expected[key]) for key in expected)


def test_openspiel_s_own_state_plays_as_the_aec_env_does(tmp_path):
    """In dots and boxes a player moves again. Any wrapper makes the search go through the AEC env."""
    for name, wrappers in ("own", ()), ("aec", ("pettingzoo.utils:BaseWrapper",)):
        train(tmp_path / name, SPIEL, {"game": "dots_and_boxes"}, env_wrapper=wrappers, total_timesteps=128)
    assert fingerprint(tmp_path / "own") == fingerprint(tmp_path / "aec")


def test_a_loaded_search_takes_a_gymnasium_env_and_refuses_what_is_unfair(tmp_path):
    train(tmp_path, "search_envs:Lock", learning_rate=0.0)
    policy, env = alphazero.load(tmp_path), search_envs.Lock()
    obs, info = env.reset(seed=0)
    before = pickle.dumps(env)
    assert policy.search(env, obs=obs, info=info) == 2 and pickle.dumps(env) == before
    with pytest.raises(InputError, match="obs=obs"):
        policy.search(env)
    with pytest.raises(InputError, match="simulations"):
        policy.search(env, 0, obs=obs, info=info)
    with pytest.raises(InputError, match="hidden state"):
        policy.search(search_envs.SecretCode(), obs=obs, info=info)


def test_a_match_uses_the_search(untrained):
    players = [f"extras.alphazero_mask:{untrained}", "random"]
    assert match(TicTacToe(), players, 8, simulations=100).count("loss") == 0
    assert match(TicTacToe(), players, 8, simulations=0).count("loss") > 0


def test_a_person_plays_the_search_on_the_game_s_own_board(tmp_path, monkeypatch, capsys):
    train(tmp_path, SPIEL, {"game": "tic_tac_toe"}, learning_rate=0.0)
    answers = iter(["x(2,0)", "x(2,1)", "quit"])
    monkeypatch.setattr("builtins.input", lambda prompt: next(answers))
    match(OpenSpiel("tic_tac_toe"), ["human", f"extras.alphazero_mask:{tmp_path}"])
    assert "xxo" in capsys.readouterr().out


def test_a_run_resumes_with_its_positions_and_repeats_with_its_seed(tmp_path):
    for name in "ab":
        train(tmp_path / name)
        assert train(tmp_path / name, total_timesteps=64, resume=True)["global_step"] == 64
    assert fingerprint(tmp_path / "a") == fingerprint(tmp_path / "b")
    assert sum(len(piece[0]) for piece in checkpoint(tmp_path / "a")["state"]["replay"]["pieces"]) == 64


def test_the_doctor_offers_a_search_only_where_it_is_fair():
    assert "alphazero_mask.py" in with_search(Plan("envs:TicTacToe-v0", script=SELF_PLAY)).command()
    assert with_search(Plan("envs:CardsAEC-v0", script=SELF_PLAY)) is None


def test_our_tictactoe_is_pettingzoo_s():
    rng, games = np.random.default_rng(0), [TicTacToe(), make_env("classic/tictactoe-v3", {})]
    for _ in range(50):
        for game in games:
            game.reset()
        while games[0].agents:
            ours, theirs = (game.last() for game in games)
            assert ours[1:4] == theirs[1:4] and np.array_equal(ours[0]["observation"], theirs[0]["observation"])
            move = None if ours[2] else rng.choice(np.flatnonzero(ours[0]["action_mask"]))
            for game in games:
                game.step(move)
