"""Finds a flat mask: tries each likely place, and keeps the reading that play and an experiment bear out."""

from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from mask_tools.checks.experiment import UNTESTED, Evidence, gather_evidence
from mask_tools.checks.mask_names import Rank, polarities, rank
from mask_tools.checks.places import Misfit, State, sources
from mask_tools.checks.plan import Plan, Refusal
from mask_tools.checks.random_play import Record, Rejected, play
from mask_tools.checks.readings import TABLES, Reading, fitting_readings
from mask_tools.reading.masks import declared_source

LATE = "the mask is a step late: it fits the state before. Compute it at the end of step(), after the state has changed"
NO_MASK = """no action mask was found.{causes}
  After reset() the keys are: {keys}. reset() must give a mask too, not only step().
  Name the place with --mask-source method:NAME, obs:KEY, info:KEY or attr:NAME.
  If no one place holds it, give the env or a wrapper of your own a method action_masks().
  If a wrapper changes an observation that holds the mask, put mask_tools:MaskInInfo before it.
  If every action is always legal, say --mask-source none."""


@dataclass
class Finding:
    """A reading that lasted through random play."""

    reading: Reading
    record: Record
    notes: list[str] = field(default_factory=list)
    evidence: Evidence = UNTESTED
    rivals: list[Reading] = field(default_factory=list)  # which may be the right one instead

    @property
    def masks_something(self) -> bool:
        return min(self.record.shares) < 1


def play_reading(plan: Plan, reading: Reading) -> Finding:
    try:
        finding = Finding(reading, play(plan, reading.draw))
    except Rejected as error:
        raise Rejected(f"{error}. The mask was {reading}") from error
    if reading.form == "additive" and not finding.masks_something:
        raise Misfit(f"{reading.source} is all zeros in every state")
    return finding


def differ(plan: Plan, played: Reading, other: Reading) -> bool:
    """Whether `other` ever forbids something, and not the same as `played`, in play under that."""

    def differs(state: State) -> bool:
        if not other.fits(state):
            return True
        masks = other.masks(state)[state.live]
        # A 2 x 2 table is laid out like a mask for two components, and means something else.
        same_layout = (played.form in TABLES) == (other.form in TABLES)
        return not (masks.all() or (same_layout and np.array_equal(masks, played.masks(state)[state.live])))

    return any(play(plan, played.draw, differs).seen)


def first_that_lasts(plan: Plan, readings: list[Reading]) -> Finding:
    failures: list[Refusal] = []
    for reading in readings:
        try:
            finding = play_reading(plan, reading)
        except (Misfit, Rejected) as failure:
            failures.append(failure)
        else:
            finding.notes += [f"another reading failed: {one}" for one in failures if isinstance(one, Rejected)]
            return finding
    raise min(failures, key=lambda one: isinstance(one, Misfit))  # a reading that stopped fitting says least


def with_evidence(plan: Plan, state: State, finding: Finding) -> Finding:
    """Adds the evidence and the rivals. A reading that the evidence prefers takes the finding's place."""
    plain = finding.reading
    others = [reading for reading in fitting_readings(plain.source, state) if reading != plain]
    evidence = gather_evidence(plan, plain, others)
    best = evidence.best or plain
    if best != plain and not best.late:
        try:
            finding = play_reading(plan, best)
        except (Misfit, Rejected) as failure:
            advice = f"If that reading is meant, add --env-wrapper '{best.converter(state)}'"
            raise Refusal(f"{evidence.text}. But then {failure}. {advice}") from None
    # A shape that fits two readings stays in doubt. So does a name like `invalid_action_mask`, without evidence.
    ways = [best.invert] if evidence.best else polarities(plain.source)
    for other in others:
        with suppress(Misfit, Rejected):
            if other.invert in ways and other != best and differ(plan, other, finding.reading):
                finding.rivals.append(other)
    if best != plain:
        finding.rivals.append(best if best.late else plain)
    finding.evidence = evidence
    return finding


def examine_source(plan: Plan, state: State, source: str) -> Finding:
    """Settles how the place is to be read."""
    invert, *or_opposite = polarities(source)
    fitting = fitting_readings(source, state)
    named = [reading for reading in fitting if reading.invert == invert] or [Reading(source)]  # which gives the cause
    opposite = [reading for reading in fitting if reading.invert != invert]
    try:
        return with_evidence(plan, state, first_that_lasts(plan, named))
    except Rejected as error:
        failure = error
    with suppress(Refusal):
        finding = with_evidence(plan, state, first_that_lasts(plan, opposite or named))
        if or_opposite or finding.evidence.best == finding.reading:
            finding.notes.append(f"the mask is inverted, which the command mends. Read the other way, {failure}")
            return finding
    evidence = gather_evidence(plan, named[0], named[1:] + opposite)
    if evidence.best and evidence.best.late:
        raise Rejected(f"{LATE}.\n  As it is, {failure}.\n  In an experiment {evidence.text}")
    raise Rejected(f'{failure}. If 1 means illegal, use MaskInInfo with {{"invert": true}}')


def require_agreement(plan: Plan, state: State, found: Reading, source: str) -> None:
    readings = fitting_readings(source, state)
    if readings and all(differ(plan, found, reading) for reading in readings):
        raise Refusal(f"{found.source} and {source} may each be the mask, and they disagree: choose with --mask-source")


def find_mask(plan: Plan, state: State, wanted: str) -> Finding:
    if wanted == "auto" and (declared := declared_source(state.env)) and state.get(declared) is not None:
        wanted = declared
    if wanted != "auto":
        return play_reading(plan, Reading("none")) if wanted == "none" else examine_source(plan, state, wanted)

    failures: list[Refusal] = []
    found = None
    for source in sorted(filter(rank, sources(state)), key=rank):
        if found and found.masks_something:
            if rank(source) == rank(found.reading.source):
                require_agreement(plan, state, found.reading, source)
        elif not found or rank(source) != Rank.VAGUE:  # what allows all counts unless a clear name masks something
            try:
                finding = examine_source(plan, state, source)
            except (Misfit, Rejected) as failure:
                if rank(source) == Rank.USUAL and not isinstance(state.get(source), int | None):
                    raise  # this is surely meant as the mask, so another place would only hide its fault
                failures.append(failure)
                if found and rank(source) == rank(found.reading.source):
                    found = None  # a list of all actions must not stand in for a broken mask
            else:
                if finding.masks_something or not (found or failures):
                    found = finding
    if not found:
        if rejected := [failure for failure in failures if isinstance(failure, Rejected)]:
            raise rejected[0]
        keys = [source for source in sources(state) if source.startswith(("obs:", "info:"))]
        shaped = [key for key in keys if not rank(key) and Reading(key).fits(state)]
        hints = [f"{key} has the form of a mask. If it is one, say --mask-source {key}" for key in shaped]
        causes = "".join(f"\n  {cause}" for cause in [*failures, *hints])
        raise Refusal(NO_MASK.format(causes=causes, keys=", ".join(keys) or "none"))
    found.notes += [f"passed over: {failure}" for failure in failures]
    if rank(found.reading.source) in (Rank.PRIVATE, Rank.VAGUE):
        found.notes.append("it was taken for its name and size. If it is not the mask, say --mask-source")
    return found
