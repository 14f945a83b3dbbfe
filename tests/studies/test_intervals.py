"""The statistics, against hand-worked values, SciPy's own tests and simulation."""

import math

import numpy as np
import pytest
from scipy import stats

from benchmark.coverage import SHAPES, coverage
from mask_tools.studies import intervals


def arrays(*rows):
    return [np.array(row, float) for row in rows]


def test_three_seeds_get_students_interval():
    half = 4.303 / math.sqrt(3)  # from the table of t with 2 degrees of freedom
    assert intervals.mean(np.array([1.0, 2, 3])) == pytest.approx((2, 2 - half, 2 + half), abs=1e-3)


@pytest.mark.parametrize("values", [[4], [0.1, 0.1, 0.1]])
def test_seeds_without_spread_get_no_interval(values):
    assert math.isnan(intervals.mean(np.array(values)).low)


def test_a_difference_gets_welchs_interval():
    x, y = arrays([1, 5, 6], [2, 2.5, 3, 3.1])
    assert intervals.difference(x, y)[1:] == pytest.approx(stats.ttest_ind(x, y, equal_var=False).confidence_interval())


@pytest.mark.parametrize(
    ("x", "y", "differ"),
    [
        ([10, 11, 12, 13, 14], [1, 2, 3, 4, 5], True),
        ([10, 11, 12, 13, 140], [1, 2, 3, 4, 5], False),
        ([10, 11, 12, 13], [1, 2, 3, 4, 5], False),
        ([40], [0] * 50, False),
        ([40] * 5, [0] * 5, True),
        ([0.1] * 5, [0.1] * 7, False),
    ],
)
def test_when_seeds_can_tell(x, y, differ):
    assert intervals.means_differ(*arrays(x, y)) == differ


def test_the_interquartile_mean_ignores_the_ends_and_weighs_tasks_alike():
    assert intervals.interquartile_mean(arrays([-99, 0, 1, 2], [3, 6, 7, 99])).value == 3
    assert intervals.interquartile_mean(arrays([0] * 8, [1, 1])).value == 0.5


def test_the_probability_of_improvement_by_hand():
    xs, ys = arrays([1, 2], [5, 6]), arrays([2, 3], [0, 1])
    assert intervals.probability_higher(xs, ys).value == (0.5 / 4 + 1) / 2


def test_three_seeds_that_all_win_decide_nothing_on_one_task_but_do_on_two():
    x, y = arrays([4, 5, 6], [1, 2, 3])
    assert intervals.probability_higher([x], [y]).low < 0.5 < intervals.probability_higher([x, x], [y, y]).low


def test_the_intervals_cover_at_five_seeds_where_a_bootstrap_does_not():
    shares = coverage(SHAPES["normal"], seeds=5, tasks=2, repeats=120)
    assert min(shares[name] for name in ("mean", "difference", "IQM", "P(higher)")) > 0.89
    assert shares["mean, bootstrap"] < 0.9
