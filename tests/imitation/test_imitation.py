"""extras/imitate_mask.py with a live teacher, and what the student's script then does with the run."""

import math
import pickle
import sys

import numpy as np
import pytest
import torch
from pupils import imitate
from scripts import IMITATE, PPO_FULL, PPO_MASK, checkpoint, spy

import ppo_mask
from envs import vault
from extras import imitate_mask, ppo_per_action, ppo_team_mask
from mask_tools import InputError, Labels, export
from mask_tools.imitating.labels import LabelBuffer

LONGER = {"total_timesteps": 256, "num_envs": 8, "num_updates": 16, "eval_episodes": 16}


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    flags = LONGER | {"total_timesteps": 512, "gamma": 0.0, "label_smoothing": 0.3}
    return folder, imitate(folder, "pupils:Signs", teacher="pupils:read_sign", **flags)


def test_the_loss_is_the_masked_cross_entropy_and_a_forced_move_costs_nothing():
    logits = torch.tensor([[[0.0, math.log(3), 9]], [[5.0, -5, 0]]], requires_grad=True)
    dist = ppo_mask.CategoricalMasked(logits, torch.tensor([[[True, True, False]], [[False, True, False]]]))
    action = torch.tensor([[1], [1]])
    assert imitate_mask.cross_entropy(dist, action, 0.0).item() == pytest.approx(-math.log(0.75))
    loss = imitate_mask.cross_entropy(dist, action, 0.2)  # whose target is (0.1, 0.9)
    assert loss.item() == pytest.approx(-0.9 * math.log(0.75) - 0.1 * math.log(0.25))
    loss.backward()
    assert logits.grad.flatten().tolist() == pytest.approx([0.15, -0.15, 0, 0, 0, 0], abs=1e-6)


def test_the_clone_matches_its_teacher_and_without_learning_does_not(clone, tmp_path):
    folder, result = clone
    assert (result["teacher_return_mean"], result["eval_return_mean"], result["held_out_agreement"]) == (4, 4, 1)
    assert [ppo_mask.load(folder)(sign + 5, [1] * 4) for sign in range(4)] == [10, 11, 12, 13]
    control = imitate(tmp_path, "pupils:Signs", teacher="pupils:read_sign", learning_rate=0.0, eval_episodes=16)
    assert control["teacher_return_mean"] == 4 and control["held_out_agreement"] < 0.8


def test_the_critic_knows_the_clones_own_play_in_the_unit_that_ppo_goes_on_with(clone, tmp_path):
    """With 0.3 spread over three legal actions, the clone is right 0.8 of the time, and its teacher always."""
    folder, _ = clone
    agent, scale = ppo_mask.load(folder).agent, checkpoint(folder)["state"]["reward_scale"]
    assert (agent.get_value(torch.arange(4)) * scale["scale"]).mean().item() == pytest.approx(0.8, abs=0.1)
    PPO_MASK.train(tmp_path, "pupils:Signs", init_from=str(folder), total_timesteps=24)
    assert checkpoint(tmp_path)["state"]["reward_scale"]["blocks"][:, 0].sum() == 512 + 24


def test_the_students_script_exports_and_evaluates_the_run_but_does_not_resume_it(clone, tmp_path):
    folder, _ = clone
    export.main(export.Args(folder, tmp_path / "policy.pt2"))
    policy = torch.export.load(tmp_path / "policy.pt2").module()
    assert policy(torch.tensor([8, 5]), torch.ones(2, 4, dtype=torch.bool)).tolist() == [13, 10]
    assert PPO_MASK.train(folder, "pupils:Signs", eval_only=True)["eval_return_mean"] == 4
    with pytest.raises(InputError, match="--init-from"):
        PPO_MASK.train(folder, "pupils:Signs", resume=True)


def test_ppo_passes_the_flawed_teacher_from_its_clone_and_alone_earns_nothing(tmp_path):
    env = {"doors": 8}  # the teacher earns (15 / 16) ** 8 = 0.6, and random play 4 ** -8
    flags = {"total_timesteps": 2048, "num_envs": 8, "num_steps": 32, "num_updates": 24, "batch_size": 64}
    imitate(tmp_path / "clone", "envs:Vault-v0", env, teacher="envs.vault:apprentice", **flags)
    flags = {"num_envs": 8, "num_steps": 32, "update_epochs": 4, "learning_rate": 0.02, "eval_episodes": 30}
    start = {"init_from": str(tmp_path / "clone"), "total_timesteps": 8000}
    assert PPO_MASK.train(tmp_path / "on", "envs:Vault-v0", env, **flags, **start)["eval_return_mean"] == 1
    assert (
        PPO_MASK.train(tmp_path / "alone", "envs:Vault-v0", env, **flags, total_timesteps=8000)["eval_return_mean"] == 0
    )


def test_the_apprentice_fails_at_the_first_sign_and_no_other():
    env = vault.VaultEnv()
    outcomes = set()
    for seed in range(200):
        obs, _ = env.reset(seed=seed)
        outcomes.add((obs[0], env.step(vault.apprentice(obs, env.action_masks()))[2]))
    assert outcomes == {(sign, sign == 0) for sign in range(16)}


@pytest.mark.parametrize("dagger", [True, False])
def test_only_dagger_labels_states_that_the_teacher_never_reaches(dagger, tmp_path, monkeypatch):
    added = spy(monkeypatch, LabelBuffer, "add")
    imitate(tmp_path, "pupils:Ledge", teacher="pupils:careful", dagger=dagger, total_timesteps=64, learning_rate=0.0)
    pairs = {(int(obs), int(action)) for (_, labels), _ in added for obs, _, action in zip(*labels)}
    assert pairs == ({(0, 0), (1, 2)} if dagger else {(0, 0)})


def test_a_conditional_student_learns_under_the_masks_of_the_teachers_prefix(tmp_path):
    result = imitate(tmp_path, "pupils:Pairs", student="ppo_full_mask", teacher="pupils:pair", **LONGER)
    assert result["eval_return_mean"] == result["held_out_agreement"] == 1
    assert PPO_FULL.module.load(tmp_path)(2, [1] * 6).tolist() == [3, 1]


def test_a_team_learns_and_its_idle_units_are_not_labelled(tmp_path):
    flags = LONGER | {"student": "extras/ppo_team_mask.py", "teacher": "pupils:dearest_pair"}
    assert imitate(tmp_path, "envs:Crates-v0", **flags)["held_out_agreement"] > 0.9
    obs = np.array([[1, 0, 0, 1, 1, 0, 0, 0], [1, 0, 0, 0, 1, 0, 0, 1], [0, 0, 0, 0, 2, 0, 0, 1]], np.float32)
    assert ppo_team_mask.load(tmp_path)(obs, obs[:, :4], deterministic=True)[:2].tolist() == [0, 0]


def test_a_student_of_items_learns_from_the_raw_observations_of_a_batched_env(tmp_path):
    flags = LONGER | {"student": "extras.ppo_per_action", "teacher": "pupils:most_work"}
    result = imitate(tmp_path, "envs.job_shop:JobShop", {"jobs": 5, "machines": 3}, **flags)
    assert result["held_out_agreement"] > 0.85
    assert ppo_per_action.load(tmp_path).args.hidden_sizes == (16,)


def test_graphs_of_changing_size_are_learned_from(tmp_path):
    flags = {"student": "extras.ppo_per_action", "teacher": "pupils:first_legal", "total_timesteps": 48}
    assert imitate(tmp_path, "item_envs:Tangle", **flags)["global_step"] == 48


@pytest.mark.parametrize("teacher", ["method:expert", "info:hint", "saved run"])
def test_a_teacher_may_be_in_the_env_or_a_saved_run_even_with_workers(teacher, clone, tmp_path):
    teacher = f"ppo_mask:{clone[0]}" if teacher == "saved run" else teacher
    result = imitate(tmp_path, "pupils:Signs", teacher=teacher, async_envs=teacher != "info:hint")
    assert result["teacher_return_mean"] == 4


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({}, "either --teacher or --demonstrations"),
        ({"teacher": "random", "demonstrations": "a.npz"}, "either --teacher or --demonstrations"),
        ({"teacher": "pupils:always_ten"}, r"always_ten, in env \d at step \d+: the mask forbids the action 10,"),
        ({"teacher": "pupils:first_legal"}, "the mask forbids the action [01],"),
        ({"teacher": "pupils:repeat"}, r"\[2, 2\] is no action of Discrete"),
        ({"teacher": "pupils:nobody"}, "no function nobody"),
        ({"teacher": "method:nobody"}, "method:nobody is not in the env"),
        ({"teacher": "random", "label_smoothing": 2.0}, "--label-smoothing must be from 0 to 1"),
        ({"student": "nowhere.py"}, "cannot import --student nowhere.py"),
        ({"student": "dqn_mask"}, "cannot learn from a teacher"),
        ({"student": "extras.ppo_selfplay_mask"}, "cannot learn from a teacher"),
        ({"student": "extras.ppo_lstm_mask"}, "--student extras.ppo_lstm_mask"),
    ],
)
def test_a_bad_teacher_or_student_is_named(flags, message, tmp_path):
    with pytest.raises(InputError, match=message):
        imitate(tmp_path, "pupils:Signs", **flags)


def test_a_component_that_the_prefix_forbids_is_named(tmp_path):
    with pytest.raises(InputError, match=r"forbids the action 2 for component 1, and allows \[1 3\]"):
        imitate(tmp_path, "pupils:Pairs", student="ppo_full_mask", teacher="pupils:repeat")


def edited(folder, old, new):
    text = PPO_MASK.path.read_text()
    assert old in text
    (folder / "my_ppo.py").write_text(text.replace(old, new))
    return str(folder / "my_ppo.py")


def test_an_edited_copy_learns_and_the_run_keeps_both_scripts(tmp_path):
    student = edited(tmp_path, "nn.Tanh()", "nn.Softsign()")
    result = imitate(tmp_path / "run", "pupils:Signs", student=student, teacher="method:expert", **LONGER)
    assert result["eval_return_mean"] == 4
    assert "Softsign" in (tmp_path / "run/student.py").read_text()
    assert (tmp_path / "run/script.py").read_text() == IMITATE.path.read_text()
    with pytest.raises(InputError, match="--script"):
        export.main(export.Args(tmp_path / "run", tmp_path / "policy.pt2"))


def test_a_copy_that_acts_by_other_logits_than_are_trained_is_refused(tmp_path):
    student = edited(tmp_path, "self.distribution(self.actor(", "self.distribution(-self.actor(")
    with pytest.raises(InputError, match=r"does not follow the logits of Flat\.decisions"):
        imitate(tmp_path / "run", "pupils:Signs", student=student, teacher="method:expert")


def command(monkeypatch, *words):
    monkeypatch.setattr(sys, "argv", ["imitate_mask.py", *map(str, words)])
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    return imitate_mask.Args.from_command_line()


def test_the_command_takes_the_students_env_and_network_flags_but_none_of_ppo(monkeypatch):
    args = command(monkeypatch, "--student", "extras/ppo_per_action.py", "--attention", "--num-steps", "3")
    assert (args.env_id, args.attention, args.num_steps, args.form) == ("envs.job_shop:JobShop", True, 3, "items")
    assert pickle.loads(pickle.dumps(args)) == args  # as for a worker that is not forked
    with pytest.raises(SystemExit):
        command(monkeypatch, "--clip-coef", "0.1")


def test_a_run_resumes_with_its_flags_and_only_with_its_teacher(tmp_path, monkeypatch):
    imitate(tmp_path, "pupils:Signs", teacher="method:expert")
    words = ["--run-dir", tmp_path, "--resume", "--env-id", "pupils:Signs", "--total-timesteps", 32]
    with pytest.raises(InputError, match=r"repeat .* --teacher method:expert"):
        imitate_mask.train(command(monkeypatch, *words))
    assert imitate_mask.train(command(monkeypatch, *words, "--teacher", "method:expert"))["global_step"] == 32
    assert checkpoint(tmp_path)["args"]["hidden_sizes"] == (16,)


def test_the_buffer_keeps_the_latest_labels_with_a_choice():
    buffer = LabelBuffer(3)
    for first in 0, 3:
        mask = torch.tensor([[True, True], [True, False], [True, True]])
        buffer.add(Labels(first + torch.arange(3), mask, torch.zeros(3, 1).long()))
    assert len(buffer) == 3 and set(buffer.sample(100).obs.tolist()) == {2, 3, 5}


def test_a_run_in_which_every_move_is_forced_has_no_agreement(tmp_path):
    result = imitate(tmp_path, "toy_envs:Masked", {"n": 2}, teacher="random")
    assert result["held_out_agreement"] is None and result["eval_return_mean"] == result["teacher_return_mean"]
