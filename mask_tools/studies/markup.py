"""Writes numbers, and tables of them, as Markdown, CSV and LaTeX. Names stay text in all three."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from mask_tools.files import write_file
from mask_tools.studies.intervals import Estimate
from mask_tools.studies.sheets import write_sheet

# An underscore within a word means nothing in Markdown.
MARKDOWN_SPECIALS = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")


class Table(NamedTuple):
    caption: str
    rows: list[list[str]]  # as people read it, with the heading first
    data: pd.DataFrame  # as programs read it: a number in each cell

    def frame(self, escape: Callable[[str], str] = str) -> pd.DataFrame:
        heading, *body = [[escape(" ".join(text.split())) for text in row] for row in self.rows]
        return pd.DataFrame(body, columns=heading)


def rounded(value: float, decimals: int) -> str:
    return f"{round(value, decimals) + 0:.{max(decimals, 0)}f}"  # adding 0 turns -0.0 into 0.0


def number(value: float, percent: bool = False) -> str:
    if percent:
        return f"{value:.1%}"
    return rounded(value, 0) if abs(value) >= 1000 else f"{value + 0:.4g}"


def plus_minus(estimate: Estimate, percent: bool = False) -> str:
    """Two digits of the interval's half, and the value to the same place."""
    half = estimate.high - estimate.value
    if not half > 0:
        return number(estimate.value, percent)
    scale, unit = (100, "%") if percent else (1, "")
    decimals = 1 - math.floor(math.log10(float(f"{half * scale:.2g}")))
    return f"{rounded(estimate.value * scale, decimals)} ± {rounded(half * scale, decimals)}{unit}"


def markdown_text(text: str) -> str:
    return MARKDOWN_SPECIALS.sub(r"\\\g<0>", text)


def markdown_rows(rows: list[list[str]]) -> str:
    """The cells are Markdown already."""
    lines = [f"| {' | '.join(row)} |\n" for row in rows]
    return "".join([lines[0], "|---" * len(rows[0]) + "|\n", *lines[1:]])


def as_markdown(table: Table) -> str:
    return table.frame(markdown_text).to_markdown(index=False, disable_numparse=True) + "\n"


def with_caption(table: Table) -> str:
    return f"{as_markdown(table)}\n{markdown_text(table.caption)}\n"


def as_latex(table: Table) -> str:
    style = table.frame().style.hide()
    latex = style.format(escape="latex").format_index(escape="latex", axis=1).to_latex(hrules=True)
    # pandas leaves these, which LaTeX would print as other signs, join into a dash, or read as an option of \\.
    latex = re.sub(r"[\[*`]|-(?=-)", r"{\g<0>}", re.sub(r"[<>|]|(?<![\w-])-(?=\d)", r"$\g<0>$", latex))
    caption = " ".join(table.caption.split())
    return f"% Needs \\usepackage{{booktabs}}.\n% {caption}\n" + latex.replace("±", r"$\pm$")


def write_table(table: Table, folder: Path, name: str) -> None:
    write_file(folder / f"{name}.md", with_caption(table))
    write_file(folder / f"{name}.tex", as_latex(table))
    write_sheet(folder / f"{name}.csv", table.data)
