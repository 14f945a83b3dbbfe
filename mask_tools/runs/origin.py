"""Keeps in a run's folder what made it: a copy of the script, the command and the versions."""

import json
import platform
import shlex
import time
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

from mask_tools.files import write_file

RECORDED_PACKAGES = ("masked-rl", "torch", "numpy", "gymnasium", "pettingzoo", "tyro")


def script_copies(folder: Path, stem: str = "script") -> list[Path]:
    """One for each version of the script that was started in `folder`, the first one first."""
    copies = []
    path = folder / f"{stem}.py"
    while path.is_file():
        copies.append(path)
        path = folder / f"{stem}-{len(copies) + 1}.py"
    return copies


def keep_script(folder: Path, source: bytes, stem: str = "script") -> str:
    """Returns the copy's name. An earlier copy is never replaced."""
    copies = script_copies(folder, stem)
    if copies and copies[-1].read_bytes() == source:
        return copies[-1].name
    name = f"{stem}-{len(copies) + 1}.py" if copies else f"{stem}.py"
    write_file(folder / name, source)
    return name


@cache  # a process keeps running the versions that it has imported
def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "platform": platform.platform()}
    for package in RECORDED_PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def record_origin(folder: Path, script: str, words: list[str], **more: object) -> None:
    """Adds a line to origin.jsonl for this start. A script with no file, as in a notebook, leaves no copy."""
    start = {
        "time": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        "command": shlex.join(["python", *words]),
        "script": keep_script(folder, Path(script).read_bytes()) if Path(script).is_file() else None,
        "versions": versions(),
    }
    path = folder / "origin.jsonl"
    earlier = path.read_text("utf-8") if path.exists() else ""
    write_file(path, earlier + json.dumps(start | more) + "\n")
