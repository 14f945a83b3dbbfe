"""Ordinary edits of the optimiser, the loss and the flags do what they would do in any PyTorch program."""

import itertools
import sys
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from editing import (
    A_FLAG,
    EDITABLE,
    LAST_NETWORK,
    LAYOUTS,
    LOG,
    OPTIMIZER,
    after,
    also_saved,
    before,
    edited,
    has_learned,
    instead_of,
    loaded_actions,
    loaded_agent,
    part,
    rewrite,
    take_logged,
)
from scripts import DDPG, command_line, each
from torch.optim.optimizer import register_optimizer_step_pre_hook


@pytest.fixture
def on_step():
    """`on_step(watch)` has `watch(optimizer)` called before each step of any optimiser."""
    with ExitStack() as stack:
        yield lambda watch: stack.enter_context(register_optimizer_step_pre_hook(lambda one, *_: watch(one)))


@each(EDITABLE)
def test_adamw_with_a_scheduler_logs_the_rate_in_use_and_resumes_its_schedule(script, tmp_path, on_step):
    name = "q_optimizer" if script is DDPG else "optimizer"
    copy = edited(
        script,
        rewrite(rf"{name} = torch\.optim\.Adam\(", lambda line: line.replace("Adam(", "AdamW(")),
        also_saved("scheduler", f"scheduler = torch.optim.lr_scheduler.ExponentialLR({name}, 0.5)"),
        after(LOG, "scheduler.step()"),
    )
    used = []
    on_step(lambda one: used.append(one.param_groups[0]["lr"]) if type(one) is torch.optim.AdamW else None)
    logged = []
    for total in (48, 96):
        copy.train(tmp_path, learning_rate=0.01, anneal_lr=False, total_timesteps=total, resume=True)
        logged += take_logged(tmp_path, "charts/learning_rate")
    assert len(logged) >= 4
    assert logged == pytest.approx([0.01 * 0.5**update for update in range(len(logged))])
    assert [rate for rate, _ in itertools.groupby(used)] == pytest.approx(logged)


@each(EDITABLE)
def test_a_group_of_weights_keeps_its_own_rate_while_the_first_anneals(script, tmp_path, on_step):
    name, network = ("actor_optimizer", "agent.actor") if script is DDPG else ("optimizer", "agent")
    code = f"""
        first, *others = {network}.parameters()
        groups = [{{"params": others}}, {{"params": [first], "lr": 10 * args.learning_rate}}]
        {name} = torch.optim.Adam(groups, lr=args.learning_rate)
    """
    copy = edited(script, instead_of(OPTIMIZER, code))
    used = []
    on_step(lambda one: used.append([group["lr"] for group in one.param_groups]))
    for total in (48, 96):
        copy.train(tmp_path, learning_rate=0.001, total_timesteps=total, resume=True)
    slow, fast = np.transpose([rates for rates in used if len(rates) == 2])
    assert slow[0] == 0.001 and slow[-1] < 0.0005
    assert set(fast) == {0.01}


@each(EDITABLE)
def test_a_frozen_layer_stays_as_it_is_also_after_a_resume(script, tmp_path):
    layout = LAYOUTS[script.name]
    copy = edited(script, after(LAST_NETWORK, f"self.{layout.first}.requires_grad_(False)"))
    for total in (24, 48):
        copy.train(tmp_path, total_timesteps=total, resume=True)
        assert not has_learned(copy, part(copy.agent, layout.first))
        assert has_learned(copy, part(copy.agent, layout.head))


@each(EDITABLE)
def test_a_projection_that_leaves_a_weight_transposed_in_memory_is_saved(script, tmp_path):
    layer = LAYOUTS[script.name].first
    project = f"agent.{layer}.weight.data = torch.linalg.qr(agent.{layer}.weight.data).Q"
    copy = edited(script, before(LOG, project))
    copy.train(tmp_path)
    assert not part(copy.agent, layer).weight.is_contiguous()
    weight = part(loaded_agent(copy, tmp_path), layer).weight
    torch.testing.assert_close(weight.T @ weight, torch.eye(weight.shape[1]))


@each(EDITABLE)
def test_a_logged_gradient_norm_is_that_of_the_last_step(script, tmp_path, on_step):
    head = LAYOUTS[script.name].head
    copy = edited(script, before(LOG, f'metrics["losses/grad_norm"] = agent.{head}.weight.grad.norm()'))
    norms = []

    def watch(optimizer):
        weight = part(copy.agent, head).weight
        if any(weight is held for held in optimizer.param_groups[0]["params"]):
            norms.append(np.linalg.norm(weight.grad.numpy()))

    on_step(watch)
    copy.train(tmp_path, total_timesteps=48)
    assert norms[-1] > 0
    assert take_logged(tmp_path, "losses/grad_norm")[-1] == pytest.approx(norms[-1], rel=1e-5)


@each(EDITABLE)
def test_flags_of_ones_own_may_be_zero_or_negative_and_are_remembered(script, tmp_path, monkeypatch):
    copy = edited(
        script,
        after(A_FLAG, "warmup: int = 5\nbonus: float = 1.0"),
        before(LOG, 'metrics["charts/mine"] = args.bonus + args.warmup'),
    )
    first = copy.flags(tmp_path, warmup=0, bonus=-2.5)
    again = {"env_id": first["env_id"], "run_dir": tmp_path, "resume": True, "total_timesteps": 72}
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # which reading the flags replaces
    for flags in (first, again):
        monkeypatch.setattr(sys, "argv", ["my_script.py", *command_line(flags)])
        copy.module.train(copy.module.Args.from_command_line())
        assert set(take_logged(tmp_path, "charts/mine")) == {-2.5}


@each(EDITABLE)
def test_load_builds_the_network_with_a_flag_of_ones_own(script, tmp_path):
    mlp = LAYOUTS[script.name].mlp
    copy = edited(
        script,
        before("@dataclass", "from dataclasses import field"),
        after(A_FLAG, "slopes: list[float] = field(default_factory=list)"),
        after(LAST_NETWORK, f"self.{mlp}.extend([nn.LeakyReLU(slope) for slope in args.slopes])"),
    )
    copy.train(tmp_path, slopes=[-0.5])
    assert getattr(part(loaded_agent(copy, tmp_path), mlp)[-1], "negative_slope", None) == -0.5
    loaded_actions(copy, tmp_path)
