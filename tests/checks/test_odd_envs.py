"""Unusual interfaces get the command that trains them, or a refusal with the next step."""

import re

import numpy as np
import pytest
from gymnasium import spaces
from test_doctor import briefly, diagnose, run  # noqa: F401

from mask_tools.checks.plan import Refusal
from mask_tools.errors import InputError
from mask_tools.reading.bounds import parse_bounds


@pytest.mark.parametrize(
    "name, kwargs, best",
    [
        ("Choir", {}, 15),
        ("HoarseChoir", {}, 12),
        ("HoarseChoir", {"leaves": True}, 12),
        ("Rowers", {}, 8),
        ("Rowers", {"pays_each": True}, 8),
    ],
)
def test_a_teams_command_reaches_its_best_return(name, kwargs, best):
    command, report = diagnose(f"odd_envs:{name}", kwargs=kwargs)
    assert "ppo_team_mask.py" in command
    assert "the forbidden actions were refused" in report and "note" not in report
    result = run(command, steps=2500, learning_rate=0.01, hidden_sizes=(64,), num_minibatches=4)
    assert result["eval_return_mean"] == pytest.approx(best, abs=0.5)


def test_openspiel_through_shimmy_is_refused_and_our_adapter_gets_self_play():
    with pytest.raises(Refusal, match=r"mask_tools[.:]OpenSpiel"):
        diagnose("odd_envs:through_shimmy")
    command, report = diagnose("mask_tools:OpenSpiel", kwargs={"game": "tic_tac_toe"})
    assert "ppo_selfplay_mask.py" in command and "disagree" not in report


def test_bounds_are_read_from_a_box():
    limits = spaces.Box(np.float32([-1, 0]), np.float32([2, 0.5]))
    assert parse_bounds(limits, spaces.Box(-9, 9, (2,))).tolist() == [[-1, 0], [2, 0.5]]
    with pytest.raises(InputError, match=r"of shape \(3,\)"):
        parse_bounds(limits, spaces.Box(-9, 9, (3,)))


def test_a_method_that_gives_a_box_is_found_under_any_likely_name():
    command, _ = diagnose("odd_envs:FeasibleCistern")
    assert command.endswith("--bounds-source method:get_feasible_action_space")


def test_bounds_from_a_box_are_kept_and_learned_within():
    command, _ = diagnose("odd_envs:DynamicCistern")
    plain = command.removesuffix(" --bounds-source method:dynamic_action_space")  # the script finds this name unaided
    assert plain != command
    assert run(plain, steps=1500, learning_rate=0.01, train_frequency=2)["eval_return_mean"] > 5  # random play: below 0


@pytest.mark.parametrize("shape", [[], [1]])
def test_a_box_of_whole_numbers_takes_a_mask(shape):
    command, _ = diagnose("odd_envs:Dial", kwargs={"shape": shape})
    assert run(command)["eval_return_mean"] == 1


def test_an_inverted_mask_over_a_box_of_integers_gets_a_command_that_trains():
    command, report = diagnose("odd_envs:BackwardDial")
    assert "MaskInInfo" in str(command) and re.search(r"were refused in (\d+) of the \1 states", report)
    assert run(command, steps=3000, learning_rate=0.01)["eval_return_mean"] == 1


@pytest.mark.parametrize("name, kwargs", [("Endless", {}), ("Dial", {"high": 2**63 - 1})])
def test_too_many_actions_are_refused_before_a_mask_is_read(name, kwargs):
    with pytest.raises(Refusal, match="limit is"):
        diagnose(f"odd_envs:{name}", kwargs=kwargs)


def test_turns_get_self_play_unless_one_player_is_declared_and_then_the_command_declares_it_too():
    assert "HotSeat" in diagnose("Matches")[0]
    command, _ = diagnose("Matches", one_player=True)
    assert run(command)["eval_return_mean"] == 1  # a lone player always takes the last match
    with pytest.raises(InputError, match="--one-player"):
        run(command.replace(" --one-player", ""))


def test_a_side_that_changes_now_and_then_is_asked_about():
    with pytest.raises(Refusal, match=r"attr:side may show turns.*HotSeat.*--one-player"):
        diagnose("odd_envs:ExtraTurns")
    assert "ppo_mask.py" in diagnose("odd_envs:ExtraTurns", one_player=True)[0]


def test_a_conditional_mask_of_a_tuple_learns():
    assert run(diagnose("odd_envs:Course")[0])["eval_return_mean"] == 1


def test_a_list_of_all_actions_does_not_stand_in_for_a_mask_that_fails():
    with pytest.raises(Refusal, match="method:legal_moves failed"):
        diagnose("odd_envs:BrokenBesideAll")
