"""The microRTS adapter, against the layout of the maps and the rules of the game.

The 4x4 map starts as below: R is a pile of 20, W and B our worker and base, w and b the enemy's.

    R . . .      0  1  2  3
    . W B .      4  5  6  7
    . b w .      8  9 10 11
    . . . R     12 13 14 15
"""

import importlib.metadata
import json
import subprocess
import sys
import textwrap
import types
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from scripts import HAS_ENGINE

from envs.microrts import MicrortsMiningEnv, scripted_worker

needs_engine = pytest.mark.skipif(not HAS_ENGINE, reason="needs Java, JPype1 and gym-microrts 0.1.3")
needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="forks and sends POSIX signals")

# Written out again, so that a wrong constant in the adapter fails a test.
NOOP, MOVE, HARVEST, RETURN, PRODUCE, ATTACK = range(6)
UP, RIGHT, DOWN, LEFT = range(4)
BARRACKS, WORKER = 2, 3
NO_COUNTS = {"a_null": 0, "a_owner": 0, "a_busy": 0, "unpenalised_return": 0.0}


def order(source, kind=NOOP, direction=UP, unit=0, target=0):
    return np.array([source, kind, *[direction] * 4, unit, target])


def started(size=4, **kwargs):
    env = MicrortsMiningEnv(size, **kwargs)
    env.reset()
    return env


def allowed(mask, nvec):
    """A flat mask as one list of allowed values for each component."""
    assert mask.dtype == bool and mask.shape == (sum(nvec),)
    return [np.flatnonzero(part).tolist() for part in np.split(mask, np.cumsum(nvec)[:-1])]


def draw_under_full_mask(env, rng):
    nvec = env.action_space.nvec
    source = rng.choice(np.flatnonzero(env.conditional_action_mask([])))
    rest = allowed(env.conditional_action_mask([source]), nvec[1:])
    assert rest[0]
    return np.array([source, *(values[rng.integers(len(values))] if values else 0 for values in rest)])


def run_python(code):
    """Runs code in a fresh process, since this one may already have a JVM."""
    command = [sys.executable, "-c", textwrap.dedent(code)]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result


@needs_engine
def test_first_observation_shows_the_map():
    obs, info = MicrortsMiningEnv(4).reset()
    # The five ones of a cell: hit points from 0, resources from 5, owner from 10, type from 13, action from 21.
    expected = [[0, 5, 10, 13, 21]] * 16
    expected[0] = expected[15] = [1, 9, 10, 14, 21]
    expected[5], expected[10] = [1, 5, 11, 17, 21], [1, 5, 12, 17, 21]
    expected[6], expected[9] = [4, 5, 11, 15, 21], [4, 5, 12, 15, 21]
    assert obs.shape == (4, 4, 27) and obs.dtype == np.uint8
    assert [np.flatnonzero(cell).tolist() for cell in obs.reshape(16, 27)] == expected
    assert info == NO_COUNTS


@needs_engine
@pytest.mark.parametrize("size", [4, 10, 16, 24])
def test_scripted_worker_gets_40_and_the_episode_is_truncated_at_200(size):
    env = gym.make(f"envs:MicrortsMining{size}x{size}-v0")
    assert env.action_space.nvec.tolist() == [size * size, 6, 4, 4, 4, 4, 7, size * size]
    obs, info = env.reset()
    total = 0.0
    for step in range(1, 201):
        obs, reward, terminated, truncated, info = env.step(scripted_worker(obs))
        total += reward
        assert (terminated, truncated) == (False, step == 200)
        assert info == {**NO_COUNTS, "unpenalised_return": total}
    assert total == 40
    env.reset()
    assert env.step(order(size + 1))[3:] == (False, NO_COUNTS)


@needs_engine
def test_mining_both_piles_terminates_the_episode():
    env = started()
    near = [order(4, HARVEST, UP), order(4, MOVE, RIGHT), order(5, RETURN, RIGHT), order(5, MOVE, LEFT)]
    walk = [order(4, MOVE, RIGHT), order(5, MOVE, UP), order(1, MOVE, RIGHT), order(2, MOVE, RIGHT)]
    walk += [order(3, MOVE, DOWN), order(7, MOVE, DOWN)]
    far = [order(11, HARVEST, DOWN), order(11, MOVE, UP), order(7, RETURN, LEFT), order(7, MOVE, DOWN)]
    plan = [order(5, MOVE, LEFT), *near * 20, *walk, *far * 19, far[0]]
    steps = [env.step(action) for action in plan]
    assert [step[2] for step in steps] == [False] * (len(plan) - 1) + [True]
    assert steps[-1][4]["unpenalised_return"] == 79  # the last load is never brought home


@needs_engine
def test_paper_mask_limits_only_the_source_and_the_attack_cell():
    env = started()
    free = [list(range(count)) for count in (6, 4, 4, 4, 4, 7)]
    assert allowed(env.action_masks(), env.action_space.nvec) == [[5, 6], *free, [9, 10]]
    env.step(order(6, PRODUCE, RIGHT, WORKER))
    assert allowed(env.action_masks(), env.action_space.nvec) == [[5], *free, [9, 10]]


@needs_engine
def test_paper_mask_keeps_one_attack_cell_when_no_enemy_is_left():
    env = started()
    for action in [order(5, ATTACK, target=9)] * 10 + [order(5, MOVE, DOWN), order(9, ATTACK, target=10)]:
        obs, *_ = env.step(action)
    assert not obs[..., 12].any()
    assert allowed(env.action_masks(), env.action_space.nvec)[-1] == [0]


@needs_engine
def test_full_mask_gives_each_unit_its_own_orders():
    env = started()
    nvec = env.action_space.nvec
    assert allowed(env.conditional_action_mask(np.array([], dtype=int)), nvec[:1]) == [[5, 6]]
    # Five resources pay for barracks but not for a base, and the enemy's base is the only target in reach.
    worker = [[NOOP, MOVE, PRODUCE, ATTACK], [UP, LEFT], [], [], [UP, LEFT], [BARRACKS], [9]]
    assert allowed(env.conditional_action_mask([5]), nvec[1:]) == worker
    assert allowed(env.conditional_action_mask([6]), nvec[1:]) == [[NOOP, PRODUCE], [], [], [], [UP, RIGHT], [3], []]
    assert allowed(env.conditional_action_mask([5, MOVE]), nvec[2:]) == worker[1:]
    # The harvest direction is unused, and gets one value now that it comes first.
    assert allowed(env.conditional_action_mask([5, MOVE, UP]), nvec[3:]) == [[0], *worker[3:]]
    assert len(env.conditional_action_mask(order(5))) == 0
    for not_ours in (0, 1, 10):
        assert allowed(env.conditional_action_mask([not_ours]), nvec[1:]) == [[NOOP]] + [[]] * 6


@needs_engine
def test_masks_offer_a_valid_no_op_when_no_unit_is_idle():
    env = started(16, r_invalid=-1.0)
    nvec = env.action_space.nvec
    # One load makes six resources, enough to keep both the base and the worker producing.
    for action in (order(17, HARVEST, LEFT), order(17, MOVE, RIGHT), order(18, RETURN, DOWN)):
        env.step(action)
    env.step(order(34, PRODUCE, RIGHT, WORKER))
    obs, *_ = env.step(order(18, PRODUCE, UP, BARRACKS))
    assert not (obs[..., 11] & obs[..., 21]).any()
    assert allowed(env.action_masks(), nvec)[0] == [18]
    assert allowed(env.conditional_action_mask([]), nvec[:1]) == [[18]]
    assert allowed(env.conditional_action_mask([18]), nvec[1:]) == [[NOOP]] + [[]] * 6
    assert env.step(order(18))[1:] == (0.0, False, False, {**NO_COUNTS, "unpenalised_return": 2.0})


@needs_engine
@pytest.mark.parametrize("size", [4, 10, 24])
def test_actions_under_the_full_mask_are_never_invalid(size):
    env, rng = MicrortsMiningEnv(size, r_invalid=-1.0), np.random.default_rng(0)
    for _ in range(2):
        env.reset()
        for _ in range(200):
            action = draw_under_full_mask(env, rng)
            _, reward, _, _, info = env.step(action)
            assert reward == (action[1] in (HARVEST, RETURN))
        assert (info["a_null"], info["a_owner"], info["a_busy"]) == (0, 0, 0)


@needs_engine
def test_only_an_invalid_source_is_counted_and_penalised():
    env = started(r_invalid=-0.25)
    plan = [
        (order(1, MOVE), -0.25),  # an empty cell
        (order(0, MOVE), -0.25),  # a pile
        (order(10, MOVE), -0.25),  # an enemy
        (order(6, PRODUCE, RIGHT, WORKER), 0.0),
        (order(6, PRODUCE, UP, WORKER), -0.25),  # the base is still busy
        (order(5, MOVE, RIGHT), 0.0),  # blocked by the base, but the source is fine
        (order(5, MOVE, LEFT), 0.0),
        (order(4, HARVEST, UP), 1.0),
    ]
    steps = [env.step(action) for action, _ in plan]
    assert [step[1] for step in steps] == [reward for _, reward in plan]
    assert steps[0][4] == {**NO_COUNTS, "a_null": 1}
    assert steps[-1][4] == {"a_null": 1, "a_owner": 2, "a_busy": 1, "unpenalised_return": 1.0}
    assert env.reset()[1] == NO_COUNTS


@needs_engine
def test_an_illegal_order_blocks_a_unit_that_still_looks_idle():
    env = started()
    env.step(order(5, PRODUCE, RIGHT, BARRACKS))  # onto the base
    assert env.action_masks()[5]
    assert env.step(order(5, MOVE, LEFT))[4]["a_busy"] == 1


@needs_engine
def test_copies_are_independent_and_the_same_actions_give_the_same_run():
    first, second, other = started(), started(), started()
    rng = np.random.default_rng(1)
    run = []
    for _ in range(200):
        action = draw_under_full_mask(first, rng)
        run.append((action, first.step(action)))
    for action, (obs, *rest) in run:
        other.step(draw_under_full_mask(other, rng))
        again, *rest_again = second.step(action)
        assert np.array_equal(again, obs) and rest_again == rest


@needs_engine
def test_gymnasium_accepts_the_env_and_its_frames():
    env = gym.make("envs:MicrortsMining4x4-v0", render_mode="rgb_array").unwrapped
    check_env(env)
    env.reset()
    frame = env.render()
    # The centres of the pile, our worker and the enemy's base are mostly green, blue and red.
    assert [frame[120 * y + 60, 120 * x + 60].argmax() for y, x in [(0, 0), (1, 1), (2, 1)]] == [1, 2, 0]


@pytest.mark.parametrize("kwargs", [{"size": 8}, {"r_invalid": 0.1}, {"r_invalid": np.nan}, {"render_mode": "human"}])
def test_a_wrong_argument_is_named(kwargs):
    with pytest.raises(ValueError, match=next(iter(kwargs))):
        MicrortsMiningEnv(**{"size": 4, **kwargs})


@needs_engine
def test_a_wrong_action_or_a_missing_reset_is_refused():
    env = MicrortsMiningEnv(4)
    with pytest.raises(gym.error.ResetNeeded):
        env.action_masks()
    env.reset()
    for action in (order(16), order(-1), order(5, 6), order(5)[:7], order(5)[None], order(5) + 0.5):
        with pytest.raises(ValueError):
            env.step(action)


@pytest.mark.parametrize("missing", ["JPype", "Java", "gym-microrts"])
def test_a_missing_part_says_what_to_install(missing, monkeypatch):
    def find_java():
        if missing == "Java":
            raise ValueError("No JVM shared library file found")

    def find_wheel(name):
        if missing == "gym-microrts":
            raise importlib.metadata.PackageNotFoundError(name)
        return types.SimpleNamespace(version="0.1.3")

    jpype = None if missing == "JPype" else types.SimpleNamespace(getDefaultJVMPath=find_java)
    monkeypatch.setitem(sys.modules, "jpype", jpype)
    monkeypatch.setattr(importlib.metadata, "distribution", find_wheel)
    with pytest.raises(gym.error.DependencyNotInstalled, match=rf"cannot find {missing}\.") as error:
        MicrortsMiningEnv(4)
    for advice in ("pip install JPype1", "pip install --no-deps gym-microrts==0.1.3", "Java runtime"):
        assert advice in str(error.value)


def test_the_module_imports_without_jpype():
    run_python("import sys; sys.modules['jpype'] = None; import envs.microrts")


@needs_engine
@needs_fork
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers_run_their_own_jvm(context):
    run_python(f"""
        import gymnasium as gym, jpype, numpy as np
        from envs.microrts import scripted_worker

        envs = gym.make_vec("MicrortsMining4x4-v0", 2, "async", vector_kwargs=dict(context="{context}"))
        obs, _ = envs.reset()
        for _ in range(4):
            obs, _, _, _, info = envs.step(np.stack([scripted_worker(one) for one in obs]))
        assert info["unpenalised_return"].tolist() == [2, 2]
        assert np.shape(envs.call("action_masks")) == (2, 61)
        envs.close()
        assert not jpype.isJVMStarted()
    """)


@needs_engine
@needs_fork
def test_a_child_forked_after_the_jvm_started_gets_an_error_and_does_not_hang():
    run_python("""
        import gc, os, signal
        from envs.microrts import MicrortsMiningEnv

        env = MicrortsMiningEnv(4)
        env.reset()
        if os.fork() == 0:
            signal.alarm(20)
            refused = 0
            for use in (MicrortsMiningEnv(4).reset, env.reset, lambda: env.step([0] * 8)):
                try:
                    use()
                except RuntimeError as error:
                    refused += "spawn" in str(error)
            # Growing between collections is what makes JPype's own hook call into Java.
            kept = [(b"x" * 30_000_000, gc.collect()) for _ in range(6)]
            os._exit(refused)
        assert os.waitstatus_to_exitcode(os.wait()[1]) == 3
    """)


@needs_engine
@needs_fork
def test_the_jvm_is_silent_and_leaves_signals_to_python():
    result = run_python("""
        import os, signal, time
        from envs.microrts import MicrortsMiningEnv

        seen = []
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, frame: seen.append(number))
        env = MicrortsMiningEnv(4)
        env.reset()
        # The worker walks into the cell where the base is making a unit, which the engine reports at length.
        for action in ([6, 4, 0, 0, 0, 0, 3, 0], [5, 1, 0, 0, 0, 0, 0, 0], [1, 1, 1, 0, 0, 0, 0, 0]):
            env.step(action)
        for number in (signal.SIGINT, signal.SIGTERM):
            os.kill(os.getpid(), number)
            time.sleep(0.1)
        env.step([0] * 8)
        assert seen == [signal.SIGINT, signal.SIGTERM]
    """)
    assert (result.stdout, result.stderr) == ("", "")


@needs_engine
@pytest.mark.parametrize(
    ("size", "masking"),
    [
        (4, "full"),
        (4, "paper"),
        (4, "none"),
        (4, "mostly scripted"),
        (10, "full"),
        (16, "paper"),
        (24, "mostly scripted"),
    ],
)
def test_a_step_is_that_of_the_engines_own_client(size, masking):
    ours, theirs, rng = MicrortsMiningEnv(size), started(size)._client, np.random.default_rng(size)
    nvec, earned = ours.action_space.nvec, 0
    for _ in range(4 if size == 4 else 1):
        (obs, info), _ = ours.reset(), theirs.reset()
        for _ in range(200):
            if masking == "full":
                action = draw_under_full_mask(ours, rng)
            elif masking == "mostly scripted" and rng.random() < 0.8 and obs[..., 17][obs[..., 11] > 0].any():
                action = scripted_worker(obs)
            else:
                mask = ours.action_masks() | (masking == "none")
                action = np.array([rng.choice(values) for values in allowed(mask, nvec)])
            before, response = info, theirs.step([np.asarray(action).tolist()], 9)
            obs, reward, terminated, _, info = ours.step(action)
            planes = np.minimum(np.array(response.observation), np.array([4, 4, 2, 7, 5])[:, None, None])
            assert ([part.argmax(-1) for part in np.split(obs, [5, 10, 13, 21], -1)] == planes).all()
            assert (reward, terminated) == (response.reward[0], response.done[0])
            counts = json.loads(str(response.info))["invalid_action_stats"]
            for key, name in {"a_null": "null", "a_owner": "ownership", "a_busy": "busy_unit"}.items():
                assert info[key] - before[key] == counts[f"num_invalid_action_{name}"]
            earned += reward
    assert earned > 10 or masking != "mostly scripted"
