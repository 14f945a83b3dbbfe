"""The scripts as programs: copied, killed, signalled and tracked."""

import os
import shutil
import signal

from scripts import (
    DQN,
    PPO_BOUNDED,
    PPO_MASK,
    ROOT,
    checkpoint,
    command_line,
    each,
    episodes,
    fingerprint,
    finish,
    start,
    wait_for,
)


@each([DQN])  # each start of Python takes seconds
def test_a_copy_runs_elsewhere_on_a_local_env_and_resumes_after_sigkill(script, tmp_path):
    shutil.copy(script.path, tmp_path / "mine.py")
    shutil.copy(ROOT / "tests/toy_envs.py", tmp_path)
    run_dir = tmp_path / "run"
    flags = script.flags(run_dir, total_timesteps=10**9, checkpoint_seconds=0)
    process = start(["mine.py", *command_line(flags)], tmp_path, path=ROOT)
    wait_for(lambda: (run_dir / "checkpoint.pt").exists() and checkpoint(run_dir)["global_step"] > 0, process)
    process.kill()
    assert finish(process)[0] == -signal.SIGKILL
    total = checkpoint(run_dir)["global_step"] + 100
    assert script.train(run_dir, total_timesteps=total, resume=True)["global_step"] >= total
    steps = [int(row["step"]) for row in episodes(run_dir)]
    assert steps == sorted(steps) and steps[0] < 20 and steps[-1] > total - 20


def test_an_extra_script_finds_the_package_in_a_clone_that_is_not_installed(tmp_path):
    code, output = finish(start([PPO_BOUNDED.path, "--gamma", "2"], tmp_path, path=""))
    assert (code, output) == (1, "error: --gamma must be from 0 to 1, not 2.0\n")


def test_ctrl_c_to_the_process_group_saves_before_exit(tmp_path):
    flags = PPO_MASK.flags(tmp_path, total_timesteps=10**9, checkpoint_seconds=9999, async_envs=True)
    process = start([PPO_MASK.path, *command_line(flags)], tmp_path)
    wait_for(lambda: (tmp_path / "episodes.csv").exists() and episodes(tmp_path), process)
    os.killpg(process.pid, signal.SIGINT)
    code, output = finish(process)
    assert code == 128 + signal.SIGINT and "Traceback" not in output
    assert f"stopped at step {checkpoint(tmp_path)['global_step']};" in output


def test_spawned_workers_give_the_same_run(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import multiprocessing; multiprocessing.set_start_method('spawn')")
    words = command_line(DQN.flags(tmp_path / "spawned", async_envs=True, num_envs=2))
    code, output = finish(start([DQN.path, *words], ROOT / "tests", path=tmp_path))
    assert code == 0, output
    DQN.train(tmp_path / "here", num_envs=2)
    assert fingerprint(tmp_path / "spawned") == fingerprint(tmp_path / "here")


def test_a_local_envs_folder_that_hides_ours_is_named_without_a_traceback(tmp_path):
    (tmp_path / "envs").mkdir()
    (tmp_path / "envs/__init__.py").touch()
    code, output = finish(start([PPO_MASK.path, "--no_cuda"], tmp_path))
    assert code == 1 and "Traceback" not in output
    assert output.startswith("error: cannot make") and f"{tmp_path}/envs/__init__.py" in output and "hides" in output
