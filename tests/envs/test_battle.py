import gymnasium as gym
import numpy as np
import pytest
from scripts import HAS_ENGINE, PPO_FULL, TEAM

from envs.battle import KINDS
from envs.microrts.game import BOTS, ORDERS

pytestmark = pytest.mark.skipif(not HAS_ENGINE, reason="needs the microRTS engine")


def random_orders(masks, rng):
    return (masks * rng.random(masks.shape)).argmax(-1)


def test_the_full_mask_agrees_with_the_engine_over_100_000_orders():
    env = gym.make("envs:MicrortsBattle8x8-v0", bots=["RandomBiased", "Passive", "RangedRush"])
    rng = np.random.default_rng(0)
    env.reset(seed=0)
    asked = 0
    legal_kinds = set()
    while asked < 100_000:
        masks = env.action_masks()
        game = env.game
        for cell in game.idle:
            # All that our mask allows, and as many more at random, so that a game goes far.
            for number in {*np.flatnonzero(masks[cell]), *rng.integers(len(ORDERS), size=12)} - {0}:
                action = game.engine.action(ORDERS[number], *divmod(cell, 8))
                assert game.engine_allows(cell, action) == masks[cell, number], (game.units[cell], ORDERS[number])
                asked += 1
            legal_kinds.update(KINDS[masks[cell]])
        _, _, terminated, truncated, info = env.step(random_orders(masks, rng))
        assert info["refused_orders"] == info["clashes"]
        if terminated or truncated:
            env.reset()
    assert legal_kinds == set(KINDS)


@pytest.mark.parametrize("bot", sorted(set(BOTS) - {"Passive", "RandomBiased"}))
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
