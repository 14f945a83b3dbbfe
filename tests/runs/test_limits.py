"""Input past a limit of size is refused before it takes time or memory."""

import json
import resource
from pathlib import Path

import gymnasium as gym
import pytest
from gymnasium import spaces
from programs import Program
from scripts import DDPG, DQN, EVERY_SCRIPT, LSTM, PER_ACTION, PPO_BOUNDED, PPO_FULL, PPO_MASK, SELFPLAY, TEAM

from mask_tools import make_env

STATUS = Path("/proc/self/statm")
HUGE = spaces.Discrete(10**9)
SPACES = {
    "discrete": (HUGE, 0),
    "dict": (spaces.Dict(place=HUGE, fuel=spaces.Discrete(2)), {"place": 0, "fuel": 0}),
    "multidiscrete": (spaces.MultiDiscrete([10**9, 2]), [0, 0]),
    "multibinary": (spaces.MultiBinary([1000, 1000, 1000]), None),
    "integer box": (spaces.Box(0, 10**9, (1,), int), None),
}


def oversized(toy, actions=None, observations=None):
    env = make_env(toy if ":" in toy else f"toy_envs:{toy}", {})
    if observations:
        space, value = SPACES[observations]
        return gym.wrappers.TransformObservation(env, lambda _: value, space)
    env.action_space = SPACES[actions][0]
    return env


def cap_memory():
    """At a gigabyte more than the process has now."""
    cap = int(STATUS.read_text().split()[0]) * resource.getpagesize() + 2**30
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))


def cases():
    def env(script, **kwargs):
        return {"env_id": f"{__name__}:oversized", "env_kwargs": json.dumps({"toy": script.toy} | kwargs)}

    for script in EVERY_SCRIPT:
        yield script, {"hidden_sizes": (10**6, 10**6)}, "--hidden-sizes must be from 1 to 8192"
    for script in (PPO_MASK, PPO_FULL, DQN, SELFPLAY, LSTM, PER_ACTION, TEAM):
        yield script, env(script, actions="discrete"), "1,000,000,000 outputs, and the limit is 1,000,000"
    for script in (PPO_MASK, PPO_FULL, DQN, DDPG, SELFPLAY, LSTM, PPO_BOUNDED):
        yield script, env(script, observations="discrete"), "the limit is 100,000,000"
    for actions in ("multidiscrete", "multibinary", "integer box"):
        yield PPO_MASK, env(PPO_MASK, actions=actions), "outputs, and the limit is 1,000,000"
    for observations in ("dict", "multidiscrete"):
        yield PPO_MASK, env(PPO_MASK, observations=observations), "inputs, and the limit is 10,000,000"
    yield PPO_MASK, {"num_envs": "1e9"}, "--num-envs must be from 1 to 65536"
    yield PPO_MASK, {"num_envs": 2000, "async_envs": True}, "at most 1024"
    yield PPO_MASK, {"hidden_sizes": (8192,) * 3}, "the limit is 100,000,000"
    yield PPO_MASK, {"num_steps": "1e9"}, "lower --num-envs or --num-steps"
    yield DQN, {"buffer_size": "1e9", "total_timesteps": "1e9"}, "lower --buffer-size"


@pytest.mark.skipif(not STATUS.exists(), reason="needs Linux to cap the memory")
@pytest.mark.parametrize(("script", "flags", "limit"), list(cases()), ids=lambda value: getattr(value, "name", value))
def test_it_is_refused_in_one_line_under_a_cap_on_memory(script, flags, limit, tmp_path):
    assert script.module  # imported here, once for all the forks
    code, output = Program(script, script.flags(tmp_path / "run", **flags), prepare=cap_memory).finish()
    assert code == 1 and limit in output and "Traceback" not in output, output
    assert not (tmp_path / "run").exists()
