"""Steps a Gymnasium env, a vector env and an AEC game alike, and records random play."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from pettingzoo import AECEnv

from mask_tools.checks.places import State
from mask_tools.checks.plan import Plan, Refusal, describe
from mask_tools.reading.arrays import as_array
from mask_tools.reading.complaints import complaints, holds_anything
from mask_tools.stepping.making import seed_globals

STEPS = 2000
SECONDS = 10.0  # a slow env is played for this long at most


class OldApi(Refusal):
    """`reset` or `step` has the form of the old gym."""


class Rejected(Refusal):
    """The env would not take an action, or there was none to send."""


@dataclass
class Record:
    """The lists by step are about a vector env's first env."""

    rng: np.random.Generator = field(default_factory=lambda: np.random.default_rng(1))  # the player's
    steps: int = 0
    seconds: float = 0.0  # inside the env's step
    returns: list[float] = field(default_factory=list)  # of the finished episodes; in a game, the first seat's
    shares: list[float] = field(default_factory=list)  # of legal entries, in each mask that the player saw
    rewards: list[Any] = field(default_factory=list)  # by step, as the env gave them
    ends: list[bool] = field(default_factory=list)  # by step
    seen: list[Any] = field(default_factory=list)  # by step: what `watch` made of the state before it
    dead_ends: int = 0  # episodes that ended because nothing was legal
    paid_resets: bool = False  # whether a vector env paid for a step that should only reset


Player = Callable[[State, Record], Any]  # gives a legal action, or None to end the episode


def reset(env: Any, seed: int | None) -> State:
    if seed is not None:  # as the scripts do, for envs that ignore reset's seed
        seed_globals(seed)
    try:
        answer = env.reset(seed=seed)
        if isinstance(env, AECEnv):
            return next_turn(env)[0]
    except Exception as error:
        raise Refusal(f"the env failed in reset(): {describe(error)}") from error
    if not (isinstance(answer, tuple) and len(answer) == 2 and isinstance(answer[1], dict)):
        raise Refusal(f"reset() must return (obs, info), not {answer!r:.200}")
    return State(env, *answer, np.ones(env.num_envs if isinstance(env, VectorEnv) else 1, bool), first=True)


def next_turn(env: AECEnv) -> tuple[State, np.ndarray]:
    """Steps past the agents who are out. Gives the state, and whether the game is over."""
    while True:
        obs, _, terminated, truncated, info = env.last()
        state = State(env, obs, info, np.ones(1, bool), env.agent_selection)
        if terminated or truncated:
            env.step(None)
        if not (env.agents and (terminated or truncated)):
            return state, np.array([not env.agents])


def step(state: State, action: Any) -> tuple[State, Any, np.ndarray]:
    """The next state, the reward (in a game, by agent), and which episodes have ended."""
    env = state.env
    try:
        answer = env.step(action)
        if state.agent is not None:
            reward, info = dict(env.rewards), env.infos.get(state.agent, {})
            after, done = next_turn(env)
    except Exception as error:
        if "expected 5, got 4" in str(error):  # a Gymnasium wrapper met the old step
            raise OldApi("step() returns four values, under a wrapper that needs five") from error
        raise Rejected(f"the env failed in step({action!r:.100}): {describe(error)}") from error
    if state.agent is None:
        if isinstance(answer, tuple) and len(answer) == 4:
            raise OldApi("step() returns four values")
        if not (isinstance(answer, tuple) and len(answer) == 5 and isinstance(answer[4], dict)):
            raise Refusal(f"step() must return (obs, reward, terminated, truncated, info), not {answer!r:.200}")
        obs, reward, terminated, truncated, info = answer
        done = np.logical_or(as_array(terminated), as_array(truncated)).ravel()
        resets_next = state.batched and env.metadata.get("autoreset_mode") not in (AutoresetMode.SAME_STEP, "SameStep")
        after = State(env, obs, info, ~done if resets_next else np.ones_like(state.live))
    for key in complaints(info):
        by_env = state.batched and np.shape(info[key])[:1] == state.live.shape
        if not by_env or holds_anything(as_array(info[key])[state.live]):
            raise Rejected(f"the env set info[{key!r}] on the action {action!r:.100}")
    return after, reward, done


def first_rewards(reward: Any, num_envs: int = 1) -> np.ndarray:
    """(num_envs,). Where each player has a reward, the first one's."""
    try:
        numbers = as_array(list(reward.values()) if isinstance(reward, Mapping) else reward).astype(float)
        return np.asarray_chkfinite(numbers).reshape(num_envs, -1)[:, 0]
    except (TypeError, ValueError):
        raise Refusal(f"a reward must be a finite number for each env, not {reward!r:.100}") from None


def play(plan: Plan, player: Player, watch: Callable[[State], object] | None = None, scale: float = 1) -> Record:
    """Plays a new env for `scale` times the usual number of steps."""
    record = Record()
    with plan.build() as env:
        state = reset(env, seed=1)
        totals = np.zeros(len(state.live))
        limit = scale * STEPS * max(1, len(totals) // 4)  # more in a vector env, so that episodes end
        deadline = time.monotonic() + SECONDS
        while record.steps < limit and time.monotonic() < deadline:
            action = player(state, record)
            if action is None:
                record.dead_ends += 1
                record.ends[-1] = True
                done = np.ones(1, bool)
            else:
                record.seen.append(watch(state) if watch else None)
                started = time.perf_counter()
                after, reward, done = step(state, action)
                record.seconds += time.perf_counter() - started
                first_seat = reward if state.agent is None else reward.get(env.possible_agents[0], 0)
                paid = first_rewards(first_seat, len(done))
                totals += paid * state.live
                record.paid_resets |= bool(paid[~state.live].any())
                record.steps += int(state.live.sum())
                record.rewards.append(reward)
                record.ends.append(done[0])
                state = after
            record.returns += totals[done].tolist()
            totals[done] = 0
            if done[0] and not state.batched:
                state = reset(env, seed=None)
    return record


@contextmanager
def first_state(plan: Plan) -> Iterator[State]:
    with plan.build() as env:
        yield reset(env, seed=1)


def fingerprint(state: State) -> bytes:
    """Equal for equal observations. Of a vector env, the first env's."""

    def as_bytes(obs: Any) -> bytes:
        if isinstance(obs, Mapping | tuple):
            return b"".join(map(as_bytes, obs.values() if isinstance(obs, Mapping) else obs))
        return as_array(obs[0] if state.batched else obs).tobytes()

    return repr(state.agent).encode() + as_bytes(state.obs)
