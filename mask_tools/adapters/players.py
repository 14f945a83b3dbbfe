"""The players of a game, for Versus and for matches. A player is named as one of:

random           uniform among the legal actions
module:function  called as function(obs, mask); parameters `rng`, `seat` and `game` get a seeded generator, the seat's
                 index and the AEC env, which must be left as it is
module:Class     an instance for each seat, called in the same way; its reset() is called before each game
MODULE:RUN_DIR   what that script's `load` makes of the run, or of RUN_DIR/best.pt
"""

import importlib
import inspect
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from pettingzoo import AECEnv

from mask_tools.adapters.bases import Info
from mask_tools.adapters.conventions import MaskError, choices, convert, unflatten
from mask_tools.adapters.mask_in_info import MaskReader
from mask_tools.errors import InputError
from mask_tools.runs.loading import Policy as SavedPolicy
from mask_tools.runs.loading import SearchPolicy

Policy = Callable[..., Any]


class PlayError(InputError, ValueError):
    """A player cannot be found or has broken the rules, or the game does not say what is legal."""


class Seat:
    """One agent's spaces and masks. A mask is flat: the components' side by side, True where legal."""

    def __init__(self, game: AECEnv, agent: Any, mask_source: str = "auto") -> None:
        self.game = game
        self.agent = agent
        self.index = game.possible_agents.index(agent)
        self.action_space = game.action_space(agent)
        if not isinstance(self.action_space, gym.spaces.Discrete | gym.spaces.MultiDiscrete | gym.spaces.MultiBinary):
            raise PlayError(f"{agent} needs Discrete, MultiDiscrete or MultiBinary actions, not {self.action_space}")
        self.components = choices(self.action_space)
        self.spaces = (game.observation_space(agent), self.action_space)
        if mask_source == "auto":  # an adapter says where its mask is
            mask_source = getattr(game, "mask_source", mask_source)
        self.reader = None if mask_source == "none" else MaskReader(mask_source)

    def expect_lists(self) -> None:
        """The game lists its legal actions, unless an adapter has made a mask of them."""
        if self.reader and not hasattr(self.game, "mask_source"):
            self.reader.form = "indices"

    def read_mask(self, obs: Any, info: Info, cut: bool = False) -> np.ndarray:
        if self.reader is None:
            return convert(None, self.action_space)
        try:
            return self.reader.read(self.game, self.action_space, obs, info, self.agent, cut)
        except MaskError as error:
            raise PlayError(
                f"{error}. The mask source is none if every action is legal. For a list of actions give --mask-indices "
                '(in Versus, "mask_indices": true), and for any other form put mask_tools:GameMaskInInfo first'
            ) from error

    def legal_values(self, mask: np.ndarray) -> list[list[int]]:
        """For each component."""
        flags = iter(mask.tolist())
        legal = [[value for value in values if next(flags)] for values in self.components]
        if not all(legal):
            raise PlayError(f"{self.agent} is to move, but its mask is empty, as a whole or for one component")
        return legal

    def as_action(self, values: Any) -> Any:
        """From a value for each component."""
        return unflatten(self.action_space, iter(values))

    def random_action(self, obs: Any, mask: np.ndarray, rng: np.random.Generator) -> Any:
        return self.as_action([values[rng.integers(len(values))] for values in self.legal_values(mask)])


def find_policy(name: str, seat: Seat) -> Policy:
    if name == "random":
        return seat.random_action
    module_name, _, rest = name.partition(":")
    if not (module_name and rest):
        raise ValueError("expected random, module:function or MODULE:RUN_DIR, as in dqn_mask:runs/first")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    module = importlib.import_module(module_name.removeprefix("./").removesuffix(".py").replace("/", "."))
    path = Path(rest).expanduser()
    if hasattr(module, "load") and path.exists():
        env: gym.Env = gym.Env()  # only its spaces are read
        env.observation_space, env.action_space = seat.spaces
        run_dir = path.parent if path.name in ("best.pt", "checkpoint.pt") else path
        return module.load(run_dir, env, best=True) if path.name == "best.pt" else module.load(run_dir, env)
    policy: Any = getattr(module, rest, None)
    if not callable(policy):
        nor = f"there is no folder {path}" if hasattr(module, "load") else "no `load` to open a run with"
        raise LookupError(f"{module_name} has no function {rest}, and {nor}")
    return policy() if isinstance(policy, type) else policy


class Player:
    """A policy in one seat, whose moves are checked. Each seat has its own, since a policy may have a memory.

    `sample` says whether it draws its actions or takes the likeliest. With None, a saved run plays as it was judged.
    A run that can search does so with `simulations`, if they are above 0.
    """

    def __init__(self, policy: str | Policy, seat: Seat, sample: bool | None = None, simulations: int = 0) -> None:
        self.seat = seat
        self.name = policy if isinstance(policy, str) else getattr(policy, "__name__", type(policy).__name__)
        try:
            self.policy = find_policy(policy, seat) if isinstance(policy, str) else policy
            self.parameters = set(inspect.signature(self.policy).parameters)
        except Exception as error:
            raise PlayError(f"cannot make the player {self.name}: {type(error).__name__}: {error}") from error
        self.is_saved_run = isinstance(self.policy, SavedPolicy)
        self.takes_lists = isinstance(self.policy, SavedPolicy) and self.policy.args.mask_indices
        self.sample = sample
        self.simulations = simulations if isinstance(self.policy, SearchPolicy) else 0

    def reset(self, rng: np.random.Generator) -> None:
        if hasattr(self.policy, "reset"):
            self.policy.reset()
        offered = {"rng": rng, "seat": self.seat.index, "game": self.seat.game}
        if self.sample is not None:
            offered["deterministic"] = not self.sample
        self.keywords = {name: value for name, value in offered.items() if name in self.parameters}
        if self.is_saved_run:
            self.torch_state = torch.Generator().manual_seed(int(rng.spawn(1)[0].integers(2**31))).get_state()

    def choose(self, obs: Any, mask: Any) -> Any:
        if self.simulations:
            return self.policy.search(self.seat.game, self.simulations)  # type: ignore[attr-defined]
        if not self.is_saved_run:
            return self.policy(obs, mask, **self.keywords)
        # It samples from torch's global generator, but must follow the game's seed and leave the learner's draws alone.
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(self.torch_state)
            action = self.policy(obs, mask, **self.keywords)
            self.torch_state = torch.get_rng_state()
        return action

    def move(self, obs: Any, info: Info) -> Any:
        mask = self.seat.read_mask(obs, info)
        legal = self.seat.legal_values(mask)
        lists = legal[0] if isinstance(self.seat.action_space, gym.spaces.Discrete) else legal
        action = self.choose(obs, lists if self.takes_lists else mask)
        values = np.ravel(action).tolist()
        # Many games would count an illegal move as a loss, and so hide a broken player behind a fine score.
        if len(values) != len(legal) or any(value not in allowed for value, allowed in zip(values, legal)):
            raise PlayError(
                f"{self.name}, playing {self.seat.agent}, chose the illegal action {action!r}. "
                f"The legal ones are {lists}"
            )
        return self.seat.as_action(values)
