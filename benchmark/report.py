"""Rewrites the tables and figures in docs/ from benchmark/results. Trains nothing.

    python -m benchmark.report
    python -m benchmark.report --publish learning outside

--publish first takes those files of runs/benchmark into benchmark/results.
"""

import json
import re
from itertools import chain, zip_longest
from pathlib import Path

import pandas as pd
import tyro

from benchmark import store
from benchmark.outside import report as outside
from mask_tools.errors import errors_as_messages
from mask_tools.studies import figures, tables
from mask_tools.studies.markup import markdown_rows as markdown
from mask_tools.studies.markup import number
from mask_tools.studies.results import Results, read_results

ROOT = Path(__file__).parent.parent
RESULTS = store.PUBLISHED
FIGURES = ["paper", "extras"]  # the studies whose returns are drawn
# A page marks a table as <!-- paper: return -->, the table, <!-- end -->.
MARKED = re.compile(r"(?s)(<!-- (\w+): ([^>]*) -->\n).*?(<!-- end -->)")


def beside_the_authors(folder: Path, cells: tables.Cells) -> str:
    """Strategies by tasks. Under ours stands the mean of authors.csv, if there is one."""
    path = folder / "authors.csv"
    authors = pd.read_csv(path).set_index(["task", "strategy"]) if path.exists() else pd.DataFrame()
    theirs = dict(authors[cells.metric].dropna()) if cells.metric in authors else {}
    heading, *ours = tables.means_table(cells).rows
    rows = [heading]
    for row in ours:
        rows.append(row)
        values = [theirs.get((task, row[0])) for task in cells.tasks]
        rows.append(["*the authors'*", *("" if value is None else f"*{number(value)}*" for value in values)])
    return markdown([row for row in rows if any(row[1:])])


def side_by_side(results: Results, metrics: list[str]) -> str:
    """A column for each metric, and a row for each task and strategy."""
    columns = [tables.Cells(results, metric) for metric in metrics]
    counts = results.runs.groupby(["task", "strategy"]).size()
    rows = [["task", "strategy", "seeds", *metrics]]
    for task in results.tasks:
        for strategy in results.strategies:
            texts = [cells.text(task, strategy) for cells in columns]
            if any(texts):
                rows.append([task, strategy, str(counts.get((task, strategy), 0)), *texts])
    return markdown(rows)


def table(folder: Path, words: list[str]) -> str:
    """The words are one metric or several."""
    results = read_results([folder])
    if len(words) == 1:
        return beside_the_authors(folder, tables.Cells(results, words[0]))
    return side_by_side(results, words)


def by_name(figures: pd.Series) -> pd.DataFrame:
    """From a JSON object for each seed."""
    return pd.DataFrame(map(json.loads, figures))


def short(value: float) -> str:
    return f"{round(value, 3):,g}"


def learning_table(cases: list[str]) -> str:
    """Each further measure or baseline of a case takes a row of its own."""
    published = pd.read_csv(RESULTS / "learning.csv").groupby(["task", "learner"])
    rows = [["Task", "`python ...`", "Measure", "Score by seed", "Baseline", "Its score"]]
    for case in cases:
        runs = published.get_group(tuple(case.split("/")))
        names = [(case, f"`{runs['command'].iloc[0]}`")]
        scores = [(name, " / ".join(map(short, values))) for name, values in by_name(runs["scores"]).items()]
        baselines = [(name, short(values.mean())) for name, values in by_name(runs["baselines"]).items()]
        rows += [list(chain(*pairs)) for pairs in zip_longest(names, scores, baselines, fillvalue=("", ""))]
    if not any(row[-1] for row in rows[1:]):
        rows = [row[:-2] for row in rows]
    return markdown(rows)


def stored_table(path: Path, columns: list[str]) -> str:
    """For a file of benchmark/store.py: a row for each task and learner, with every seed's figures."""
    rows = [["task", "learner", *(column.replace("_", " ") for column in columns)]]
    for names, runs in pd.read_csv(path, dtype=str, keep_default_na=False).groupby(["task", "learner"]):
        rows.append([*names, *(", ".join(filter(None, runs[column])) for column in columns)])
    return markdown([row for row in rows if any(row[2:])])


def causes_table(learners: list[str]) -> str:
    """The three figures on which we and the authors disagree, for some learners of peers/authors_ppo.py."""
    runs = pd.read_csv(RESULTS / "departures.csv").set_index(["learner", "seed"])
    masking, naive, penalty = (runs[runs["task"] == task] for task in ("masking", "naive", "penalty"))
    figures = {
        "Return with penalty -0.01": penalty["return"],
        "Return with the mask removed": masking["mask_removed"],
        "Naive masking's KL over masking's": (naive["kl"] / masking["kl"]).dropna(),
    }
    authors = pd.read_csv(RESULTS / "paper/authors.csv").query("task == '10x10'").set_index("strategy")
    kl_ratio = authors["old_approx_kl"]["naive masking"] / authors["old_approx_kl"]["masking"]
    logged = [authors["return"]["penalty -0.01"], authors["return"]["masking removed"], kl_ratio]
    rows = [["On 10x10, by seed", *figures], ["the authors' logs, mean", *(f"{value:.1f}" for value in logged)]]
    for learner in learners:
        by_seed = [column.get(learner, []) for column in figures.values()]
        rows.append([f"`{learner}`", *(", ".join(f"{value:.1f}" for value in values) for values in by_seed)])
    return markdown(rows)


def generated(source: str, words: list[str]) -> str:
    if source == "learning":
        return learning_table(words)
    if source == "outside":
        return outside.published_table(*words)
    if source == "causes":
        return causes_table(words)
    if (RESULTS / f"{source}.csv").exists():
        return stored_table(RESULTS / f"{source}.csv", words)
    return table(RESULTS / source, words)


def filled(page: str) -> str:
    def fill(match: re.Match[str]) -> str:
        opening, source, words, closing = match.groups()
        text = generated(source, words.split())
        return f"{opening}\n{text}\n{closing}"

    return MARKED.sub(fill, page)


def main(publish: tuple[str, ...] = ()) -> None:
    for name in publish:
        new = store.read(store.NEW / f"{name}.csv")
        if not new:
            raise SystemExit(f"error: there are no runs in {store.NEW / name}.csv")
        store.write_all(RESULTS / f"{name}.csv", store.merged(store.read(RESULTS / f"{name}.csv"), new))
    outside.draw(ROOT / "docs/outside.png")
    for page in ROOT.glob("docs/*.md"):
        page.write_text(filled(page.read_text("utf-8")), "utf-8")
    for study in FIGURES:
        figure = figures.draw(read_results([RESULTS / study]), "return", band="range")
        figures.save(figure, ROOT / f"docs/{study}_return.png", dpi=110)


if __name__ == "__main__":
    with errors_as_messages():
        tyro.cli(main, description=__doc__)
