"""Tables with 95% intervals, and curves, from a study's results or from plain run folders. Trains nothing.

python -m mask_tools.report runs/my_study
python -m mask_tools.report runs --metrics eval_return --tags return losses/entropy --x seconds
"""

import json
from dataclasses import dataclass
from pathlib import Path

import tyro

from mask_tools.errors import InputError, run_program
from mask_tools.optional import needs_extra
from mask_tools.studies.grid import WINDOW
from mask_tools.studies.names import file_name

with needs_extra("studies"):
    import tabulate  # noqa: F401  pandas would miss it only when it writes the first table

    from mask_tools.studies import figures, tables
    from mask_tools.studies.markup import Table, with_caption, write_table
    from mask_tools.studies.results import Results, read_results


@dataclass
class Args:
    folders: tyro.conf.Positional[tuple[Path, ...]]  # studies' results, runs, or folders that hold either
    out: Path | None = None  # where the files go (None: `report` in the first folder)
    metrics: tuple[str, ...] = ("return",)  # what to make tables of: columns of runs.csv, or tags for their last value
    tags: tuple[str, ...] = ("return",)  # what to draw: `return`, or any TensorBoard tag
    x: figures.Axis = "steps"  # what to draw it against
    band: figures.Band = "interval"  # the 95% interval of the mean, or the lowest to the highest seed
    log_y: bool = False  # draw on a logarithmic scale
    baseline: str | None = None  # the strategy that the others are compared with (None: the first)
    ranges: str = "{}"  # the scores that count as 0 and 1, as '{"maze": [-100, -9]}'; else a task's worst and best run
    window: int = WINDOW  # the last episodes that `return` is the mean of, in plain runs; a study has its own
    better: tables.Better | None = None  # which way is better, in the metrics other than returns, t_solve and t_first


def tables_of(results: Results, metric: str, args: Args) -> dict[str, Table]:
    try:
        ranges = {task: [float(worst), float(best)] for task, (worst, best) in json.loads(args.ranges).items()}
    except (ValueError, TypeError, AttributeError):
        raise InputError(f"""--ranges takes JSON like '{{"maze": [-100, -9]}}', not {args.ranges}""") from None
    cells = tables.Cells(results, metric)
    baseline = args.baseline or cells.strategies[0]
    if baseline not in cells.strategies:
        raise InputError(f"--baseline must be a strategy with {metric}, one of {cells.strategies}, not {baseline!r}")
    made = {
        "means": tables.means_table(cells),
        "seeds": tables.seeds_table(cells),
        "differences": tables.differences_table(cells, baseline),
        "overall": tables.overall_table(cells, baseline, ranges, args.better),
    }
    return {f"{file_name(metric)}-{kind}": table for kind, table in made.items() if len(table.rows) > 1}


def main(args: Args) -> None:
    if args.window < 1:
        raise InputError(f"--window is a number of episodes, not {args.window}")
    wanted = [name for name in (*args.tags, *args.metrics) if name != "return"]
    results = read_results(list(args.folders), wanted, args.window)
    made = {name: table for metric in args.metrics for name, table in tables_of(results, metric, args).items()}
    drawn = {tag: figures.draw(results, tag, args.x, args.band, args.log_y) for tag in args.tags}

    print(*map(with_caption, made.values()), sep="\n")
    for task, strategy, seed, reason in results.failures.itertuples(index=False):
        print(f"FAILED {task}/{strategy}/{seed}: {reason}")
    out = args.out or args.folders[0] / "report"
    try:
        out.mkdir(parents=True, exist_ok=True)
        for name, table in made.items():
            write_table(table, out, name)
        for tag, figure in drawn.items():
            name = file_name(tag if args.x == "steps" else f"{tag}-{args.x}")
            figures.save(figure, out / f"{name}.png")
            figures.save(figure, out / f"{name}.pdf")
    except OSError as error:
        raise InputError(f"cannot write to {out}: choose another --out ({error})") from error
    print(f"wrote the tables as .md, .csv and .tex, and the figures as .png and .pdf, to {out}")


if __name__ == "__main__":
    run_program(main, Args, __doc__)
