"""--track, through the real wandb in its offline mode."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import wandb
from programs import Program, wrapped
from scripts import PPO_MASK, checkpoint, scalars

from mask_tools import InputError, Run


@pytest.fixture(autouse=True)
def wandb_writes_only_here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path))


def leet(*words):
    return json.loads(subprocess.check_output([sys.executable, "-m", "wandb", "leet", *map(str, words)]))


def states():
    return [run["state"] for run in leet("runs", "wandb")["runs"]]


def history(folder, key):
    return [row[key] for row in leet("history", "--keys", key, folder)["rows"]]


def tracked(prepare=lambda: None, env=None, **flags):
    flags = PPO_MASK.flags("run", track=True, total_timesteps=120) | wrapped(PPO_MASK, "Breaks", **env or {}) | flags
    return Program(PPO_MASK, flags, prepare=prepare).finish()


def signal_at(step, signum, to_all):
    """Once the run has logged and saved `step`. To all is as a scheduler does it, wandb's own process included."""

    def log(run, metrics, real=Run.log):
        real(run, metrics)
        if run.step == step:
            run.save()
            children = " ".join(path.read_text() for path in Path("/proc/self/task").glob("*/children")).split()
            assert children, "wandb has a process of its own"
            for pid in [*(children if to_all else []), os.getpid()]:
                os.kill(int(pid), signum)

    return lambda: setattr(Run, "log", log)


def test_wandb_gets_the_curves_the_videos_and_a_model_that_loads(tmp_path):
    def keep_the_artifact():
        def download(run, artifact, real=wandb.Run.log_artifact):
            (tmp_path / "artifact").mkdir()
            for name, entry in artifact.manifest.entries.items():
                shutil.copy(entry.local_path, tmp_path / "artifact" / name)
            real(run, artifact)

        wandb.Run.log_artifact = download

    flags = PPO_MASK.flags("run", track=True, total_timesteps=120, eval_every=50, capture_video=True)
    code, output = Program(PPO_MASK, flags, prepare=keep_the_artifact).finish()
    assert code == 0 and states() == ["finished"], output
    [folder] = tmp_path.glob("wandb/offline-run-*")
    for tag in ("charts/episodic_return", "eval/episodic_return"):
        assert history(folder, tag) == pytest.approx(scalars("run")[tag])
    assert list(folder.glob("files/media/videos/*.mp4"))
    for best in (False, True):
        sent, kept = (PPO_MASK.module.load(name, best=best).agent.actor[0].weight for name in ("artifact", "run"))
        assert sent.equal(kept)


needs_proc = pytest.mark.skipif(not Path("/proc/thread-self/children").exists(), reason="needs Linux's /proc")


@needs_proc
@pytest.mark.parametrize("to_all", [False, True], ids=["to the script", "to all its processes"])
def test_sigterm_gives_143_and_a_run_that_is_not_finished(to_all):
    code, output = tracked(signal_at(48, signal.SIGTERM, to_all))
    assert code == 143 and "go on with" in output and "Traceback" not in output, output
    assert checkpoint("run")["global_step"] == 48 and "finished" not in states()


@needs_proc
def test_a_run_that_is_killed_and_resumed_keeps_its_id_and_has_no_gap(tmp_path):
    assert tracked(signal_at(72, signal.SIGKILL, to_all=True))[0] == -signal.SIGKILL
    code, output = tracked(resume=True)
    assert code == 0, output
    folders = sorted(tmp_path.glob("wandb/offline-run-*"))
    assert [checkpoint("run")["wandb_id"] in folder.name for folder in folders] == [True, True]
    assert set(history(folders[-1], "global_step")) == {24, 48, 72, 96, 120}
    assert history(folders[-1], "losses/entropy") == pytest.approx(scalars("run")["losses/entropy"])


def test_a_wandb_that_cannot_start_is_named_and_leaves_the_folder_free(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(InputError, match=r"--track failed: .*WANDB_MODE=offline"):
        PPO_MASK.train(tmp_path / "run", track=True)
    assert not (tmp_path / "run").exists()
