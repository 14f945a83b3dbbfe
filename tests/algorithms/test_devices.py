"""No script mixes devices. A pretend GPU shows that without a real one, though nothing about kernels or speed."""

import importlib
from dataclasses import fields

import numpy as np
import pytest
import torch
from fake_gpu import GPU, FakeGpu
from scripts import ALPHAZERO, DQN, EVERY_SCRIPT, PER_ACTION, PPO_FULL, PPO_MASK, ROOT, SELFPLAY, TEAM, each

MINIMAL = sorted(path.stem for path in ROOT.glob("minimal/*.py"))


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    with FakeGpu() as mode:
        yield mode


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + torch.ones(2),
        lambda x: x[:1].exp() * torch.from_numpy(np.ones(1)),
        lambda x: torch.nn.Linear(2, 1)(x),
        lambda x: torch.nn.Linear(2, 1).to(GPU)(x.cpu()),
        lambda x: torch.ones(2)[x.long()],
        lambda x: x.numpy(),
        np.asarray,
    ],
)
def test_the_pretend_gpu_refuses_what_a_real_one_does(gpu, mistake):
    x = torch.ones(2, device=GPU)
    assert (torch.nn.Linear(2, 1).to(GPU)(x) * torch.tensor(2.0)).device == GPU
    with pytest.raises((RuntimeError, TypeError), match=r"two devices|GPU"):
        mistake(x)


@each([*EVERY_SCRIPT, ALPHAZERO])
def test_a_full_script_trains_evaluates_and_resumes_across_devices(script, gpu, tmp_path):
    for steps, cuda in ((48, True), (96, False), (144, True)):
        gpu.calls_on_gpu = 0
        result = script.train(tmp_path, cuda=cuda, resume=True, total_timesteps=steps, eval_every=40, eval_episodes=1)
        assert result["global_step"] >= steps
        assert (gpu.calls_on_gpu > 0) == cuda


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        (PPO_MASK, {"env_id": "envs:Harvest-v0", "sparse_obs": True, "learn_mask": True, "eval_unmasked": True}),
        (PPO_MASK, {"env_id": "envs:Packing-v0", "clip_vloss": True, "target_kl": 1.0}),
        (PPO_FULL, {"env_id": "envs:Harvest-v0", "sparse_obs": True}),
        (SELFPLAY, {"env_id": "envs.connect_four:ConnectFour", "cnn": "hwc", "kl_coef": 0.1, "barrier_coef": 0.1}),
        (PER_ACTION, {"env_id": "item_envs:Network", "eval_best_of": 2}),
        (TEAM, {"env_id": "team_envs:Board"}),
        (TEAM, {"unit_ids": True}),
        (DQN, {"env_id": "envs:CardsAEC-v0", "dueling": True}),
    ],
)
def test_the_optional_paths(script, flags, gpu, tmp_path):
    script.train(tmp_path, cuda=True, env_kwargs="{}", eval_episodes=1, eval_max_steps=30, **flags)
    assert gpu.calls_on_gpu > 0


@pytest.mark.parametrize("name", MINIMAL)
def test_a_minimal_script(name, gpu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = importlib.import_module(f"minimal.{name}")
    short = {"total_timesteps": 64, "num_envs": 2, "num_steps": 8, "learning_starts": 16, "update_epochs": 1}
    short |= {"num_minibatches": 2, "eval_episodes": 1, "eval_max_steps": 30}
    module.train(module.Args(**{field.name: short[field.name] for field in fields(module.Args) if field.name in short}))
    assert gpu.calls_on_gpu > 0
