"""Finished runs are kept and skipped, and publishing never pools two versions."""

import os
from functools import partial

import pytest

from benchmark import store


def process_id():
    return {"score": os.getpid()}


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_stored_run_is_skipped_unless_its_settings_have_changed(tmp_path):
    run = partial(store.run_once, tmp_path / "runs.csv", measure=process_id)
    key = {"task": "a", "learner": "b", "seed": 1, "settings": "x"}
    run(key)
    [first] = store.read(tmp_path / "runs.csv")
    assert run(key) == first
    run(key | {"settings": "y"})
    [second] = store.read(tmp_path / "runs.csv")
    assert second["score"] not in (first["score"], str(os.getpid()))


def test_new_runs_replace_every_published_seed_of_their_task_and_learner_only():
    def rows(*names):
        return [dict(zip(store.NAMES, name)) for name in names]

    assert store.merged(rows("ax1", "ax2", "ay1", "bx1"), rows("ax7")) == rows("ay1", "bx1", "ax7")
