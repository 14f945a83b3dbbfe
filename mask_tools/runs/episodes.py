"""Keeps a run's episodes.csv safe to open in a spreadsheet, and in step with its checkpoint."""

import csv
import re
import shutil
import time
from pathlib import Path
from typing import Any

from mask_tools.evaluating.episodes import NUMBER
from mask_tools.files import replacing

FORMULA = r"'*\s*[=+@-]"  # a spreadsheet would run such text, but not after an apostrophe


def as_cell(value: Any) -> Any:
    return value if isinstance(value, NUMBER) or not re.match(FORMULA, str(value)) else f"'{value}"


def rewind_episodes(path: Path, step: int, new_columns: list[str]) -> list[str]:
    """Drops the episodes after `step`, which are about to be played again. Returns the file's columns."""
    csv.field_size_limit(2**31 - 1)  # a power cut can leave a long run of zeros
    path.touch()
    as_text: dict[str, Any] = {"errors": "surrogateescape", "newline": ""}
    with path.open(encoding="utf-8-sig", **as_text) as file:
        header = next(csv.reader(file), [])
    old_columns = header if {"step", "length"} <= set(header) else []
    columns = list(dict.fromkeys(["step", "return", "length", *old_columns, *new_columns]))  # each once

    has_foreign_rows = False
    with replacing(path) as draft:
        with path.open(encoding="utf-8-sig", **as_text) as old, draft.open("w", encoding="utf-8", **as_text) as new:
            writer = csv.DictWriter(new, columns)
            writer.writeheader()
            for row in csv.DictReader(old):  # one by one, since a long run has millions
                # DictReader gives a missing cell the value None, and surplus cells the key None.
                whole = str(row.get("step")).isdecimal() and row.get("length") and None not in row
                if not whole or step == 0:
                    has_foreign_rows = True
                elif int(row["step"]) <= step:
                    writer.writerow(row)
        if has_foreign_rows:
            copy = shutil.copy(path, path.with_name(f"episodes-{time.time_ns()}.csv"))
            print(f"{path} has rows that are unreadable or from another run: all of it is kept as {copy}")
    return columns
