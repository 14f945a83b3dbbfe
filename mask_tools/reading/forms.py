"""How each family of scripts sees an env: its observation and legal actions as arrays, and how actions go back."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces

from mask_tools.errors import InputError
from mask_tools.reading.actions import EMPTY_MASK, Actions
from mask_tools.reading.answers import Answers, BoundAnswers
from mask_tools.reading.bounds import (
    action_size,
    cast_inside,
    find_bounds,
    look_up_bounds,
    parse_bounds,
    refuse_unread_constraints,
)
from mask_tools.reading.items import ItemObservations
from mask_tools.reading.masks import conditional_method, find_mask, read_mask
from mask_tools.reading.observations import Observations
from mask_tools.reading.part_sources import find_sources, first_bounds, flat_bounds
from mask_tools.reading.parts import Method, Parts, has_parts
from mask_tools.reading.places import BOUNDS_KEYS, MASK_KEYS, look_up
from mask_tools.reading.teams import TeamActions, TeamObservations

if TYPE_CHECKING:
    from mask_tools.runs.args import BoundedArgs, ConditionalArgs, ItemArgs, MixedArgs, RunArgs

MOST_PARTS = 200  # of a mixed action

Info = dict[str, Any]


class Form:
    """What all forms do. `legal` stands for a mask or for bounds. A form holds no env, so that workers can send it."""

    takes_batched = False
    observations: Any  # has the `space` that the network sees, and `convert`s the env's observations to it
    nvec: list[int]  # the size of each component of an action
    outputs: int  # of a plain network for it

    def __init__(self, observation_space: Any, action_space: Any, source: str, args: Any) -> None:
        self.observation_space = observation_space
        self.action_space = action_space
        self.source = source  # of the legal actions, such as info:action_mask

    @classmethod
    def find(cls, env: Any, obs: Any, info: Info, args: Any) -> str:
        """The source, from what the first reset gave."""
        raise NotImplementedError

    def read(self, env: Any, obs: Any, info: Info) -> tuple[np.ndarray, np.ndarray]:
        """The observation and what is legal, as new arrays."""
        raise NotImplementedError

    def parse(self, raw: Any) -> np.ndarray:
        """What is legal, as a user gives it to a loaded policy."""
        raise NotImplementedError

    def has_choice(self, legal: np.ndarray) -> np.ndarray:
        """For each of a batch, whether a step can be taken."""
        return np.ones(len(legal), bool)

    def allows(self, legal: np.ndarray, actions: np.ndarray) -> bool:
        """Whether all of a batch of actions are legal."""
        raise NotImplementedError

    def to_env(self, action: np.ndarray, legal: np.ndarray) -> Any:
        raise NotImplementedError

    def describe(self) -> str:
        space = self.observations.space
        shapes = getattr(space, "shapes", space.shape or "one integer, for an embedding")
        return f"legal actions from {self.source}\nthe network has {spaces.flatdim(space)} inputs: {shapes}"


class Masked(Form):
    """One flat mask for the whole action."""

    takes_batched = True

    def __init__(self, observation_space: Any, action_space: Any, source: str, args: "RunArgs") -> None:
        super().__init__(observation_space, action_space, source, args)
        self.actions = Actions(action_space, args.mask_indices)
        self.nvec = self.actions.nvec
        self.outputs = self.actions.size
        self.observations = self.reader(args)

    def reader(self, args: Any) -> Any:
        return Observations(self.observation_space, self.source)

    @classmethod
    def find(cls, env: Any, obs: Any, info: Info, args: "RunArgs") -> str:
        actions = Actions(getattr(env, "single_action_space", env.action_space), args.mask_indices)
        everyone = np.ones(env.num_envs, bool) if hasattr(env, "single_action_space") else None
        return find_mask(env, obs, info, lambda raw: actions.mask(raw, everyone), args.mask_source)

    def read(self, env: Any, obs: Any, info: Info) -> tuple[np.ndarray, np.ndarray]:
        return self.observations.convert(obs), read_mask(self.source, env, obs, info, self.actions)

    def parse(self, raw: Any) -> np.ndarray:
        return self.actions.checked_mask(raw)

    def has_choice(self, legal: np.ndarray) -> np.ndarray:
        return np.logical_and.reduce(self.actions.any_legal(legal), -1)

    def allows(self, legal: np.ndarray, actions: np.ndarray) -> bool:
        return bool(legal[np.arange(len(legal))[:, None], actions + self.actions.offsets].all())

    def to_env(self, action: np.ndarray, legal: np.ndarray) -> Any:
        return self.actions.to_env(action)

    def describe(self) -> str:
        return f"{super().describe()}\n{self.actions.note}".strip()


class Conditional(Masked):
    """A mask for each part of the action, given the parts before it. Until the env is asked, all count as legal."""

    takes_batched = False

    def __init__(self, observation_space: Any, action_space: Any, source: str, args: "ConditionalArgs") -> None:
        super().__init__(observation_space, action_space, source, args)
        self.asks = args.masking == "full" and source != "none"

    @classmethod
    def find(cls, env: Any, obs: Any, info: Info, args: Any) -> str:
        if args.masking == "partial" or args.mask_source == "none":
            return super().find(env, obs, info, args)
        Actions(env.action_space)  # which refuses a continuous one
        if args.mask_indices or args.end_on_empty_mask:
            raise InputError("--mask-indices and --end-on-empty-mask are for flat masks: add --masking partial")
        return conditional_method(env, args.mask_source)[0]

    def read(self, env: Any, obs: Any, info: Info) -> tuple[np.ndarray, np.ndarray]:
        source = "none" if self.asks else self.source
        return self.observations.convert(obs), read_mask(source, env, obs, info, self.actions)

    def asker(self, method: Callable[[np.ndarray], Any]) -> Answers:
        return Answers.of_one_env(self.actions, method)


class Items(Masked):
    """Action i picks item i of the observation."""

    def reader(self, args: "ItemArgs") -> ItemObservations:
        return ItemObservations(self.observation_space, self.action_space, self.source, args.rows)

    def read(self, env: Any, obs: Any, info: Info) -> tuple[np.ndarray, np.ndarray]:
        value, mask = super().read(env, obs, info)
        if self.observations.listed:  # no action may pick an item that the Sequence or Graph does not have
            _, filled = self.observations.space.items(value)
            if self.source != "none" and (mask & ~filled).any():
                raise InputError(f"the mask allows item {mask.nonzero()[0][-1]}, but there are {filled.sum()} items")
            mask &= filled
        return value, mask

    def describe(self) -> str:
        reader, space = self.observations, self.observations.space
        context = [entry.name for entry in reader.context]
        items = f"{space.num_items} items from {reader.names}, each with {space.features} features"
        return f"legal actions from {self.source}\n{items}" + (f", which include {context}" if context else "")


class Team(Form):
    """A mask for each agent. One whose mask is empty does not act."""

    def __init__(self, observation_space: Any, action_space: Any, source: str, args: "RunArgs") -> None:
        super().__init__(observation_space, action_space, source, args)
        self.observations = TeamObservations(observation_space, source)
        self.actions = TeamActions(action_space, self.observations.num_units)
        self.nvec = self.actions.nvec
        self.outputs = sum(self.nvec)

    @classmethod
    def find(cls, env: Any, obs: Any, info: Info, args: "RunArgs") -> str:
        form = cls(env.observation_space, env.action_space, args.mask_source, args)
        return find_mask(env, obs, info, form.parse, args.mask_source)

    def read(self, env: Any, obs: Any, info: Info) -> tuple[np.ndarray, np.ndarray]:
        self.actions.require_same_size(env.action_space)
        raw = np.ones(self.actions.shape, bool) if self.source == "none" else look_up(self.source, env, obs, info)
        if raw is None:
            raise InputError(f"the mask is missing from {self.source}, where it was after the first reset")
        return self.observations.convert(obs), self.actions.mask(raw)

    def parse(self, raw: Any) -> np.ndarray:
        return self.actions.mask(raw)

    def allows(self, legal: np.ndarray, actions: np.ndarray) -> bool:
        return bool(np.take_along_axis(legal, actions + self.actions.unit.offsets, -1)[legal.any(-1)].all())

    def to_env(self, action: np.ndarray, legal: np.ndarray) -> Any:
        return self.actions.to_env(action)

    def describe(self) -> str:
        shape = self.observations.units.shape
        seen = f"a board of {shape} with an agent for each cell" if len(shape) == 3 else f"{shape[0]} agents' features"
        state = "and the critic a state too" if self.observations.state else "and no state"
        return f"legal actions from {self.source}\nthe networks see {seen}, {state}"


class Bounded(Form):
    """The bounds (2, action_size) of a continuous action, in float64."""

    asks = False  # whether a part's bounds depend on the parts before it

    def __init__(self, observation_space: Any, action_space: Any, source: str, args: "BoundedArgs") -> None:
        super().__init__(observation_space, action_space, source, args)
        self.nvec = []
        self.outputs = action_size(action_space)
        self.parts = Parts(action_space)
        self.observations = Observations(observation_space, source, BOUNDS_KEYS)
        self.fixed: bytes | None = None  # the Box's first bounds, under --bounds-source none

    @classmethod
    def find(cls, env: Any, obs: Any, info: Info, args: "BoundedArgs") -> str:
        action_size(env.action_space)  # which refuses any other space than a Box of floats
        if args.bounds_source == "auto":
            refuse_unread_constraints(env)
        return find_bounds(env, obs, info, args.bounds_source, env.action_space)

    def read(self, env: Any, obs: Any, info: Info) -> tuple[np.ndarray, np.ndarray]:
        raw = look_up_bounds(self.source, env, obs, info)
        if raw is None:
            raise InputError(f"the bounds are missing from {self.source}, where they were after the first reset")
        bounds = parse_bounds(raw, env.action_space)
        if self.source == "none":
            self.fixed = self.fixed or bounds.tobytes()
            if bounds.tobytes() != self.fixed:
                raise InputError("the env's Box has moved: follow it with --bounds-source space")
        return self.observations.convert(obs), bounds

    def parse(self, raw: Any) -> np.ndarray:
        return parse_bounds(raw, self.action_space)

    def allows(self, legal: np.ndarray, actions: np.ndarray) -> bool:
        low, high = legal[:, 0], legal[:, 1]
        rounding = 1e-6 * np.abs(legal).max(1)
        return bool(((low - rounding <= actions) & (actions <= high + rounding)).all())

    def to_env(self, action: np.ndarray, legal: np.ndarray) -> Any:
        return cast_inside(action, legal, self.action_space.dtype).reshape(self.action_space.shape)


class Mixed(Bounded):
    """A Tuple or Dict of discrete and Box parts, with their masks and bounds as `reading.parts` lays them out.

    The source is a method that is asked for each part in turn, or "MASK_SOURCE and BOUNDS_SOURCE". Of the method,
    `read` asks only for the first part.
    """

    def __init__(self, observation_space: Any, action_space: Any, source: str, args: "MixedArgs") -> None:
        Form.__init__(self, observation_space, action_space, source, args)
        self.parts = Parts(action_space)
        if (count := len(self.parts.spaces)) > MOST_PARTS:
            raise InputError(
                f"the action has {count:,} parts, each with a network of its own, and the limit is {MOST_PARTS}. Join "
                "the amounts that do not depend on each other into one Box"
            )
        self.nvec = []
        self.outputs = self.parts.size
        self.sources = source.split(" and ")
        self.asks = len(self.sources) == 1
        named = [source.removeprefix("obs:") for source in self.sources if source.startswith("obs:")]
        self.observations = Observations(observation_space, source, (*MASK_KEYS, *BOUNDS_KEYS, *named))

    @classmethod
    def find(cls, env: Any, obs: Any, info: Info, args: "BoundedArgs") -> str:
        if args.bounds_source == "auto":
            refuse_unread_constraints(env)
        return find_sources(Parts(env.action_space), env, obs, info, args.mask_source, args.bounds_source)

    def read(self, env: Any, obs: Any, info: Info) -> tuple[np.ndarray, np.ndarray]:
        return self.observations.convert(obs), first_bounds(self.parts, self.source, env, obs, info)

    def parse(self, raw: Any) -> np.ndarray:
        if self.asks:
            raise InputError("this policy asks for each part's mask or bounds: give it env.conditional_action_mask")
        bounds = flat_bounds(self.parts, *raw)
        if not self.has_choice(bounds[None]).all():
            raise InputError(EMPTY_MASK)
        return bounds

    def asker(self, method: Method) -> BoundAnswers:
        return BoundAnswers(self.parts, method)

    def has_choice(self, legal: np.ndarray) -> np.ndarray:
        return ~np.any([np.zeros(len(legal), bool), *(part.is_empty(legal) for part in self.parts.discrete)], 0)

    def to_env(self, action: np.ndarray, legal: np.ndarray) -> Any:
        return self.parts.to_env(action, legal)

    def describe(self) -> str:
        return f"{super().describe()}\nthe parts are chosen in the order {[part.name for part in self.parts.parts]}"


FORMS: dict[str, type[Form]] = {
    "masked": Masked,
    "conditional": Conditional,
    "items": Items,
    "team": Team,
    "bounded": Bounded,
}


def form_of(args: "RunArgs", action_space: Any) -> type[Form]:
    return Mixed if args.takes_parts and has_parts(action_space) else FORMS[args.form]
