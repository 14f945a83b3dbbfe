"""The doctor tests conditional masks and bounds by experiment, and finds linear constraints."""

import pytest
from test_doctor import briefly, diagnose, run  # noqa: F401

from mask_tools import doctor
from mask_tools.checks import experiment
from mask_tools.checks.plan import Refusal


@pytest.fixture(autouse=True)
def few_states(monkeypatch):
    monkeypatch.setattr(experiment, "EPISODES", 16)


@pytest.mark.parametrize(("reaction", "sign"), [("raise", "were refused"), ("penalty", "")])
def test_sound_parts_are_confirmed_and_train(reaction, sign):
    command, report = diagnose("mixed_envs:Pumps", kwargs={"reaction": reaction, "as_dict": True})
    for what in ("mask of part 'pump'", "bounds of part 'amount'"):
        assert f"experiment: with the {what} as given, the forbidden actions {sign}" in report
    assert "note" not in report and "extras/ppo_bounded.py" in command
    assert run(command, steps=64)["eval_return_mean"] > -7  # an illegal action costs 5, of four in an episode


@pytest.mark.parametrize(
    ("fault", "reaction", "kind", "cause"),
    [
        ("inverted", "penalty", doctor.Doubt, "follows the mask of part 0 inverted"),
        ("late", "penalty", doctor.Doubt, "follows the mask of part 0 of the step before"),
        ("inverted", "raise", Refusal, "In an experiment with the mask of part 0 inverted"),
        ("late", "raise", Refusal, "an illegal action.*a step late"),
    ],
)
def test_a_faulty_mask_is_named(fault, reaction, kind, cause):
    with pytest.raises(kind, match=cause):
        diagnose("mixed_envs:Pumps", kwargs={"fault": fault, "reaction": reaction})


def test_bounds_that_are_too_loose_by_a_hair_are_found():
    with pytest.raises(Refusal, match=r"Part 1 was within its bounds.* too loose"):
        diagnose("mixed_envs:Pumps", kwargs={"fault": "loose"})


def test_a_flat_mask_beside_fixed_boxes_gets_its_flag():
    command, report = diagnose("mixed_envs:Dials")
    assert command.endswith("--bounds-source none") and "mask of part 1 as given" in report
    assert run(command, steps=64)["eval_return_mean"] == 0


def test_linear_constraints_get_their_adapter():
    command, report = diagnose("benchmark.tasks.linear:Blend")
    assert command.endswith("--env-wrapper mask_tools:LinearConstraints") and "were refused" in report
    assert run(command, steps=64)["eval_return_mean"] > 0


def test_masks_that_allow_a_wait_are_confirmed_with_one_note_that_says_so(monkeypatch):
    monkeypatch.setattr(experiment, "DEPTH", 8)
    _, report = diagnose("envs:Harvest-v0")
    assert all(f"experiment: with the mask of part {part} as given" in report for part in range(3))
    assert report.count("note") == 1 and "right for a wait or a pass. If it is illegal, the mask of part 1" in report
