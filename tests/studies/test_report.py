"""From results and run folders to tables and figures, against values worked by hand."""

import re
from dataclasses import replace

import pandas as pd
import pytest
from scripts import ROOT
from stand_ins import full_run, minimal_run

from benchmark import report as published
from mask_tools import report
from mask_tools.errors import InputError
from mask_tools.studies import figures, markup, tables
from mask_tools.studies.grid import Trial
from mask_tools.studies.intervals import Estimate
from mask_tools.studies.records import Records
from mask_tools.studies.results import read_results

TRIAL = Trial("study", "4x4", "masking", 1, "script.py", solved=40, window=2)


def stored(folder, returns, failed=(), **evaluation):
    """`returns` has each strategy's final return on each seed."""
    records = Records(folder, [])
    for strategy, by_seed in returns.items():
        for seed, last in enumerate(by_seed):
            run = full_run(folder / str(len(records.new)), [0, 0, 0, last, last], **evaluation)
            records.add(replace(TRIAL, strategy=strategy, seed=seed), run)
    for strategy in failed:
        records.add_failure(replace(TRIAL, strategy=strategy, seed=9), "it broke")
    records.save()
    return folder


def means(*folders, metric="return"):
    return tables.means_table(tables.Cells(read_results(list(folders), window=1), metric)).rows[1:]


def tabled(folder, metric="return"):
    return tables.Cells(read_results([folder]), metric)


def printed_by_report(folder, capsys, **args):
    report.main(report.Args((folder,), **args))
    return re.sub(" +", " ", capsys.readouterr().out)


def test_the_report_writes_tables_and_figures_and_says_what_the_seeds_cannot_tell(tmp_path, capsys):
    stored(tmp_path, {"a": [1, 2, 3, 4, 5], "b": [2, 3, 4, 5, 6], "c": [21, 22, 23, 24, 25]}, failed=["d"])
    printed = printed_by_report(tmp_path, capsys)
    for line in (
        "| return | 4x4 |",
        "| task | strategy | seed 0 | seed 1 | seed 2 | seed 3 | seed 4 | seed 9 |",
        "| a | 3.0 ± 2.0 |",  # t is 2.776 with 4 degrees of freedom, and the standard error 0.707
        "| d | failed |",
        "| 4x4 | b | 2 | 3 | 4 | 5 | 6 | |",
        "| 4x4 | b | 1.0 ± 2.3 | the seeds cannot tell |",
        "| 4x4 | c | 20.0 ± 2.3 | higher |",
        "FAILED 4x4/d/9: it broke",
    ):
        assert line in printed
    out = tmp_path / "report"
    assert "a & 3.0 $\\pm$ 2.0 \\\\" in (out / "return-means.tex").read_text()
    assert pd.read_csv(out / "return-means.csv")["high"][0] == pytest.approx(4.963, abs=1e-3)
    overall = pd.read_csv(out / "return-overall.csv")
    assert overall["iqm"][:3].tolist() == pytest.approx([2 / 24, 3 / 24, 22 / 24]) and overall["verdict"][2] == "higher"
    assert (out / "return.png").read_bytes()[1:4] == b"PNG" and b"/Type3" not in (out / "return.pdf").read_bytes()


def test_few_seeds_are_listed_and_get_no_interval_and_no_verdict(tmp_path):
    cells = tabled(stored(tmp_path, {"a": [1, 2, 3], "b": [39, 40, 41]}))
    assert tables.means_table(cells).rows[2] == ["b", "40 (39, 40, 41)"]
    assert tables.differences_table(cells, "a").rows[1] == ["4x4", "b", "38", "none: too few seeds"]
    assert tables.overall_table(cells, "a", {}).rows[2] == ["b", "0.975", "", "none: too few seeds"]
    assert "lowest to highest seed" in figures.draw(read_results([tmp_path]), "return").get_suptitle()


@pytest.mark.parametrize(("tasks", "verdict"), [("pqr", "none: too few seeds"), ("pqrs", "higher")])
def test_three_seeds_give_a_verdict_only_across_four_tasks(tasks, verdict, tmp_path):
    rows = [
        f"{task},{name},{seed},9,{10 * i + seed}" for task in tasks for i, name in enumerate("ab") for seed in range(3)
    ]
    (tmp_path / "runs.csv").write_text("\n".join(["task,strategy,seed,steps,return", *rows]))
    assert tables.overall_table(tabled(tmp_path), "a", {}).rows[2][-1] == verdict


def test_a_cell_with_a_crashed_seed_gets_no_verdict(tmp_path):
    cells = tabled(stored(tmp_path, {"a": [1, 2, 3, 4, 5], "b": [21, 22, 23, 24, 25]}, failed=["b"]))
    assert cells.text("4x4", "b") == "23 (1 failed)" and tables.seeds_table(cells).rows[2][-1] == "failed"
    for baseline, other in ("ab", "ba"):
        assert tables.differences_table(cells, baseline).rows[1][-1] == "none: runs are missing"
        assert tables.overall_table(cells, baseline, {}).data.set_index("strategy")["p"].isna()[other]
    assert tables.overall_table(cells, "a", {}).rows[2] == ["b", "", "", "none: runs are missing"]


def test_an_evaluation_whose_episodes_were_cut_counts_as_missing(tmp_path):
    records = Records(tmp_path, [])
    for seed, score in enumerate([None, 5, 5, 5, 5, 5]):
        evaluation = {"eval_return_mean": score, "eval_unmasked_return_mean": score, "eval_unmasked_episodes_cut": 0}
        records.add(replace(TRIAL, seed=seed), full_run(tmp_path / str(seed), [1], **evaluation))
    records.save()
    assert means(tmp_path, metric="eval_return") == [["masking", "5 (1 without a value)"]]
    assert means(tmp_path)[1] == ["masking removed", "5 (1 without a value)"]
    with pytest.raises(InputError, match="eval_return, since episodes were cut"):
        tabled(stored(tmp_path / "all", {"a": [1]}, eval_return_mean=None), "eval_return")


def test_the_direction_of_a_metric_is_known_given_or_asked_for(tmp_path, capsys):
    rows = ["4x4,good,1,9,1,0.1,50", "4x4,bad,1,9,0,0.9,70"]
    (tmp_path / "runs.csv").write_text("\n".join(["task,strategy,seed,steps,return,t_solve,eval_makespan", *rows]))

    def iqms(metric, ranges, better):
        return [row[1] for row in tables.overall_table(tabled(tmp_path, metric), "good", ranges, better).rows[1:]]

    assert iqms("eval_makespan", {}, None) == ["", ""]
    assert "--better lower" in printed_by_report(tmp_path, capsys, metrics=("eval_makespan",), tags=())
    assert iqms("eval_makespan", {}, "lower") == iqms("t_solve", {}, None) == iqms("return", {}, "lower") == ["1", "0"]
    assert iqms("eval_makespan", {"4x4": [100, 0]}, None) == ["0.5", "0.3"]
    assert iqms("eval_makespan", {"4x4": [0, 100]}, "lower") == ["0.5", "0.3"]


def test_seeds_that_ran_different_code_never_share_a_cell(tmp_path):
    runs = pd.read_csv(stored(tmp_path, {"a": [1, 1, 9], "b": [2]}) / "runs.csv")
    runs.assign(fingerprint=["", "unknown", "v1", "v1"]).to_csv(tmp_path / "runs.csv", index=False)
    assert means(tmp_path) == [["a (unknown)", "1"], ["a (v1)", "9"], ["b", "2"]]
    assert [line.get_ydata()[-1] for line in figures.draw(read_results([tmp_path]), "return").axes[0].lines[:3]] == [
        1,
        9,
        2,
    ]


def test_a_row_that_is_stored_twice_counts_once(tmp_path):
    (tmp_path / "runs.csv").write_text("task,strategy,seed,steps,return\n4x4,a,1,9,3\n4x4, a,1,9,3\n")
    assert means(tmp_path) == [["a", "3"]]


def test_given_ranges_normalise_the_scores(tmp_path):
    cells = tabled(stored(tmp_path, {"a": [1, 2, 3]}))
    assert tables.overall_table(cells, "a", {"4x4": [-2, 6]}).data["iqm"][0] == 0.5


@pytest.mark.parametrize("name", ["=1+1", "-1", "'@x", "NA", "007", "a,b; c"])
def test_a_name_stays_text_in_csv_files_and_comes_back_as_it_was(name, tmp_path):
    assert means(stored(tmp_path, {name: [1]})) == [[name, "1"]]
    markup.write_table(tables.means_table(tables.Cells(read_results([tmp_path]), "return")), tmp_path, "table")
    for file in ("runs.csv", "curves.csv", "table.csv"):
        assert pd.read_csv(tmp_path / file, dtype=str, keep_default_na=False)["strategy"][0][0] not in "=+-@"


def test_a_name_stays_text_in_markdown_latex_and_figures(tmp_path):
    table = markup.Table("", [["e_f", "007"], ["a|b *c* _d_ <g>\nh", r"[5%] --x -1 \y"]], None)
    assert r"| a\|b \*c\* \_d\_ \<g\> h |" in markup.as_markdown(table) and "| e_f " in markup.as_markdown(table)
    assert r"e\_f & 007 \\" in markup.as_latex(table)
    assert r"$<$g$>$ h & {[}5\%] {-}-x $-$1 \textbackslash y \\" in markup.as_latex(table)
    figure = figures.draw(read_results([stored(tmp_path, {r"_$\no$": [1]})]), "return")
    figure.draw_without_rendering()  # which fails on a formula that it does not know
    assert figure.legends[0].get_texts()[0].get_text() == r"_\$\no\$"


@pytest.mark.parametrize(
    ("value", "half", "text"),
    [(33.976, 3.64, "34.0 ± 3.6"), (-0.001, 0.996, "0.0 ± 1.0"), (123456, 2345, "123500 ± 2300")],
)
def test_a_mean_has_the_digits_that_its_interval_supports(value, half, text):
    assert markup.plus_minus(Estimate(value, value - half, value + half)) == text


@pytest.mark.parametrize(("axis", "end"), [("steps", 400), ("seconds", 8)])
def test_any_tag_is_drawn_against_steps_or_time_with_its_band(axis, end, tmp_path):
    for seed in (1, 2, 3, 4, 5):
        minimal_run(tmp_path / str(seed), [0, 0, 0, seed], seed=seed)
    results = read_results([tmp_path], ["losses/entropy"])
    assert figures.draw(results, "losses/entropy", axis).axes[0].lines[0].get_xydata()[-1].tolist() == [end, 0.25]
    panel = figures.draw(results, "return", axis).axes[0]
    assert panel.collections[0].get_paths()[0].vertices[:, 1].max() == pytest.approx(4.963, abs=1e-3)
    assert 5 < panel.get_ylim()[1] < 6


def test_plain_runs_of_different_flags_or_scripts_never_share_a_row(tmp_path):
    minimal_run(tmp_path / "a", [1], gamma=0.5)
    minimal_run(tmp_path / "deep/b", [2], gamma=0.9)
    for seed, code in enumerate(["x = 1", "x = 1  # the same", "x = 2"]):
        (minimal_run(tmp_path / str(seed), [7], exp_name="mine", seed=seed) / "script.py").write_text(code)
    runs = read_results([tmp_path]).runs
    assert sorted(runs["strategy"].value_counts()) == [1, 1, 1, 2]
    assert means(tmp_path)[2:] == [["ppo --gamma 0.5", "1"], ["ppo --gamma 0.9", "2"]]


def test_a_repeated_seed_counts_once_and_an_unfinished_run_is_shown(tmp_path, capsys):
    minimal_run(tmp_path / "later", [0, 5], time=2000)
    minimal_run(tmp_path / "older", [0, 9])
    minimal_run(tmp_path / "cut", [0], seed=2, total_timesteps=200)
    minimal_run(tmp_path / "3.set-aside-1", [0, 9], seed=3)
    assert means(tmp_path, tmp_path / "later") == [["ppo", "5 (1 failed)"]]
    assert "older is left out" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"metrics": ("retrun",)}, "no run has the metric retrun"),
        ({"tags": ("losses/x",)}, "no run logged losses/x"),
        ({"baseline": "z"}, "--baseline must be"),
        ({"ranges": '{"5x5": [0, 1]}'}, "--ranges names ['5x5']"),
        ({"ranges": "0 1"}, "--ranges takes JSON"),
        ({"folders": (ROOT / "docs",)}, "no runs.csv and no TensorBoard file"),
    ],
)
def test_a_wrong_request_is_named_and_writes_nothing(args, message, tmp_path):
    with pytest.raises(InputError, match=re.escape(message)):
        report.main(replace(report.Args((stored(tmp_path, {"a": [1]}),)), **args))
    assert not (tmp_path / "report").exists()


def test_the_evaluation_without_masks_is_a_strategy_and_is_on_the_tasks_own_reward(tmp_path):
    evaluation = {"eval_unmasked_return_mean": -99, "eval_unmasked_unpenalised_return_mean": 15}
    stored(tmp_path, {"masking": [40]}, failed=["masking"], **evaluation)
    assert means(tmp_path) == [["masking", "40 (1 failed)"], ["masking removed", "15 (1 failed)"]]


def test_our_published_tables_have_the_authors_figures_under_ours(tmp_path):
    (stored(tmp_path, {"masking": [40, 38]}) / "authors.csv").write_text("task,strategy,return\n4x4,masking,40\n")
    lines = published.table(tmp_path, ["return"]).splitlines()
    assert lines[2:] == ["| masking | 39 (40, 38) |", "| *the authors'* | *40* |"]


def test_a_folder_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "report").touch()
    with pytest.raises(InputError, match="choose another --out"):
        report.main(report.Args((stored(tmp_path, {"a": [1]}),), tags=()))


def test_the_early_return_is_that_of_the_first_tenth(tmp_path):
    assert means(minimal_run(tmp_path, [2, 4] + [40] * 18), metric="early_return") == [["ppo", "3"]]


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/*.md")), ids=lambda page: page.name)
def test_the_tables_in_the_docs_are_those_of_the_stored_results(page):
    assert page.read_text() == published.filled(page.read_text()), "run python -m benchmark.report"
