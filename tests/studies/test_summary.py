"""From a run's folder to its figures, against values worked by hand and TensorBoard's own reader."""

import pytest
from scripts import PPO_MASK, scalars
from stand_ins import full_run, write_events

from mask_tools.errors import InputError
from mask_tools.studies.events import read_events
from mask_tools.studies.summary import summarise
from minimal import ppo_mask


def summary(folder, window=2, solved=40):
    return summarise(folder, read_events(folder), window, solved)


def test_the_papers_metrics_by_hand(tmp_path):
    row, curve = summary(full_run(tmp_path / "a", [0, 1, 40, 40, 38]))
    wanted = {"return": 39, "a_null": 3.5, "t_first": 0.4, "t_solve": 0.8, "approx_kl": 0.5, "old_approx_kl": -0.5}
    assert {key: row[key] for key in wanted} == wanted
    assert curve.query("percent > 50")[["percent", "return"]].values.tolist() == [[60, 40], [80, 40], [100, 38]]
    row, _ = summary(full_run(tmp_path / "b", [0, 0, 0, 0, 0]))
    assert (row["t_first"], row["t_solve"]) == (1, 1)


def test_a_resumed_runs_events_are_those_that_tensorboard_reads(tmp_path):
    PPO_MASK.train(tmp_path)
    PPO_MASK.train(tmp_path, resume=True, total_timesteps=300)
    logged = read_events(tmp_path)
    assert {tag: rows[:, 1].tolist() for tag, rows in logged.tags.items()} == scalars(tmp_path)
    assert logged.flags["total_timesteps"] == "300"


def test_a_minimal_script_is_read_from_its_events(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = ppo_mask.train(ppo_mask.Args(total_timesteps=900, num_envs=2, update_epochs=1, eval_episodes=1))
    folder = tmp_path / result["run_dir"]
    row, _ = summary(folder, window=3)
    returns = scalars(folder)["charts/episodic_return"]  # two of them end at one step
    assert len(returns) >= 4 and row["return"] == pytest.approx(sum(returns[-3:]) / 3)
    assert row["length"] == pytest.approx(sum(scalars(folder)["charts/episodic_length"][-3:]) / 3)
    assert (row["steps"], row["eval_return"]) == (result["global_step"], result["eval_return_mean"])


def test_replayed_steps_the_pause_and_a_torn_record_are_left_out(tmp_path):
    first = write_events(tmp_path, [("x", 10, 1, 5), ("x", 20, 2, 10), ("x", 30, 3, 15)])
    first.write_bytes(first.read_bytes()[:-9])
    write_events(tmp_path, [("x", 20, 7, 4)], time=9000, goes_on_from=11)
    assert read_events(tmp_path).tags["x"].tolist() == [[10, 1, 5], [20, 7, 9]]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffstep,return\r\n100,1\r\n200,2.5\r\n,\r\n",
        "step;return\n100;1\n200;2,5\n",
        '"return"\t"step"\n"2.5"\t"200"\n"1"\t"100"\n',
    ],
)
def test_episodes_that_a_spreadsheet_saved_read_the_same(text, tmp_path):
    (full_run(tmp_path, [0, 0]) / "episodes.csv").write_bytes(text.encode())
    assert summary(tmp_path, window=1)[0]["return"] == 2.5


@pytest.mark.parametrize("text", ["", "My run\nstep,return\n100,1\n", "step,return\n100,n/a\n", "step,return\n1.5,1\n"])
def test_episodes_that_cannot_be_read_are_named(text, tmp_path):
    (full_run(tmp_path, [0, 0]) / "episodes.csv").write_text(text)
    with pytest.raises(InputError, match=r"episodes\.csv"):
        summary(tmp_path)
