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
from mask_tools.importing import INSTALLED
from mask_tools.studies.commands import SET_BY_RUNNER, Flags, dashed, given_flags, without
from mask_tools.studies.names import digest, file_name
from mask_tools.studies.scripts import Outline, imported_code, outline

REQUIRED_KEYS = {"tasks": list | dict, "strategies": dict}
OPTIONAL_KEYS = {"flags": str, "old_defaults": str, "solved": int | float, "window": int}
WINDOW = 10
Key = tuple[str, str, str]  # task, strategy and seed
Row = dict[str, Any]  # of runs.csv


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
    path: str = ""  # where the script was found
    source: bytes = field(default=b"", repr=False)  # the script as it was when the study was read
    modules: dict[str, str] = field(default_factory=dict, repr=False, hash=False)  # digests of what it imported then

    @property
    def key(self) -> Key:
        return self.task, self.strategy, str(self.seed)

    @property
    def name(self) -> str:
        """A relative path that any file system takes."""
        return "/".join(map(file_name, self.key))

    @property
    def words(self) -> list[str]:
        return shlex.split(self.command)[1:]

    @property
    def script(self) -> Outline:
        return outline(self.source)

    @property
    def fingerprint(self) -> str:
        """Equal for two runs that may share a cell of a table."""
        return digest([self.script.code, sorted(self.script.flags(self.words).items()), *sorted(self.modules.items())])

    def changed_flags(self, was: Flags) -> list[str]:
        now = self.script.flags(self.words)
        names = [name for name in was | now if was.get(name) != now.get(name)]
        return [f"{dashed(x)} was {was.get(x, 'not given')}, and is {now.get(x, 'not given')}" for x in names]

    def changes_since(self, command: str, fingerprint: str) -> list[str]:
        if fingerprint == self.fingerprint:
            return []
        reasons = self.changed_flags(self.script.flags(shlex.split(command)[1:]))
        return reasons or [f"{self.path}, or a module that it imports, is not the one that they ran"]


def check_keys(table: Any, required: dict[str, Any], optional: dict[str, Any]) -> None:
    kinds = required | optional
    if not isinstance(table, dict) or not required.keys() <= table.keys() <= kinds.keys():
        raise InputError(f"expected the keys {list(required)} and no others than {list(kinds)}, found {list(table)}")
    for key, value in table.items():
        if not isinstance(value, kinds[key]) or (key in required and not value):
            raise InputError(f"`{key}` is empty or of the wrong type: {value!r}")


def command_of(grid: dict[str, Any], strategy: str, task_text: str) -> list[str]:
    """The strategy's flags win over the grid's, and both win over the old defaults."""
    script, *own = shlex.split(str(grid["strategies"][strategy]).replace("$task", task_text)) or [""]
    shared = shlex.split(grid.get("flags", "").replace("$task", task_text))
    with suppress(KeyError, ValueError, TypeError):
        kept, replaced = (set(json.loads(given_flags(words)["env_kwargs"])) for words in (own, shared))
        if lost := replaced - kept:
            print(f"note: `{strategy}` replaces the grid's --env-kwargs, and so lacks {sorted(lost)}", file=sys.stderr)
    words = own + without(shared, given_flags(own))
    return [script, *without(shlex.split(grid.get("old_defaults", "")), given_flags(words)), *words]


def expand(study: Path, grid: dict[str, Any], strategy: str, task: str, task_text: str) -> Trial:
    name, *words = command_of(grid, strategy, task_text)
    path = next((folder / name for folder in (Path(), study.parent, INSTALLED) if (folder / name).is_file()), None)
    if path is None:
        places = f"from the current folder, the study's folder or {INSTALLED}"
        raise InputError(f"`{strategy}` must begin with a script's path {places}, not {name!r}")
    source = path.read_bytes()
    try:
        takes, modules = outline(source).takes, imported_code(path, words)
    except SyntaxError as error:
        raise InputError(f"`{strategy}`: {path}, or a module that it imports, is not valid Python: {error}") from None
    if "seed" not in takes or not takes & {"run_dir", "exp_name"}:
        raise InputError(f"`{strategy}`: {path} must take --seed, and --run-dir or --exp-name")
    if taken := given_flags(words).keys() & SET_BY_RUNNER:
        raise InputError(f"`{strategy}` has {dashed(min(taken))}, which the runner sets")
    command = shlex.join([name, *words])
    solved, window = grid.get("solved"), grid.get("window", WINDOW)
    return Trial(study.stem, task.strip(), strategy.strip(), 0, command, solved, window, str(path), source, modules)


def cells_of(study: Path, grid: dict[str, Any]) -> list[Trial]:
    """A trial for each strategy and task, still without its seed."""
    check_keys(grid, REQUIRED_KEYS, OPTIONAL_KEYS)
    tasks = grid["tasks"] if isinstance(grid["tasks"], dict) else {task: task for task in grid["tasks"]}
    if grid.get("window", WINDOW) < 1:
        raise InputError(f"`window` is a number of episodes, not {grid['window']}")
    for name, value in [*tasks.items(), *grid["strategies"].items()]:
        if isinstance(value, dict | list) or not str(name).strip():
            raise InputError(f"`{name}` needs a name and a text, not {value}. A name with a dot in it needs quotes")
    cells = []
    for strategy in grid["strategies"]:
        row = [expand(study, grid, strategy, str(task), str(text)) for task, text in tasks.items()]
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
        # Some editors write a byte-order mark, and flags that were pasted from a web page have no-break spaces.
        study = tomllib.loads(path.read_text("utf-8-sig").replace("\N{NO-BREAK SPACE}", " "))
        check_keys(study, {"seeds": list, "grid": list}, {})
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
