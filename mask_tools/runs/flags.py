"""A run's flags as text and as stored values."""

import json
import shlex
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mask_tools.errors import InputError

if TYPE_CHECKING:
    from mask_tools.runs.args import RunArgs


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def settings(args: "RunArgs") -> dict[str, Any]:
    """The flags as a checkpoint holds them. A value such as a Path, which would not load again, becomes text."""
    plain = json.loads(json.dumps(asdict(args), default=str))
    return {name: tuple(value) if isinstance(getattr(args, name), tuple) else value for name, value in plain.items()}


def env_keywords(text: str) -> dict[str, Any]:
    """Reads --env-kwargs."""
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError):
        raise InputError(f"""--env-kwargs takes a JSON object like '{{"size": 9}}', not {text}""") from None


def env_flags(flags: dict[str, Any]) -> str:
    """The flags that name code to import, as a command line gives them."""
    wrappers = ["--env-wrapper", *flags["env_wrapper"]] if flags.get("env_wrapper") else []
    imitation = [word for name in ("student", "teacher") if flags.get(name) for word in (as_flag(name), flags[name])]
    return shlex.join(["--env-id", flags["env_id"], *wrappers, *imitation])


def uses_checkpoint(args: "RunArgs", folder: Path) -> bool:
    return args.eval_only or (args.resume and (folder / "checkpoint.pt").exists())


def script_path(args: "RunArgs") -> str:
    """The file that defines the script's `Args`. A notebook has none."""
    owner = next(cls for cls in type(args).__mro__ if "algorithm" in vars(cls))
    return getattr(sys.modules.get(owner.__module__), "__file__", "")


def print_changes(stored: dict[str, Any], args: "RunArgs") -> None:
    """`stored` holds the flags of the checkpoint that the run goes on or starts from."""
    for name, value in settings(args).items():
        if name not in ("resume", "eval_only", "run_dir", "init_from") and stored.get(name, value) != value:
            used = "stored" if name in args.network_flags else "given"
            print(f"{as_flag(name)}: stored {stored[name]!r}, given {value!r}; the {used} value is used")
