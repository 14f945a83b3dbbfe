"""The mining task of Huang and Ontañón's paper on invalid action masking (arXiv 2006.14171), on the real microRTS.

The engine is Java and GPL-3.0, so it is an optional install; docs/benchmarks.md says how.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from envs.microrts.board import BASE, ENEMY, PILE, SELF, WORKER, draw, units_on
from envs.microrts.engine import find_engine, hidden_field, refuse_forked_jvm, start_jvm
from envs.microrts.orders import DIRECTIONS, HARVEST, MOVE, NOOP, RETURN

MAPS = {
    4: "maps/4x4/basesWorkers4x4.xml",
    10: "maps/10x10/basesWorkers10x10.xml",
    16: "maps/16x16/basesWorkers16x16R20.xml",
    24: "maps/24x24/basesWorkers24x24R20.xml",
}
MAX_STEPS = 200
TICKS = 10  # of the game in one step: the time of one move, harvest or return

# The engine describes a cell by five integers, and each becomes a one-hot group of the observation.
GROUP_SIZES = np.array([5, 5, 3, 8, 6])
GROUP_STARTS = GROUP_SIZES.cumsum() - GROUP_SIZES

# The paper's name for each of the engine's counters.
COUNTERS = {
    "a_null": "numInvalidActionNull",
    "a_owner": "numInvalidActionOwnership",
    "a_busy": "numInvalidActionBusyUnit",
}


@functools.cache
def _one_hot(cell: tuple[int, ...]) -> np.ndarray:
    """The 27 features of a cell, from its five integers."""
    features = np.zeros(GROUP_SIZES.sum(), dtype=np.uint8)
    features[GROUP_STARTS + np.minimum(cell, GROUP_SIZES - 1)] = 1
    return features


class MicrortsMiningEnv(gym.Env[np.ndarray, np.ndarray]):
    """Give one unit one order a step, for +1 a harvest and +1 a return to the base. The enemy never acts.

    An action is (source cell, type, move direction, harvest direction, return direction, produce direction,
    produced unit type, attack cell), where a cell is y * size + x. The engine reads only the chosen type's parameters.

        types        no-op, move, harvest, return, produce, attack
        directions   up, right, down, left
        unit types   pile, base, barracks, worker, light, heavy, ranged

    An observation is uint8 (size, size, 27), indexed [y, x]. A cell has five one-hot groups:

        0-4, 5-9     hit points, and resources held: 0, 1, 2, 3, 4 or more
        10-12        owner: nobody, the agent, the enemy
        13-20        none, or the unit type
        21-26        the type of the unit's current order

    `info` has the episode's totals so far. `r_invalid` is added to the reward of a step that raises a counter.

        a_null               steps whose source cell was empty
        a_owner              steps whose source was an enemy or a pile
        a_busy               steps with an order, other than the no-op, for a unit that already had one
        unpenalised_return   the return without `r_invalid`
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(self, size: int, r_invalid: float = 0.0, render_mode: str | None = None) -> None:
        if size not in MAPS:
            raise ValueError(f"size must be one of {list(MAPS)}, not {size!r}")
        if not -math.inf < r_invalid <= 0:
            raise ValueError(f"r_invalid is added to the reward, so it must be zero or negative, not {r_invalid!r}")
        if render_mode not in (None, *self.metadata["render_modes"]):
            raise ValueError(f"render_mode must be None or 'rgb_array', not {render_mode!r}")
        self.size, self.r_invalid, self.render_mode = size, r_invalid, render_mode
        self._folder = find_engine()

        cells, depth = size * size, int(GROUP_SIZES.sum())
        self._nvec = [cells, 6, 4, 4, 4, 4, 7, cells]
        self.action_space = gym.spaces.MultiDiscrete(self._nvec)
        self.observation_space = gym.spaces.Box(0, 1, (size, size, depth), np.uint8)
        self._empty_map = np.tile(_one_hot((0,) * len(GROUP_SIZES)), (cells, 1))  # (cells, 27)
        self._free_parameters = np.repeat([False, True, False], [cells, sum(self._nvec[1:-1]), cells])
        # The JVM waits for the first reset: AsyncVectorEnv builds one env in the parent and only then forks.
        self._client: Any = None

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)  # the game itself has no chance in it
        refuse_forked_jvm()
        if self._client is None:
            self._connect()
        self._steps = 0
        self._totals: dict[str, Any] = {**dict.fromkeys(COUNTERS, 0), "unpenalised_return": 0.0}
        self._game = self._start.clone()  # the client's own reset would parse the map's file again
        hidden_field(self._client, "gs").set(self._client, self._game)
        self._observe()
        return self._obs.copy(), dict(self._totals)

    def step(self, action: np.ndarray | Sequence[int]) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self._require_game()
        order = self._checked(action)
        if len(order) != len(self._nvec):
            raise ValueError(f"An action has {len(self._nvec)} components, but got {order}")
        self._order[:] = order
        # What the client's own step does, less its JSON, its copies of the map and the no-ops of idle units at each
        # tick, which take most of its time. A test plays the two side by side.
        parsed = self._parse(self._orders, self._game, self._unit_types, 0)
        issued, invalid = parsed.m_a, parsed.m_b
        self._game.issueSafe(issued)  # which turns an illegal order into a no-op
        kind = NOOP if order[1] == NOOP or issued.isEmpty() else issued.getActions().get(0).m_b.getType()
        reward = float(kind in (HARVEST, RETURN))
        cycle = self._game.cycle
        for _ in range(TICKS):
            cycle()
        self._steps += 1

        self._totals["unpenalised_return"] += reward
        # All three counters are about the source cell. A bad type or parameter only wastes time.
        for key, name in COUNTERS.items():
            if getattr(invalid, name):
                self._totals[key] += 1
                reward += self.r_invalid
        if kind != NOOP or any(unit.doing != NOOP for unit in self._units.values()):  # or nothing changed
            self._observe()
        terminated = all(unit.type != PILE for unit in self._units.values())
        return self._obs.copy(), reward, terminated, self._steps >= MAX_STEPS, dict(self._totals)

    def action_masks(self) -> np.ndarray:
        """The paper's mask, (2 * cells + 29,): own idle units as the source, idle enemies as the attack cell."""
        self._require_game()
        mask, first_target = self._free_parameters.copy(), -self._nvec[-1]
        # With no enemy left, an attack on any cell does nothing.
        mask.put(self._sources() + [first_target + cell for cell in self._idle_units(ENEMY) or [0]], True)
        return mask

    def conditional_action_mask(self, prefix: np.ndarray | Sequence[int]) -> np.ndarray:
        """The full mask: the source's for an empty prefix, else that of all the components after the prefix.

        The first component of an answer is never empty. A later one is where the unit has no use for it.
        """
        self._require_game()
        chosen = self._checked(prefix)
        if not chosen:
            mask = np.zeros(self._nvec[0], dtype=bool)
            mask.put(self._sources(), True)
            return mask
        if chosen[0] in self._idle_units(SELF):
            self._source[0] = chosen[0]
            mask = np.asarray(memoryview(self._client.getUnitActionMasks(self._source_rows)[0])).astype(bool)
        else:
            # The engine throws for an empty cell and offers orders to a busy unit, so it is not asked.
            mask = np.zeros(sum(self._nvec[1:]), dtype=bool)
            mask[NOOP] = True
        if len(chosen) > 1:
            mask = mask[sum(self._nvec[1 : len(chosen)]) :]
            if len(mask) and not mask[: self._nvec[len(chosen)]].any():
                mask[0] = True  # an unused parameter that comes first must not read as a dead end
        return mask

    def render(self) -> Any:
        self._require_game()
        return draw(self._units, self.size) if self.render_mode else None

    def close(self) -> None:
        self._client = None  # the JVM stays: JPype cannot start a second one in the same process

    def _connect(self) -> None:
        import jpype

        start_jvm(self._folder)
        mining = jpype.JClass("ai.rewardfunction.ResourceGatherRewardFunction")()
        rewards = jpype.JClass("ai.rewardfunction.RewardFunctionInterface")[:]([mining])
        self._client = jpype.JClass("tests.JNIClient")(rewards, str(self._folder), MAPS[self.size])
        self._client.reset()
        self._start, self._unit_types = (hidden_field(self._client, name).get(self._client) for name in ("gs", "utt"))
        self._parse = jpype.JClass("rts.PlayerAction").fromActionArrays
        # Java arrays that are filled in place, which is faster than converting nested lists at every call.
        self._orders = jpype.JInt[:, :]([[0] * len(self._nvec)])  # int[1][8]
        self._source_rows = jpype.JInt[:, :]([[0]])  # int[1][1]
        self._order, self._source = self._orders[0], self._source_rows[0]

    def _require_game(self) -> None:
        refuse_forked_jvm()
        if self._client is None:
            raise gym.error.ResetNeeded("There is no game yet: call reset() first.")

    def _checked(self, components: np.ndarray | Sequence[int]) -> list[int]:
        """The leading components of an action as a list. The engine would take some wrong values in silence."""
        array = np.asarray(components)
        values = array.tolist()
        if array.ndim != 1 or len(values) > len(self._nvec) or (values and array.dtype.kind not in "iu"):
            raise ValueError(f"Expected a flat array of at most {len(self._nvec)} integers, but got {values}")
        for value, count in zip(values, self._nvec):
            if not 0 <= value < count:
                raise ValueError(f"{values} is outside the action space {self.action_space}")
        return values

    def _observe(self) -> None:
        self._units = units_on(self._game)
        obs = self._empty_map.copy()
        for cell, unit in self._units.items():  # there are few, and a pass over all cells would take longer
            obs[cell] = _one_hot(unit)
        self._obs = obs.reshape(self.size, self.size, -1)

    def _idle_units(self, owner: int) -> list[int]:
        return [cell for cell, unit in self._units.items() if unit.owner == owner and unit.doing == NOOP]

    def _sources(self) -> list[int]:
        # A busy unit of our own is the one source whose no-op the engine does not count as invalid.
        return self._idle_units(SELF) or [next((cell for cell, unit in self._units.items() if unit.owner == SELF), 0)]


def scripted_worker(obs: np.ndarray) -> np.ndarray:
    """A policy that carries the near pile to the base with the first worker, for a return of 40 on every map."""
    # Undo the one-hot groups. Each of the five is (size, size).
    _, load, owner, unit_type, _ = (group.argmax(-1) for group in np.split(obs, GROUP_STARTS[1:], axis=-1))
    size = len(obs)
    y, x = np.argwhere((owner == SELF) & (unit_type == WORKER))[0]
    action = np.zeros(8, dtype=np.int64)
    action[0] = y * size + x
    if load[y, x]:
        work, goals = RETURN, np.argwhere((owner == SELF) & (unit_type == BASE))
    else:
        work, goals = HARVEST, np.argwhere(unit_type[:2, :2] == PILE)  # the near pile is in the top left corner
    if len(goals) == 0:
        return action

    distances = {}  # from each neighbouring cell that is free, or is the goal, to the goal
    for direction, (dy, dx) in enumerate(DIRECTIONS):
        distance = abs(y + dy - goals[0, 0]) + abs(x + dx - goals[0, 1])
        if 0 <= y + dy < size and 0 <= x + dx < size and (distance == 0 or unit_type[y + dy, x + dx] == 0):
            distances[direction] = distance
    if distances:
        best = min(distances, key=distances.__getitem__)
        action[1] = work if distances[best] == 0 else MOVE
        action[1 + action[1]] = best  # the directions of move, harvest and return follow the type in that order
    return action
