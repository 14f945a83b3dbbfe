"""Turns a reading of the mask into adapters and flags, and says where it rests on a convention."""

import math
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress

import numpy as np
from gymnasium import spaces

from mask_tools.adapters.conventions import as_numbers, component_sizes, convert
from mask_tools.adapters.gathering import parts_of
from mask_tools.adapters.mask_in_info import is_stacked
from mask_tools.adapters.new_actions import OWN_SOURCES
from mask_tools.checks.mask_names import LEGAL, MASK, rank
from mask_tools.checks.masks import Finding
from mask_tools.checks.places import Misfit, State, is_private, name_words, sources
from mask_tools.checks.plan import Plan, Refusal, adapter
from mask_tools.checks.readings import TABLES, Reading, fitting_readings

MANY_ACTIONS = 10_000


def with_mask(plan: Plan, reading: Reading, state: State) -> Plan:
    space, source = state.action_space, reading.source
    adapters = []
    if reading.form in TABLES:
        adapters = [adapter("JointActions", transpose=True) if reading.transpose else adapter("JointActions")]
    elif isinstance(space, spaces.Tuple | spaces.Dict):
        adapters = [adapter("FlatActions")]
    if adapters and not state.single:
        raise Refusal(
            f"the mask is {reading}, for {space}. FlatActions and JointActions adapt only one Gymnasium env: "
            "give this env a Discrete or MultiDiscrete action space with a flat mask"
        )
    if source == "none":
        return plan.wrapped(*adapters).flagged("--mask-source", "none")

    # What a script would find there: it names no agent, and takes no generator, dict by agent or stack of frames.
    raw = state._replace(agent=None).get(source)
    is_collection = isinstance(raw, list | tuple | set) or hasattr(raw, "shape")
    is_stack = source.startswith("obs:") and is_stacked(state.env)
    if (is_collection or (state.single and isinstance(raw, Mapping))) and not (reading.invert or is_stack):
        if not adapters and reading.form == "mask":
            return plan.flagged("--mask-source", source)
        if not adapters and reading.form == "indices" and not isinstance(space, spaces.MultiBinary):
            return plan.flagged("--mask-source", source, "--mask-indices")
        present = [place for place in OWN_SOURCES if state.get(place) is not None]
        if reading.form in ("mask", "table") and source in (*present[:1], state.get("attr:mask_source")):
            return plan.wrapped(*adapters).flagged("--mask-source", "info:action_mask")
    if state.batched and reading.form == "indices":
        raise Refusal(f"the mask is {reading}. A vector env must give (num_envs, entries), with 1 for legal")
    return plan.wrapped(reading.converter(state), *adapters).flagged("--mask-source", "info:action_mask")


def mask_notes(finding: Finding, state: State) -> Iterator[str]:
    """What was assumed where the mask's shape alone cannot tell, and what play showed."""
    reading, record, space = finding.reading, finding.record, state.action_space
    if reading.source == "none":
        yield "every action counts as legal, as you asked"
        return
    if not finding.masks_something:
        yield "the mask allowed every action in every state that was reached"
    if reading.source.startswith("obs:") and is_stacked(state.env):
        yield "FrameStackObservation stacks the mask too. MaskInInfo takes the newest, and hides them all"
    if isinstance(space, spaces.Dict):
        yield f"the action's parts are in the order {list(space.keys())}"
    elif reading.form == "table" or (reading.form in ("mask", "additive") and not isinstance(space, spaces.Tuple)):
        values = as_numbers(reading.raws(state)[0]).squeeze()
        if reading.form == "table" and values.ndim == 1:
            yield "the table is flat, and is read with the last component changing fastest"
        elif isinstance(space, spaces.MultiBinary) and values.size == spaces.flatdim(space):
            yield 'one entry for each switch is read as "may be on". Any switch may be off'
        elif reading.form != "table" and values.ndim > 1:
            yield f"the mask has the shape {values.shape}, and is read row by row"
    outputs = math.prod(component_sizes(space)) if reading.form in TABLES else sum(component_sizes(space))
    most = round(max(record.shares) * outputs)
    if outputs >= MANY_ACTIONS and most <= outputs / 20:
        yield (
            f"training will be slow: the network scores all {outputs:,} actions at every step, though at most {most} "
            "were legal. List the candidates instead: give the observation an item of features for each, let action i "
            "pick item i, and mask the padding. See docs/ppo_per_action.md"
        )
    if record.dead_ends:
        yield (
            f"in {record.dead_ends} of {len(record.returns)} episodes nothing was legal in a state that was not the "
            "end. The command ends the episode there. If the player should wait instead, give the env such an action"
        )


def mask_per_part(state: State) -> str | None:
    """The word for --env-wrapper, if no place holds a mask for the whole action and some hold one for a part."""

    def fits(source: str, part: spaces.Space) -> bool:
        with suppress(Misfit, ValueError, TypeError):
            return isinstance(convert(Reading(source).raws(state)[0], part), np.ndarray)
        return False

    parts = parts_of(state.action_space) if state.single else {}
    public = [source for source in sources(state) if not is_private(source)]
    likely = list(filter(rank, public))
    if len(parts) < 2 or any(fitting_readings(source, state) for source in likely):
        return None
    found = {}
    for key, part in parts.items():
        words = set(name_words(str(key)))
        named = [source for source in public if words and words < set(name_words(source)) <= words | MASK | LEGAL]
        found[key] = named[:1] or [source for source in likely if fits(source, part)]
    claimed = [source for candidates in found.values() for source in candidates]
    chosen = {key: candidates[0] if candidates else None for key, candidates in found.items()}
    word = adapter("MaskPerPart", sources=list(chosen.values()) if 0 in parts else chosen)
    if len(set(claimed)) < len(claimed) or max(map(len, found.values())) > 1:
        raise Refusal(
            f"{' and '.join(sorted(set(claimed)))} may each mask a part of the action, and nothing says which. "
            f"Correct this, with null for a part that is always free, and add it: --env-wrapper {shlex.quote(word)}"
        )
    return word if claimed else None
