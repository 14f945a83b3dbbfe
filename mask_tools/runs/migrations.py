"""Brings checkpoints of formats 1 to 3 up to date. Nothing else knows of an earlier format."""

import math
from typing import Any

import torch
from torch import Tensor, nn

FORMAT_VERSION = 4

State = dict[str, Any]


def migrate_settings(checkpoint: dict[str, Any]) -> None:
    """All but the state of the parts, which `migrate_part` fits to the objects that take it."""
    version = checkpoint["format_version"]
    if version == FORMAT_VERSION:
        return
    flags = checkpoint["args"]
    if version == 1:
        flags = {"norm_obs": True, "norm_reward": False} | flags
    if "ent_coef" in flags and flags["ent_coef"] == 0 and flags.get("mask_ent_coef"):
        flags["ent_coef"] = None  # which now selects --mask-ent-coef
    checkpoint["args"] = flags
    # Of those that formats 1 and 2 do not list, only `relu` would let another script's weights fit and mean nothing.
    listed = checkpoint.get("network_flags", ["relu"])
    checkpoint["network_flags"] = [name for name in listed if name not in ("enlarge_obs", "clip_outliers")]
    checkpoint.setdefault("illegal_actions_reported", 0)
    checkpoint["spaces"] = [space(plain) for plain in checkpoint.get("spaces", [None, None])]
    checkpoint |= {"num_players": 1, "greedy": True, "needs_seat": False, "probes": []}
    if "eval_return_mean" in checkpoint:  # of a best.pt
        checkpoint["rank"] = [not checkpoint.get("eval_episodes_cut"), checkpoint["eval_return_mean"]]


def space(plain: Any) -> Any:
    """Format 3 left out a Discrete's dtype, whether a Sequence is stacked, and a Graph's edges."""
    match plain:
        case ("Discrete", n, start):
            return ("Discrete", n, start, "int64")
        case ("Dict", names, parts):
            return ("Dict", names, list(map(space, parts))) if all(map(space, parts)) else None
        case ("Tuple", parts):
            return ("Tuple", list(map(space, parts))) if all(map(space, parts)) else None
        case ("Sequence", item):  # stacking changes how a Dict or Tuple is read, so only the env can tell
            return None if item[0] in ("Dict", "Tuple") else ("Sequence", space(item), False)
        case ("Graph", nodes):
            return ("Graph", space(nodes), None)
    return plain


def migrate_part(part: Any, state: State, checkpoint: dict[str, Any]) -> State:
    if checkpoint["format_version"] == FORMAT_VERSION:
        return state
    if isinstance(part, nn.Module):
        return network(part, state, checkpoint["args"])
    if isinstance(part, torch.optim.Optimizer):
        if checkpoint["script"] == "ppo_per_action":
            return without_edges(part, state, checkpoint["state"]["agent"])
        return state if "state" in state else {"state": moments(part, state)}
    if "squares" in state:
        return reward_scale(state)
    if "pieces" in state or "columns" in state:
        return replay(state, checkpoint["script"])
    return state


def network(agent: nn.Module, state: State, flags: dict[str, Any]) -> State:
    """Layers have other numbers now, but come in the same order. A part that the old agent lacked stays as it is."""
    own = agent.state_dict()
    new: State = {}
    for child in dict.fromkeys(key.partition(".")[0] for key in [*own, *state]):
        old = {key: value for key, value in state.items() if key.partition(".")[0] == child}
        names = [key for key in own if key.partition(".")[0] == child]
        if f"{child}.std" in old:
            new |= statistics(old, f"{child}.", flags)
            continue
        # These start as the identity or as zeros, so that they change nothing.
        if not old and child in ("normalise_edges", "seat", "actor_seat", "critic_seat"):
            new |= {name: own[name] for name in names}
            continue
        new |= {name: torch.zeros_like(own[name]) for name in names if name.endswith(".edge.weight")}  # of a Graph
        names = [name for name in names if name not in new]
        if not any(key.endswith(".scale") for key in old):  # before format 3, the CNN's features were not scaled
            new |= {name: torch.tensor(1.0) for name in names if name.endswith(".scale")}
            names = [name for name in names if not name.endswith(".scale")]
        new |= dict(zip(names, old.values())) if len(names) == len(old) else old
    return new


def statistics(state: State, prefix: str, flags: dict[str, Any]) -> State:
    """Of an ObsNorm."""
    clipped = flags.get("clip_outliers") and flags["norm_obs"]
    lacking = {f"{prefix}{name}": state[f"{prefix}mean"] for name in ("exact_mean", "low", "high")}
    lacking[f"{prefix}_extra_state"] = torch.zeros(0, dtype=torch.int64)
    count = state[f"{prefix}count"].max() + 1  # one more, since the first batch is now provisional
    return lacking | state | {f"{prefix}count": count, f"{prefix}limit": torch.tensor(10.0 if clipped else math.inf)}


def moments(optimizer: torch.optim.Optimizer, state: State) -> dict[int, dict[str, Tensor]]:
    """Format 1 held one step count, and the moments of all weights as one tensor (2, number of weights)."""
    new = {}
    start = 0
    for i, weight in enumerate(optimizer.param_groups[0]["params"]):
        if start < state["moments"].shape[1]:
            exp_avg, exp_avg_sq = state["moments"][:, start : start + weight.numel()].reshape(2, *weight.shape).clone()
            new[i] = {"step": state["step"].clone(), "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
        start += weight.numel()
    return new


def without_edges(optimizer: torch.optim.Optimizer, state: State, agent: State) -> State:
    """A Graph's attention layers have each gained a last weight, for edge features. It starts with no moments."""
    names = [name for name in agent if name.endswith((".weight", ".bias"))]
    if len(names) == len(optimizer.param_groups[0]["params"]):
        return state
    gained = [name.endswith("query_key_value.bias") for name in names]
    return {"state": {i + sum(gained[:i]): stored for i, stored in state["state"].items()}}


def reward_scale(state: State) -> State:
    """The window starts full of rewards of the stored scale."""
    peaks = [peak for peak in state.get("peaks") or [state["largest"]] if peak > 0]
    if not peaks:
        return {"scale": 1.0, "peaks": [0.0, 0.0], "blocks": torch.zeros(0, 3)}
    scale = max(math.sqrt(state["squares"] / state["rows"]), peaks[0] / 10)
    count = min(state["rows"] / 20, 1000)
    blocks = torch.tensor([[count, count * scale**2, peaks[0]]] * 20, dtype=torch.float64)
    return {"scale": scale, "peaks": [peaks[0], *peaks][-2:], "blocks": blocks}


def replay(state: State, script: str) -> State:
    if "columns" in state:  # format 1 held the ring as it lay
        oldest = state["added"] % len(state["columns"][0]) if state["added"] else 0
        spans = (slice(oldest, None), slice(oldest)) if state["added"] else ()
        state = {"pieces": [[column[span] for column in state["columns"]] for span in spans]}
    if script == "dqn_mask":  # which now stores the seat too, where 0 is none
        for piece in state["pieces"]:
            piece.append(torch.zeros(len(piece[0]), dtype=torch.int64))
    return state
