"""Reads a script's flags from the command line, and from the checkpoint that it goes on from."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import tyro
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

from mask_tools.errors import refuse_repeated_wrappers, show_uncaught
from mask_tools.runs.checkpoints import read_checkpoint
from mask_tools.runs.flags import settings, uses_checkpoint

if TYPE_CHECKING:
    from mask_tools.runs.args import RunArgs

Args = TypeVar("Args", bound="RunArgs")

# These say what to do this time, or name code to import, so they never come from a checkpoint.
NOT_INHERITED = (
    "resume",
    "eval_only",
    "run_dir",
    "capture_video",
    "cuda",
    "env_id",
    "env_wrapper",
    "eval_opponent",
    "student",
    "teacher",
)


def whole_number(words: list[str]) -> int:
    number = float(words[0])
    if not number.is_integer():
        raise ValueError(f"expected a whole number such as 1000 or 1e9, not {words[0]}")
    return int(words[0]) if words[0].isdecimal() else int(number)


def ints_in_any_notation(hint: PrimitiveTypeInfo) -> PrimitiveConstructorSpec | None:
    if hint.type is not int:
        return None
    return PrimitiveConstructorSpec(1, "INT", whole_number, lambda x: isinstance(x, int | float), lambda x: [str(x)])


def parse_flags(args_class: type[Args], description: str | None) -> Args:
    """The command line. With --resume or --eval-only, flags that are not given come from the checkpoint."""
    sys.excepthook = show_uncaught
    registry = ConstructorRegistry()
    registry.primitive_rule(ints_in_any_notation)
    args = tyro.cli(args_class, description=description, registry=registry)
    refuse_repeated_wrappers()
    if not (args.run_dir and uses_checkpoint(args, Path(args.run_dir))):
        return args
    stored = read_checkpoint(args.run_dir, lazy=True, script=args.algorithm)["args"]
    defaults = args_class()
    for name, value in settings(args).items():
        for_this_time = name in NOT_INHERITED or (args.eval_only and name.startswith("eval_"))
        stored_as_text = value != getattr(args, name)  # a Path or the like, which has to be given again
        if name in stored and not (for_this_time or stored_as_text):
            setattr(defaults, name, stored[name])
    return tyro.cli(args_class, default=defaults, registry=registry)
