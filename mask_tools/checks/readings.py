"""The ways to read what a place holds as a mask."""

import math
import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from gymnasium import spaces

from mask_tools.adapters.conventions import action_at, component_sizes, convert, with_empty_filled
from mask_tools.adapters.mask_in_info import is_stacked, newest_frame
from mask_tools.checks.places import Misfit, State
from mask_tools.checks.plan import adapter
from mask_tools.checks.random_play import Record, Rejected

MAX_COMBINATIONS = 1_000_000
TABLES = ("table", "combinations")
MEANINGS = {  # of MaskInInfo's forms
    "mask": "1 for {marks}",
    "additive": "0 for legal and -inf or the like for illegal",
    "padded": "a padded row for each component, with 1 for {marks}",
    "indices": "a list of the {marks} actions",
    "table": "a table of the {marks} combinations, {end} component first",
    "combinations": "a list of the {marks} combinations",
}


@dataclass(frozen=True)
class Reading:
    source: str  # "none" allows every action
    form: str = "mask"
    invert: bool = False
    transpose: bool = False  # of a table
    fill_empty: bool = False  # a component with no legal value takes its first, as a team's idle agent does
    late: bool = False  # it is the mask of the state before. No adapter mends that

    def __str__(self) -> str:
        marks, end = "illegal" if self.invert else "legal", "last" if self.transpose else "first"
        meaning = MEANINGS[self.form].format(marks=marks, end=end) + (" but a step late" if self.late else "")
        return "none" if self.source == "none" else f"{self.source}, read as {meaning}"

    def converter(self, state: State, **options: object) -> str:
        """The word for --env-wrapper that makes a plain mask of this reading."""
        options |= {"form": self.form} if self.form != "mask" else {}
        options |= {"invert": True} if self.invert else {}
        api = "" if state.single else "Batch" if state.batched else "Game"
        return adapter(f"{api}MaskInInfo", source=self.source, **options)

    def raws(self, state: State) -> list[Any]:
        """What the place holds, for each env."""
        if self.source == "none":
            return [None] * len(state.live)
        raw = state.read(self.source)
        if not state.batched:
            return [newest_frame(raw) if self.source.startswith("obs:") and is_stacked(state.env) else raw]
        if isinstance(raw, Mapping) or not np.iterable(raw) or len(list(raw)) != len(state.live):
            raise Misfit(f"{self.source} does not have a mask for each of {len(state.live)} envs")
        if any(row is None and live for row, live in zip(raw, state.live)):
            raise Misfit(f"{self.source} holds nothing for one of the envs")
        return list(raw)

    def masks(self, state: State) -> np.ndarray:
        """(num_envs, entries). A table has an entry for each combination."""
        try:
            masks = [convert(raw, state.action_space, self.form, self.invert) for raw in self.raws(state)]
        except (ValueError, TypeError) as error:
            raise Misfit(f"{self.source}: {error}") from None
        if self.form in TABLES:
            sizes = component_sizes(state.action_space)
            masks = [table.T if self.transpose else table for table in masks]
            if masks[0].shape != sizes and (self.transpose or masks[0].shape != (math.prod(sizes),)):
                raise Misfit(f"{self.source} is no table of the shape {sizes}")
        if self.fill_empty:
            masks = [with_empty_filled(mask, state.action_space) for mask in masks]
        return np.reshape(masks, (len(masks), -1))

    def fits(self, state: State) -> bool:
        with suppress(Misfit):
            self.masks(state)
            return True
        return False

    def parts(self, mask: np.ndarray, space: spaces.Space) -> list[np.ndarray]:
        ends = [len(mask)] if self.form in TABLES else accumulate(component_sizes(space))
        return [mask[start:end] for start, end in pairwise([0, *ends])]

    def best(self, scores: np.ndarray, space: spaces.Space) -> tuple[Any, ...]:
        """An index for each component, from scores that are laid out like a mask."""
        indices = tuple(part.argmax() for part in self.parts(scores, space))
        return np.unravel_index(indices[0], component_sizes(space)) if self.form in TABLES else indices

    def allows(self, mask: np.ndarray, indices: tuple[int, ...], space: spaces.Space) -> bool:
        if self.form in TABLES:
            return bool(mask.reshape(component_sizes(space))[indices])
        return all(part[i] for part, i in zip(self.parts(mask, space), indices))

    def draw(self, state: State, record: Record) -> Any:
        """A player who chooses uniformly among the legal actions."""
        space, masks = state.action_space, self.masks(state)
        for mask in masks[state.live]:  # a finished env's mask may be anything
            empty = [not part.any() for part in self.parts(mask, space)]
            if all(empty) and state.single and not state.first:  # only there can the scripts end the episode
                return None
            if all(empty):
                raise Rejected("the mask is empty in a state that is not the end. Allow an action, or end the episode")
            if any(empty):
                wrapper = shlex.quote(self.converter(state, fill_empty=True))
                raise Rejected(
                    f"the mask allows no value of component {empty.index(True)} while others have some. If the env "
                    "ignores it then, allow one value" + ("" if state.batched else f", or add --env-wrapper {wrapper}")
                )
            record.shares.append(mask.mean())
        actions = [action_at(self.best(scores, space), space) for scores in masks + record.rng.random(masks.shape)]
        return np.array(actions) if state.batched else actions[0]


def fitting_readings(source: str, state: State) -> list[Reading]:
    """Those that fit this state, the likeliest first."""
    space, sizes = state.action_space, component_sizes(state.action_space)
    lists = ["combinations", "indices"]  # [(0, 1), (2, 0)] is more often two pairs than a list for each component
    forms = ["mask", *lists] if "mask" in source.lower() else [*lists, "mask"]
    readings = [Reading(source, form) for form in [*forms, "additive", "padded", "table"]]
    readings.append(Reading(source, "table", transpose=True))
    readings += [replace(reading, invert=True) for reading in readings if reading.form != "additive"]
    one_choice_a_part = isinstance(space, spaces.Tuple) and all(isinstance(part, spaces.Discrete) for part in space)
    joint = (isinstance(space, spaces.MultiDiscrete) or one_choice_a_part) and math.prod(sizes) <= MAX_COMBINATIONS
    ruled_out = ("padded", *TABLES) if len(sizes) == 1 else () if joint else TABLES
    return [reading for reading in readings if reading.form not in ruled_out and reading.fits(state)]
