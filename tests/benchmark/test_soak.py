"""A moment of the soak run, and that it notices what it looks for."""

import importlib
import importlib.util
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from scripts import ROOT

import ppo_mask
from benchmark import chaos, soak, store
from benchmark.safety import refereed_pool
from benchmark.safety.raising_envs import Bounds, Dependent, Masks, Mixed, Strict
from benchmark.safety.refereed_pool import Referee

OURS = [case for case in soak.CASES if case.env != "envpool"]
TIC_TAC_TOE = [case for case in soak.CASES if case.keywords.get("task") == "TicTacToe-v1"]


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: f"{case.script}-{case.env}")


def moment(case, steps=256, **flags):
    flags = case.flags | {"num_envs": 4, "eval_episodes": 1} | flags
    if hasattr(importlib.import_module(case.script).Args, "learning_starts"):
        flags["learning_starts"] = 64
    if "simulations" in flags:
        flags |= {"simulations": 2, "eval_simulations": 2}
    row = soak.soak(case._replace(flags=flags, steps=steps))
    return row["checked"], row["forced"]


def test_the_soak_and_the_chaos_run_leave_no_script_out():
    full = {path.stem for path in ROOT.glob("*.py")} | {f"extras.{path.stem}" for path in ROOT.glob("extras/*.py")}
    minimal = {f"minimal.{path.stem}" for path in ROOT.glob("minimal/*.py")}
    assert {case.script for case in OURS} == full | minimal
    assert set(chaos.SCRIPTS) == full
    assert len({(case.script, case.env, str(case.keywords)) for case in soak.CASES}) == len(soak.CASES)


@each(OURS)
def test_a_moment_of_each_case_updates_the_network_and_counts_every_step(case, monkeypatch):
    steps = []
    step = Strict.step
    monkeypatch.setattr(Strict, "step", lambda env, action: steps.append(env.judge(action)) or step(env, action))
    with mock.patch.object(torch.Tensor, "backward", autospec=True, side_effect=torch.Tensor.backward) as backward:
        checked, forced = moment(case)
    assert backward.called
    assert checked == len(steps) >= 256
    assert 0 < forced == sum(only_one for _, only_one, _ in steps) < checked / 2


@each(OURS)
def test_each_case_fails_if_its_script_obeys_the_wrong_limits(case, monkeypatch):
    """The script gets the masks and bounds of another situation than the one in which its action is judged."""
    step = Strict.step

    def step_elsewhere(env, action):
        env.now -= 1
        return step(env, action)

    monkeypatch.setattr(Strict, "step", step_elsewhere)
    with pytest.raises(Exception, match="is forbidden"):
        moment(case)


@pytest.mark.parametrize("env", [Masks([12]), Masks([2, 2], binary=True), Dependent([6, 5])], ids=str)
def test_a_discrete_env_raises_on_exactly_the_actions_that_its_masks_forbid(env):
    env.action_space.seed(0)
    seen = set()
    for seed in range(50):
        env.reset(seed=seed)
        action = env.action_space.sample()
        parts = np.ravel(action)
        masks = np.split(env.action_masks(), env.starts[1:])
        if isinstance(env, Dependent):
            masks = [env.conditional_action_mask(parts[:k]) for k in range(2)]
        legal = all(mask[part] for mask, part in zip(masks, parts))
        assert is_taken(env, action) == legal
        seen.add(legal)
    assert seen == {True, False}


def is_taken(env, action):
    try:
        env.step(action)
    except RuntimeError:
        return False
    return True


def test_an_amount_one_float_outside_its_bounds_is_caught_and_so_is_a_forbidden_choice():
    for env in (Bounds(), Mixed()):
        for amounts, legal in [([1, 3], True), ([2, 3], True), ([1 - 1e-7, 3], False), ([2, 3 + 3e-7], False)]:
            for choice in (0, 1):
                env.reset(seed=0)
                env.bounds[env.now] = [[1, 3], [2, 3]]
                action = np.float32(amounts)
                if isinstance(env, Mixed):
                    env.masks[env.now] = [1, 0, 1, 1]
                    assert is_taken(env, (choice, action)) == (legal and choice == 0)
                else:
                    assert is_taken(env, action) == legal


def test_a_bound_that_is_cast_naively_is_caught(monkeypatch):
    monkeypatch.setattr("mask_tools.reading.parts.cast_inside", lambda action, bounds, dtype: bounds[1].astype(dtype))
    with pytest.raises(RuntimeError, match="is forbidden"):
        moment(next(case for case in OURS if case.env == "Mixed"))


def test_a_nan_in_the_logs_is_caught(monkeypatch):
    monkeypatch.setattr(ppo_mask, "mask_metrics", lambda *args: {"masks/legal_share": np.nan})
    with pytest.raises(FloatingPointError, match="masks/legal_share"):
        moment(OURS[0])


@each([case for case in OURS if case.script in ("ppo_full_mask", "minimal.ppo_mask")])
def test_a_nan_in_the_saved_weights_is_caught(case, monkeypatch):
    agent = importlib.import_module(case.script).Agent
    state_dict = agent.state_dict
    monkeypatch.setattr(agent, "state_dict", lambda self: state_dict(self) | {"spoilt": torch.tensor(np.nan)})
    with pytest.raises(FloatingPointError, match="spoilt"):
        moment(case, eval_episodes=0)


@pytest.fixture
def counts(monkeypatch):
    monkeypatch.setattr(Strict, "checked", 0)
    monkeypatch.setattr(Strict, "forced", 0)
    monkeypatch.setattr(Referee, "illegal", 0)
    return lambda: (Referee.illegal, Strict.checked, Strict.forced)


def test_the_referee_counts_the_movers_own_losses_in_rows_of_any_order(counts):
    def info(games, movers, choices):
        players = {"env_id": np.repeat(games, 2), "id": np.tile([0, 1], 3)}
        masks = np.arange(3) < np.array(choices)[:, None]
        return {"env_id": games, "players": players, "current_player": movers, "legal_action_mask": masks}

    pool = mock.Mock(gym.vector.VectorEnv, num_envs=3, metadata={})
    pool.reset.return_value = None, info([2, 0, 1], movers=[1, 0, 0], choices=[3, 1, 3])
    referee = Referee(pool)
    referee.reset()

    # Player 0 wins game 1 by its move, game 0 goes on, and player 1 loses game 2 by its move.
    over = np.array([True, False, True])
    rewards = np.array([1, -1, 0, 0, 1, -1])
    pool.step.return_value = None, rewards, over, np.zeros(3, bool), info([1, 0, 2], [1, 1, 0], [1, 2, 1])
    referee.step(None)
    assert counts() == (1, 3, 1)

    # Only game 0 takes an action, and player 1 wins by it.
    rewards = np.array([-1, 1, 0, 0, 0, 0])
    pool.step.return_value = None, rewards, np.arange(3) == 0, np.zeros(3, bool), info([0, 1, 2], [0] * 3, [3] * 3)
    referee.step(None)
    assert counts() == (1, 4, 1)


@pytest.mark.parametrize("task", sorted({case.keywords["task"] for case in soak.CASES if case.env == "envpool"}))
def test_in_envpools_games_a_mover_loses_exactly_when_its_move_was_illegal(task, counts):
    pytest.importorskip("envpool")
    rng = np.random.default_rng(0)
    pool = refereed_pool.make(task, threads=4, num_envs=32, seed=0)
    _, info = pool.reset()
    over = np.zeros(32, bool)
    illegal = endings = 0
    for _ in range(300):
        rows = np.argsort(info["env_id"])
        masks = info["legal_action_mask"][rows]
        slips = rng.random((32, 1)) < 0.01
        actions = (rng.random(masks.shape) * (masks | slips)).argmax(1)
        illegal += np.sum(~masks[range(32), actions] & ~over[rows])
        _, _, over, _, info = pool.step(actions)
        endings += over.sum()
    assert 0 < illegal == counts()[0] < endings


@each(TIC_TAC_TOE)
def test_a_moment_of_a_board_game_passes_and_fails_without_its_mask(case):
    pytest.importorskip("envpool")
    case = case._replace(keywords=case.keywords | {"threads": 1})  # so that the run is the same each time
    checked, forced = moment(case)
    assert 0 < forced < 256 <= checked
    with pytest.raises(RuntimeError, match=r"\d+ of \d+ actions were forbidden"):
        moment(case, mask_source="none")


@pytest.fixture
def pretence(monkeypatch):
    """Three cases that train nothing, in this process. Those of the scripts in `broken` fail."""

    def pretend(case):
        pretend.ran.append(case.script)
        if case.script in pretend.broken:
            raise RuntimeError("the action 3 is forbidden")
        return {"checked": case.steps, "forced": case.steps // 10}

    pretend.ran = []
    pretend.broken = []
    cases = [soak.Case(script, env, {}, {}, 1000) for script, env in zip("abc", ["Masks", "Masks", "envpool"])]
    monkeypatch.setattr(soak, "CASES", cases)
    monkeypatch.setattr(soak, "soak", pretend)
    monkeypatch.setattr(store, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    return pretend


def test_a_restart_runs_only_the_cases_that_have_not_passed_at_that_length(pretence, tmp_path, capsys):
    results = tmp_path / "soak.csv"
    with mock.patch.object(importlib.util, "find_spec"):
        pretence.broken = ["b"]
        with pytest.raises(SystemExit, match="1 of 3 cases failed"):
            soak.main(results=results)
        printed = capsys.readouterr().out
        assert "FAILED: b on Masks: RuntimeError('the action 3 is forbidden')" in printed
        assert "No forbidden action" not in printed

        pretence.broken = []
        soak.main(results=results)
        assert "No forbidden action and no NaN in 3,000 actions, 300 of" in capsys.readouterr().out
        soak.main(share=0.1, results=results)
        assert "in 300 actions" in capsys.readouterr().out
    assert pretence.ran == [*"abc", "b", *"abc"]


def test_without_envpool_it_says_that_the_board_games_are_left_out(pretence, tmp_path, capsys):
    with mock.patch.object(importlib.util, "find_spec", return_value=None):
        soak.main(results=tmp_path / "soak.csv")
    assert "Leaving out the board games" in capsys.readouterr().out
    assert pretence.ran == ["a", "b"]
