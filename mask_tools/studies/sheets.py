"""Reads and writes the CSV files of runs and studies, which people also open in spreadsheets."""

import csv
import re
from pathlib import Path

import pandas as pd

from mask_tools.errors import InputError
from mask_tools.files import replacing
from mask_tools.runs.episodes import FORMULA, as_cell

TEXT_COLUMNS = ["task", "strategy", "command", "fingerprint", "reason"]
NUMBER_COLUMNS = ["seed", "steps", "percent", "step", "return", "unpenalised_return"]


def from_cell(text: str) -> str:
    return re.sub(f"^'(?={FORMULA})", "", text.strip()).strip()


def write_sheet(path: Path, table: pd.DataFrame) -> None:
    texts = {column: table[column].map(as_cell) for column in table.select_dtypes(exclude="number")}
    table = table.assign(**texts).rename(columns=as_cell)
    with replacing(path) as draft:
        table.to_csv(draft, index=False, float_format="%.9g", lineterminator="\n")


def read_sheet(path: Path, required: list[str]) -> pd.DataFrame:
    """A spreadsheet may have saved it with tabs, or with semicolons and decimal commas. Names stay text."""
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            separator = csv.Sniffer().sniff(file.readline(), ",;\t").delimiter
            file.seek(0)
            table = pd.read_csv(
                file,
                sep=separator,
                decimal="," if separator == ";" else ".",
                index_col=False,
                skipinitialspace=True,
                dtype=dict.fromkeys(TEXT_COLUMNS, str),
                keep_default_na=False,
                na_values=[""],
                low_memory=False,
            )
        table = table.rename(columns=from_cell).dropna(how="all")
        if missing := [column for column in required if column not in table]:
            raise ValueError(f"it lacks the columns {missing}")
        table = table.astype(dict.fromkeys(table.columns.intersection(NUMBER_COLUMNS), float))
    except (ValueError, csv.Error) as error:
        raise InputError(f"{path} must be CSV in UTF-8, with a header line and plain numbers: {error}") from error
    texts = table.columns.intersection(TEXT_COLUMNS)
    return table.assign(**{column: table[column].fillna("").map(from_cell) for column in texts})
