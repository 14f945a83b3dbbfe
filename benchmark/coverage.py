"""How often the report's 95% intervals hold the true value, on simulated scores, beside a percentile bootstrap.

python -m benchmark.coverage
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import tyro
from scipy import stats

from benchmark import store
from mask_tools.studies import intervals

Draw = Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]
SHAPES: dict[str, Draw] = {
    "normal": lambda rng, size: rng.normal(size=size),
    "uniform": lambda rng, size: rng.uniform(-2, 2, size),
    "skewed": lambda rng, size: -rng.exponential(size=size),
    "a third of seeds fail": lambda rng, size: rng.normal(size=size) * 0.1 - 3 * (rng.random(size) < 1 / 3),
}
TASKS = 4
REPEATS = 1000  # simulated studies
LEAD = 0.5  # of the first strategy over the second
MANY = 400_000  # draws that stand for the truth


def bootstrapped(statistic: Callable, samples: list[np.ndarray], rng: np.random.Generator) -> intervals.Estimate:
    values = statistic(np.array([rng.choice(sample, (1000, len(sample))) for sample in samples]))
    return intervals.Estimate(np.nan, *np.quantile(values, [0.025, 0.975]))


def share_higher(scores: np.ndarray) -> np.ndarray:
    """`scores` is (2 * tasks, resamples, seeds): all tasks of one strategy, then those of the other."""
    x, y = np.split(scores, 2)
    return (x[..., :, None] > y[..., None, :]).mean((0, 2, 3))


def coverage(draw: Draw, seeds: int, tasks: int, repeats: int, seed: int = 0) -> dict[str, float]:
    """The tasks differ in their level and their spread. Having no interval counts as a miss."""
    rng = np.random.default_rng(seed)
    levels = np.linspace(0, 3, tasks)[:, None]
    spreads = np.linspace(0.5, 1.5, tasks)[:, None]

    def scores(count: int) -> np.ndarray:
        return levels + spreads * draw(rng, (tasks, count))

    many = scores(MANY)
    truth = {
        "mean": many[0].mean(),
        "difference": LEAD,
        "IQM": stats.trim_mean(many.ravel(), 0.25),
        "P(higher)": (many + LEAD > scores(MANY)).mean(),
    }
    hits = defaultdict(list)
    for _ in range(repeats):
        x, y = list(scores(seeds) + LEAD), list(scores(seeds))
        estimates = {
            "mean": intervals.mean(y[0]),
            "mean, bootstrap": bootstrapped(lambda drawn: drawn[0].mean(-1), y[:1], rng),
            "difference": intervals.difference(x[0], y[0]),
            "IQM": intervals.interquartile_mean(y),
            "IQM, bootstrap": bootstrapped(lambda drawn: intervals.pooled_iqm(*drawn), y, rng),
            "P(higher)": intervals.probability_higher(x, y),
            "P(higher), bootstrap": bootstrapped(share_higher, x + y, rng),
        }
        for name, estimate in estimates.items():
            hits[name].append(estimate.low <= truth[name.partition(",")[0]] <= estimate.high)
    return {name: float(np.mean(hit)) for name, hit in hits.items()}


def measure(shape: str, seeds: int) -> store.Row:
    shares = coverage(SHAPES[shape], seeds, TASKS, REPEATS, seed=1)
    return {name.replace(", ", "_by_"): f"{share:.1%}" for name, share in shares.items()}


def main(seeds: tuple[int, ...] = (3, 5), results: Path = store.NEW / "coverage.csv") -> None:
    for shape in SHAPES:
        for count in seeds:
            key = {"task": shape, "learner": f"{count} seeds", "seed": 1}
            store.run_once(results, key, partial(measure, shape, count))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
