"""The doctor's own command trains each shape of env, and where none would be right it gives none."""

import importlib
import json
import math
import os
import re
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import pytest
import shape_envs
import tyro

from mask_tools import doctor
from mask_tools.checks import experiment, random_play
from mask_tools.checks.plan import Refusal
from mask_tools.errors import InputError

ROOT = Path(__file__).parents[2]
STACK = 'gymnasium.wrappers:FrameStackObservation{"stack_size": 2}'
QUICK = {"num_envs": 8, "num_steps": 16, "learning_rate": 0.03, "learning_starts": 64, "train_frequency": 8}
QUICK |= {"hidden_sizes": (16,), "batch_size": 32, "eval_episodes": 16, "cuda": False, "save_model": False}
QUICK |= {"num_minibatches": 2}


@pytest.fixture(autouse=True)
def briefly(tmp_path, monkeypatch):
    monkeypatch.setattr(random_play, "STEPS", 90)
    monkeypatch.setattr(random_play, "SECONDS", math.inf)
    monkeypatch.setattr(experiment, "STATES", 12)
    monkeypatch.setattr(experiment, "SECONDS", 60)  # so that a busy machine gathers the same evidence
    monkeypatch.chdir(tmp_path)


def diagnose(name, wrappers=(), kwargs=None, **flags):
    """The command, and the report as text."""
    report = doctor.Report()
    env_id = name if ":" in name or "-v" in name else f"shape_envs:{name}"
    plan = doctor.diagnose(doctor.Args(env_id, json.dumps(kwargs or {}), tuple(wrappers), **flags), report)
    return plan.command(), str(report)


def named_wrapper(text):
    return re.search(r"--env-wrapper '(.*?)'", str(text))[1]


def run(command, steps=500, script=None, **changes):
    """Parses the command as a shell and its script would, and trains with settings for a tiny task."""
    python, path, *words = shlex.split(command)
    assert python == "python"
    name = ".".join(Path(path).resolve().relative_to(ROOT).with_suffix("").parts)
    module = importlib.import_module(script or name)
    args = tyro.cli(module.Args, args=words)
    settings = {flag: value for flag, value in QUICK.items() if hasattr(args, flag)} | changes
    folder = f"run-{len(os.listdir())}"
    return module.train(replace(args, total_timesteps=steps, run_dir=folder, **settings))


@pytest.mark.parametrize(
    "name, expected",
    [
        ("OtherKey", "--mask-source obs:mask"),
        ("DeepKey", "--mask-source obs:hall.action_mask"),
        ("Listed", "--mask-source method:getLegalMoves --mask-indices"),
        ("Generated", '"source": "attr:legal_moves", "form": "indices"'),
        ("ListsLocked", '"form": "indices", "invert": true'),
        ("Inverted", '"invert": true'),
        ("Additive", '"source": "info:extra.logit_mask", "form": "additive"'),
        ("AllActionsToo", "--mask-source method:valid_moves"),
        ("AllActionsUnderAUsualName", "--mask-source method:valid_moves"),
        ("Private", "--mask-source method:_get_action_mask"),
        ("Shaped", "Shaped --mask-source info:action_mask"),
        ("Squad", "Squad --mask-source info:action_mask"),
        ("Levers", "Levers --mask-source info:action_mask"),
        ("Pairs", "--env-wrapper mask_tools:JointActions"),
        ("PairsListed", '"form": "combinations"'),
        ("InTuple", "--env-wrapper mask_tools:FlatActions"),
        ("InDict", "--env-wrapper mask_tools:FlatActions"),
        ("RowThenColumn", "ppo_full_mask.py"),
        ("FourValues", "--env-wrapper mask_tools:OldGym"),
        ("NoSeed", "--env-wrapper mask_tools:OldGym"),
        ("NoInfo", "--env-wrapper mask_tools:OldGym"),
        ("Ancient", "mask_tools:OldGym --mask-source method:valid_actions --mask-indices"),
        ("ManyDoors", "--mask-source info:legal_action_mask"),
        ("ManyLists", "--mask-source method:legal_actions --mask-indices"),
        ("same_step", "--mask-source obs:mask"),
    ],
)
def test_the_command_learns_and_sends_no_masked_action(name, expected):
    command, _ = diagnose(name)
    assert expected in command
    assert run(command)["eval_return_mean"] == 3


def test_without_learning_the_same_command_does_not_reach_the_best_return():
    assert run(diagnose("Listed")[0], learning_rate=0.0)["eval_return_mean"] < 2.5


def test_a_mask_of_one_row_for_several_components_learns():
    command, _ = diagnose("Squad", kwargs={"shape": [1, 24]})
    assert run(command)["eval_return_mean"] == 3


def test_a_batched_env_learns_with_dqn_too():
    command, _ = diagnose("ManyDoors")
    assert run(command, script="dqn_mask")["eval_return_mean"] == 3


def test_switches_are_said_to_be_read_as_may_be_on(capsys):
    command, report = diagnose("Levers")
    run(command, steps=1)
    assert "may be on" in report
    assert "may be on" in capsys.readouterr().out


@pytest.mark.parametrize("transposed", [False, True])
def test_the_env_shows_which_way_a_square_table_is_read(transposed):
    command, _ = diagnose("Square", kwargs={"transposed": transposed})
    assert ('"transpose": true' in command) == transposed
    assert run(command)["eval_return_mean"] == 3


@pytest.mark.parametrize("name", ["OtherKey", "DeepKey", "InDict"])
def test_frames_are_stacked_over_a_mask_in_the_observation(name):
    command, _ = diagnose(name, [STACK])
    assert run(command, steps=750)["eval_return_mean"] == 3


def test_the_old_api_is_adapted_under_the_users_wrappers_and_those_of_gymnasium_make(monkeypatch):
    spec = gym.envs.registration.EnvSpec("FourValues-v0", shape_envs.FourValues, max_episode_steps=2)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    with pytest.warns():  # Gymnasium's checker objects to the old step
        command, _ = diagnose(spec.id, [STACK])
    assert command.index("OldGym") < command.index("FrameStack")
    assert run(command)["eval_return_mean"] == 2


@pytest.mark.parametrize("script", ["extras.ppo_selfplay_mask", "dqn_mask"])
@pytest.mark.parametrize(
    "name, adapter, best",
    [("Relay", "AgentDicts", 1.5), ("SideBySide", "TakeTurns", 3), ("AskByAgent", "GameMask", 3)],
)
def test_games_learn_in_both_self_play_scripts(name, adapter, best, script):
    command, _ = diagnose(name)
    assert f"mask_tools:{adapter}" in command
    assert run(command, 1500, script, learning_rate=0.01)["eval_return_mean"] == best  # over both seats


def test_hot_seat_self_play_learns_to_leave_a_multiple_of_four():
    from extras.ppo_selfplay_mask import load
    from mask_tools import HotSeat

    command, report = diagnose("Matches")
    assert "read as the mover's" in report
    result = run(command, steps=3000, save_model=True)
    policy = load(result["run_dir"], HotSeat(shape_envs.Matches()))
    for left in (1, 2, 3, 5, 6, 7, 9, 10, 11):
        assert (left - policy(left, [1, left > 1, left > 2], deterministic=True) - 1) % 4 == 0


def test_a_mover_under_another_name_is_found_and_any_other_alternation_is_told():
    command, _ = diagnose("WhiteToMove")
    assert '{"player": "attr:_white_to_move", "players": [true, false]}' in command
    run(command, steps=1)
    command, report = diagnose("MoverUnnamed")
    assert "HotSeat" not in command
    assert "ppo_selfplay_mask.py" in diagnose("MoverUnnamed", [named_wrapper(report)])[0]


def test_an_inverted_mask_that_the_env_does_not_enforce_trains_with_the_wrapper_that_the_refusal_names():
    with pytest.raises(Refusal) as refusal:
        diagnose("LenientInverted")
    assert run(diagnose("LenientInverted", [named_wrapper(refusal.value)])[0])["eval_return_mean"] == 3


def test_a_reward_for_a_reset_is_told_and_left_out_of_the_random_return():
    _, report = diagnose("batched_envs:taxed")
    assert "the step after an end gave a reward" in report
    assert -300 < float(report.partition("random return: ")[2].split()[0]) < -190  # two or three steps


@pytest.mark.parametrize(
    "kwargs, expected",
    [
        ({"players": ["X", "O", "Z"]}, '"players": ["X", "O", "Z"]}'),
        ({"players": [1, -1], "pays": "first"}, '"players": [1, -1], "reward": "first"}'),
        ({"players": [1, 2], "pays": "each"}, '"players": [1, 2]}'),
    ],
)
def test_hot_seat_players_and_rewards_are_worked_out(kwargs, expected):
    command, _ = diagnose("Matches", kwargs=kwargs)
    assert expected in command
    run(command, steps=1)


def test_a_position_or_a_clock_is_not_taken_for_turns_and_the_user_can_overrule():
    assert "HotSeat" not in diagnose("Wanderer")[0]
    assert "HotSeat" not in diagnose("Matches", one_player=True)[0]


@pytest.mark.parametrize("name", ["envs.connect_four:ConnectFour", "classic/tictactoe-v3"])
def test_games_that_need_no_adapter_get_none(name):
    command, _ = diagnose(name)
    assert command.endswith(f"ppo_selfplay_mask.py --env-id {name} --mask-source obs:action_mask")
    run(command, steps=1)


@pytest.mark.parametrize(
    "name, expected",
    [
        ("BoxReplaced", "--bounds-source space"),
        ("BoxEdited", "--bounds-source space"),
        ("BoundsMethod", "--bounds-source method:get_action_limits"),
        ("BoundsKey", "--bounds-source info:tank.bounds"),
        ("BoundsAttributes", "--bounds-source attr:min_action,max_action"),
        ("OneSideInInfo", '{"high": "info:action_high"}\' --bounds-source info:action_bounds'),
        ("ArenaBounds", "--bounds-source none"),
    ],
)
def test_the_command_keeps_inside_the_bounds(name, expected):
    command, _ = diagnose(name)
    assert command.endswith(expected)
    run(command, steps=100)  # which raises at an action outside


def test_an_empty_mask_in_a_live_state_ends_the_episode_and_the_doubt_is_told():
    command, report = diagnose("DeadEnd")
    assert "should wait instead" in report
    assert run(command)["eval_return_mean"] == 2


def test_an_idle_unit_trains_with_the_wrapper_that_the_refusal_names():
    with pytest.raises(Refusal, match="no value of component 4") as refusal:
        diagnose("IdleUnit")
    assert run(diagnose("IdleUnit", [named_wrapper(refusal.value)])[0])["eval_return_mean"] == 3


@pytest.mark.parametrize(
    "name, flags, cause",
    [
        ("Bare", {}, "no action mask"),
        ("NotAtReset", {}, r"reset\(\) must give a mask too"),
        ("LenientUnnamed", {}, "obs:1 has the form of a mask. If it is one, say --mask-source obs:1"),
        ("TwoByTwo", {}, "(?s)1 for legal.*first component first.*last component first"),
        ("MoverNotAtReset", {}, r"info:to_play alternates.*reset\(\)"),
        ("batched_envs:Walks", {"kwargs": {"declared": "nothing"}}, "autoreset_mode.*SAME_STEP.*NEXT_STEP"),
        ("TwoMasks", {}, "info:mask and info:legal .* disagree"),
        ("AllActionsOnly", {}, "valid_moves failed.*board"),
        ("Lies", {}, "is locked.*The mask was info:action_mask"),
        ("Squad", {"kwargs": {"shape": [8, 3]}}, "rows do not end where components"),
        ("NeedsConfig", {}, "--env-kwargs"),
        ("Doors", {"wrappers": ["mask_tools:Missing"]}, "cannot apply --env-wrapper"),
        ("Doors", {"mask_source": "info:typo"}, "info:typo holds nothing"),
        ("Matches", {"kwargs": {"pays": "second"}}, "from one player's side"),
        ("Tank", {}, "no action bounds.*\n.*it overflows"),
        ("VagueLimit", {}, "info:max_price may bound the action"),
        ("BoxEdited", {"bounds_source": "none"}, "the Box moves"),
    ],
)
def test_no_command_is_given_where_none_would_be_right(name, flags, cause):
    with pytest.raises(Refusal, match=cause):
        diagnose(name, **flags)


@pytest.mark.parametrize(
    "kwargs, cause", [({"declared": "NextStep"}, "SAME_STEP"), ({"final_obs": False}, "final_obs")]
)
def test_a_same_step_reset_that_breaks_its_contract_trains_with_no_command(kwargs, cause):
    with pytest.raises((Refusal, InputError), match=cause):
        run(diagnose("batched_envs:Walks", kwargs={"mode": "SameStep", **kwargs})[0])


def test_the_user_can_settle_a_doubt():
    assert run(diagnose("Unnamed", mask_source="obs:1")[0])["eval_return_mean"] == 3
    assert diagnose("TwoMasks", mask_source="info:mask")[0].endswith("--mask-source info:mask")
    assert diagnose("Lenient", mask_source="none")[0].endswith("--mask-source none")


def test_the_report_gives_the_legal_share_and_the_random_return(monkeypatch):
    monkeypatch.setattr(random_play, "STEPS", 1500)
    _, report = diagnose("Doors")
    figures = dict(line.split(": ", 1) for line in report.splitlines())
    assert float(figures["legal share"].partition("%")[0]) == pytest.approx(100 * 3.5 / 6, abs=2)
    # With 1 + Binomial(5, 1/2) doors open, the paying one is drawn with probability 63 / 192.
    assert float(figures["random return"].split()[0]) == pytest.approx(3 * 63 / 192, abs=0.12)
    assert "steps/s" in figures["speed"]


def test_a_refusal_exits_with_the_cause_and_prints_no_command(capsys):
    with pytest.raises(SystemExit, match="error: no action mask"):
        doctor.main(doctor.Args("shape_envs:Bare"))
    assert "python" not in capsys.readouterr().out


def test_a_command_that_fails_its_trial_is_not_given(capsys, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "")  # so the trial's process cannot import the env
    with pytest.raises(SystemExit, match=r"(?s)failed in a trial.*No module named 'shape_envs'"):
        doctor.main(doctor.Args("shape_envs:Doors"))
    assert "--env-id" not in capsys.readouterr().out


def test_from_another_folder_the_last_line_is_a_shell_command_and_nothing_is_left_behind(tmp_path):
    kwargs = {"config": {"name": "it's $(touch oops)\n; `here`"}}
    words = ["--env-id", "shape_envs:NeedsConfig", "--env-kwargs", json.dumps(kwargs, indent=1)]
    paths = {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}
    done = subprocess.run(
        [sys.executable, "-m", "mask_tools.doctor", *words], env=os.environ | paths, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    command = done.stdout.splitlines()[-1]
    echoed = subprocess.check_output(["sh", "-c", f"printf '%s\\n' {command}"], text=True).splitlines()
    assert echoed[:2] == ["python", str(ROOT / "ppo_mask.py")]
    assert json.loads(echoed[echoed.index("--env-kwargs") + 1]) == kwargs
    assert not os.listdir(tmp_path)
    run(command, steps=1)


def test_in_the_clone_the_script_has_its_short_path(monkeypatch):
    monkeypatch.chdir(ROOT)
    assert diagnose("Relay")[0].startswith("python extras/ppo_selfplay_mask.py ")
