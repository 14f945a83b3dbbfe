"""Whatever ends a run, its work is kept, it says how to go on, and it leaves no process behind."""

import json
import os
import resource
import signal
from functools import partial
from pathlib import Path
from signal import SIGHUP, SIGINT, SIGKILL, SIGTERM
from typing import NamedTuple

import pytest
import torch
from programs import Program, advised_words, main, wrapped
from scripts import ALL, DDPG, DQN, PPO_MASK, checkpoint, each, episodes

from mask_tools import InputError, Run
from mask_tools.runs.signals import StopSignals
from mask_tools.stepping.workers import GRACE_SECONDS


class Fault(NamedTuple):
    env: dict
    workers: bool
    code: int
    says: tuple = ()
    traceback: bool = False


IN_THE_ENV = ("ConnectionError", "run_envs.py", "This came from env ")
FAULTS = {
    "raises": Fault({"how": "raise"}, False, 1, (*IN_THE_ENV, "the simulator went away"), traceback=True),
    "worker dies": Fault({"how": "die"}, True, 1, ("env 1, step", "died with exit code 3")),
    "SIGHUP": Fault({"signum": SIGHUP}, False, 129),
    "worker raises": Fault({"how": "raise"}, True, 1, (*IN_THE_ENV, "the simulator went away"), traceback=True),
    "unpicklable": Fault({"how": "unpicklable"}, True, 1, (*IN_THE_ENV, "_thread.lock"), traceback=True),
    "worker killed": Fault({"how": "killed"}, True, 1, ("env 1, step", "died with exit code -9")),
    "worker exits": Fault({"how": "exit"}, True, 1, ("env 1, step", "died with exit code 0")),
    "NaN reward": Fault({"how": "nan"}, True, 1, ("env 1, step", "the reward is nan")),
    "huge observation": Fault({"how": "huge"}, False, 1, ("the observation holds", "a huge number")),
    "SIGHUP to all": Fault({"signum": SIGHUP, "group": True}, True, 129),
    "SIGTERM to all": Fault({"signum": SIGTERM, "group": True}, True, 143),
    "SIGTERM, worker hangs": Fault({"signum": SIGTERM, "how": "hang"}, True, 143),
    "SIGTERM, env hangs": Fault({"signum": SIGTERM, "how": "hang"}, False, 143),
    "SIGINT to all, worker hangs": Fault({"signum": SIGINT, "group": True, "how": "hang"}, True, 130),
    "SIGTERM, worker dies": Fault({"signum": SIGTERM, "how": "die"}, True, 143, ("died with exit code 3",)),
}
# The rest differ from "raises" only in plumbing that all scripts share. With a replay buffer, more is saved.
CASES = [(script, name) for script in ALL for name in FAULTS if script is PPO_MASK or name == "raises"]
CASES += [(DQN, name) for name in ("worker dies", "SIGHUP", "SIGTERM, worker hangs")]


def breaking(script, run_dir, env, **flags):
    env = wrapped(script, "Breaks", **{key: int(value) if key == "signum" else value for key, value in env.items()})
    return script.flags(run_dir, **{"num_envs": 2, "total_timesteps": 100, "checkpoint_seconds": 9999} | env | flags)


@pytest.mark.parametrize(("script", "name"), CASES, ids=lambda value: getattr(value, "name", value))
def test_a_fault_saves_the_last_update_and_its_advice_finishes_the_run(script, name, tmp_path, monkeypatch):
    fault, run_dir = FAULTS[name], tmp_path / "a run's folder"
    flags = breaking(script, run_dir, fault.env, async_envs=fault.workers)
    code, output = Program(script, flags, grace=0.3 if "hangs" in name else 50).finish()
    assert code == fault.code, output
    assert [words for words in fault.says if words not in output] == [], output
    assert ("Traceback" in output) == fault.traceback and "learning-rate" not in output, output
    # Each of two envs has taken about 30 steps, and a rollout holds 16 at most.
    step = checkpoint(run_dir)["global_step"]
    assert 40 <= step <= (76 if "how" in fault.env else 101)
    assert f"stopped at step {step};" in output and not (run_dir / "result.json").exists()

    monkeypatch.setenv("MENDED", "")
    played = episodes(run_dir)
    main(script, advised_words(script, output))
    assert 100 <= json.loads((run_dir / "result.json").read_text())["global_step"] < 116
    assert played and episodes(run_dir)[: len(played)] == played


def test_the_grace_times_add_up_to_under_30_seconds():
    assert 2 * GRACE_SECONDS < 30  # for the update, and then for the workers


def test_what_is_saved_after_a_fault_is_what_the_last_update_left(tmp_path):
    flags = breaking(PPO_MASK, tmp_path / "broken", {"how": "raise"}, anneal_lr=False)
    with pytest.raises(ConnectionError):
        PPO_MASK.module.train(PPO_MASK.module.Args(**flags))
    saved = checkpoint(tmp_path / "broken")
    PPO_MASK.train(tmp_path / "sound", num_envs=2, anneal_lr=False, total_timesteps=48)  # three rollouts, of 58 steps
    torch.testing.assert_close(
        saved["state"]["agent"], checkpoint(tmp_path / "sound")["state"]["agent"], rtol=0, atol=0
    )


@each([DQN, DDPG])
def test_a_network_that_is_not_finite_is_not_saved_when_the_env_fails(script, tmp_path, monkeypatch):
    def spoil(run, *_):
        for weight in run.agent.parameters():
            weight.data.fill_(torch.nan)
        raise ConnectionError

    monkeypatch.setattr(script.module.Run, "finish", spoil)
    with pytest.raises(InputError, match="diverged"):
        script.train(tmp_path)
    assert not (tmp_path / "checkpoint.pt").exists()


@each([PPO_MASK, DQN])
def test_a_folder_with_nothing_worth_keeping_does_not_block_a_rerun(script, tmp_path):
    with pytest.raises(ConnectionError) as caught:
        script.train(tmp_path, **wrapped(script, "Breaks", how="raise", at=2))
    assert "stopped with no model saved" in caught.value.__notes__
    assert script.train(tmp_path)["global_step"] >= 64


def test_a_signal_during_the_evaluation_leaves_the_model_and_no_result(tmp_path):
    flags = breaking(PPO_MASK, tmp_path, {"signum": SIGTERM, "at": 200}, eval_episodes=10**6)
    code, output = Program(PPO_MASK, flags).finish()
    assert code == 143 and "go on with" in output and "Traceback" not in output
    assert checkpoint(tmp_path)["global_step"] >= 100 and not (tmp_path / "result.json").exists()


def test_a_second_ctrl_c_does_not_wait_for_a_hung_env(tmp_path):
    def press_twice():
        note = StopSignals.note
        StopSignals.note = lambda *values: (note(*values), print("noted"))

    flags = breaking(PPO_MASK, tmp_path, {"signum": SIGINT, "how": "hang"})
    program = Program(PPO_MASK, flags, grace=999, prepare=press_twice)
    program.read(until="noted")
    os.kill(program.process.pid, SIGINT)
    assert program.finish()[0] == 130 and checkpoint(tmp_path)["global_step"] >= 40


def test_under_nohup_a_hangup_is_ignored(tmp_path):
    flags = breaking(PPO_MASK, tmp_path, {"signum": SIGHUP, "group": True}, async_envs=True)
    code, output = Program(PPO_MASK, flags, prepare=partial(signal.signal, SIGHUP, signal.SIG_IGN)).finish()
    assert code == 0 and (tmp_path / "result.json").exists(), output


def test_training_from_python_gives_the_signal_handlers_back(tmp_path):
    before = [signal.getsignal(signum) for signum in (SIGINT, SIGTERM, SIGHUP)]
    PPO_MASK.train(tmp_path)
    assert [signal.getsignal(signum) for signum in (SIGINT, SIGTERM, SIGHUP)] == before


@pytest.mark.parametrize("helper", [None, "fork"])
def test_a_kill_leaves_no_hung_worker_and_no_lock(helper, tmp_path, monkeypatch):
    env = {"signum": SIGKILL, "how": "hang", "helper": helper}
    flags = breaking(PPO_MASK, tmp_path, env, async_envs=True, checkpoint_seconds=0)
    assert Program(PPO_MASK, flags | {"num_envs": 3}).finish()[0] == -SIGKILL
    monkeypatch.setenv("MENDED", "")
    assert PPO_MASK.train(tmp_path, resume=True, **wrapped(PPO_MASK, "Breaks"))["global_step"] >= 64


@pytest.mark.parametrize("helper", ["program", "fork"])
def test_an_env_in_a_worker_can_start_a_process_and_end_it(helper, tmp_path):
    flags = breaking(PPO_MASK, tmp_path, {"helper": helper}, async_envs=True, eval_episodes=0)
    code, output = Program(PPO_MASK, flags).finish()
    assert code == 0 and output.count("the helper has ended") == 2, output


def test_a_dead_worker_is_noticed_although_a_process_that_it_forked_lives_on(tmp_path):
    flags = breaking(PPO_MASK, tmp_path, {"helper": "fork", "how": "die"}, async_envs=True)
    program = Program(PPO_MASK, flags, grace=0.3)
    program.read(until="go on with")
    program.kill()
    assert "died with exit code 3" in program.finish()[1]


def test_a_process_that_the_env_forked_does_not_keep_the_lock_after_a_kill(tmp_path):
    program = Program(PPO_MASK, breaking(PPO_MASK, tmp_path, {"helper": "fork", "signum": SIGKILL}))
    os.waitid(os.P_PID, program.process.pid, os.WEXITED | os.WNOWAIT)
    try:
        assert PPO_MASK.train(tmp_path)["global_step"] >= 64
    finally:
        program.kill()
        program.finish()


def test_a_second_writer_is_refused_while_the_first_runs_and_a_reader_is_not(tmp_path):
    first = PPO_MASK.train(tmp_path, **wrapped(PPO_MASK, "Breaks", at=0))
    flags = breaking(PPO_MASK, tmp_path, {"how": "hang", "at": 1}, resume=True)
    program = Program(PPO_MASK, flags, prepare=announce_training)
    try:
        program.read(until="training")
        before = {path: path.read_bytes() for path in tmp_path.iterdir() if "tfevents" not in path.name}
        for _ in range(2):  # a refusal must not free the lock
            code, output = Program(PPO_MASK, flags).finish()
            assert code == 1 and "is taken: another process is writing to it" in output
        assert {path: path.read_bytes() for path in tmp_path.iterdir() if "tfevents" not in path.name} == before
        assert PPO_MASK.train(tmp_path, eval_only=True, **wrapped(PPO_MASK, "Breaks", at=0)) == first
    finally:
        program.kill()
        program.finish()


def announce_training():
    Run.should_train = lambda run: not print("training")


def test_runs_that_start_in_the_same_second_get_different_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("time.time", lambda: 1.7e9)
    args = PPO_MASK.module.Args(**PPO_MASK.flags("") | {"run_dir": None})
    folders = {PPO_MASK.module.train(args)["run_dir"] for _ in range(2)}
    assert len(folders) == 2 and all(Path(folder, "result.json").exists() for folder in folders)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@each([PPO_MASK, DQN])
def test_a_full_disk_is_named_and_the_old_checkpoint_survives(script, tmp_path):
    script.train(tmp_path)
    before = (tmp_path / "checkpoint.pt").read_bytes()
    (tmp_path / ".checkpoint.draft.pt").symlink_to("/dev/full")
    code, output = Program(script, script.flags(tmp_path, resume=True, total_timesteps=128)).finish()
    assert code == 1 and "No space left on device" in output and "Traceback" not in output
    assert (tmp_path / "checkpoint.pt").read_bytes() == before and not (tmp_path / ".checkpoint.draft.pt").is_symlink()
    main(script, [*advised_words(script, output), "--total-timesteps", "128"])
    assert checkpoint(tmp_path)["global_step"] >= 128


@pytest.mark.parametrize("first", ["episodes.csv", "events"])
def test_a_disk_that_fills_under_a_log_ends_the_run_with_the_cause(first, tmp_path):
    env = wrapped(PPO_MASK, "Says", info={"note": "x" * (500 if first == "episodes.csv" else 1)})
    PPO_MASK.train(tmp_path, **env)
    before = (tmp_path / "checkpoint.pt").read_bytes()
    flags = PPO_MASK.flags(tmp_path, resume=True, total_timesteps=10**6, log_info=("note",), **env)
    no_file_over_8_kb = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (8000, 8000))
    code, output = Program(PPO_MASK, flags, prepare=no_file_over_8_kb).finish()
    assert code == 1 and "File too large" in output, output
    assert (tmp_path / "checkpoint.pt").read_bytes() == before
    assert PPO_MASK.train(tmp_path, resume=True, total_timesteps=128, **env)["global_step"] >= 128
