"""A replay buffer says how large it is, is refused if it cannot fit, and costs little to save and to load."""

import os
import re
import time
import weakref

import numpy as np
import pytest
from programs import wrapped
from scripts import DDPG, DQN, checkpoint, each, spy

from mask_tools.errors import InputError
from mask_tools.runs import folder
from mask_tools.runs.replay import Ring

pytestmark = each([DQN, DDPG])


@pytest.fixture
def a_machine_of_100_mb(monkeypatch):
    real = os.sysconf
    monkeypatch.setattr(os, "sysconf", lambda name: 10**8 // real("SC_PAGE_SIZE") if "PHYS" in name else real(name))


def test_the_printed_size_is_that_of_the_arrays(script, tmp_path, capsys, monkeypatch):
    made = spy(monkeypatch, Ring, "add")
    script.train(tmp_path, buffer_size=50, **wrapped(script, "Images", side=100))
    [kilobytes] = re.findall(r"the replay buffer's 50 transitions take about ([\d.]+)kB", capsys.readouterr().out)
    assert float(kilobytes) * 1e3 == pytest.approx(sum(column.nbytes for column in made[0][0][0].columns), rel=0.02)


def test_one_that_cannot_fit_is_refused_by_what_the_run_will_fill(script, tmp_path, a_machine_of_100_mb):
    flags = wrapped(script, "Images", side=100) | {"buffer_size": 10**6}  # 10 GB
    with pytest.raises(InputError, match=r"about 10\d?\.?\d?GB .* 100MB: lower --buffer-size"):
        script.train(tmp_path / "run", total_timesteps=10**7, **flags)
    assert not (tmp_path / "run").exists()
    result = script.train(tmp_path / "run", **flags)
    assert script.train(tmp_path / "run", eval_only=True, total_timesteps=10**7, **flags) == result


def test_a_longer_resume_gets_more_rows_and_keeps_the_old_ones(script, tmp_path):
    def observations():
        return [row for piece in checkpoint(tmp_path)["state"]["replay"]["pieces"] for row in piece[0].tolist()]

    script.train(tmp_path)
    before = observations()
    result = script.train(tmp_path, resume=True, total_timesteps=200)
    assert len(observations()) == result["global_step"] and observations()[: len(before)] == before


def test_saving_copies_no_rows_and_loading_frees_them_as_it_goes(script, tmp_path, monkeypatch):
    made = spy(monkeypatch, Ring, "add")
    script.train(tmp_path, total_timesteps=160)
    buffer = made[0][0][0]
    parts = [piece[0].numpy() for piece in buffer.state_dict()["pieces"] if len(piece[0])]
    assert all(np.shares_memory(part, buffer.columns[0]) for part in parts)

    loaded, held = [], []
    read, add = folder.read_checkpoint, Ring.add

    def read_and_watch(*args, **keywords):
        saved = read(*args, **keywords)
        loaded.extend(weakref.ref(piece[0]) for piece in saved["state"]["replay"]["pieces"])
        return saved

    def add_and_count(buffer, *columns):
        add(buffer, *columns)
        held.append(buffer.added + len(columns[0]) + sum(len(piece()) for piece in loaded if piece() is not None))

    monkeypatch.setattr(folder, "read_checkpoint", read_and_watch)
    monkeypatch.setattr(Ring, "add", add_and_count)
    rows = script.train(tmp_path, resume=True, total_timesteps=160)["global_step"]
    assert rows <= max(held) < 1.2 * rows


def test_slow_checkpoints_take_under_a_tenth_of_the_time(script, tmp_path, monkeypatch):
    clock = {"training": 0, "saving": 0}

    def taking(seconds, kind, function):
        def timed(*args):
            clock[kind] += seconds
            return function(*args)

        return timed

    module = script.module
    monkeypatch.setattr(time, "monotonic", lambda: sum(clock.values()))
    monkeypatch.setattr(module, "LOG_STEPS", 3)
    monkeypatch.setattr(module.Run, "log", taking(60, "training", module.Run.log))
    monkeypatch.setattr(module.Run, "_checkpoint", taking(30, "saving", module.Run._checkpoint))
    script.train(tmp_path, total_timesteps=200)
    assert 0.07 < (clock["saving"] - 30) / sum(clock.values()) < 0.1  # less the save at the end
