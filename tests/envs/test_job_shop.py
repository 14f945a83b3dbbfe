import csv
import json
import re

import numpy as np
import pytest
from scripts import PER_ACTION

from benchmark.outside.envs import FT06_DURATIONS, FT06_MACHINES
from envs import schedules
from envs.job_shop import Instance, JobShop, read_instance
from envs.schedules import Operation, checked_makespan, operations_of

SMALL = Instance(np.array([[0, 1], [0, 1], [1, 0]]), np.array([[3.0, 2], [1, 4], [2, 2]]))
STANDARD = "3 2\n0 3 1 2\n0 1 1 4\n1 2 0 2\n"
TAILLARD = "Nb of jobs, Nb of Machines, Time seed\n 3 2 8405 3981 8 8\nTimes\n3 2\n1 4\n2 2\nMachines\n1 2\n1 2\n2 1\n"


def play(shop, seed=0):
    """At random. Each copy's first return, checked makespan and first bound."""
    rng = np.random.default_rng(seed)
    obs, _ = shop.reset(seed=seed)
    bounds = shop.bound
    returns = np.zeros(shop.num_envs)
    makespans = np.full(shop.num_envs, np.nan)
    while np.isnan(makespans).any():
        assert np.isfinite(obs["rows"]).all()
        obs, reward, ended, _, info = shop.step((obs["action_mask"] * rng.random(shop.legal.shape)).argmax(1))
        returns += reward * np.isnan(makespans)
        for copy in np.flatnonzero(ended & np.isnan(makespans)):
            makespans[copy] = checked_makespan(*operations_of(shop, copy))
            assert makespans[copy] == info["makespan"][copy]
    return returns, makespans, bounds


def test_an_episode_by_hand():
    shop = JobShop(instance=SMALL, patience=0.5)
    obs, _ = shop.reset()
    assert shop.bound == 8  # machine 1's work
    # Each choice is between two jobs for one machine. The last two operations leave none, and are not asked about.
    for legal, job in ([0, 1], 1), ([1, 2], 2), ([0, 2], 0), ([0, 1], 1):
        assert np.flatnonzero(obs["action_mask"]).tolist() == legal
        obs, reward, ended, _, _ = shop.step([job])
        assert reward == 0
    assert ended
    assert shop.starts.tolist() == [[[1, 6], [0, 2], [0, 4]]]


@pytest.mark.parametrize("keywords", [{}, {"jobs": 1, "machines": 1}, {"jobs": 7, "machines": 3, "patience": 1}])
def test_schedules_are_feasible_and_a_return_is_the_first_bound_less_the_makespan(keywords):
    returns, makespans, bounds = play(JobShop(20, **keywords))
    assert returns == pytest.approx(bounds - makespans)


def test_random_play_never_beats_the_known_optimum_of_ft06_and_comes_near():
    _, makespans, _ = play(JobShop(1000, instance=Instance(np.array(FT06_MACHINES), np.array(FT06_DURATIONS))))
    assert 55 <= makespans.min() <= 58


@pytest.mark.parametrize(
    ("change", "message"),
    [({"start": 0, "end": 2}, "same job"), ({"start": 4, "end": 6}, "same time"), ({"end": 7}, "should take 2")],
)
def test_the_check_finds_each_kind_of_fault(change, message):
    starts = [[1, 6], [0, 2], [0, 4]]
    schedule = [
        Operation(job, step, SMALL.machines[job, step], starts[job][step], starts[job][step] + duration)
        for (job, step), duration in np.ndenumerate(SMALL.durations)
    ]
    assert checked_makespan(SMALL, schedule) == 8
    with pytest.raises(ValueError, match="each operation once"):
        checked_makespan(SMALL, schedule[1:])
    schedule[1] = schedule[1]._replace(**change)
    with pytest.raises(ValueError, match=message):
        checked_makespan(SMALL, schedule)


@pytest.mark.parametrize(
    "content",
    [
        STANDARD.encode(),
        TAILLARD.encode(),
        b"3 2\n3 2\n1 4\n2 2\n\n1 2\n1 2\n2 1",
        b"#+++\n# instance 3 by 2, M\xfcller\n" + STANDARD.replace("\n", "  # note\r\n").encode(),
        f" +++++\n instance tiny3\n +++++\n Someone's 3x2 instance (Table 1, instance 5)\n{STANDARD}+++ EOF".encode(),
        "3,2,,\r\n0,3,1,2\r\n0,1.0,1,4\r\n1,2,0,2\r\n,,,\r\n".encode("utf-8-sig"),
        b"3 jobs 2 machines\n" + STANDARD[4:].encode(),
        b"Machines: 2, jobs: 3\n" + STANDARD[4:].encode(),
        b"A shop of 3 jobs and 2 machines\n" + STANDARD.encode(),
        b"3 2 (jobs, machines)\n% machine, duration\n" + STANDARD[4:].encode(),
        b"3 2 // tiny\n" + STANDARD[4:].replace(" ", ", ").encode(),
        re.sub(r"\d", lambda digit: f"{int(digit[0]):.18e}", STANDARD).encode(),  # as NumPy saves it
        b'"3";"2";"";""\n0;3,0;1;2\n0;1;1;4,00\n1;2;0;2',
        b"3\t2\r1\t3\t2\t2\t-1\t-1\r1\t1\t2\t4\t-1\t-1\r2\t2\t1\t2\t-1\t-1\r",
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(content, tmp_path):
    (tmp_path / "shop").write_bytes(content)
    machines, durations = read_instance(tmp_path / "shop")
    assert np.array_equal(machines - machines.min(), SMALL.machines)
    assert np.array_equal(durations, SMALL.durations)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TAILLARD * 2, 'holds 2 instances: give "index"'),
        (STANDARD[:-8], "announces 3 jobs, but only 2"),
        (STANDARD.replace("1 4", "1 4O"), "line 3: '4O' is no number"),
        (STANDARD.replace("1 4", "1"), "line 3: 3 numbers are not pairs"),
        (STANDARD.replace("1 4", "2 4"), "line 3: machine 2 is not one of 0 to 1"),
        (STANDARD.replace("1 4", "1 -4"), "negative"),
        (TAILLARD[:-4], "Taillard's 6 lines"),
        ("1,4\n0,3,1,,2,,3,4", "line 2: a cell between two numbers is empty"),
        ("1\t4\n0\t3\t1\t\t2\t\t3\t4", "line 2: a cell between two numbers is empty"),
        ("1 3\n0 3 1 2,5 2 1,5", "line 2: its numbers can be read in two ways"),
        ("1;2\n0;3;1;1,200", "line 2: its numbers can be read in two ways"),
        ("1;2\n0;3;1;1.200", "line 2: its numbers can be read in two ways"),
        ("1,3\n0,3,1,2,#N/A,4", "line 2: '#N/A' is no number"),
        ("2 3 1.5\n2 1 1 5 2 2 3 3 4\n1 2 1 6 3 2", r"flexible job shop \(.fjs\), which is not supported"),
        ("1 1000000000000\n0 3", "expected 1 lines"),
        ("", "no line of numbers"),
    ],
)
def test_a_faulty_file_is_refused_with_the_cause(text, message, tmp_path):
    (tmp_path / "shop").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_instance(tmp_path / "shop")


def test_a_comma_between_semicolons_is_a_decimal_mark(tmp_path):
    (tmp_path / "shop").write_text("1;6\n0;3;1;2,5;2;1,5;3;4;4;4;5;2")
    assert read_instance(tmp_path / "shop").durations.tolist() == [[3, 2.5, 1.5, 4, 4, 2]]


def test_weights_from_random_shops_schedule_a_file_of_another_size(tmp_path, capsys):
    # The second job is short, and the third visits machine 1 twice.
    (tmp_path / "shop").write_text(TAILLARD + "3 3\n1 5 2 1 3 1\n2 4\n1 2 3 0 1 2\n")
    PER_ACTION.train(tmp_path / "run", "envs.job_shop:JobShop", {"jobs": 4, "machines": 4})
    shop = {"file": str(tmp_path / "shop"), "index": 1}
    PER_ACTION.train(tmp_path / "run", "envs.job_shop:JobShop", shop, eval_only=True, eval_best_of=16)
    schedules.main(tmp_path / "run")
    assert "feasible, with a makespan of 9" in capsys.readouterr().out  # machine 1 has 9 to do
    with open(tmp_path / "run/schedule.csv") as file:
        assert [row["machine"] for row in csv.DictReader(file)] == list("1232131")
    assert (tmp_path / "run/schedule.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("has_hash", [True, False])
def test_a_schedule_is_refused_once_its_file_has_changed(has_hash, tmp_path):
    shop, run = tmp_path / "shop", tmp_path / "run"
    shop.write_text(STANDARD)
    PER_ACTION.train(run, "envs.job_shop:JobShop", {"file": str(shop)})
    PER_ACTION.train(run, "envs.job_shop:JobShop", {"file": str(shop)}, eval_only=True, eval_best_of=16)
    edits = ["2 2\n0 3 1 2\n1 2 0 2\n"]
    if has_hash:
        edits.append(STANDARD.replace("1 2 0 2", "1 2 0 1"))  # which leaves the actions legal and the return the same
    else:
        stored = json.loads((run / "best_episodes.json").read_text())
        (run / "best_episodes.json").write_text(json.dumps({key: stored[key] for key in stored if key != "sha256"}))
    for text in edits:
        shop.write_text(text)
        with pytest.raises(SystemExit, match="made for another instance"):
            schedules.main(run)
    assert not (run / "schedule.csv").exists()
    shop.write_text(STANDARD)
    assert checked_makespan(*schedules.replay(run, 0)) == 8
