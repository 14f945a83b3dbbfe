"""Examines an action that is chosen part by part: under a conditional mask, with Box parts, or under constraints."""

from contextlib import suppress
from dataclasses import replace

from gymnasium import spaces

from mask_tools.checks.by_part import ByPart, gather_by_part
from mask_tools.checks.experiment import Evidence, report_evidence
from mask_tools.checks.mask_names import LEGAL, MASK
from mask_tools.checks.places import State, is_private, name_words, sources
from mask_tools.checks.plan import Plan, Refusal, Report, adapter
from mask_tools.checks.random_play import Rejected, play
from mask_tools.reading.bounds import has_bounds, is_continuous
from mask_tools.reading.part_sources import CONDITIONAL, find_sources, method_of, required_parameters
from mask_tools.reading.parts import Parts, has_parts
from mask_tools.reading.places import attribute

MICRORTS = "method:get_unit_location_mask"  # beside `get_unit_action_mask`
PREFIX_WORDS = {"prefix", "chosen", "partial", "previous", "prev", "far", "earlier", "selected"}


def only_argument(state: State, source: str) -> str:
    """The name of a method's one required parameter, or ""."""
    names = required_parameters(method_of(state.env, source))
    is_for_the_mover = state.agent is not None and names in (["agent"], ["agent_id"])
    return names[0] if len(names) == 1 and not is_for_the_mover else ""


def find_conditional(state: State, wanted: str) -> str | None:
    if wanted != "auto":
        return wanted if only_argument(state, wanted) else None
    if isinstance(state.action_space, spaces.Discrete):  # one choice has nothing to depend on
        return None
    methods = [source for source in sources(state) if source.startswith("method:") and not is_private(source)]
    found = [source for source in (CONDITIONAL, MICRORTS) if source in methods]
    for source in methods:
        words = set(name_words(source))
        is_getter = words & (MASK | LEGAL) and not words & {"set", "update", "apply"}
        if is_getter and PREFIX_WORDS & set(name_words(only_argument(state, source))):
            found.append(source)
    return found[0] if found else None


def with_flat_actions(plan: Plan, state: State, method: str) -> Plan:
    if not state.single:
        raise Refusal(
            f"{method} is a conditional mask, which only ppo_full_mask.py reads, on one Gymnasium env. If a flat mask "
            "is enough, name it with --mask-source"
        )
    return plan.wrapped(adapter("FlatActions")) if has_parts(state.action_space) else plan


def examine_by_part(plan: Plan, player: ByPart, report: Report) -> list[str]:
    """Reports the experiment, and gives the questions that it raises. `plan` has all its adapters."""
    try:
        play(plan, player.draw, scale=0.25)
    except Rejected as error:
        hints = []
        with suppress(Rejected):
            hints = [f"\n  In an experiment {one.text}" for one in gather_by_part(plan, player) if is_fault(one)]
        causes = "They are too loose or a step late, or a mask is inverted (1 must mean legal)"
        raise Rejected(f"{error}. The env's masks and bounds allowed it. {causes}{''.join(hints)}") from error
    found = gather_by_part(plan, player)
    report_evidence(found, report)
    question = "the experiment suggests that the env follows {}. Is it right as it is?"
    return [question.format(evidence.best) for evidence in found if is_fault(evidence)]


def is_fault(evidence: Evidence) -> bool:
    return evidence.best is not None and (evidence.best.late or evidence.best.invert)


def is_mixed(state: State) -> bool:
    """Whether the action has a Box beside other parts, or linear constraints."""
    space = state.action_space
    if has_parts(space):
        return any(map(is_continuous, space.values() if isinstance(space, spaces.Dict) else space))
    return is_continuous(space) and attribute(state.env, "action_constraints") is not None


def with_parts(plan: Plan, state: State, mask: str, bounds: str, report: Report) -> tuple[Plan, str]:
    """The command for a mixed action, and its source. `mask` and `bounds` are the values of the two flags."""
    plan = replace(plan, script="extras/ppo_bounded.py")
    if mask == "auto" and (method := find_conditional(state, mask)) not in (None, CONDITIONAL):
        mask = str(method)
    named = {name: value for name, value in (("mask_source", mask), ("bounds_source", bounds)) if value != "auto"}
    if attribute(state.env, "action_constraints") is not None:
        return plan.wrapped(adapter("LinearConstraints", **named)), CONDITIONAL
    if bounds == "auto" and not (find_conditional(state, mask) or has_bounds(state.env, state.obs, state.info)):
        bounds = named["bounds_source"] = "none"
        report.notes.append("no bounds were found, so each Box is taken for the bounds of every state")
    source = find_sources(Parts(state.action_space), state.env, state.obs, state.info, mask, bounds)
    flags = [word for name, value in named.items() for word in (f"--{name.replace('_', '-')}", value)]
    return plan.flagged(*flags), source
