"""Versus, on games whose every turn is known, and under each script."""

import json

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from play_toys import WRAPPER, Duel, Plot, TwoParts, first_legal
from scripts import DQN, LSTM, PPO_FULL, PPO_MASK, SELFPLAY, each, fingerprint

from envs.cards import CardsAEC
from mask_tools.adapters.mask_in_info import GameMaskInInfo
from mask_tools.adapters.players import PlayError
from mask_tools.adapters.versus import Versus
from mask_tools.errors import InputError

ONE_PLAYER = [PPO_MASK, PPO_FULL, DQN, LSTM]
ALTERNATE = [(0, (0, 0)), (1, (0, 0)), (0, (0, 0)), (1, (1, -1))]


def episode(env, seed=None):
    """The turns that the learner saw, its rewards, and how the episode ended."""
    obs, info = env.reset(seed=seed)
    turns, rewards = [], []
    while True:
        assert obs["observation"][1] == info["seat"]
        turns.append(obs["observation"][0])
        obs, reward, terminated, truncated, info = env.step(info["action_mask"].argmax())
        rewards.append(reward)
        if terminated or truncated:
            return turns, rewards, "truncated" if truncated else "terminated"


def history(env, seed, games=2):
    seen = []
    for game in range(games):
        obs, info = env.reset(seed=None if game else seed)
        done = False
        while not done:
            seen.append((info["seat"], obs["observation"].tolist()))
            obs, _, done, _, info = env.step(info["action_mask"].argmax())
    return seen


def train(script, folder, versus=None, **flags):
    wrappers = () if versus is None else (WRAPPER + json.dumps(versus),)
    flags = {"env_id": "envs:CardsAEC-v0", "env_kwargs": "{}", "env_wrapper": wrappers} | flags
    return script.train_flat(folder, **{"num_envs": 2, "total_timesteps": 32, "eval_episodes": 1} | flags)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for script in ONE_PLAYER:
        train(script, folder / script.name, {"opponent": "envs.bots:shed_lowest"})
    train(SELFPLAY, folder / SELFPLAY.name, eval_every=16)
    train(DQN, folder / "dqn_selfplay", total_timesteps=1, eval_episodes=0)
    return folder


@pytest.mark.parametrize("where", ["obs", "action_mask", "valid_actions", "method"])
def test_each_reward_goes_to_the_learners_decision_before_it(where):
    # Seat 1 earns before its first move and on others' turns, and moves twice in a row.
    plot = [(0, (0, 1, 0)), (1, (0, 2, 0)), (1, (0, 4, 0)), (2, (5, 8, 0)), (0, (0, 16, 7)), (1, (0, 32, 0))]
    plot.append((2, (9, 64, 0)))
    assert episode(Versus(Plot(plot, where=where), seat=1)) == ([1, 2, 5], [1 + 2, 4 + 8 + 16, 32 + 64], "terminated")
    assert episode(Versus(Plot(plot, where=where), seat="seat_0")) == ([0, 4], [5, 9], "terminated")


def test_a_player_who_is_out_early_ends_only_its_own_episode():
    plot = [(0, (0, 0, 0)), (1, (-1, 0, 0), 0), (2, (0, 2, 0)), (1, (0, 0, 0)), (2, (0, 4, 8))]
    assert episode(Versus(Plot(plot), seat=0)) == ([0], [-1], "terminated")
    assert episode(Versus(Plot(plot), seat=1)) == ([1, 3], [2, 4], "terminated")


def test_a_game_that_ends_before_the_learner_moves_counts_as_an_episode_of_one_step():
    fold = [(0, (-1, 1))]
    env = Versus(Plot(fold, ALTERNATE), seat=1)
    episodes = [episode(env, None if number else 0) for number in range(400)]
    folded, played = ([1], [1], "terminated"), ([1, 3], [0, -1], "terminated")
    assert episodes.count(folded) + episodes.count(played) == 400
    assert abs(np.mean([sum(rewards) for _, rewards, _ in episodes])) < 0.15  # 0, give or take three deviations
    with pytest.raises(PlayError, match="ended before the learner's first move"):
        Versus(Plot(fold), seat=1).reset()


@each([PPO_MASK, DQN])
def test_games_without_a_move_do_not_make_a_bad_move_look_good(script, tmp_path):
    flags = {"env_id": "play_toys:Bluff", "total_timesteps": 640, "num_envs": 8, "learning_rate": 0.02}
    result = train(script, tmp_path, {"seat": 1, "mask_source": "none"}, eval_episodes=200, **flags)
    assert result["eval_return_mean"] == pytest.approx(0.5, abs=0.12)  # and -0.5 for the bad move


def test_a_policy_is_told_its_seat_and_how_to_choose_only_on_request():
    def heard(**options):
        calls = set()

        def policy(obs, mask, deterministic="stored", seat=None):
            calls.add((seat, deterministic))
            return mask.argmax()

        episode(Versus(Plot([(seat, (0, 0, 0)) for seat in (0, 1, 2)]), policy, seat=1, **options))
        return calls

    assert heard() == {(0, "stored"), (2, "stored")}
    assert heard(sample=True) == {(0, False), (2, False)}
    assert heard(sample=False) == {(0, True), (2, True)}


def test_a_list_of_legal_actions_becomes_a_mask():
    game = Plot(ALTERNATE, where="action_mask")
    game.next_turn = lambda: Plot.next_turn(game) or game.infos[game.agent_selection].update(action_mask=[2])
    assert Versus(game, seat=1, mask_indices=True).reset()[1]["action_mask"].tolist() == [0, 0, 1]


@pytest.mark.parametrize(("where", "mask"), [("obs", [1, 0, 1]), ("action_mask", [0, 0, 0])])
def test_a_time_limit_stays_a_truncation_and_shows_the_learners_own_view(where, mask):
    env = Versus(Plot(ALTERNATE, where=where, truncate=True), seat=0)
    env.reset()
    env.step(1)
    obs, reward, terminated, truncated, info = env.step(1)
    assert (obs["observation"].tolist(), reward, terminated, truncated) == ([4, 0], 1, False, True)
    assert info["action_mask"].tolist() == mask
    with pytest.raises(gym.error.ResetNeeded):
        env.step(0)


def test_ppo_trains_through_a_truncation_that_has_no_mask_and_dqn_which_needs_one_stops(tmp_path):
    assert train(PPO_MASK, tmp_path / "ppo", {}, env_id="play_toys:cut_short")["eval_return_mean"] == 2
    with pytest.raises(InputError, match="a time limit cut the episode"):
        train(DQN, tmp_path / "dqn", {}, env_id="play_toys:cut_short")


def test_seats_are_drawn_evenly_and_apart_from_the_deal():
    env = Versus(CardsAEC(4))
    counts = np.bincount([env.reset(seed=None if game else 0)[1]["seat"] for game in range(200)])
    assert len(counts) == 4 and counts.min() > 30
    env = Versus(Plot(ALTERNATE, ALTERNATE[:2]))
    assert len({(env.reset(seed=seed)[1]["seat"], len(env.env.turns)) for seed in range(30)}) == 4


def test_random_play_is_uniform_over_what_is_legal_in_each_component():
    env = Versus(TwoParts(), seat=1)
    actions = [(env.reset(seed=seed), env.env.actions[0])[1] for seed in range(200)]
    assert actions.count([6, 0]) + actions.count([7, 0]) == 200
    assert 75 < actions.count([6, 0]) < 125
    assert env.action_masks().tolist() == [0, 1, 1, 1, 0]


def test_each_seat_has_its_own_memory_which_starts_empty_in_each_game():
    env = Versus(Plot([(seat, (0, 0, 0)) for seat in (0, 1, 2, 1, 2)]), "play_toys:Diarist", seat=0)
    episode(env)
    episode(env)
    assert [player.policy.seen for player in env.opponents.values()] == [[[1, 1], [3, 1]], [[2, 2], [4, 2]]]


@pytest.mark.parametrize("action", [0, 3, -1, 1.5, None, "1", [1, 2]])
def test_an_opponents_illegal_move_is_an_error_and_never_reaches_the_game(action):
    def cheat(obs, mask):
        mask[:] = True
        return action

    env = Versus(Plot(ALTERNATE), cheat, seat=1)
    with pytest.raises(PlayError, match=r"cheat, playing seat_0, chose the illegal action .* are \[1, 2\]"):
        env.reset()
    assert env.env.actions == []


def test_a_mask_elsewhere_must_be_named_and_is_never_assumed():
    game = Plot(ALTERNATE, where="legal")
    with pytest.raises(PlayError, match="no mask in"):
        Versus(game).reset()
    expected = ([1, 3], [0, -1], "terminated")
    assert episode(Versus(game, seat=1, mask_source="info:legal")) == expected
    assert episode(Versus(GameMaskInInfo(game, source="info:legal"), seat=1)) == expected


@pytest.mark.parametrize(
    ("mask", "message"),
    [([1, 2], "GameMaskInInfo"), ([0, 1, 2], "GameMaskInInfo"), ([], "GameMaskInInfo"), ([0, 0, 0], "empty")],
)
def test_a_bad_mask_is_refused(mask, message):
    game = Plot(ALTERNATE, where="action_mask")
    game.mask = lambda: mask
    with pytest.raises(PlayError, match=message):
        Versus(game, seat=1).reset()


def test_a_game_that_breaks_its_contract_is_refused():
    with pytest.raises(PlayError, match="last reward would be lost"):
        episode(Versus(Plot(ALTERNATE, vanish=True), seat=0))
    game = Plot(ALTERNATE)
    game.action_masks = lambda: [1, 1, 1]
    with pytest.raises(PlayError, match="disagree"):
        Versus(game).reset()


def test_seats_with_different_spaces_need_a_fixed_seat():
    game = Plot(ALTERNATE, where="none")
    game.action_space = lambda agent: gym.spaces.Discrete(3 if agent == "seat_0" else 2)
    with pytest.raises(ValueError, match='differ: give a "seat"'):
        Versus(game)
    assert Versus(game, seat=1).action_space.n == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"opponent": "human"}, "expected random, module:function or MODULE:RUN_DIR"),
        ({"opponent": "nowhere:bot"}, "No module named 'nowhere'"),
        ({"opponent": "play_toys:nobody"}, "has no function nobody"),
        ({"opponent": "dqn_mask:runs/none"}, "there is no folder runs/none"),
        ({"opponent": "dqn_mask:."}, "there is no checkpoint.pt"),
        ({"opponent": first_legal, "sample": True}, "cannot sample"),
        ({"seat": 2}, "the seat must be one of"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        Versus(CardsAEC(), **options)


def test_it_takes_only_a_game_and_gives_a_proper_gymnasium_env():
    with pytest.raises(TypeError, match="needs a PettingZoo AEC game"):
        Versus(gym.make("CartPole-v1"))
    check_env(Versus(Duel(), mask_source="none"), skip_render_check=True)


@each([*ONE_PLAYER, SELFPLAY])
def test_a_saved_run_plays_as_its_own_load_does(script, runs):
    folder = runs / script.name
    policy = script.module.load(folder, CardsAEC() if script is SELFPLAY else Versus(CardsAEC()))
    by_name = history(Versus(CardsAEC(), f"{script.name}:{folder}"), 0)
    assert by_name == history(Versus(CardsAEC(), policy), 0)
    assert by_name != history(Versus(CardsAEC(), first_legal), 0)


@each([PPO_MASK, PPO_FULL, LSTM, SELFPLAY])
def test_one_seed_gives_one_run_against_a_sampling_opponent(script, runs):
    def make(sample):
        return Versus(CardsAEC(), f"{script.name}:{runs / script.name}", sample=sample)

    env = make(True)
    assert history(env, 0) == history(env, 0) == history(make(True), 0) != history(make(False), 0)


def test_runs_are_found_by_path_and_refused_by_the_wrong_script_or_game(runs):
    assert history(Versus(CardsAEC(), f"dqn_mask.py:{runs}/dqn_selfplay/checkpoint.pt"), 0)
    with pytest.raises(PlayError, match="is from dqn_mask"):
        Versus(CardsAEC(), f"ppo_mask:{runs}/dqn_selfplay")
    with pytest.raises(PlayError, match="trained on other spaces"):
        Versus(CardsAEC(3), f"dqn_mask:{runs}/dqn_selfplay")
    assert history(Versus(CardsAEC(), f"extras/ppo_selfplay_mask.py:{runs / SELFPLAY.name}/best.pt"), 0)


def test_an_edited_script_opens_its_own_run(runs, tmp_path, monkeypatch):
    edit = "\ndef load(run_dir, env, best=False):\n    return lambda obs, mask: mask.nonzero()[0][-1 if best else 0]\n"
    (tmp_path / "my_edited_dqn.py").write_text(DQN.path.read_text() + edit)
    monkeypatch.syspath_prepend(tmp_path)
    expected = history(Versus(CardsAEC(), first_legal), 0)
    assert history(Versus(CardsAEC(), f"my_edited_dqn:{runs / SELFPLAY.name}"), 0) == expected
    assert history(Versus(CardsAEC(), f"my_edited_dqn:{runs / SELFPLAY.name}/best.pt"), 0) != expected


def test_workers_give_the_same_run_against_a_sampling_network(runs, tmp_path):
    versus = {"opponent": f"{LSTM.name}:{runs / LSTM.name}", "sample": True}
    train(PPO_MASK, tmp_path / "here", versus)
    train(PPO_MASK, tmp_path / "workers", versus, async_envs=True)
    assert fingerprint(tmp_path / "here") == fingerprint(tmp_path / "workers")


@each(ONE_PLAYER)
def test_each_script_learns_to_beat_the_bot_it_trains_against_and_not_another(script, tmp_path):
    # The learner moves first, so its whole reward arrives on the opponent's turn.
    versus = {"opponent": "play_toys:always_zero", "seat": 0, "mask_source": "none"}
    flags = {"env_id": "play_toys:Duel", "total_timesteps": 160, "num_envs": 8, "learning_rate": 0.05}
    assert train(script, tmp_path, versus, **flags)["eval_return_mean"] == 1
    control = Versus(Duel(), **versus | {"opponent": "play_toys:always_one"})
    obs, info = control.reset()
    assert control.step(script.module.load(tmp_path, control)(obs, info["action_mask"]))[1] == 0
