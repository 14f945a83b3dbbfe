"""Stores each finished run as a line of a CSV file, and skips it when it is asked for again."""

import csv
import gc
import hashlib
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from mask_tools.files import replacing
from mask_tools.studies.markup import markdown_rows

Row = dict[str, Any]
NAMES = ("task", "learner", "seed")  # a file has one line for each value of these
NEW = Path("runs/benchmark")  # where the commands write
PUBLISHED = Path(__file__).parent / "results"  # what the docs show


def read(path: Path) -> list[Row]:
    return list(csv.DictReader(path.read_text("utf-8").splitlines())) if path.exists() else []


def name_of(row: Row) -> list[str]:
    return [str(row[name]) for name in NAMES]


def write_all(path: Path, rows: list[Row]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft, draft.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, dict.fromkeys(column for row in rows for column in row), lineterminator="\n")
        writer.writeheader()
        writer.writerows(sorted(rows, key=name_of))


def markdown(rows: list[Row]) -> str:
    """A table whose headings are the keys."""
    return markdown_rows([list(rows[0]), *([str(cell) for cell in row.values()] for row in rows)]) if rows else ""


def run_once(path: Path, key: Row, measure: Callable[[], Row]) -> Row:
    """Stores what `measure` returns, unless a line holds all of `key`. It runs in a fork, which saves the imports."""
    for row in read(path):
        if all(row.get(name) == str(value) for name, value in key.items()):
            return row
    torch.set_num_threads(1)
    torch.optim.Adam([torch.zeros(1)]).zero_grad()  # the first optimiser takes seconds to import what it needs
    # Without the freeze, the fork's first collection would copy all of torch's objects.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), gc.freeze) as pool:
        figures = pool.submit(measure).result()
    write_all(path, [*(row for row in read(path) if name_of(row) != name_of(key)), key | figures])
    print(*name_of(key), figures, flush=True)
    return key | figures


def weights_digest(run_dir: Path) -> str:
    """As a part of a key, it has a run judged again once it has been trained again."""
    [path] = [*run_dir.glob("checkpoint.pt"), *run_dir.glob("model.pt")]
    return hashlib.sha256(path.read_bytes()).hexdigest()[:12]


def merged(published: list[Row], new: list[Row]) -> list[Row]:
    """New runs of a task and learner replace all of its seeds, so that two versions are never pooled."""
    replaced = {(row["task"], row["learner"]) for row in new}
    return [row for row in published if (row["task"], row["learner"]) not in replaced] + new
