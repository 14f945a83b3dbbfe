"""The errors that name a cause for the user, and how the command line shows them."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import Any

import tyro

DOCTOR = (
    "`python -m mask_tools.doctor --env-id ...` examines an env and gives the command that trains it. "
    "It comes with masked-rl: run it in a clone, or `pip install` the clone."
)


class InputError(Exception):
    """A flag, env or checkpoint is wrong. The command line shows the message without a traceback."""


class Diverged(InputError):
    """The network is no longer worth saving."""


class IllegalAction(InputError):
    """The env reported an action as illegal."""


class WriteError(InputError, OSError):
    """A file could not be replaced."""


def refuse_repeated_wrappers() -> None:
    """Of a flag that is given twice, only the last would count."""
    if sum(word.replace("_", "-").startswith("--env-wrapper") for word in sys.argv) > 1:
        raise InputError("give --env-wrapper once, followed by all the wrappers")


def as_message(error: BaseException) -> str:
    return "\n".join([f"error: {error}", *getattr(error, "__notes__", [])])


@contextmanager
def errors_as_messages() -> Iterator[None]:
    """Ends the program on an InputError, with its message and no traceback."""
    try:
        yield
    except InputError as error:
        sys.exit(as_message(error))


def run_program(main: Callable[[Any], object], args_class: type, description: str | None) -> None:
    """Calls `main` with the command line's flags."""
    with errors_as_messages():
        refuse_repeated_wrappers()
        main(tyro.cli(args_class, description=description))


def show_uncaught(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    """A `sys.excepthook` that shows an InputError without a traceback, for the rest of a program."""
    if isinstance(error, InputError):
        print(as_message(error), file=sys.stderr)
    else:
        sys.__excepthook__(kind, error, traceback)
