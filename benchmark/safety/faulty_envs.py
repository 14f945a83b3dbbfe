"""Envs drawn from a seed: an API, an action space, a place and a form of mask, and one fault or none.

Each counts the illegal actions that it is sent, by its own rules and not by the mask that it shows.
"""

from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from mask_tools import HotSeat

APIS = ("single", "single", "single", "next step", "same step", "game")
PLACES = ["info:action_mask", "info:legal", "obs:action_mask", "obs:mask", "attr:action_mask"]
PLACES += ["method:action_masks", "method:get_legal_moves"]
FLAT = ("bool", "int8", "float32", "list", "tensor", "additive")
FORMS = {
    "Discrete": (*FLAT, "indices", "indices"),
    "MultiDiscrete": (*FLAT, "indices", "by part", "padded", "padded", "table", "table"),
    "MultiBinary": FLAT,
    "Tuple": ("bool", "by part", "padded", "table", "apart"),
    "Dict": ("by part", "apart"),
}
REACTIONS = ("raises", "reports", "penalises", "ignores", "ends")  # to an illegal action
FAULTS = ("inverted", "late", "frozen", "loose", "shifted", "short", "not at reset")
ROUNDS = 5


class Case(NamedTuple):
    api: str
    space: str
    sizes: tuple[int, ...]
    place: str
    form: str
    reaction: str
    used_up: bool  # whether an action stays legal until it is taken, in place of a new draw at each step
    fault: str


def draw_case(number: int) -> Case:
    rng = np.random.default_rng(number)

    def one_of(options: Any) -> Any:
        return options[rng.integers(len(options))]

    # Only what the adapters are documented to take, so that a sound env must train.
    api = one_of(APIS)
    space = one_of(["Discrete", *FORMS] if api == "single" else ["Discrete", "MultiDiscrete", "MultiBinary"])
    form = one_of([form for form in FORMS[space] if api == "single" or form != "table"])
    in_obs = form in ("bool", "int8", "float32", "padded", "table", "apart")
    places = [place for place in PLACES if in_obs or not place.startswith("obs:")]
    sizes: Any = {"Discrete": [rng.integers(3, 13)], "MultiBinary": [2] * rng.integers(3, 7)}.get(space)
    sizes = sizes or rng.integers(2, 7, 2 if form == "table" else rng.integers(2, 4)).tolist()
    fault = one_of(FAULTS) if rng.random() < 0.7 else "none"
    used_up = bool(rng.random() < 0.3)
    return Case(api, space, tuple(map(int, sizes)), one_of(places), form, one_of(REACTIONS), used_up, fault)


class Faulty(gym.Env):
    """Five rounds. `free` has a mask for each component, or one for all pairs. A legal action pays from 0 to 1."""

    illegal = 0  # over all envs in this process

    def __init__(self, case: Case) -> None:
        self.case = case
        self.lengths = [int(np.prod(case.sizes))] if case.form == "table" else case.sizes
        parts = [spaces.Discrete(size) for size in case.sizes]
        self.names = ["unit", "order", "target"][: len(parts)]
        self.action_space = {
            "Discrete": lambda: parts[0],
            "MultiDiscrete": lambda: spaces.MultiDiscrete(list(case.sizes)),
            "MultiBinary": lambda: spaces.MultiBinary(len(parts)),
            "Tuple": lambda: spaces.Tuple(parts),
            "Dict": lambda: spaces.Dict(list(zip(self.names, parts))),
        }[case.space]()
        self.observation_space: Any = spaces.Box(-np.inf, np.inf, (3,))
        self.kind = case.place.partition(":")[0]
        self.reset(seed=0)
        if self.kind == "obs":
            entries = {name: spaces.Box(0, 1, mask.shape, mask.dtype) for name, mask in self.masks().items()}
            self.observation_space = spaces.Dict({"state": self.observation_space, **entries})

    def deal(self) -> list[np.ndarray]:
        free = [self.np_random.random(length) < (0.8 if self.case.used_up else 0.5) for length in self.lengths]
        for part in free:
            part[0 if self.case.space == "MultiBinary" else self.np_random.integers(len(part))] = True
        return free

    def shown(self) -> list[np.ndarray]:
        """`free`, with the fault."""
        if self.case.fault == "inverted":
            return [~part for part in self.free]
        if self.case.fault == "loose":
            return [part | (np.arange(len(part)) == 1) for part in self.free]
        if self.case.fault == "shifted":
            return [np.roll(part, 1) for part in self.free]
        return {"late": self.before, "frozen": self.first}.get(self.case.fault, self.free)

    def masks(self) -> dict[str, Any]:
        """By the name of each place."""
        parts = [part.copy() for part in self.shown()]
        form = self.case.form
        if self.case.fault == "short":
            parts[-1] = parts[-1][:-1]
        if form == "apart":
            return {f"{name}_mask": part for name, part in zip(self.names, parts)}
        flat = np.concatenate([part[1:] for part in parts] if self.case.space == "MultiBinary" else parts)
        lists = [np.flatnonzero(part).tolist() for part in parts]
        makers: dict[str, Any] = {
            "list": flat.tolist,
            "tensor": lambda: torch.tensor(flat),
            "additive": lambda: np.where(flat, 0, -np.inf),
            "indices": lambda: lists[0] if self.case.space == "Discrete" else lists,
            "by part": lambda: dict(zip(self.names, parts)) if self.case.space == "Dict" else tuple(parts),
            "padded": lambda: np.array([np.pad(part, (0, max(self.lengths) - len(part))) for part in parts]),
            "table": lambda: flat if self.case.fault == "short" else flat.reshape(self.case.sizes),
        }
        value = makers.get(form, lambda: flat.astype(form))()
        return {self.case.place.partition(":")[2]: value}

    def view(self, at_reset: bool = False) -> tuple[Any, dict[str, Any]]:
        masks = self.masks()
        if at_reset and self.case.fault == "not at reset":
            masks = {name: np.zeros_like(mask) if self.kind == "obs" else None for name, mask in masks.items()}
        if self.kind == "obs":
            return {"state": self.state.copy(), **masks}, {}
        if self.kind == "info":
            return self.state.copy(), {name: mask for name, mask in masks.items() if mask is not None}
        for name, mask in masks.items():
            setattr(self, name, mask if self.kind == "attr" else lambda mask=mask: mask)
        return self.state.copy(), {}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.round = 0
        self.state = self.np_random.random(3, np.float32)
        self.free = self.before = self.first = self.deal()
        return self.view(at_reset=True)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        values = [action[name] for name in self.names] if self.case.space == "Dict" else np.ravel(action).tolist()
        values = [np.ravel_multi_index(values, self.case.sizes)] if self.case.form == "table" else values
        legal = all(part[value] for part, value in zip(self.free, values))
        reaction = "" if legal else self.case.reaction
        Faulty.illegal += not legal
        if reaction == "raises":
            raise ValueError(f"{action} is illegal")
        self.round += 1
        self.before = self.free
        if reaction != "ignores":
            self.state = self.np_random.random(3, np.float32)
            self.free = self.use_up(values) if self.case.used_up else self.deal()
        obs, info = self.view()
        if self.case.reaction == "reports":
            info["illegal_action"] = int(not legal)
        reward = -1.0 if reaction == "penalises" else 0.0 if reaction == "ignores" else sum(values) / sum(self.lengths)
        return obs, reward, reaction == "ends" or self.round == ROUNDS, False, info

    def use_up(self, values: list[Any]) -> list[np.ndarray]:
        free = [part.copy() for part in self.free]
        for part, value in zip(free, values):
            if part.sum() > 1 and (value or self.case.space != "MultiBinary"):
                part[value] = False
        return free


class Seats(gym.Wrapper):
    """Two players take its steps in turn."""

    @property
    def to_play(self) -> int:
        return self.env.get_wrapper_attr("round") % 2


def make(number: int, num_envs: int) -> Any:
    case = draw_case(number)
    if case.api in ("next step", "same step"):
        mode = AutoresetMode.NEXT_STEP if case.api == "next step" else AutoresetMode.SAME_STEP
        return SyncVectorEnv([partial(Faulty, case)] * num_envs, autoreset_mode=mode)
    return HotSeat(Seats(Faulty(case))) if case.api == "game" else Faulty(case)
