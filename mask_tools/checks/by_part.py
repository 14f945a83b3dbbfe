"""Plays an action part by part under conditional masks and bounds, and tests those by experiment."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces

from mask_tools.checks import experiment
from mask_tools.checks.experiment import Evidence, Replays, Try, advance, run_experiment, weigh
from mask_tools.checks.places import State
from mask_tools.checks.plan import Plan, Refusal, describe
from mask_tools.checks.random_play import Record, Rejected, fingerprint
from mask_tools.checks.readings import Reading
from mask_tools.errors import InputError
from mask_tools.reading.actions import EMPTY_MASK, Actions
from mask_tools.reading.answers import Answers
from mask_tools.reading.masks import conditional_method
from mask_tools.reading.part_sources import first_bounds, method_of
from mask_tools.reading.parts import Method, Part, Parts, has_parts

MOST_PARTS = 6  # that are tested, spread over the action
EDGE = 1e-6  # how near a policy comes to a bound, as a share of the interval

Choose = Callable[[Part, np.ndarray], np.ndarray]  # from a part and its bounds to its columns of the action


class Walk(NamedTuple):
    flat: np.ndarray  # the action, as `reading.parts` lays it out
    bounds: np.ndarray

    def choice(self, part: Part, bounds: np.ndarray) -> np.ndarray:
        return self.flat[part.columns]


def draw_part(rng: np.random.Generator, part: Part, bounds: np.ndarray) -> np.ndarray:
    """Uniform among what the bounds allow."""
    low, high = bounds
    if part.actions is None:
        return low + rng.random(part.size) * (high - low)
    scores = np.split(high + rng.random(part.size), part.actions.offsets[1:])
    return np.concatenate([component == component.max() for component in scores], dtype=float)


def draw_forbidden(rng: np.random.Generator, part: Part, bounds: np.ndarray) -> np.ndarray:
    """A value of the part's space that the bounds forbid, if there is one. An amount lies near them, on one side."""
    if part.actions:
        return draw_part(rng, part, 1 - bounds)
    low, high = bounds
    least, most = part.space.low.ravel(), part.space.high.ravel()
    beyond = rng.uniform(0.05, 0.5) * np.where(low < high, high - low, np.abs(high) + 1)
    return np.where(high < most, np.minimum(high + beyond, most), np.maximum(low - beyond, least))


def allows(bounds: np.ndarray, value: np.ndarray) -> bool:
    return bool(((bounds[0] <= value) & (value <= bounds[1])).all())


class ByPart:
    """`source` is as the script has it. That is extras/ppo_bounded.py for a Tuple or Dict, or else ppo_full_mask.py."""

    def __init__(self, source: str, space: spaces.Space) -> None:
        self.source = source
        self.actions = None if has_parts(space) else Actions(space)
        self.parts = Parts(spaces.Tuple(map(spaces.Discrete, self.actions.nvec)) if self.actions else space)

    def method(self, state: State) -> Method:
        parts, actions = self.parts, self.actions
        if actions:
            _, ask = conditional_method(state.env, self.source)
            answers = Answers.of_one_env(actions, ask)
            return lambda prefix: answers(torch.tensor([prefix], dtype=torch.long))[0]
        if " and " not in self.source:
            return method_of(state.env, self.source)
        bounds = first_bounds(parts, self.source, state.env, state.obs, state.info)
        own = [bounds[:, part.columns] for part in parts.parts]
        given = [b[1] if part.actions else b.reshape(2, *part.space.shape) for part, b in zip(parts.parts, own)]
        return lambda prefix: given[len(prefix)]

    def walk(self, state: State, choose: Choose, last: Part | None = None) -> Walk:
        parts = self.parts
        flat, bounds = np.zeros(parts.size), parts.unasked()
        chosen: list[Any] = []
        try:
            method = self.method(state)
            for part in parts.parts:
                parts.ask(method, flat[: part.columns.start], bounds, chosen)
                if part.is_empty(bounds):
                    raise InputError(EMPTY_MASK)
                flat[part.columns] = choose(part, bounds[:, part.columns])
                if last and part.columns == last.columns:
                    break
        except Exception as error:
            cause = error if isinstance(error, InputError) else describe(error)
            raise Refusal(f"the env's masks or bounds failed for the prefix {chosen}: {cause}") from error
        return Walk(flat, bounds)

    def to_env(self, walk: Walk) -> Any:
        action = self.parts.to_env(*walk)
        return self.actions.to_env(np.array(action)) if self.actions else action

    def draw(self, state: State, record: Record) -> Any:
        """A player who chooses each part uniformly."""
        walk = self.walk(state, partial(draw_part, record.rng))
        if len(masks := walk.bounds[1, ~self.parts.is_amount]):
            record.shares.append(masks.mean())
        return self.to_env(walk)

    def with_value(self, state: State, usual: Walk, changed: Part, value: np.ndarray) -> Walk:
        """`usual` with another value of one part. A later part changes only if its new bounds rule it out."""

        def choose(part: Part, bounds: np.ndarray) -> np.ndarray:
            own = value if part.columns == changed.columns else usual.flat[part.columns]
            stays = part.columns.start <= changed.columns.start or allows(bounds, own)
            return own if stays else draw_part(np.random.default_rng(0), part, bounds)

        try:
            flat, bounds = self.walk(state, choose)
        except Refusal:  # the env need not answer after a forbidden choice
            flat, bounds = usual.flat.copy(), usual.bounds.copy()
            flat[changed.columns] = value
        if not allows(bounds[:, changed.columns], value):
            bounds[:, changed.columns] = value  # or it would be cast back inside
        return Walk(flat, bounds)


@dataclass(frozen=True)
class PartReading(Reading):
    def __str__(self) -> str:
        return self.source + (" inverted" if self.invert else " of the step before" if self.late else " as given")


def readings_of(part: Part) -> list[Reading]:
    name = f"the {'mask' if part.actions else 'bounds'} of part {part.name!r}"
    inverted = [PartReading(name, invert=True)] if part.actions else []
    return [PartReading(name), PartReading(name, late=True), *inverted]


def states_at(replays: Replays, player: ByPart, seed: int, depth: int, attempt: int) -> Iterator[tuple[State, Walk]]:
    """The same state again and again, with the same legal action, if the env repeats itself."""
    while state := replays.state_at(seed, depth):
        yield state, player.walk(state, partial(draw_part, np.random.default_rng([seed, 2, attempt])))


def try_part(replays: Replays, player: ByPart, part: Part, seed: int, depth: int, attempt: int) -> list[Try]:
    """From one state, sends actions that differ in one part, which is allowed in some and forbidden in others."""
    rng = np.random.default_rng([seed, 3])
    plain, late, *inverted = readings_of(part)
    tries: dict[bytes, tuple[np.ndarray, Try]] = {}
    next_bounds = []  # after the same prefix
    states = states_at(replays, player, seed, depth, attempt)
    for draw, (state, usual) in zip((draw_part, draw_forbidden) * experiment.TRIES, states):
        bounds, before = usual.bounds[:, part.columns], fingerprint(state)
        value = draw(rng, part, bounds)
        allowed = {plain: allows(bounds, value)} | {reading: not allows(bounds, value) for reading in inverted}
        outcome = Try(allowed)
        with suppress(Refusal):
            after, reward, ended = advance(state, player.to_env(player.with_value(state, usual, part, value)))
            view = b"" if ended else fingerprint(after)
            outcome = Try(allowed, False, view == before, ended, reward, view)
            if view not in (b"", before):
                next_bounds.append(player.walk(after, usual.choice, last=part).bounds[:, part.columns])
        tries[before + value.tobytes()] = value, outcome
    if all(np.array_equal(each, next_bounds[0]) for each in next_bounds):  # late ones are the same whatever the action
        for value, outcome in tries.values():
            outcome.allowed[late] = allows(next_bounds[0], value) if next_bounds else outcome.allowed[plain]
    return [outcome for _, outcome in tries.values()]


def try_edges(replays: Replays, player: ByPart, part: Part, seed: int, depth: int) -> str:
    """The cause, if the env refuses an amount that is only just within its bounds, as random play would seldom find."""
    for unit, (state, usual) in zip((0.5, EDGE, 1 - EDGE), states_at(replays, player, seed, depth, attempt=0)):
        low, high = usual.bounds[:, part.columns]
        try:
            advance(state, player.to_env(player.with_value(state, usual, part, low + unit * (high - low))))
        except Rejected as error:
            if unit == 0.5:  # so the fault is not at an edge, and may be another part's
                break
            return f"{error}. Part {part.name!r} was within its bounds, from {low} to {high}, so they are too loose"
    return ""


def findings(player: ByPart, numbers: list[int], replays: Replays) -> Iterator[tuple[int, list[Try], str]]:
    """For one state after another, the number of a part, its tries, and any fault at its edges."""
    for seed in range(1, experiment.EPISODES + 1):
        states = list(replays.first_states(seed))
        states = states[:-1] or states  # only a next state can show that bounds come late
        for number in numbers if states else ():
            part = player.parts.parts[number]
            depth = int(np.random.default_rng([seed, number]).integers(len(states)))
            fault = "" if part.actions else try_edges(replays, player, part, seed, depth)
            for attempt in range(3):  # in an action that waits, no part makes a difference, so another is drawn
                tries = try_part(replays, player, part, seed, depth, attempt)
                if not all(each.still for each in tries):
                    break
            yield number, tries, fault


def gather_by_part(plan: Plan, player: ByPart) -> list[Evidence]:
    """For each tested part that the env ever restricts. Raises Rejected if bounds are too loose."""
    parts = player.parts.parts
    numbers = sorted(set(np.linspace(0, len(parts) - 1, MOST_PARTS).round().astype(int).tolist()))
    found = run_experiment(plan, player.draw, partial(findings, player, numbers), experiment.STATES * len(numbers))
    if faults := [fault for _, _, fault in found if fault]:
        raise Rejected(faults[0])
    evidence = []
    for number in numbers:
        readings = readings_of(parts[number])
        states = [tries for own, tries, _ in found if own == number]
        restricted = [tries for tries in states if not all(each.allowed[readings[0]] for each in tries)]
        if restricted or len(states) < experiment.ENOUGH:
            evidence.append(weigh(readings, restricted, readings[0].source))
    return evidence
