"""Finds the middle of the actions that conditional bounds allow, for an untrained policy to start from.

Taking the middle of each part's interval would not do. Under a budget, the first part would take half of it and the
tenth a thousandth (Winkel et al., arXiv 2409.18735).
"""

import numpy as np

from mask_tools.reading.parts import Method, Parts

SWEEPS = 3


def bounds_along(parts: Parts, method: Method, units: np.ndarray) -> np.ndarray:
    """(2, size), on the way to the action that lies at `units` between its bounds."""
    action, bounds = np.zeros(parts.size), parts.unasked()
    chosen: list = []
    for part in parts.parts:
        parts.ask(method, action[: part.columns.start], bounds, chosen)
        low, high = bounds[:, part.columns]
        if part.actions:  # the first legal value of each component
            firsts = [mask.argmax() for mask in np.split(high, part.actions.offsets[1:])]
            action[part.columns.start + part.actions.offsets + firsts] = 1
        else:
            action[part.columns] = low + units[part.columns] * (high - low)
    return bounds


def find_middle(parts: Parts, method: Method) -> np.ndarray:
    """For each column of an action, where the middle lies between its bounds, from 0 to 1.

    The product of the later widths stands for the volume that a choice u leaves. If that goes like (1 - u) ** m, as
    it does under a budget with m parts to come, then a uniform action has u ~ Beta(1, 1 + m), whose mean is taken.
    """
    units = np.full(parts.size, 0.5)
    for _ in range(SWEEPS):
        for part in parts.boxes[:-1]:
            for column in range(part.columns.start, part.columns.stop):
                later = parts.is_amount & (np.arange(parts.size) >= part.columns.stop)
                tried = np.array([units[column] / 2, (1 + units[column]) / 2])
                ways = [np.where(np.arange(parts.size) == column, unit, units) for unit in tried]
                bounds = np.array([bounds_along(parts, method, way)[:, later] for way in ways])  # (2, 2, later)
                rounding = 1e-6 * np.abs(bounds).max((0, 1)) + 1e-30  # so that a part with no choice does not count
                log_widths = np.log(bounds[:, 1] - bounds[:, 0] + rounding)
                # A width that closes altogether counts for no more than one that follows u or 1 - u.
                rises, falls = np.log(tried[1] / tried[0]), np.log((1 - tried[1]) / (1 - tried[0]))
                change = (log_widths[1] - log_widths[0]).clip(falls, rises).sum()
                alpha, beta = 1 + max(change / rises, 0), 1 + max(change / falls, 0)
                units[column] = alpha / (alpha + beta)
        if (units == 0.5).all():
            break
    return units
