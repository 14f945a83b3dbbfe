"""Finds the bounds of a Box action: in a named place, in two, or in a Box that moves."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mask_tools.checks.places import Misfit, State, is_private, name_words, sources
from mask_tools.checks.plan import Plan, Refusal, Report, adapter
from mask_tools.checks.random_play import Record, Rejected, play
from mask_tools.errors import InputError
from mask_tools.reading.bounds import parse_bounds

PAIR = {"bounds", "limits", "range", "interval", "space"}
LOW = {"low", "lower", "min", "minimum", "lb", "lo"}
HIGH = {"high", "upper", "max", "maximum", "ub", "hi"}
ACTION = {"action", "actions", "act", "control"}
FILLERS = PAIR | LOW | HIGH | ACTION | {"bound", "limit", "legal", "valid", "allowed", "feasible", "dynamic", "safe"}
OTHER_THINGS = {"obs", "observation", "state", "reward", "episode", "steps", "step", "time", "position", "speed"}


class Place(NamedTuple):
    """Where both bounds are, or each side. A side with no place is the Box's."""

    pair: str = ""
    low: str = ""
    high: str = ""

    def __str__(self) -> str:
        return " and ".join(filter(None, self)) or "the Box"

    def read(self, state: State) -> np.ndarray:
        """(2, action_size): low and high."""
        pair, *sides = (state.read(source) if source else None for source in self)
        try:
            return parse_bounds(sides if pair is None else pair, state.action_space)
        except InputError as error:
            raise Misfit(f"{self}: {error}") from None

    def draw(self, state: State, record: Record) -> np.ndarray:
        low, high = self.read(state)
        unit = record.rng.uniform(0.001, 0.999, low.shape)  # so that the cast does not step over a bound
        return (low + unit * (high - low)).astype(state.action_space.dtype).reshape(state.action_space.shape)

    def words(self) -> list[set[str]]:
        return [set(name_words(source)) for source in self if source]

    def is_about_actions(self) -> bool:
        return all(ACTION & words for words in self.words())


BOX = Place()


def parse_place(source: str) -> Place:
    if source.startswith("attr:") and "," in source:
        low, _, high = source.partition(",")
        return Place(low=low, high=f"attr:{high}")
    return BOX if source in ("none", "space") else Place(source)


def likely_places(names: list[str]) -> list[Place]:
    """Pairs first, then sides, each with the other side of the same name if there is one."""
    pairs: list[Place] = []
    sides: dict[tuple[str, frozenset[str]], dict[str, str]] = {}
    for source in names:
        words = name_words(source)
        rest = frozenset(words) - LOW - HIGH
        is_noun = not source.startswith("method:") or bool(FILLERS & set(words[:1]))  # unlike `set_bounds`
        is_inside_a_pair = any(source.startswith(f"{place.pair}.") for place in pairs)
        if not is_noun or is_inside_a_pair or OTHER_THINGS & rest or (is_private(source) and not ACTION & rest):
            continue
        if (LOW | HIGH) & set(words):
            sides.setdefault((source.partition(":")[0], rest), {})["low" if LOW & set(words) else "high"] = source
        elif PAIR & rest and source not in ("attr:action_space", "attr:_action_space"):
            pairs.append(Place(source))
    return pairs + [Place(**found) for found in sides.values()]


def watch_places(plan: Plan, played: Place, places: list[Place]) -> dict[Place, np.ndarray]:
    """(steps, 2, action_size) for each place that held bounds all through play within those of one."""

    def read_all(state: State) -> dict[Place, np.ndarray]:
        held = {BOX: np.reshape([state.action_space.low, state.action_space.high], (2, -1))}  # which may be infinite
        for place in places:
            with suppress(Misfit):
                held[place] = place.read(state)
        return held

    seen = play(plan, played.draw, read_all).seen
    return {place: np.array([held[place] for held in seen]) for place in seen[0] if all(place in one for one in seen)}


def moves(history: np.ndarray) -> bool:
    return bool((history != history[0]).any())


def choose_place(plan: Plan, state: State, notes: list[str]) -> Place:
    candidates = likely_places(sources(state))
    failures: list[Refusal] = []
    for played in [*candidates, BOX]:  # any that the env bears will do to watch them all
        try:
            seen = watch_places(plan, played, candidates)
            break
        except (Misfit, Rejected) as failure:
            failures.append(failure)
    else:
        advice = "Name the bounds with --bounds-source method:NAME, obs:KEY, info:KEY or attr:LOW,HIGH"
        raise Refusal("\n  ".join(["no action bounds were found.", *map(str, failures), advice]))

    def same(place: Place, other: Place) -> bool:
        return np.allclose(seen[place], seen[other], rtol=1e-6, atol=0)

    readable = [place for place in candidates if place in seen and not same(place, BOX)]
    # A constant `bounds` is as likely the arena's.
    kept = [place for place in readable if place.is_about_actions() or moves(seen[place])]
    if moves(seen[BOX]):
        kept = [BOX, *(place for place in kept if moves(seen[place]))]
    if not kept:
        if broken := [place for place in candidates if place not in seen and place.is_about_actions()]:
            return broken[0]  # play within it fails, with the cause
        notes += [f"{place} never changed, and was not taken for the bounds. See --bounds-source" for place in readable]
        notes.append("no bounds were found and the Box never moved, so the Box is taken for the bounds of every state")
        return BOX
    first, *others = kept
    for place in others:
        if not same(place, first):
            raise Refusal(f"the bounds in {first} and in {place} disagree: choose with --bounds-source")
    if not first.is_about_actions():
        if not all(words <= FILLERS for words in first.words()):
            raise Refusal(
                f"{first} may bound the action, or something else. If it does, say so with --bounds-source or with "
                "mask_tools:BoundsInInfo. If the Box holds in every state, say --bounds-source none"
            )
        notes.append("the bounds were taken for their name. If they bound something else, say --bounds-source")
    return first


def examine_bounds(plan: Plan, state: State, wanted: str, report: Report) -> tuple[Plan, Place]:
    place = choose_place(plan, state, report.notes) if wanted == "auto" else parse_place(wanted)
    moving = moves(watch_places(plan, place, [place])[place])
    if wanted == "none" and moving:
        raise Refusal("the Box moves, so --bounds-source none would act outside it: use --bounds-source space")
    report.facts.append(f"bounds: those of {place}, which {'move' if moving else 'never moved'}")
    if place == BOX:
        source = "space" if moving or wanted == "space" else "none"
    elif place.low.startswith("attr:") and place.high:
        source = f"{place.low},{place.high.removeprefix('attr:')}"
    elif not (source := place.pair):
        plan = plan.wrapped(adapter("BoundsInInfo", **{side: name for side, name in place._asdict().items() if name}))
        source = "info:action_bounds"
    return replace(plan, script="ddpg_bounded.py").flagged("--bounds-source", source), place
