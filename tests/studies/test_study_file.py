"""A study's TOML file, as editors on Windows save it."""

import pytest
from stand_ins import TOML

from mask_tools.errors import InputError
from mask_tools.studies.grid import read_study


def saved_as(encoding, folder):
    path = folder / "windows/mine.TOML"
    path.parent.mkdir()
    path.write_text(TOML, encoding, newline="\r\n")
    return path


def test_a_study_with_a_byte_order_mark_gives_the_same_runs(here):
    assert read_study(saved_as("utf-8-sig", here)) == read_study("mine.toml") != []


def test_no_break_spaces_part_flags_as_spaces_do(here):
    clean = read_study("mine.toml")
    (here / "mine.toml").write_text(TOML.replace(" ", "\N{NO-BREAK SPACE}"), "utf-8")
    assert read_study("mine.toml") == clean


def test_a_study_in_another_encoding_is_refused_by_name(here):
    with pytest.raises(InputError, match=r"mine\.TOML: 'utf-8' codec.*Save it as UTF-8"):
        read_study(saved_as("utf-16", here))
