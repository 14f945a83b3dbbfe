"""The doctor tests a mask against the env, and where two readings remain it gives both commands."""

import json
import sys
import warnings

import pytest
import suspects
from suspects import Bays
from test_doctor import briefly, diagnose, run  # noqa: F401

from benchmark import random_faults
from mask_tools import HotSeat, Versus, doctor, play
from mask_tools.checks import experiment
from mask_tools.checks.experiment import STATES, Try, weigh
from mask_tools.checks.plan import Plan, Refusal
from mask_tools.checks.readings import Reading
from mask_tools.errors import InputError, refuse_repeated_wrappers

BEST = 3.7  # the further of two free bays is bay 3 on average, so the best return is 4 * 0.97, and random play's 1.9


def commands(name, **kwargs):
    """The one command, or those of a doubt by the answer that each stands for."""
    try:
        return {"": diagnose(f"suspects:{name}", kwargs=kwargs)[0]}
    except doctor.Doubt as doubt:
        return {answer: plan.command() for answer, plan in doubt.answers.items()}


def learns_legally(command, **changes):
    Bays.illegal = 0
    score = run(command, steps=1500, **changes)["eval_return_mean"]
    return score > BEST and Bays.illegal == 0


@pytest.mark.parametrize("reaction", ["penalty", "ignore", "one", "array"])
@pytest.mark.parametrize("name", ["Bays", "many_bays"])
def test_an_inverted_mask_is_named_and_the_first_command_mends_it(name, reaction):
    first, *_ = commands(name, fault="inverted", reaction=reaction).values()
    assert '"invert": true' in first
    assert learns_legally(first)


def test_the_plain_command_of_that_doubt_is_the_control():
    _, plain = commands("Bays", fault="inverted").values()
    assert not learns_legally(plain)


@pytest.mark.parametrize("source", ["method:taken_mask", "info:taken"])
def test_an_env_that_gives_no_mask_is_refused_and_not_inverted_into_one_that_allows_all(source):
    wrapper = f'mask_tools:BatchMaskInInfo{{"source": "{source}", "invert": true}}'
    command = Plan("suspects:one_forgets", "{}", (wrapper,)).command()
    assert learns_legally(command, env_kwargs='{"forgets": false}')
    with pytest.raises(InputError, match="mask"):
        learns_legally(command)
    assert Bays.illegal == 0


def test_the_doctor_names_an_env_that_gives_no_mask():
    with pytest.raises(Refusal, match="holds nothing"):
        diagnose("suspects:one_forgets", mask_source="method:taken_mask")


@pytest.mark.parametrize("reaction", ["penalty", "one"])
@pytest.mark.parametrize("name", ["Bays", "many_bays"])
def test_a_late_mask_is_named(name, reaction, monkeypatch):
    monkeypatch.setattr(experiment, "STATES", STATES)
    with pytest.raises(Refusal, match="a step late"):
        diagnose(f"suspects:{name}", kwargs={"fault": "late", "reaction": reaction})


@pytest.mark.parametrize("reaction", ["penalty", "ignore", "one"])
def test_a_sound_mask_is_confirmed_without_a_note_and_a_loose_one_is_not(reaction):
    _, report = diagnose("suspects:Bays", kwargs={"reaction": reaction})
    assert "experiment: with info:action_mask, read as 1 for legal, the forbidden actions" in report
    assert "note" not in report
    try:
        _, report = diagnose("suspects:Bays", kwargs={"fault": "loose", "reaction": reaction})
    except Refusal as refusal:
        assert "illegal_action" in str(refusal)
    else:
        assert "too loose" in report or "could not be confirmed" in report


def test_without_evidence_a_plain_name_passes_and_one_of_two_meanings_is_asked_about():
    assert [answer.rpartition(" ")[2] for answer in commands("Indifferent")] == ["legal", "illegal"]
    assert "could not be confirmed" in diagnose("suspects:TugOfWar", one_player=True)[1]


def test_a_doubt_exits_with_its_question_and_each_command():
    question = r"what does info:action_mask hold\? The experiment suggests that the mask is inverted\."
    with pytest.raises(SystemExit, match=rf"(?s){question}\nIf .*\n  python .*\nIf .*\n  python"):
        doctor.main(doctor.Args("suspects:Bays", json.dumps({"fault": "inverted"})))


@pytest.mark.parametrize("gears, readings", [(2, 2), (3, 1)])
def test_padded_rows_train_and_are_asked_about_if_they_could_be_a_table(gears, readings):
    first, *others = commands("PaddedRows", gears=gears).values()
    assert '"form": "padded"' in first and 1 + len(others) == readings
    assert learns_legally(first)


@pytest.mark.parametrize("name", ["MasksApart", "InTensors", "vec_env", "TakenAttribute"])
def test_the_first_command_learns(name):
    first, *_ = commands(name).values()
    assert learns_legally(first)


@pytest.mark.parametrize(
    "name, options",
    [
        ("TakenAttribute", {"source": "attr:action_mask", "invert": True}),
        ("ListedInInfo", {"source": "info:valid_actions", "form": "indices"}),
    ],
)
def test_an_adapters_mask_counts_with_no_flag(name, options):
    wrapper = f"'mask_tools:MaskInInfo{json.dumps(options)}'"
    assert learns_legally(f"python {doctor.Plan('').words()[0]} --env-id suspects:{name} --env-wrapper {wrapper}")


def test_a_reward_from_one_side_is_asked_about_and_under_its_command_both_seats_learn_to_win():
    from extras.ppo_selfplay_mask import load

    def moves(answer):
        result = run(answers[answer], steps=2000, save_model=True)
        policy = load(result["run_dir"], HotSeat(suspects.TugOfWar()))
        return [policy(seat, [1, 1, 0]) for seat in (0, 1)]

    answers = commands("TugOfWar")
    assert moves("the reward is player 0's, whoever moved") == [1, 1]
    assert moves("the reward is player 1's, whoever moved") == [0, 0]
    assert "the reward is the mover's, and the others lose as much" in answers


@pytest.mark.parametrize(
    "name, kwargs, note",
    [
        ("Worn", {}, "a second reset with the same seed gave another first observation"),
        ("Heap", {"double": True}, "last() and `rewards` disagree"),
        ("Vast", {}, "scores all 50,000 actions at every step, though at most 2 were legal. List the candidates"),
    ],
)
def test_a_note_tells_of(name, kwargs, note):
    assert note in diagnose(f"suspects:{name}", kwargs=kwargs)[1]
    assert note not in diagnose("suspects:Heap")[1]


def test_a_run_trained_on_lists_of_moves_plays_and_is_an_opponent():
    folder = run(diagnose("suspects:Heap")[0], steps=2000, save_model=True)["run_dir"]
    player = f"extras.ppo_selfplay_mask:{folder}"
    results = play.match(suspects.Heap(), [player, "random"], games=20, seed=1)
    assert "win" in str(results)
    env = Versus(suspects.Heap(), player, seat="b")
    stones, info = env.reset(seed=1)
    assert stones == 3 and info["action_mask"].tolist() == [False, True, True]  # taking two is the winning move


def test_a_repeated_wrapper_flag_is_refused(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["doctor", "--env-wrapper", "a:B", "--env_wrapper", "a:C"])
    with pytest.raises(InputError, match="once"):
        refuse_repeated_wrappers()


def test_evidence_needs_four_states_and_hardly_any_against():
    plain, inverted = Reading("info:mask"), Reading("info:mask", invert=True)

    def state(paid_if_allowed, paid_if_not):
        paid = {True: paid_if_allowed, False: paid_if_not}
        return [Try({plain: ok, inverted: not ok}, False, False, False, paid[ok], bytes([ok])) for ok in paid]

    assert weigh([plain, inverted], [state(0, -1)] * 4).best == plain
    assert weigh([plain, inverted], [state(-1, 0)] * 4).best == inverted
    assert weigh([plain, inverted], [state(-1, 0)] * 3).best is None
    assert weigh([plain, inverted], [state(-1, 0)] * 9 + [state(0, -1)]).best is None


@pytest.mark.parametrize("number", range(0, 500, 64))
def test_a_random_env_trains_legally_or_is_warned_of_refused_or_named(number, monkeypatch):
    monkeypatch.setattr(experiment, "STATES", STATES)  # as many as a user gets
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert not random_faults.is_wrong(number, random_faults.outcome(number))
