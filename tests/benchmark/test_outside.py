"""benchmark.outside: the same time and the same evaluation for every learner, and tables of what is stored."""

import numpy as np
import pytest
from torch.optim.optimizer import register_optimizer_step_pre_hook

from benchmark import store, training
from benchmark.outside import envs, main, report, runs, tasks
from benchmark.peers import maskable_ppo as peer
from envs.knapsack import KnapsackEnv

SMALL = {"num_envs": 2, "num_steps": 4, "num_minibatches": 1, "update_epochs": 1, "learning_rate": 0.002}


class Ticking(training.Clock):
    """A second passes between two readings."""

    readings = 0

    def read(self):
        self.used = self.readings
        self.readings += 1
        return self.used / self.seconds


def small_knapsack():
    def read(obs, _):
        return obs | {"action_mask": env.action_masks()}

    env = KnapsackEnv(8)
    return envs.AsDict(env, read, **env.observation_space.spaces)


KNAPSACK = tasks.Task("small", small_knapsack, 5, "", None)


@pytest.mark.parametrize("learner", ["ours", "peer"])
def test_both_libraries_anneal_and_stop_by_the_clock(learner, monkeypatch):
    rates = []
    clock = Ticking(4, lambda policy: tasks.score(KNAPSACK, policy))
    with register_optimizer_step_pre_hook(lambda optimizer, *_: rates.append(optimizer.param_groups[0]["lr"])):
        if learner == "ours":
            steps = runs.train_ours(KNAPSACK, 1, SMALL, clock)
        else:
            monkeypatch.setattr(peer, "NUM_ENVS", 2)
            monkeypatch.setattr(peer, "TUNED", {"n_steps": 4, "batch_size": 8, "n_epochs": 1})
            steps = peer.train(KNAPSACK, 1, True, clock)
    assert rates == pytest.approx([0.002, 0.0015, 0.001, 0.0005], rel=0.1)  # the last step is rounded up
    assert steps == 32
    assert [used for used, score in clock.curve if score > 0] == [1, 2, 3, 4]


def test_the_clock_counts_cpu_time_from_its_first_reading_and_stands_still_for_the_judge(monkeypatch):
    clock = training.Clock(20, lambda policy: 7)
    monkeypatch.setattr(training.time, "process_time", iter([100.0, 105.0, 150.0, 155.0]).__next__)
    assert [clock.read(), clock.read()] == [0, 0.25]
    clock.judge_if_due(lambda: None)
    assert (clock.read(), clock.curve) == (0.5, [(5, 7)])


def test_the_evaluation_is_each_instances_first_episode_and_refuses_an_illegal_action():
    env = KnapsackEnv(8)
    total = 0.0
    for instance in range(5):
        env.reset(seed=tasks.EVAL_SEED + instance)
        while env.action_masks().any():
            total += env.step(env.action_masks().argmax())[1]
    assert tasks.score(KNAPSACK, tasks.first_fit) == pytest.approx(total / 5)
    with pytest.raises(ValueError, match="illegal action"):
        tasks.score(KNAPSACK, lambda obs: np.zeros(len(obs["action_mask"]), int))


def test_the_peer_gets_every_number_but_the_mask():
    env = peer.OneForPeer(small_knapsack())
    theirs, _ = env.reset(seed=0)
    obs, _ = env.env.reset(seed=0)
    assert sorted(theirs) == sorted(np.hstack([entry for name, entry in obs.items() if name != "action_mask"]))
    batch = {name: np.array([entry, entry]) for name, entry in obs.items()}
    assert peer.inputs(batch, env.env.observation_space).tolist() == [theirs.tolist()] * 2


def test_taxi_is_scored_over_all_of_its_starts():
    def never_delivers(obs):
        return obs["action_mask"].argmax(1)

    assert tasks.score(tasks.TASKS["taxi"], never_delivers) == -200


@pytest.mark.filterwarnings("ignore:.*out of date")
def test_every_copy_of_the_unbounded_knapsack_is_one_instance_whose_optimum_a_solver_confirms():
    pytest.importorskip("or_gymnasium")
    from scipy.optimize import LinearConstraint, milp

    task = tasks.TASKS["unbounded"]
    obs, _ = task.make().reset(seed=1)
    other, _ = task.make().reset(seed=2)
    assert np.array_equal(obs["values"], other["values"])
    solution = milp(-obs["values"], constraints=LinearConstraint(obs["weights"], ub=200), integrality=1)
    assert task.reference(task) == pytest.approx(-solution.fun)


def test_the_peer_sees_envpools_episodes_whole_and_with_no_step_between_them():
    pytest.importorskip("envpool")
    copies = peer.PoolForPeer(envs.knapsack(3, seed=0))
    x = copies.reset()  # packed items, values and weights
    ends = 0
    for _ in range(60):
        actions = copies.action_masks().argmax(1)
        values = x[range(3), 50 + actions]
        x, reward, done, infos = copies.step(actions)
        assert reward.tolist() == values.tolist()
        assert (x[:, :50].sum(1) == 0).tolist() == done.tolist()
        assert all(infos[i]["terminal_observation"][:50].any() for i in np.flatnonzero(done))
        ends += done.sum()
    assert ends >= 3


def test_the_offsets_of_the_tsp_are_the_legs_that_it_charges_for():
    pytest.importorskip("envpool")
    copies = envs.tsp(1, seed=0)
    obs, _ = copies.reset()
    for city in range(20):
        length = np.linalg.norm(obs["from_current"][0, city])
        if city == 19:
            length += np.linalg.norm(obs["from_first"][0, city])
        obs, reward, *_ = copies.step(np.array([city]))
        assert reward.item() == pytest.approx(-length, abs=1e-5)


def random_steps(task, episodes, steps):
    """The observations before and after each step of first episodes, with its reward and whether it was the last."""
    rng = np.random.default_rng(0)
    batch, obs = tasks.start(task, episodes)
    playing = np.ones(episodes, bool)
    for _ in range(steps):
        following, reward, terminated, truncated, _ = batch.step(tasks.random_legal(rng, obs))
        for i in np.flatnonzero(playing):
            assert obs["action_mask"][i].any()
            yield {k: v[i] for k, v in obs.items()}, {k: v[i] for k, v in following.items()}, reward[i], terminated[i]
        playing &= ~(terminated | truncated)
        obs = following


def test_a_legal_move_of_the_snake_ends_its_episode_only_in_a_dead_end():
    pytest.importorskip("envpool")
    for _, after, _, terminated in random_steps(tasks.TASKS["snake"], 4, 200):
        assert terminated == (not after["action_mask"].any())


def test_minesweeper_allows_the_closed_cells_and_opens_the_one_chosen():
    pytest.importorskip("envpool")
    batch, obs = tasks.start(tasks.TASKS["minesweeper"], 20)
    obs, _, terminated, *_ = batch.step(np.full(20, 27))
    assert (obs["board"][~terminated, 2, 7] >= 0).all()
    assert np.array_equal(obs["action_mask"], obs["board"].reshape(20, 100) < 0)


def test_the_rule_for_minesweeper_opens_the_cell_that_the_numbers_clear():
    # The first 1 touches only the first closed cell, so that is the mine which the second 1 counts too.
    board = np.array([[[1, -1, -1], [1, 1, -1], [0, 0, 0]]])
    assert tasks.count_the_mines({"board": board}).item() in (2, 5)


def test_the_tiles_move_at_every_legal_step_and_pay_for_the_gain_in_cells_that_are_right():
    pytest.importorskip("envpool")
    solved = np.array([*range(1, 25), 0]).reshape(5, 5)
    for before, after, reward, _ in random_steps(tasks.TASKS["tiles"], 4, 100):
        assert (before["board"] != after["board"]).sum() == 2
        assert reward == (after["board"] == solved).sum() - (before["board"] == solved).sum()
        tiles = before["board"][before["board"] > 0]
        assert np.triu(tiles[:, None] > tiles).sum() % 2 == 0  # an even number of inversions, so it can be solved


@pytest.mark.filterwarnings("ignore:.*out of date")
def test_no_legal_bin_overflows():
    pytest.importorskip("or_gymnasium")
    assert not any(terminated for *_, terminated in random_steps(tasks.TASKS["bin-packing"], 4, 100))


def stored(path, scores, curve="60:0"):
    """Runs of 2048, with the final scores of each learner."""
    rows = [
        {"task": "2048", "learner": learner, "seed": seed, "seconds": 60.0, "settings": "{}", "score": score}
        for learner, by_seed in scores.items()
        for seed, score in enumerate(by_seed, 1)
    ]
    store.write_all(path, [row | {"steps": 1000, "curve": curve} for row in rows])
    return path


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"tasks": ("chess",)}, r"no \['chess'\]"),
        ({"seconds": 0}, "above 0"),
        ({"seconds": 5}, "another --results"),
        ({"settings": '{"gamma": 1}'}, "another --results"),
    ],
)
def test_a_wrong_flag_is_refused_before_anything_runs(flags, message, tmp_path):
    with pytest.raises(SystemExit, match=message):
        main(results=stored(tmp_path / "runs.csv", {"ours": [1]}), **flags)


def row_of(path, measure):
    headings, _, cells = report.table(report.read_runs(store.read(path)), measure, ["2048"]).splitlines()
    return {heading.strip(): cell.strip() for heading, cell in zip(headings.split("|"), cells.split("|"))}


# Each side has a variance of 1 over 3 seeds, so the half width is t(0.975, 4) * sqrt(2 / 3) = 2.776 * 0.8165 = 2.27.
@pytest.mark.parametrize(
    ("scores", "verdict"),
    [
        ([7, 8, 9], ("ahead", "3", "0.73 to 5.27")),
        ([6, 7, 8], ("level", "2", "-0.27 to 4.27")),
        ([1, 2, 3], ("behind", "-3", "-5.27 to -0.73")),
        ([8, 9], ("too few seeds", "", "")),
    ],
)
def test_ours_is_compared_with_the_better_peer(tmp_path, scores, verdict):
    by_learner = {"ours": scores, "peer": [0, 1, 2], "peer-tuned": [4, 5, 6], "random": [-1200], "reference": [9]}
    row = row_of(stored(tmp_path / "runs.csv", by_learner), "score")
    assert (row["Ours is"], row["Lead"], row["95% interval"]) == verdict
    assert (row["Masked random"], row["MaskablePPO"], row["Its score"]) == ("-1,200", "0 / 1 / 2", "9")


@pytest.mark.parametrize(("best", "caveat"), [(4, "near random"), (50, "rule beats all"), (101, "")])
def test_the_table_says_when_no_learner_beats_random_play_or_the_rule(tmp_path, best, caveat):
    by_learner = {"ours": [1], "peer": [best], "random": [0], "reference": [100]}
    said = row_of(stored(tmp_path / "runs.csv", by_learner), "score")["Caveat"]
    assert caveat in said
    assert bool(said) == bool(caveat)


def test_in_the_mean_over_a_run_a_score_counts_for_the_time_since_the_one_before(tmp_path):
    path = stored(tmp_path / "runs.csv", {"ours": [3]}, "4:-15 10:10 20:0 40:6 60:3")
    assert report.read_runs(store.read(path))["mean"].item() == pytest.approx((-60 + 60 + 0 + 120 + 60) / 60)


@pytest.mark.parametrize(("peers_final", "level", "seconds"), [(110, "100", "15"), (210, "190", "never")])
def test_the_time_to_a_result_is_when_the_curve_first_crosses_the_level(tmp_path, peers_final, level, seconds):
    by_learner = {"ours": [130], "peer": [peers_final], "random": [10], "reference": [300]}
    row = row_of(stored(tmp_path / "runs.csv", by_learner, "4:20 10:80 20:120 40:90 60:130"), "time")
    assert (row["Level"], row["Ours: seconds"], row["Ours: steps a second"]) == (level, seconds, "16.67")


def test_no_published_run_stopped_early():
    for run in store.read(report.PUBLISHED):
        if run["curve"]:
            assert report.points(run["curve"])[0, -1] >= float(run["seconds"])
