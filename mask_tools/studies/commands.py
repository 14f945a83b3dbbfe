"""Reads the values of the flags in a command, so that two spellings of one command are equal."""

import json
from collections.abc import Mapping
from contextlib import suppress

Flags = dict[str, str]  # each flag's name as in `Args`, with its value in one spelling
SET_BY_RUNNER = {"seed", "run_dir", "exp_name", "resume", "track"}
BOOKKEEPING = {"wandb_project_name", "wandb_entity", "capture_video", "save_model", "checkpoint_seconds"}


def flag_name(word: str) -> str:
    """`--no-norm-obs` and `--norm_obs=True` both set norm_obs."""
    return word.removeprefix("--").partition("=")[0].replace("-", "_").removeprefix("no_")


def dashed(name: str) -> str:
    return "--" + name.replace("_", "-") if name else "the argument"


def by_flag(words: list[str]) -> list[list[str]]:
    """First the words before any flag, then each flag with its values."""
    groups: list[list[str]] = [[]]
    for word in words:
        if word.startswith("--"):
            groups.append([])
        groups[-1].append(word)
    return groups


def without(words: list[str], overruled: Flags) -> list[str]:
    positional, *groups = by_flag(words)
    return positional + [word for group in groups if flag_name(group[0]) not in overruled for word in group]


def spelled(value: object) -> str:
    """The same text for 1e5 and 100_000, for JSON in any order, and for a tuple and its words."""
    if isinstance(value, tuple | list):
        return " ".join(map(spelled, value))
    word = str(value)
    with suppress(ValueError):
        return str(int(word))
    with suppress(ValueError):
        return repr(float(word)).removesuffix(".0")
    with suppress(ValueError):
        return json.dumps(json.loads(word), sort_keys=True)
    return word


def given_flags(words: list[str]) -> Flags:
    """Of a flag that is given twice, the last counts. Words before the first flag stand under the name ""."""
    positional, *groups = by_flag(words)
    flags = {"": spelled(positional)} if positional else {}
    for word, *values in groups:
        if "=" in word:
            values.insert(0, word.partition("=")[2])
        is_on = not word.startswith(("--no-", "--no_"))
        flags[flag_name(word)] = spelled(values or is_on)
    return flags


def that_matter(flags: Mapping[str, object]) -> Flags:
    """Those that can change what is learned or measured, apart from the seed."""
    return {name: spelled(value) for name, value in flags.items() if name not in SET_BY_RUNNER | BOOKKEEPING}
