"""episodes.csv and TensorBoard hold what happened, and never stand in the way of a resume."""

import shutil

import pytest
from programs import wrapped
from scripts import DQN, PPO_MASK, SELFPLAY, checkpoint, each, episodes
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html


@each([PPO_MASK, DQN, SELFPLAY])
def test_env_text_stays_text_and_an_info_key_overwrites_no_column(script, tmp_path):
    formulas = {"sum": "=1+1", "plus": "+1+1", "minus": "-1+1", "at": "@SUM(1)", "tab": "\t=1+1"}
    plain = {"quoted": 'a,"b"\nc', "accents": "été 月", "negative": -2.5}
    ours = {"step": -7, "return": -8, "length": -9, "env": -10}
    info = formulas | plain | ours
    flags = wrapped(script, "Says", info=info) | {"log_info": tuple(info)}
    script.train(tmp_path, **flags)
    script.train(tmp_path, resume=True, total_timesteps=100, **flags)  # which reads and rewrites the rows
    expected = {key: f"'{text}" for key, text in formulas.items()} | {key: str(value) for key, value in plain.items()}
    expected |= {f"info_{key}": str(value) for key, value in ours.items()}
    rows = episodes(tmp_path)
    assert int(rows[0]["step"]) < 20 and int(rows[-1]["step"]) > 80 and not list(tmp_path.glob("episodes-*"))
    for row in rows:
        assert int(row.pop("step")) > 0 and float(row.pop("return")) >= 0 and 2 <= int(row.pop("length")) <= 5
        assert row == expected


def test_a_bar_in_a_flag_stays_in_its_cell_of_tensorboards_table(tmp_path):
    PPO_MASK.train(tmp_path, exp_name="a|b\nc")
    [event] = EventAccumulator(str(tmp_path)).Reload().Tensors("hyperparameters/text_summary")
    assert "<td>exp_name</td>\n<td>a|b c</td>" in markdown_to_safe_html(event.tensor_proto.string_val[0])


def test_tensorboard_drops_the_replayed_steps_on_the_first_resume(tmp_path):
    def steps():
        events = EventAccumulator(str(tmp_path), tensor_size_guidance={"scalars": 0}).Reload()
        return [event.step for event in events.Tensors("charts/SPS")]

    def keep_the_first_only(run, save=PPO_MASK.module.Run.save):
        save(run)
        if not (tmp_path / "first.pt").exists():
            shutil.copy(tmp_path / "checkpoint.pt", tmp_path / "first.pt")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PPO_MASK.module.Run, "save", keep_the_first_only)
        PPO_MASK.train(tmp_path, checkpoint_seconds=0, total_timesteps=200)
    [events] = tmp_path.glob("events.*")
    events.rename(tmp_path / "events.out.tfevents.0")  # files of one second would be read in any order
    (tmp_path / "first.pt").replace(tmp_path / "checkpoint.pt")  # as if it had been killed before its second save
    saved_step, before = checkpoint(tmp_path)["global_step"], steps()
    result = PPO_MASK.train(tmp_path, resume=True)
    assert before[0] == steps()[0] == saved_step and before[-1] >= 200
    assert steps() == sorted(set(steps())) and steps()[-1] == result["global_step"] < 100


SAVED_AS = {
    "a byte-order mark and CRLF": (lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"), True),
    "no last line end": (lambda text: text.rstrip().encode(), True),
    "empty rows": (lambda text: (text + ",,\n\n").encode(), True),
    "a torn line": (lambda text: (text + "7").encode(), True),
    "a torn quote": (lambda text: (text + '7,"0.').encode(), True),
    "a torn letter": (lambda text: (text + "é").encode()[:-1], True),
    "zeros after a power cut": (lambda text: text.encode() + bytes(2**18), True),
    "a note in cp1252": (lambda text: text.replace("\n", ",café\n").encode("cp1252"), True),
    "a total below": (lambda text: (text + "mean,1.5,3.5\n").encode(), True),
    "semicolons": (lambda text: text.replace(",", ";").replace(".", ",").encode(), False),
    "UTF-16": (lambda text: text.replace(",", "\t").encode("utf-16"), False),
    "a title above": (lambda text: ("My run\n" + text).encode(), False),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_an_edited_or_torn_episodes_csv_blocks_no_resume_and_is_not_thrown_away(form, tmp_path, capsys):
    def returns():
        lines = path.read_text("latin-1").splitlines()
        assert lines[0].startswith("step,return,length")
        return [(int(line.split(",")[0]), float(line.split(",")[1])) for line in lines[1:]]

    change, readable = SAVED_AS[form]
    path = tmp_path / "episodes.csv"
    first = PPO_MASK.train(tmp_path, eval_episodes=0)["global_step"]
    played, changed = returns(), change(path.read_text())
    path.write_bytes(changed)
    PPO_MASK.train(tmp_path, resume=True, total_timesteps=128, eval_episodes=0)
    assert [row for row in returns() if row[0] <= first] == (played if readable else []) and returns()[-1][0] > 110
    copies = list(tmp_path.glob("episodes-*.csv"))
    assert readable or copies
    for copy in copies:
        assert copy.read_bytes() == changed and str(copy) in capsys.readouterr().out


def test_a_long_info_value_blocks_no_resume(tmp_path):
    flags = wrapped(PPO_MASK, "Says", info={"trace": "x" * 2**18}) | {"log_info": ("trace",), "num_envs": 1}
    PPO_MASK.train(tmp_path, total_timesteps=8, **flags)
    before = (tmp_path / "episodes.csv").read_text()
    PPO_MASK.train(tmp_path, total_timesteps=16, resume=True, **flags)
    assert len(before) > 2**18 and (tmp_path / "episodes.csv").read_text().startswith(before)
