import gymnasium as gym
import numpy as np
import pytest
from scripts import HAS_ENGINE, PPO_FULL, TEAM

from benchmark.judges import battle
from envs.battle import KINDS, MIX, worker_rush
from envs.microrts.game import BOTS, CORNERS, ORDERS

pytestmark = pytest.mark.skipif(not HAS_ENGINE, reason="needs the microRTS engine")


def random_orders(masks, rng):
    return (masks * rng.random(masks.shape)).argmax(-1)


def test_the_full_mask_agrees_with_the_engine_over_100_000_orders():
    env = gym.make("envs:MicrortsBattle8x8-v0", bots=["RandomBiased", "Passive", "RangedRush"])
    rng = np.random.default_rng(0)
    env.reset(seed=0)
    asked = 0
    legal_kinds = set()
    corners = set()
    while asked < 100_000:
        masks = env.action_masks()
        game = env.game
        for cell in game.idle:
            # All that our mask allows, and as many more at random, so that a game goes far.
            for number in {*np.flatnonzero(masks[cell]), *rng.integers(len(ORDERS), size=12)} - {0}:
                action = game.action(cell, ORDERS[number])
                assert game.engine_allows(cell, action) == masks[cell, number], (game.units[cell], ORDERS[number])
                asked += 1
            legal_kinds.update(KINDS[masks[cell]])
        _, _, terminated, truncated, info = env.step(random_orders(masks, rng))
        assert info["refused_orders"] == info["clashes"]
        corners.add(info["corner"])
        if terminated or truncated:
            env.reset()
    assert legal_kinds == set(KINDS) and corners == set(CORNERS)


def play(env, policy):
    """The boards of one game, its last reward and its last info."""
    boards, ended = [env.reset(seed=0)[0]], False
    while not ended:
        obs, reward, terminated, truncated, info = env.step(policy(boards[-1]))
        boards.append(obs)
        ended = terminated or truncated
    return np.array(boards), reward, info


@pytest.mark.parametrize("corner", CORNERS)
def test_material_charges_for_each_hit_point_of_the_lead_that_is_lost(corner):
    """We wait, and lose a base of 10 hit points and a worker of 1. What the bot has built by then counts too."""
    env = gym.make("envs:MicrortsBattle8x8-v0", bots="WorkerRush", corner=corner, shaping=0, material=0.5)
    env = gym.wrappers.RecordEpisodeStatistics(env)
    boards, _, info = play(env, lambda obs: np.zeros(64, int))
    their_workers = (boards[-1, ..., 1] * boards[-1, ..., 5]).sum()
    assert their_workers > 1
    assert info["episode"]["r"] == -10 - 0.5 * (10 + 1) - 0.5 * (their_workers - 1)


@pytest.mark.parametrize("size", [8, 10, 16])
def test_the_same_orders_give_the_same_view_from_both_corners(size):
    games = []
    for corner, base_x in zip(CORNERS, (2, size - 3)):  # as the map's file has them
        env = gym.make(f"envs:MicrortsBattle{size}x{size}-v0", bots="Passive", corner=corner)
        rng = np.random.default_rng(0)
        boards, reward, info = play(env, lambda obs, env=env, rng=rng: worker_rush(obs, env.action_masks(), rng))
        assert (info["win"], info["corner"]) == (1, corner) and reward >= 10
        assert [unit.getX() for unit in env.game.board.getUnits() if unit.getType().name == "Base"] == [base_x]
        games.append(boards)
    assert np.array_equal(*games)


@pytest.mark.parametrize("corner", CORNERS)
@pytest.mark.parametrize(
    ("name", "teacher", "wins"),
    [("Battle", "Coac", 1), ("Battle", "ai.PassiveAI", 0), ("BattleByUnit", "WorkerRush", 1)],
)
def test_a_bot_as_the_teacher_wins_through_the_envs_orders(corner, name, teacher, wins):
    env = gym.make(f"envs:Microrts{name}8x8-v0", bots="LightRush", corner=corner, teacher=teacher)
    _, reward, info = play(env, lambda _: env.teacher_action())
    assert (info["win"], reward > 0, info["refused_orders"]) == (wins, wins, 0)


@pytest.mark.parametrize("keywords", [{"corner": "left"}, {"teacher": "Nobody"}, {"bots": "ai.Nobody"}])
def test_an_unknown_corner_or_bot_is_named(keywords):
    with pytest.raises(ValueError, match=next(iter(keywords.values()))):
        gym.make("envs:MicrortsBattle8x8-v0", **keywords).reset()


def test_the_judge_counts_the_scripted_rushs_wins_against_the_slow_bots():
    args = TEAM.module.Args(env_id="envs:MicrortsBattle8x8-v0")
    figures = battle.judge(None, args, "bottom-right", dict.fromkeys([*MIX, "Passive"], 1))
    assert (figures["LightRush"], figures["unseen_mean"], figures["distinct"]) == ("1.00", "1.00", 5)
    assert figures["mean"] == f"{sum(float(figures[bot]) for bot in MIX) / 4:.2f}"


@pytest.mark.parametrize("bot", sorted(set(BOTS) - {"Passive", "Random", "RandomBiased"}))
def test_waiting_loses_to_each_bot(bot):
    env = gym.make("envs:MicrortsBattle8x8-v0", bots=bot)
    env.reset(seed=0)
    ended = False
    while not ended:
        _, reward, terminated, truncated, info = env.step(np.zeros(64, int))
        ended = terminated or truncated
    assert info["win"] == 0
    assert reward == (-10 if terminated else 0)


def test_the_partial_mask_keeps_the_kinds_and_frees_their_parameters():
    masks = {}
    for kind in "full", "partial", "none":
        env = gym.make("envs:MicrortsBattle10x10-v0", mask=kind)
        env.reset(seed=0)
        masks[kind] = env.action_masks()
        _, _, _, _, info = env.step(np.full(100, 85))  # an attack on an empty cell
        assert (info["refused_orders"], info["clashes"]) == (2, 0)
    assert masks["full"].sum() < masks["partial"].sum() < masks["none"].sum() == 2 * 86
    for full, partial in zip(masks["full"], masks["partial"]):
        assert set(KINDS[full]) == set(KINDS[partial])


def test_one_unit_at_a_time_has_no_order_refused():
    env = gym.make("envs:MicrortsBattleByUnit8x8-v0", bots="Passive")
    rng = np.random.default_rng(0)
    env.reset(seed=0)
    for _ in range(500):
        cell = random_orders(env.conditional_action_mask([]), rng)
        *_, info = env.step([cell, random_orders(env.conditional_action_mask([cell]), rng)])
    assert info["refused_orders"] == 0
    assert env.game.ticks > 500


@pytest.mark.parametrize(("script", "name"), [(TEAM, "Battle16x16"), (PPO_FULL, "BattleByUnit8x8")])
def test_a_run_reports_its_wins_and_records_a_video(script, name, tmp_path):
    env = {"bots": "WorkerRush"}
    result = script.train(tmp_path, f"envs:Microrts{name}-v0", env, eval_episodes=1, num_envs=1, capture_video=True)
    assert result["eval_win_mean"] == 0
    assert list(tmp_path.glob("videos/*.mp4"))
