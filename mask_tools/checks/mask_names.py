"""What the name of a place says about whether it holds an action mask."""

from enum import IntEnum

from mask_tools.checks.places import is_private, name_words

USUAL = {"action_mask", "action_masks", "valid_action_mask", "valid_actions"}  # the scripts find these unaided
MASK = {"mask", "masks"}
LEGAL = {"legal", "valid", "allowed", "available", "avail", "feasible", "possible", "permitted", "admissible"}
ILLEGAL = {"illegal", "invalid", "forbidden", "disallowed", "unavailable", "infeasible", "banned", "masked"}
ACTION = {"action", "actions", "act", "acts", "move", "moves"}
FORM = {"logit", "logits", "additive", "joint", "flat", "binary", "bool", "table", "indices", "ids", "list", "array"}
OTHER_THINGS = {"pad", "padding", "attention", "attn", "obs", "observation", "observations", "state", "states"}
OTHER_THINGS |= {"agent", "agents", "player", "players", "visible", "visibility", "done", "alive", "loss", "reward"}
OTHER_THINGS |= {"count", "num", "n", "penalty", "modes", "space", "sample", "random"}


class Rank(IntEnum):
    NO_MASK = 0
    USUAL = 1
    CLEAR = 2
    PRIVATE = 3
    VAGUE = 4  # as `node_mask` is, which may be about something other than actions


def rank(source: str) -> Rank:
    if source.replace(":", ".").rpartition(".")[2] in USUAL:
        return Rank.USUAL
    words = name_words(source)
    if not (MASK | LEGAL | ILLEGAL) & set(words) or OTHER_THINGS & set(words):
        return Rank.NO_MASK
    about_actions = set(words) <= MASK | LEGAL | ILLEGAL | ACTION | FORM
    # A method is called, so its name must be a noun. `mask_action` and `update_mask` are orders.
    is_noun = words[0] in LEGAL | ILLEGAL or (about_actions and (words[0] not in MASK or len(words) == 1))
    if source.startswith("method:") and not is_noun:
        return Rank.NO_MASK
    if is_private(source):
        return Rank.PRIVATE if about_actions else Rank.NO_MASK
    return Rank.CLEAR if about_actions else Rank.VAGUE


def polarities(source: str) -> list[bool]:
    """The values of `invert` that the name allows."""
    words = set(name_words(source))
    if not ILLEGAL & words:
        return [False]
    # In "invalid action masking", 1 is for a valid action. So `invalid_action_mask` is written both ways.
    return [False, True] if MASK & words else [True]
