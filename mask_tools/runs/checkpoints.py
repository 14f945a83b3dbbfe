"""Writes and reads checkpoints, and loads their parts."""

import errno
from pathlib import Path
from typing import Any

import torch
from torch import nn

from mask_tools.errors import InputError
from mask_tools.files import replacing
from mask_tools.runs.migrations import FORMAT_VERSION, migrate_part, migrate_settings

Checkpoint = dict[str, Any]


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    with replacing(path) as draft, draft.open("wb") as file:
        try:
            torch.save(checkpoint, file)
        except RuntimeError as error:  # which torch raises on top of a failed write
            raise OSError(errno.EIO, str(error.__context__ or error)) from error


def read_checkpoint(
    run_dir: str | Path, lazy: bool = False, best: bool = False, script: str | None = None
) -> Checkpoint:
    """Reads a run's checkpoint.pt of any format, or with `best` its best.pt. With `script`, it must be that script's.

    With `lazy`, tensors are read only when they are used, so a replay buffer costs nothing.
    """
    path = Path(run_dir, "best.pt" if best else "checkpoint.pt")
    if not path.is_file():
        raise InputError(f"there is no {path}: give the folder of a run that saved its model (best.pt: --eval-every)")
    try:
        checkpoint = dict(torch.load(path, map_location="cpu", weights_only=True, mmap=lazy))
        owner, version = checkpoint["script"], checkpoint["format_version"]
    except Exception as error:
        raise InputError(f"{path} is damaged or is not a masked-rl checkpoint: use another --run-dir") from error
    if script not in (None, owner) or version not in range(1, FORMAT_VERSION + 1):
        reader = f"{script or owner} with format {FORMAT_VERSION}"
        raise InputError(f"{path} is from {owner} in format {version}; this is {reader}")
    migrate_settings(checkpoint)
    return checkpoint


def load_part(part: Any, state: dict[str, Any], checkpoint: Checkpoint) -> None:
    """`part` is anything with a `load_state_dict`, and `state` is what `checkpoint` holds for it."""
    try:
        state = migrate_part(part, state, checkpoint)
        if isinstance(part, torch.optim.Optimizer):
            # Only the moments are taken. The settings, such as the learning rate, are this run's.
            state = {"state": state["state"], "param_groups": part.state_dict()["param_groups"]}
        part.load_state_dict(state)
        if isinstance(part, torch.optim.lr_scheduler.LRScheduler):
            for group, lr in zip(part.optimizer.param_groups, part.get_last_lr()):
                group["lr"] = lr
    except (RuntimeError, ValueError) as error:
        raise InputError(f"the checkpoint was trained on other spaces or by an edited script. {error}") from error


def load_what_matches(agent: nn.Module, checkpoint: Checkpoint) -> None:
    """For --init-from. The agent may have more or fewer layers than were stored, but none of another shape."""
    stored = migrate_part(agent, checkpoint["state"]["agent"], checkpoint)
    own = agent.state_dict()
    if not any(name in stored for name, _ in agent.named_parameters()):
        raise InputError(f"--init-from: no weight of the stored {checkpoint['script']} network is in this one")
    try:
        new, unused = agent.load_state_dict(stored, strict=False)
    except RuntimeError as error:
        raise InputError(f"--init-from: the run was trained on other spaces or layer sizes. {error}") from error
    print(f"--init-from: {len(own) - len(new)} of {len(own)} tensors are loaded. New: {new}. Not used: {unused}")
