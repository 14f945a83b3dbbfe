"""95% intervals over seeds. `python -m benchmark.coverage` checks them by simulation.

The measures across tasks are those of Agarwal et al. (2021, arXiv 2108.13264). Their percentile bootstrap is too
narrow with few seeds, so the intervals are not theirs.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import optimize, stats

# If a third of all runs fail to learn, three seeds show no failure 30% of the time, and their interval is far too
# narrow. So a report gives no interval and no verdict from fewer than this.
FEWEST_SEEDS = 5


class Estimate(NamedTuple):
    """`low` and `high` are NaN where the seeds give no interval: there is one, or all have the same value."""

    value: float
    low: float = math.nan
    high: float = math.nan


def half_width(values: np.ndarray) -> np.ndarray:
    """Of Student's interval for the mean over the first axis."""
    return stats.t.ppf(0.975, len(values) - 1) * values.std(0, ddof=1) / math.sqrt(len(values))


def mean(values: np.ndarray) -> Estimate:
    half = half_width(values) if np.ptp(values) else math.nan
    return Estimate(values.mean(), values.mean() - half, values.mean() + half)


def difference(x: np.ndarray, y: np.ndarray) -> Estimate:
    """Of the means, with Welch's interval, which lets the two spreads differ."""
    if min(len(x), len(y)) < 2 or np.ptp(x) == np.ptp(y) == 0:
        return Estimate(x.mean() - y.mean())
    welch = stats.ttest_ind(x - x[0], y - y[0], equal_var=False)  # uncentred, equal seeds make SciPy warn
    return Estimate(x.mean() - y.mean(), *(end + x[0] - y[0] for end in welch.confidence_interval()))


def means_differ(x: np.ndarray, y: np.ndarray) -> bool:
    """Two values that no seed departs from have no interval, and differ if they are unequal."""
    lead = difference(x, y)
    differ = x[0] != y[0] if math.isnan(lead.low) else not lead.low <= 0 <= lead.high
    return differ and min(len(x), len(y)) >= FEWEST_SEEDS


def pooled_iqm(*tasks: np.ndarray, axis: int = -1) -> np.ndarray:
    """A task with fewer seeds than another has its scores repeated, so that both weigh the same."""
    common = math.lcm(*(scores.shape[axis] for scores in tasks))
    pooled = np.concatenate([scores.repeat(common // scores.shape[axis], axis) for scores in tasks], axis)
    return stats.trim_mean(pooled, 0.25, axis)


def interquartile_mean(tasks: list[np.ndarray]) -> Estimate:
    """The mean of the middle half of all runs. The bootstrap within tasks gives only the error of a t interval."""
    centre = float(pooled_iqm(*tasks))
    seeds = min(map(len, tasks))  # the middle half may hold the seeds of only one task
    if seeds < 2:
        return Estimate(centre)
    bootstrap = stats.bootstrap(tasks, pooled_iqm, n_resamples=2000, batch=200, method="percentile", rng=0)
    if np.ptp(bootstrap.bootstrap_distribution) == 0:
        return Estimate(centre)
    error = bootstrap.standard_error * math.sqrt(seeds / (seeds - 1))  # a resample varies less than a sample
    return Estimate(centre, *stats.t.interval(0.95, seeds - 1, centre, error))


def probability_higher(xs: list[np.ndarray], ys: list[np.ndarray]) -> Estimate:
    """That a run of x scores above a run of y on a task drawn at random. A tie counts half.

    The interval holds each probability that the estimate is not far from, by the variance that this probability implies
    (Newcombe's score interval, corrected for continuity). So it stays wide when a few seeds all fall one way.
    """
    pairs = np.array([len(x) * len(y) for x, y in zip(xs, ys)])
    seeds = np.array([(len(x) + len(y)) / 2 for x, y in zip(xs, ys)])
    wins = np.array([stats.mannwhitneyu(x, y, method="asymptotic").statistic for x, y in zip(xs, ys)])
    centre = float((wins / pairs).mean())
    correction = 0.5 / pairs.min() / len(pairs)

    def excess(p: float) -> float:
        variances = p * (1 - p) * (1 + (seeds - 1) * ((1 - p) / (2 - p) + p / (1 + p))) / pairs
        return abs(centre - p) - correction - stats.norm.ppf(0.975) * math.sqrt(variances.sum()) / len(pairs)

    low = optimize.brentq(excess, 0, centre) if excess(0) > 0 else 0.0
    high = optimize.brentq(excess, centre, 1) if excess(1) > 0 else 1.0
    return Estimate(centre, low, high)
