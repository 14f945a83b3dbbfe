"""Job shop instances, and the two text formats that they come in.

Both start with a line that gives the numbers of jobs and of machines. Then come

    standard    a line for each job: machine, duration, machine, duration, ...
    Taillard    a line of durations for each job, and then a line of machines for each job

Machines count from 0 or from 1. Comments after #, % or //, lines of words, and a header in words are fine. Spaces,
tabs, commas or semicolons part the numbers. Between tabs or semicolons, a comma is a decimal mark.
"""

import csv
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d\d?)?")
COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?])|//|(?<!\d)%")  # but no spreadsheet's #N/A or #REF!


class Instance(NamedTuple):
    machines: np.ndarray  # (jobs, operations), as the file numbers them. -1 after a short job's last operation
    durations: np.ndarray  # (jobs, operations)


class Line(NamedTuple):
    place: str  # for messages
    numbers: list[float]


def words_of(text: str) -> list[str]:
    """An empty cell between two others is an empty word."""
    delimiter = next((mark for mark in ";\t" if mark in text), ",")
    [cells] = csv.reader([text.strip(delimiter + " \t\x1a")], delimiter=delimiter, skipinitialspace=True)
    words = [word for cell in cells for word in cell.split() or [""]]
    return " ".join(words).strip().split(" ") if any(words) else []


def is_ambiguous(text: str, words: list[str]) -> bool:
    """As are "1 2,5", with two kinds of separator, and 1,200 or, where semicolons go with decimal commas, 1.200."""
    thousands = r"[1-9]\d{0,2}[,.]\d{3}" if ";" in text else r"[1-9]\d{0,2},\d{3}"
    is_mixed = re.search(r"\d[,;]\d", text) and re.search(r"\d[^\S\t]+\d", text)
    return bool(is_mixed) or any(re.fullmatch(thousands, word) for word in words)


def sizes_in_words(text: str) -> list[float] | None:
    """From a header like "4 jobs 3 machines", "machines: 3, jobs: 4" or "4 3 (the small shop)"."""
    numbers = [float(digits) for digits in re.findall(r"\b\d+\b", text)]
    labels = re.findall("job|machine", text.lower())
    if len(numbers) == 2 and sorted(labels) == ["job", "machine"]:
        return numbers if labels[0] == "job" else numbers[::-1]
    return numbers[:2] if re.match(r"\s*\d+[\s,;]+\d+[\s,;]", text) else None


def lines_of_numbers(path: Path) -> list[Line]:
    lines = []
    header = None  # in words
    for number, text in enumerate(path.read_text("utf-8-sig", "replace").splitlines(), start=1):
        text = COMMENT.split(text)[0]
        words = words_of(text)
        slips = [word for word in words if not NUMBER.fullmatch(word)]
        place = f"{path}, line {number}"
        if words and not any(slips):
            if slips:
                raise ValueError(f"{place}: a cell between two numbers is empty. Fill it, or close the gap")
            if is_ambiguous(text, words):
                raise ValueError(f"{place}: its numbers can be read in two ways. Write them like 2.5 and 1200")
            lines.append(Line(place, [float(word.replace(",", ".")) for word in words]))
        elif lines and len(slips) < len(words) / 2:  # a row with a slip in it, and no title
            raise ValueError(f"{place}: {next(filter(None, slips))!r} is no number")
        elif not lines and (sizes := sizes_in_words(text)):
            header = Line(place, sizes)
    is_title = header and lines and len(lines[0].numbers) == 2 and lines[0].numbers == header.numbers
    return lines if header is None or is_title else [header, *lines]


def is_flexible(numbers: list[float]) -> bool:
    """Whether a row is a count of operations, and for each a count of machines with a pair of numbers for each."""
    position = 1
    operations = 0
    while position < len(numbers) and numbers[position] >= 1:
        position += 1 + 2 * int(numbers[position])
        operations += 1
    return position == len(numbers) and operations == numbers[0]


def standard_rows(lines: list[Line]) -> tuple[list[Line], list[Line]]:
    machines = []
    durations = []
    for place, numbers in lines:
        if numbers[-2:] == [-1, -1]:  # some collections end each job so
            numbers = numbers[:-2]
        if len(numbers) % 2 or not numbers:
            raise ValueError(f"{place}: {len(numbers)} numbers are not pairs of a machine and a duration")
        machines.append(Line(place, numbers[0::2]))
        durations.append(Line(place, numbers[1::2]))
    return machines, durations


def checked(machines: list[Line], durations: list[Line], num_machines: int) -> Instance:
    first = 0 if any(0 in line.numbers for line in machines) else 1
    shape = (len(machines), max(len(line.numbers) for line in machines))
    instance = Instance(np.full(shape, -1), np.zeros(shape))
    for job, (route, times) in enumerate(zip(machines, durations)):
        last = first + num_machines - 1
        if unknown := [each for each in route.numbers if not (first <= each <= last and each.is_integer())]:
            raise ValueError(f"{route.place}: machine {min(unknown):g} is not one of {first} to {last}")
        if min(times.numbers) < 0:
            raise ValueError(f"{times.place}: a duration of {min(times.numbers):g} is negative")
        instance.machines[job, : len(route.numbers)] = route.numbers
        instance.durations[job, : len(times.numbers)] = times.numbers
    return instance


def first_instance(lines: list[Line]) -> tuple[Instance, list[Line]]:
    """It, and the lines that are left."""
    header, *rest = lines
    sizes = header.numbers[:2]  # Taillard's own files go on with seeds and bounds
    if len(sizes) < 2 or not all(size >= 1 and size.is_integer() for size in sizes):
        raise ValueError(f"{header.place}: expected the numbers of jobs and of machines")
    jobs, num_machines = map(int, sizes)
    if len(rest) < jobs:
        raise ValueError(f"{header.place} announces {jobs} jobs, but only {len(rest)} lines of numbers follow")
    if all(is_flexible(line.numbers) for line in rest[:jobs]) and any(line.numbers[0] > 1 for line in rest[:jobs]):
        raise ValueError(f"{header.place}: this is a flexible job shop (.fjs), which is not supported")
    widths = [len(line.numbers) for line in rest[: 2 * jobs]]
    if max(widths[:jobs]) > num_machines:
        return checked(*standard_rows(rest[:jobs]), num_machines), rest[jobs:]
    if widths != [num_machines] * (2 * jobs):
        raise ValueError(
            f"{header.place}: expected {jobs} lines of {2 * num_machines} numbers, or Taillard's {2 * jobs} lines of "
            f"{num_machines}. The lines that follow have {widths}"
        )
    return checked(rest[jobs : 2 * jobs], rest[:jobs], num_machines), rest[2 * jobs :]


def read_instance(file: str | Path, index: int | None = None) -> Instance:
    """`index` picks one, from 0, of a file that holds several."""
    lines = lines_of_numbers(Path(file))
    if not lines:
        raise ValueError(f"{file} has no line of numbers. It must be text in UTF-8 or ASCII")
    instances = []
    while lines:
        instance, lines = first_instance(lines)
        instances.append(instance)
    if index is None and len(instances) == 1:
        return instances[0]
    if index is None or index not in range(len(instances)):
        raise ValueError(f'{file} holds {len(instances)} instances: give "index" from 0 to {len(instances) - 1}')
    return instances[index]
