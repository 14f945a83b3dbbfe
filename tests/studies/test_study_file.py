"""A study's TOML file, as editors on Windows save it."""

import pytest
from scripts import ROOT

from mask_tools.errors import InputError
from mask_tools.studies.grid import read_study

QUICK = ROOT / "benchmark/studies/quick.toml"


def saved_as(encoding, folder):
    path = folder / "quick.TOML"
    path.write_text(QUICK.read_text("utf-8"), encoding, newline="\r\n")
    return str(path)


def test_a_study_with_a_byte_order_mark_gives_the_same_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert read_study(saved_as("utf-8-sig", tmp_path)) == read_study(QUICK) != []


def test_a_study_in_another_encoding_is_refused_by_name(tmp_path):
    with pytest.raises(InputError, match=r"quick\.TOML: 'utf-8' codec"):
        read_study(saved_as("utf-16", tmp_path))
