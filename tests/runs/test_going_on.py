"""A resume with other flags, or with a long history."""

import json
import tracemalloc

from programs import wrapped
from scripts import PPO_MASK, checkpoint

from mask_tools.runs.checkpoints import read_checkpoint
from mask_tools.runs.episodes import rewind_episodes


def test_the_best_policy_of_another_task_is_set_aside_and_the_bar_starts_afresh(tmp_path, capsys):
    bests = []
    for steps, scale in ((64, 1000), (128, 10), (192, -1)):
        PPO_MASK.train(
            tmp_path, resume=True, eval_every=30, total_timesteps=steps, **wrapped(PPO_MASK, "Scaled", scale=scale)
        )
        assert json.loads(read_checkpoint(tmp_path, best=True)["args"]["env_kwargs"])["scale"] == scale
        bests.append((tmp_path / "best.pt").read_bytes())
    assert [(tmp_path / f"best-before-resume{n}.pt").read_bytes() for n in ("", "-2")] == bests[:2]
    assert "best.pt was chosen under other --env-kwargs" in capsys.readouterr().out


def test_the_same_keywords_in_other_spelling_keep_the_bar(tmp_path):
    PPO_MASK.train(tmp_path, eval_every=30, env_kwargs="{}")
    PPO_MASK.train(tmp_path, eval_every=30, env_kwargs="{ }", resume=True, total_timesteps=128, learning_rate=0.1)
    assert [path.name for path in tmp_path.glob("best*")] == ["best.pt"]


def test_init_from_does_not_count_on_a_resume(tmp_path, capsys):
    PPO_MASK.train(tmp_path)
    PPO_MASK.train(tmp_path, resume=True, init_from="elsewhere", total_timesteps=128)
    [line] = [line for line in capsys.readouterr().out.splitlines() if line.startswith("--init-from")]
    assert "is not used" in line and checkpoint(tmp_path)["args"]["init_from"] is None


def test_a_long_file_of_episodes_takes_no_more_memory_than_a_short_one(tmp_path):
    peaks = []
    for rows in (2_000, 20_000):
        path = tmp_path / "episodes.csv"
        path.write_text("step,return,length\n" + "".join(f"{step},1.5,3\n" for step in range(1, rows + 1)))
        tracemalloc.start()
        rewind_episodes(path, rows - 1, [])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert len(path.read_text().splitlines()) == rows
    assert peaks[1] < 1.2 * peaks[0]
