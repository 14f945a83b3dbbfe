"""Reads a study's TOML file and expands it into trials. docs/studies.md describes the format."""

import json
import shlex
import sys
import tomllib
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mask_tools.errors import InputError
from mask_tools.studies.commands import dashed, given_flags, without
from mask_tools.studies.names import file_name
from mask_tools.studies.scripts import INSTALLED, Outline, find_script, outline

GRID_KEYS: dict[str, Any] = {
    "tasks": list | dict,
    "strategies": dict,
    "flags": str,
    "old_defaults": str,
    "solved": int | float,
    "window": int,
}
RESERVED = ("seed", "run_dir", "exp_name", "resume", "track")
WINDOW = 10
Key = tuple[str, str, str]  # task, strategy and seed


@dataclass(frozen=True)
class Trial:
    """A run that a study asks for."""

    study: str
    task: str
    strategy: str
    seed: int
    command: str  # the script and its flags, less those that the runner adds
    solved: float | None  # the mean return that counts as solved
    window: int  # episodes in that mean, and in the final figures
    old_command: str | None = None  # without `old_defaults`: what made this same run before the defaults changed
    path: str = ""  # where the script was found
    source: bytes = field(default=b"", repr=False)  # the script as it was when the study was read

    @property
    def key(self) -> Key:
        return self.task, self.strategy, str(self.seed)

    @property
    def name(self) -> str:
        """A relative path that any file system takes."""
        return "/".join(map(file_name, self.key))

    @property
    def words(self) -> list[str]:
        """Those after the script."""
        return shlex.split(self.command)[1:]

    @property
    def script(self) -> Outline:
        return outline(self.source)

    @property
    def fingerprint(self) -> str:
        return self.script.fingerprint(self.words)


def check_keys(table: Any, kinds: dict[str, Any], required: set[str]) -> None:
    if not isinstance(table, dict) or not required <= table.keys() <= kinds.keys():
        raise InputError(f"expected the keys {sorted(required)} and no others than {list(kinds)}, found {list(table)}")
    for key, value in table.items():
        if not isinstance(value, kinds[key]) or (key in required and not value):
            raise InputError(f"`{key}` is empty or of the wrong type: {value!r}")


def read_script(strategy: str, name: str, study_folder: Path) -> tuple[Path, bytes]:
    path = find_script(name, study_folder)
    if path is None:
        places = f"from the current folder, the study's folder or {INSTALLED}"
        raise InputError(f"`{strategy}` must begin with a script's path {places}, not {name!r}")
    source = path.read_bytes()
    try:
        takes = outline(source).takes
    except SyntaxError as error:
        raise InputError(f"`{strategy}`: {path} is not valid Python: {error}") from None
    if "seed" not in takes or not takes & {"run_dir", "exp_name"}:
        raise InputError(f"`{strategy}`: {path} must take --seed, and --run-dir or --exp-name")
    return path, source


def note_lost_keywords(strategy: str, own: list[str], shared: list[str]) -> None:
    with suppress(KeyError, ValueError, TypeError):
        kept, replaced = (set(json.loads(given_flags(words)["env_kwargs"])) for words in (own, shared))
        if lost := replaced - kept:
            print(f"note: `{strategy}` replaces the grid's --env-kwargs, and so lacks {sorted(lost)}", file=sys.stderr)


def expand(path: Path, grid: dict[str, Any], strategy: str, task: str, text: str) -> Trial:
    """The strategy's flags win over the grid's, and both win over the old defaults."""
    script, *own = shlex.split(str(grid["strategies"][strategy]).replace("$task", text)) or [""]
    shared = shlex.split(grid.get("flags", "").replace("$task", text))
    words = own + without(shared, given_flags(own))
    note_lost_keywords(strategy, own, shared)
    if taken := [name for name in given_flags(words) if name in RESERVED]:
        raise InputError(f"`{strategy}` has {dashed(taken[0])}, which the runner sets")
    old_defaults = without(shlex.split(grid.get("old_defaults", "")), given_flags(words))
    found, source = read_script(strategy, script, path.parent)
    return Trial(
        study=path.stem,
        task=task,
        strategy=strategy,
        seed=0,
        command=shlex.join([script, *old_defaults, *words]),
        solved=grid.get("solved"),
        window=grid.get("window", WINDOW),
        old_command=shlex.join([script, *words]),
        path=str(found),
        source=source,
    )


def cells_of(path: Path, grid: dict[str, Any]) -> list[Trial]:
    """A trial for each strategy and task, still without its seed."""
    check_keys(grid, GRID_KEYS, {"tasks", "strategies"})
    tasks = grid["tasks"] if isinstance(grid["tasks"], dict) else {task: task for task in grid["tasks"]}
    if grid.get("window", WINDOW) < 1:
        raise InputError(f"`window` is a number of episodes, not {grid['window']}")
    for name, value in [*tasks.items(), *grid["strategies"].items()]:
        if isinstance(value, dict | list) or not str(name).strip():
            raise InputError(f"`{name}` needs a name and a text, not {value}. A name with a dot in it needs quotes")
    cells = []
    for strategy in grid["strategies"]:
        row = [expand(path, grid, strategy, str(task), str(text)) for task, text in tasks.items()]
        if len(row) > 1 and len({trial.command for trial in row}) == 1:
            advice = "put $task in it, or in one of `flags` that it does not set itself"
            raise InputError(f"`{strategy}` would run the same on every task: {advice}")
        cells += row
    return cells


def read_study(name: str | Path) -> list[Trial]:
    """Seed by seed, so that an unfinished study fills a whole table."""
    path = Path(name)
    if not path.is_file():
        raise InputError(f"no study {name}: give the path of a .toml file")
    try:
        study = tomllib.loads(path.read_text("utf-8-sig"))  # some editors write a byte-order mark
        check_keys(study, {"seeds": list, "grid": list}, {"seeds", "grid"})
        if not all(type(seed) is int for seed in study["seeds"]):
            raise InputError(f"`seeds` takes whole numbers, not {study['seeds']}")
        cells = [cell for grid in study["grid"] for cell in cells_of(path, grid)]
    except UnicodeError as error:
        raise InputError(f"{path}: {error}. Save it as UTF-8, as TOML demands") from error
    except (InputError, ValueError, TypeError) as error:
        raise InputError(f"{path}: {error}") from error
    trials = [replace(cell, seed=seed) for seed in study["seeds"] for cell in cells]
    [(folder, count)] = Counter(trial.name for trial in trials).most_common(1)
    if count > 1:
        raise InputError(f"{path}: two runs would share the folder {folder}")
    return trials
