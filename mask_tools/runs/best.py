"""Decides whether a folder's best.pt still sets the bar, and sets it aside if not."""

import json
from pathlib import Path
from typing import Any

from mask_tools.runs.args import RunArgs
from mask_tools.runs.checkpoints import read_checkpoint
from mask_tools.runs.flags import as_flag

# With other values of these, or other --env-kwargs, an evaluation measures something else.
MEASURE_FLAGS = (
    "eval_sample",
    "eval_max_steps",
    "eval_opponent",
    "eval_simulations",
    "play_q_scale",
    "end_on_empty_mask",
    "mask_source",
    "bounds_source",
)


def changed_measures(stored: dict[str, Any], args: RunArgs) -> list[str]:
    stored = vars(type(args)()) | stored  # a flag that it lacks had its default
    changed = [name for name in MEASURE_FLAGS if hasattr(args, name) and stored[name] != getattr(args, name)]
    if json.loads(stored["env_kwargs"]) != json.loads(args.env_kwargs):
        changed.append("env_kwargs")
    return [as_flag(name) for name in changed]


def set_aside(path: Path, stem: str) -> Path:
    target = path.with_stem(stem)
    number = 1
    while target.exists():
        number += 1
        target = path.with_stem(f"{stem}-{number}")
    return path.replace(target)


def rank_to_beat(folder: Path, args: RunArgs, step: int) -> list[float]:
    """As `Evaluation.rank`. An empty list is below any."""
    path = folder / "best.pt"
    if not path.exists():
        return []
    if step == 0:  # from an attempt that left no checkpoint
        set_aside(path, "best-before-restart")
        return []
    best = read_checkpoint(folder, best=True)
    changed = changed_measures(best["args"], args)
    if not changed:
        return best["rank"]
    print(f"best.pt was chosen under other {', '.join(changed)}: it is now {set_aside(path, 'best-before-resume')}")
    return []
