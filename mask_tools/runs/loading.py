"""Opens a stored run for a script's `load`, and gives its policy."""

from pathlib import Path
from typing import Any, Generic

import numpy as np
import torch
from torch import Tensor, nn

from mask_tools.errors import InputError
from mask_tools.evaluating.player import Player
from mask_tools.evaluating.probes import require_same_actions
from mask_tools.evaluating.ranges import RangeWatch
from mask_tools.reading.arrays import as_array
from mask_tools.reading.forms import Bounded, Conditional, Info, Mixed, form_of
from mask_tools.runs.args import Args
from mask_tools.runs.checkpoints import load_part, read_checkpoint
from mask_tools.runs.limits import MOST_SIMULATIONS
from mask_tools.runs.spaces import from_plain, same_spaces
from mask_tools.searching.copies import copy_of
from mask_tools.searching.fairness import require_searchable
from mask_tools.searching.positions import position_in
from mask_tools.stepping.making import spaces_of


class SavedRun(Generic[Args]):
    """A stored run, with what a script needs to build its agent again: `args`, `obs_space`, `nvec` and `num_players`.

    With `env`, its spaces are used in place of the stored ones. With `best`, best.pt is read in place of checkpoint.pt.
    """

    def __init__(self, args_class: type[Args], run_dir: str | Path, env: Any = None, best: bool = False) -> None:
        self.env = env
        self.checkpoint = read_checkpoint(run_dir, lazy=True, best=best, script=args_class.algorithm)
        flags = self.checkpoint["args"]
        self.args = args_class(**{name: flags[name] for name in flags if name in args_class.__dataclass_fields__})
        if env is None and not all(self.checkpoint["spaces"]):
            raise InputError(
                f"the checkpoint in {run_dir} does not hold its env's spaces: give the env too (to mask_tools.export, "
                "with --env-id)"
            )
        observation_space, action_space = map(from_plain, self.checkpoint["spaces"]) if env is None else spaces_of(env)
        self.action_space: Any = action_space
        form = form_of(self.args, action_space)
        self.form = form(observation_space, self.action_space, self.checkpoint["source"], self.args)
        self.obs_space = self.form.observations.space
        self.nvec = self.form.nvec
        self.num_players: int = self.checkpoint["num_players"]

    @property
    def parts(self) -> list[Any]:
        """The spaces of a mixed action's parts, in the order in which they are chosen."""
        assert isinstance(self.form, Bounded), "only a script with BoundedArgs has parts"
        return self.form.parts.spaces

    def policy(self, agent: nn.Module) -> "Policy":
        """Loads the weights into `agent`, and refuses one that acts differently with them than it did in training."""
        load_part(agent, self.checkpoint["state"]["agent"], self.checkpoint)
        if same_spaces(self.checkpoint["spaces"], self.form):
            require_same_actions(agent, self.form, self.checkpoint["probes"])
        flat = SearchPolicy if hasattr(agent, "search") else Policy
        kinds: dict[type, type[Policy]] = {Bounded: BoundedPolicy, Mixed: MixedPolicy}
        return kinds.get(type(self.form), flat)(agent.eval(), self)


class Policy:
    """`policy(obs, mask)` gives one action. It takes observations and masks as the env gives them.

    It plays greedily or samples, as the run's evaluation chose, unless `deterministic` is given. In a game, `seat` is
    the mover's place in `possible_agents`. For conditional masks, `mask` is the env's `conditional_action_mask`.
    """

    def __init__(self, agent: Any, saved: SavedRun) -> None:
        self.agent = agent
        self.args = saved.args
        self.form = saved.form
        self.observations = saved.form.observations  # turns an env's observation into the array that the agent takes
        self.greedy: bool = saved.checkpoint["greedy"]
        self.needs_seat: bool = saved.checkpoint["needs_seat"]
        self.num_players = saved.num_players
        self.game = saved.env
        self.player = Player(agent, self.form, self.greedy)
        self.watch = RangeWatch(agent)

    def __call__(self, obs: Any, mask: Any, deterministic: bool | None = None, seat: int | None = None) -> Any:
        if isinstance(self.form, Conditional) and callable(mask):
            return self.act(obs, self.form.asker(mask), deterministic)
        return self.act(obs, self.form.parse(mask), deterministic, seat)

    def act(self, obs: Any, legal: Any, deterministic: bool | None, seat: int | None = None) -> Any:
        """Like a call, for a mask that is already a flat array of bools, or bounds that are one of (2, size)."""
        self.player.greedy = self.greedy if deterministic is None else deterministic
        with self.watch.attached():
            given = legal if callable(legal) else self._batch(legal)
            action = as_array(self.player(self._batch(self.observations(obs)), given, self._seat_number(obs, seat)))
        known = legal.mask[0] if callable(legal) else legal
        if not self.form.allows(known[None], action):
            raise InputError("the network's outputs are NaN or infinite for this observation")
        return self.form.to_env(action[0], known)

    def probs(self, obs: Any, mask: Any, seat: int | None = None) -> np.ndarray:
        """The probability of each action, laid out like a flat mask, if the script's Agent has a `probs`."""
        inputs = self._batch(self.observations(obs)), self._batch(self.form.parse(mask)), self._seat_number(obs, seat)
        return as_array(self.agent.probs(*inputs))[0]

    def reset(self) -> None:
        """Makes a recurrent policy forget. Call it between episodes."""
        self.player.begin()

    def _batch(self, value: np.ndarray | int) -> Tensor:
        return torch.as_tensor(np.asarray(value)[None], device=next(self.agent.parameters()).device)

    def _seat_number(self, obs: Any, seat: int | None) -> Tensor:
        """As `Envs.seat` counts: from 1, with 0 for a seat that is not told."""
        if seat is None and self.needs_seat:
            mover = getattr(self.game, "agent_selection", None)  # it counts if this is the game that is being played
            if mover is None or not np.array_equal(self.observations(self.game.observe(mover)), self.observations(obs)):
                raise InputError(
                    "in this game the seats have different goals, and the observation does not show which one moves: "
                    "call policy(obs, mask, seat=env.possible_agents.index(env.agent_selection))"
                )
            seat = self.game.possible_agents.index(mover)
        return self._batch(seat + 1 if seat is not None and 1 < self.num_players > seat else 0)


class SearchPolicy(Policy):
    """The policy of an agent that can also search."""

    checked_env: Any = None

    def search(self, env: Any, simulations: int = 200, *, obs: Any = None, info: Info | None = None) -> Any:
        """The move of a search from where `env` stands, which stays as it is. The first call tests that it is fair.

        A Gymnasium env cannot be asked what it shows, so give the `obs` and `info` that it last returned.
        """
        if not 1 <= simulations <= MOST_SIMULATIONS:
            raise InputError(f"the simulations must be from 1 to {MOST_SIMULATIONS}, not {simulations}")
        root = position_in(env, self.form, self.args.end_on_empty_mask)
        if len(root.reward) != self.num_players:
            raise InputError(f"this run has learned to search for {self.num_players} players, not {len(root.reward)}")
        if env is not self.checked_env:
            require_searchable([copy_of(env)], self.form, self.args)
            self.checked_env = env
        root.take_up(obs, info or {})
        return self.form.to_env(self.agent.search([root], simulations), root.mask)


class BoundedPolicy(Policy):
    """`policy(obs, low, high)` gives one action inside these bounds."""

    def __call__(self, obs: Any, low: Any, high: Any, deterministic: bool | None = None) -> Any:  # type: ignore[override]
        return self.act(obs, self.form.parse((low, high)), deterministic)


class MixedPolicy(Policy):
    """`policy(obs, env.conditional_action_mask)` gives one action, as a tuple or a dict of its parts.

    For an env without that method it is `policy(obs, mask, low, high)`. What is left out is the action space's own.
    """

    form: Mixed

    def __call__(  # type: ignore[override]
        self, obs: Any, mask: Any, low: Any = None, high: Any = None, deterministic: bool | None = None
    ) -> Any:
        legal = self.form.asker(mask) if callable(mask) else self.form.parse((mask, (low, high)))
        return self.act(obs, legal, deterministic)
