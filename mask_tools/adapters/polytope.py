"""The exact interval that linear constraints leave for one variable, once the variables before it are chosen."""

import math
from functools import lru_cache
from itertools import combinations

import numpy as np

# Of elimination, whose time and memory grow quickly with the rows. Beyond these, linear programs take over.
MOST_ROWS = 8
MOST_SUMS = 3000
ROUNDING = 1e-14  # of a float64 sum, relative to its terms
NEGLIGIBLE = 1e-10  # a weight beside the largest, or an interval beside its variable's size


class EmptySet(Exception):
    """No point meets the constraints."""


def row_scales(a: np.ndarray) -> np.ndarray:
    return np.where(a.any(1), np.abs(a).max(1), 1)


@lru_cache(64)  # which also serves where the bounds move
def weights_of_sums(data: bytes, size: int) -> np.ndarray:
    """All the ways to add up the m rows of a matrix so that m - 1 of its columns and weights vanish, (sums, m)."""
    rows = np.frombuffer(data).reshape(-1, size)
    m = len(rows)
    rows = rows / np.abs(rows).max(0).clip(min=1e-300)  # so that the variables' units do not matter
    scale = row_scales(rows)
    rows /= scale[:, None]
    vanishing = np.vstack([rows.T, np.eye(m)])[list(combinations(range(size + m), m - 1))]  # (sums, m - 1, m)
    weights = np.stack([(-1) ** i * np.linalg.det(np.delete(vanishing, i, 2)) for i in range(m)], 1)  # cross products
    weights = weights[np.abs(weights).max(1) > 0]
    weights /= np.abs(weights).max(1, keepdims=True)
    weights[np.abs(weights) < NEGLIGIBLE] = 0
    return np.vstack([weights, -weights]) / scale


def eliminating_weights(a: np.ndarray, equalities: int) -> np.ndarray | None:
    """Weights (sums, rows) whose sums of rows, taken one at a time, are as tight as all rows together.

    The last 2 * `equalities` rows are those of the equalities and then their negatives. This is Fourier-Motzkin
    elimination, of all variables at once. None if it would take too many sums.
    """
    m, size = len(a) - equalities, a.shape[1]
    if m == 1 or not ((a > 0).any(0) & (a < 0).any(0)).any():  # as with resources, one corner is best for every row
        return np.eye(len(a))
    if m > MOST_ROWS or math.comb(size + m, m - 1) > MOST_SUMS:
        return None
    weights = weights_of_sums(a[:m].tobytes(), size)
    weights = weights[(weights[:, : m - equalities] >= 0).all(1)]  # only an equality may be subtracted
    return np.hstack([weights.clip(min=0), (-weights[:, m - equalities :]).clip(min=0)])


def least_terms(a: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """The least that each a[i, j] * x[j] can be within the bounds, which may be infinite."""
    return a * np.where(a > 0, low, np.where(a < 0, high, 0))


def sums_after(terms: np.ndarray) -> np.ndarray:
    """Column j has the sum of the columns after j."""
    return np.hstack([np.cumsum(terms[:, :0:-1], 1)[:, ::-1], np.zeros((len(terms), 1))])


class ClosedForm:
    """Answers from sums of rows, in each of which the open variables take the values that leave the most room."""

    def __init__(self, a: np.ndarray, bounds: np.ndarray, weights: np.ndarray) -> None:
        self.bounds = bounds
        self.weights = weights
        self.sums = weights @ a
        self.spans = weights @ np.abs(a)  # the sizes of their terms
        self.sums[np.abs(self.sums) < 100 * ROUNDING * self.spans] = 0
        self.is_lower, self.is_upper = self.sums < 0, self.sums > 0  # the kind of bound that a sum gives a variable
        self.divisors = np.where(self.sums == 0, 1, self.sums)
        terms = least_terms(self.sums, *bounds)
        self.later = sums_after(terms)
        self.others = sums_after(terms[:, ::-1])[:, ::-1] + self.later
        sizes = np.abs(np.where(np.isfinite(terms), terms, 0)).sum(1) + self.spans @ np.abs(np.clip(0, *bounds))
        self.least = terms.sum(1) - 100 * ROUNDING * sizes

    def has_point(self, b: np.ndarray, sizes: np.ndarray) -> bool:
        return bool((self.least <= self.weights @ (b + 100 * ROUNDING * np.abs(b))).all())

    def extent(self, b: np.ndarray) -> np.ndarray:
        limits = ((self.weights @ b)[:, None] - self.others) / self.divisors
        low = limits.max(0, initial=-np.inf, where=self.is_lower)
        high = limits.min(0, initial=np.inf, where=self.is_upper)
        return np.array([np.maximum(low, self.bounds[0]), np.minimum(high, self.bounds[1])])

    def interval(self, b: np.ndarray, sizes: np.ndarray, prefix: np.ndarray) -> tuple[float, float]:
        k = len(prefix)
        # An earlier variable on its bound leaves no room, and its rounding must not be divided by a small coefficient.
        rounding = self.spans @ sizes * (2 * k * ROUNDING)
        room = self.weights @ b - self.sums[:, :k] @ prefix - self.later[:, k] + rounding
        limits = room / self.divisors[:, k]
        low, high = self.bounds[:, k].tolist()
        return max([low, *limits[self.is_lower[:, k]].tolist()]), min([high, *limits[self.is_upper[:, k]].tolist()])


class LinearPrograms:
    """Gives the same answers by `linprog`, for any number of rows."""

    def __init__(self, a: np.ndarray, bounds: np.ndarray) -> None:
        self.a = a
        self.bounds = bounds

    def has_point(self, b: np.ndarray, sizes: np.ndarray) -> bool:
        return self.solve(b, sizes, np.zeros(0), np.zeros(len(sizes))) is not None

    def extent(self, b: np.ndarray) -> np.ndarray:
        ones = np.ones(self.a.shape[1])
        return np.transpose([self.interval(b, ones, np.zeros(0), j) for j in range(len(ones))])

    def interval(self, b: np.ndarray, sizes: np.ndarray, prefix: np.ndarray, ahead: int = 0) -> tuple[float, float]:
        costs = np.eye(len(sizes) - len(prefix))[ahead]
        low, high = self.solve(b, sizes, prefix, costs), self.solve(b, sizes, prefix, -costs)
        if low is None or high is None:
            raise EmptySet
        return low * sizes[len(prefix) + ahead], -high * sizes[len(prefix) + ahead]

    def solve(self, b: np.ndarray, sizes: np.ndarray, prefix: np.ndarray, costs: np.ndarray) -> float | None:
        """The least cost of the later variables, each in units of its size, or None if they cannot meet the rows."""
        from scipy.optimize import linprog  # only here, since the import takes a second

        k = len(prefix)
        units = np.where(sizes[k:] > 0, sizes[k:], 1)  # the solver's tolerances are absolute
        rows = np.abs(self.a) @ sizes
        rows[rows == 0] = 1
        a, room = self.a[:, k:] * units / rows[:, None], (b - self.a[:, :k] @ prefix) / rows
        options = {"presolve": False, "primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10}
        for slack in (k * 1e-12, 1e-6) if k else (0,):  # the second is for a prefix that was rounded to float32
            result = linprog(costs, a, room + slack, bounds=(self.bounds[:, k:] / units).T, options=options)
            if result.status != 2:
                break
        if result.status not in (0, 2, 3):
            raise ArithmeticError(f"linprog failed on the constraints: {result.message}")
        return {0: result.fun, 2: None, 3: -np.inf}[result.status]


@lru_cache(16)  # in many envs only the right-hand sides move
def solver_for(rows: bytes, sides: bytes, equalities: int) -> ClosedForm | LinearPrograms:
    bounds = np.frombuffer(sides).reshape(2, -1)
    a = np.frombuffer(rows).reshape(-1, bounds.shape[1])
    scale = row_scales(a)
    weights = eliminating_weights(a / scale[:, None], equalities)
    return LinearPrograms(a, bounds) if weights is None else ClosedForm(a, bounds, weights / scale)


class Polytope:
    """The points within `bounds` (2, size) that have a @ x <= b. Its `extent` (2, size) has each variable's range.

    The last 2 * `equalities` rows are pairs, as in `eliminating_weights`. Raises EmptySet if there is no point.
    """

    def __init__(self, a: np.ndarray, b: np.ndarray, bounds: np.ndarray, equalities: int) -> None:
        self.b = b
        self.bounds = bounds
        self.solver = solver_for(a.tobytes(), bounds.tobytes(), equalities)
        if not self.solver.has_point(b, np.ones(a.shape[1])):
            raise EmptySet
        self.extent = self.solver.extent(b)
        self.sizes = np.abs(self.extent).max(0)

    def tighten(self, margins: np.ndarray) -> None:
        """Takes the margins off b, unless that leaves no point."""
        if self.solver.has_point(self.b - margins, self.sizes):
            self.b = self.b - margins

    def interval(self, prefix: np.ndarray) -> tuple[float, float]:
        """The values of the next variable for which the later ones can still meet every row."""
        low, high = self.solver.interval(self.b, self.sizes, prefix)
        if high - low <= NEGLIGIBLE * self.sizes[len(prefix)]:
            low = high = (low + high) / 2
        least, most = self.bounds[:, len(prefix)].tolist()
        return min(max(low, least), most), min(max(high, least), most)
