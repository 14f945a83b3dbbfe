"""What runs assume of the system and of other people's code."""

import errno
import fcntl
import json
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import gymnasium as gym
import pytest
import torch
import toy_envs
from programs import Program
from scripts import PPO_MASK, checkpoint

from mask_tools.runs import signals
from mask_tools.stepping.making import global_generators_kept


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_without_flock_a_run_warns_and_another_hosts_marker_does_not_hold_it_up(code, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", refuse)
    (tmp_path / "lock").write_text("12345\nanother-host\n")
    with pytest.warns(UserWarning, match="has no locks"):
        assert PPO_MASK.train(tmp_path, resume=True)["global_step"] >= 64


def test_on_windows_the_timer_interrupts_and_does_not_kill(monkeypatch):
    monkeypatch.setattr(os, "kill", lambda *_: pytest.fail("on Windows this ends the process"))
    old = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), monkeypatch.context() as patch:
            patch.setattr(sys, "platform", "win32")
            signals.press_ctrl_c()
    finally:
        signal.signal(signal.SIGINT, old)


def test_an_evaluation_touches_only_the_gpu_in_use(monkeypatch):
    touched = []
    pretend = {"is_initialized": lambda: True, "device_count": lambda: 8, "current_device": lambda: 3}
    pretend |= {"get_rng_state": touched.append, "set_rng_state": lambda state, device: touched.append(device)}
    for name, function in pretend.items():
        monkeypatch.setattr(torch.cuda, name, function)
    with global_generators_kept():
        pass
    assert touched == [3, 3]


class Signals(gym.Wrapper):
    """Sends SIGTERM to the run's process group at its 20th step, and leaves a file once it has closed, slowly."""

    def __init__(self, folder, group, everyone):
        super().__init__(toy_envs.Masked())
        self.folder, self.group, self.everyone, self.count = folder, group, everyone, 0

    def step(self, action):
        self.count += 1
        if self.count == 20:
            os.killpg(self.group, signal.SIGTERM)
            if self.everyone:  # as Slurm does
                os.kill(os.getpid(), signal.SIGTERM)
        return super().step(action)

    def close(self):
        if self.count:
            time.sleep(0.3)
            Path(self.folder, f"closed-{os.getpid()}").touch()


def alone(folder):
    return Signals(folder, os.getpgrp(), False)


def vectored(num_envs, folder, everyone):
    group = os.getpgrp()
    return gym.vector.AsyncVectorEnv([lambda: Signals(folder, group, everyone)] * num_envs)


def stopped(tmp_path, env, kwargs, prepare=lambda: None, **flags):
    flags |= {"env_id": f"{__name__}:{env}", "env_kwargs": json.dumps({"folder": str(tmp_path)} | kwargs)}
    flags = PPO_MASK.flags(tmp_path / "run", num_envs=2, total_timesteps=500, **flags)
    code, output = Program(PPO_MASK, flags, prepare=prepare).finish()
    assert code == 143 and "Traceback" not in output, output
    assert checkpoint(tmp_path / "run")["global_step"] > 0
    return len(list(tmp_path.glob("closed-*")))


@pytest.mark.parametrize(("everyone", "closed"), [(False, 2), (True, 0)])
def test_sigterm_to_the_group_of_an_async_vector_env(everyone, closed, tmp_path):
    assert stopped(tmp_path, "vectored", {"everyone": everyone}) == closed


def test_sigterm_to_the_group_under_a_fork_server(tmp_path):
    def prepare():
        multiprocessing.set_start_method("forkserver", force=True)
        os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
        multiprocessing.set_forkserver_preload([__name__])  # so that torch is imported once

    assert stopped(tmp_path, "alone", {}, prepare, async_envs=True) == 2
