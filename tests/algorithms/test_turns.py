"""Credit in turn-based games, for both self-play scripts. A scripted game's observation is (turn, observer)."""

import json
from collections import Counter

import numpy as np
import pytest
import torch
from scripts import DQN, SELFPLAY, checkpoint, each, episodes, fingerprint, spy

from mask_tools import Envs, InputError, Step

BOTH = [DQN, SELFPLAY]
# Each game with its transitions, worked out by hand: (turn, mover) -> (reward, the turn of the mover's next state).
GAMES = {
    "a win in one move": ([(1, [0, 0]), (0, [1, -1])], {(0, 1): (-1, 2), (1, 0): (1, 2)}),
    "A, A, B": ([(0, [1, 0]), (0, [2, 0]), (1, [4, 8])], {(0, 0): (1, 1), (1, 0): (6, 3), (2, 1): (8, 3)}),
    "three players, paid on others' turns": (
        [(0, [0, 0, 0]), (1, [1, 0, 0]), (2, [2, 4, 0]), (0, [0, 8, 16]), (1, [32, 0, 0])],
        {(0, 0): (3, 3), (1, 1): (12, 4), (2, 2): (16, 5), (3, 0): (32, 5), (4, 1): (0, 5)},
    ),
    "four players, one idle, all gaining": (
        [(3, [0, 0, 0, 1]), *[(1, [0, 2, 0, 1])] * 5, (0, [5, 5, 5, 5])],
        {(0, 3): (11, 7), **{(t, 1): (2, t + 1) for t in range(1, 5)}, (5, 1): (7, 7), (6, 0): (5, 7)},
    ),
}


def play(script, tmp_path, turns, env=None, **flags):
    env_kwargs = json.dumps({"turns": turns, **(env or {})})
    return script.train(tmp_path, env_id="toy_envs:Scripted", env_kwargs=env_kwargs, **flags)


def assert_once_a_game(credited, expected, games):
    counts = Counter(credited)
    assert set(counts) == set(expected)
    assert all(games <= count <= games + 1 for count in counts.values())  # the last game is unfinished


@pytest.mark.parametrize("truncate", [False, True])
@pytest.mark.parametrize("game", GAMES)
def test_dqn_links_each_decision_to_the_same_players_next_turn(game, truncate, tmp_path):
    turns, expected = GAMES[game]
    play(DQN, tmp_path, turns, {"truncate": truncate}, num_envs=1)
    pieces = checkpoint(tmp_path)["state"]["replay"]["pieces"]
    obs, next_obs, _, rewards, _, terminated, _ = (torch.cat(column).tolist() for column in zip(*pieces))
    # A terminal observation is never read, so None stands for it.
    stored = [(tuple(o), r, None if end else tuple(n)) for o, r, n, end in zip(obs, rewards, next_obs, terminated)]
    wanted = [
        (now, r, (then, now[1]) if truncate or then < len(turns) else None) for now, (r, then) in expected.items()
    ]
    assert_once_a_game(stored, wanted, len(episodes(tmp_path)))


@pytest.mark.parametrize("num_steps", [1, 4, 32])
@pytest.mark.parametrize("truncate", [False, True])
@pytest.mark.parametrize("game", GAMES)
def test_ppo_credits_every_reward_once_wherever_a_rollout_ends(game, truncate, num_steps, tmp_path, monkeypatch):
    turns, expected = GAMES[game]
    module = SELFPLAY.module
    monkeypatch.setattr(module.Agent, "get_value", lambda self, x, seat: x @ torch.tensor([100, 1000.0]))
    updates = spy(monkeypatch, module, "update")
    flags = {"num_envs": 1, "num_steps": num_steps, "gamma": 0.5, "gae_lambda": 0.0, "learning_rate": 0.0}
    flags |= {"total_timesteps": 64 if num_steps > 1 else 24, "eval_episodes": 0}
    play(SELFPLAY, tmp_path, turns, {"truncate": truncate}, norm_reward=False, norm_obs=False, **flags)
    batches = [args[2] for args, _ in updates]
    credited = [(tuple(o), r) for b in batches for o, r in zip(b[0].tolist(), (b[5] + b[6]).tolist())]
    wanted = [
        (now, reward + 0.5 * (100 * then + 1000 * now[1]) * (truncate or then < len(turns)))
        for now, (reward, then) in expected.items()
    ]
    assert_once_a_game(credited, wanted, len(episodes(tmp_path)))


def test_the_lambda_return_skips_the_steps_in_which_a_player_waits():
    valid, done = torch.tensor([[1, 0, 0, 1, 1], [0, 0, 0, 1, 0]]).bool()
    steps = Step._make([None] * len(Step._fields))._replace(valid=valid, done=done, terminated=done)
    rewards, values, next_values = torch.tensor([[1, 0, 0, 4, 7], [1, 0, 0, 8, 2], [8, 0, 0, 9, 0.0]])
    args = SELFPLAY.module.Args(gamma=0.5, gae_lambda=0.5)
    advantages = SELFPLAY.module.gae(steps, rewards, values, next_values, args)
    assert advantages[valid].tolist() == [1 + 0.5 * 8 - 1 + 0.25 * (4 - 8), 4 - 8, 7 - 2]


def test_a_waiting_decision_keeps_the_log_probability_that_it_was_drawn_with(tmp_path, monkeypatch):
    draws = spy(monkeypatch, SELFPLAY.module.CategoricalMasked, "sample")
    updates = spy(monkeypatch, SELFPLAY.module, "update")
    turns, _ = GAMES["four players, one idle, all gaining"]
    play(SELFPLAY, tmp_path, turns, num_envs=1, num_steps=2, total_timesteps=12, learning_rate=0.3, eval_episodes=0)
    # The first mover waits through several updates. Its policy was still the first, nearly uniform one.
    (dist,), action = draws[0]
    drawn = dist.log_prob(action).item()
    settled_late = [args[2][4] for args, _ in updates[2:]]
    assert any((logprobs - drawn).abs().min() < 1e-6 for logprobs in settled_late)
    assert draws[6][0][0].logits.nan_to_num(neginf=0).abs().max() > 0.5


@each(BOTH)
def test_games_of_different_lengths_reset_alone_in_workers_too(script, tmp_path, monkeypatch):
    steps = spy(monkeypatch, Envs, "step")
    flags = {"env_id": "classic/tictactoe-v3", "env_kwargs": "{}", "total_timesteps": 200, "eval_episodes": 0}
    script.train(tmp_path / "here", **flags)
    done = np.array([step.done.view(3, 2).all(1) for _, step in steps])
    assert (done[:, 0] != done[:, 1]).any() and done.sum() == len(episodes(tmp_path / "here"))
    assert 3 * len(steps) == checkpoint(tmp_path / "here")["global_step"]  # no game waits
    script.train(tmp_path / "there", **flags, async_envs=True)
    assert fingerprint(tmp_path / "here") == fingerprint(tmp_path / "there")


@each(BOTH)
def test_evaluation_plays_every_seat(script, tmp_path):
    won = play(script, tmp_path / "won", [(0, [3, 0, 0, 1])])
    assert [won[f"eval_{name}"] for name in ("win_rate", "draw_rate", "loss_rate", "return_mean")] == [0.25, 0, 0.75, 1]
    tied = play(script, tmp_path / "tied", [(0, [1, 1, 0, 0])])
    assert [tied[f"eval_{name}_rate"] for name in ("win", "draw", "loss")] == [0, 0.5, 0.5]


@each(BOTH)
@pytest.mark.parametrize("learning_rate", [3e-3, 0.0])
def test_self_play_learns_to_beat_random_play_at_cards(script, learning_rate, tmp_path):
    args = script.module.Args(env_id="envs:CardsAEC-v0", hidden_sizes=(64,))
    args.total_timesteps, args.eval_episodes = (24_000, 200) if learning_rate else (1000, 64)
    args.learning_rate, args.run_dir = learning_rate, str(tmp_path)
    win_rate = script.module.train(args)["eval_win_rate"]
    assert win_rate > 0.75 if learning_rate else win_rate < 0.7


@each(BOTH)
@pytest.mark.parametrize(
    ("env_id", "kwargs"),
    [
        ("chess-v6", {}),
        ("go-v6", {"board_size": 9}),
        ("leduc_holdem-v4", {}),
        ("hanabi-v5", {}),
        ("texas_holdem-v4", {"num_players": 3}),
    ],
)
def test_pettingzoos_classic_games_run_as_they_are(script, env_id, kwargs, tmp_path):
    flags = {"env_id": f"classic/{env_id}", "env_kwargs": json.dumps(kwargs), "eval_episodes": 1, "eval_max_steps": 20}
    result = script.train(tmp_path, num_envs=2, **flags)
    assert result["global_step"] >= 64 and np.isfinite(result.get("eval_return_until_cut", result["eval_return_mean"]))


@each(BOTH)
def test_games_that_cannot_be_played_get_a_clear_message(script, tmp_path):
    turns, _ = GAMES["A, A, B"]
    for env, message in (
        ({"odd_seat": True}, "spaces of seat_0 and seat_1 differ"),
        ({"vanish": True}, "left env.agents"),
    ):
        with pytest.raises(InputError, match=message):
            play(script, tmp_path / message, turns, env)
    with pytest.raises(InputError, match="Parallel API"):
        script.train(tmp_path, env_id="toy_envs:Simultaneous", env_kwargs="{}")


def test_probs_is_what_the_policy_samples_from(tmp_path):
    SELFPLAY.train(tmp_path, learning_rate=0.05)
    policy, obs, mask = SELFPLAY.module.load(tmp_path, SELFPLAY.make()), np.ones(3), [1, 0, 1, 1, 0, 0]
    probs = policy.probs(obs, mask)
    torch.manual_seed(0)
    draws = [policy(obs, mask, deterministic=False) for _ in range(1000)]
    assert np.bincount(draws, minlength=6) / 1000 == pytest.approx(probs, abs=0.05)
    assert (probs > 0).tolist() == mask and policy(obs, mask, deterministic=True) == probs.argmax()
