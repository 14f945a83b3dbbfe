"""Reads a run's TensorBoard files. TensorBoard's own reader checks every byte in Python, and is far too slow."""

import ast
import re
import struct
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SessionLog

from mask_tools.errors import InputError

# A record is its length, a checksum of that, an Event, and a checksum of that.
HEADER = struct.Struct("<Q4x")
FOOTER_SIZE = 4
OPENING_SIZE = 256  # bytes, within which the records begin that hold the file's version and the step it goes on from
STEP, VALUE, SECONDS = range(3)


class Logged(NamedTuple):
    tags: dict[str, np.ndarray]  # each is (entries, 3): step, value, and seconds of running
    flags: dict[str, Any]


def event_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*tfevents*"))  # a name begins with the time of its making


def events_in(path: Path, wanted: list[str] | None) -> Iterator[Any]:
    """Decodes only the records that mention one of `wanted`. A kill may have cut the last one short."""
    data = path.read_bytes()
    mentions = re.compile("|".join(map(re.escape, wanted or [])).encode()).search
    offset = 0
    while (start := offset + HEADER.size) <= len(data):
        end = start + HEADER.unpack_from(data, offset)[0]
        if end == start or end > len(data):
            return
        if offset < OPENING_SIZE or mentions(data, start, end):
            try:
                yield Event.FromString(data[start:end])
            except DecodeError:
                raise InputError(f"{path} is damaged at byte {offset}") from None
        offset = end + FOOTER_SIZE


def logged_flags(table: str) -> dict[str, Any]:
    """From the `hyperparameters` text that every script logs, as CleanRL's do."""
    flags: dict[str, Any] = {}
    for line in table.splitlines()[2:]:
        name, _, text = line[1:-1].partition("|")
        flags[name] = text.replace("\\|", "|")
        if text.startswith(("(", "[")):
            with suppress(ValueError, SyntaxError):
                flags[name] = ast.literal_eval(text)
    return flags


def read_events(folder: Path, wanted: list[str] | None = None) -> Logged:
    """Every scalar, or at least those whose tag holds one of `wanted`. The time between two starts is left out."""
    entries: dict[str, list[tuple[int, float, float]]] = defaultdict(list)
    flags = {}
    for path in event_files(folder):
        for i, event in enumerate(events_in(path, wanted and [*wanted, "hyperparameters"])):
            values = event.summary.value
            resumes = not values and event.session_log.status == SessionLog.START
            if resumes:  # which plays the later steps again
                for rows in entries.values():
                    rows[:] = [row for row in rows if row[STEP] < event.step]
            if resumes or i == 0:  # `zero` is when the run would have begun, had it never stopped
                zero = event.wall_time - max((rows[-1][SECONDS] for rows in entries.values() if rows), default=0.0)
            for value in values:
                if value.HasField("simple_value"):
                    entries[value.tag].append((event.step, value.simple_value, event.wall_time - zero))
                elif value.tag.startswith("hyperparameters"):
                    flags = logged_flags(value.tensor.string_val[0].decode())
                elif len(value.tensor.float_val) == 1:  # add_scalar(new_style=True)
                    entries[value.tag].append((event.step, value.tensor.float_val[0], event.wall_time - zero))
    return Logged({tag: np.array(rows) for tag, rows in entries.items() if rows}, flags)
