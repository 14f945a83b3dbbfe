"""What stands on a board of microRTS, in the engine's numbering, and a picture of it."""

from typing import Any, NamedTuple

import numpy as np

SELF, ENEMY = 1, 2
PILE, BASE, BARRACKS, WORKER, LIGHT, HEAVY, RANGED = range(1, 8)
SIDE = 480  # pixels, which every size of board divides
COLOURS = ((0, 158, 115), (0, 114, 178), (213, 94, 0))  # by owner: nobody, we, the bot


class Unit(NamedTuple):
    hit_points: int
    load: int
    owner: int
    type: int
    doing: int  # the kind of its order


def units_on(state: Any, player: int = 0) -> dict[int, Unit]:
    """By cell, y * size + x, from one of the engine's game states. Player 1 sees the board turned by half a circle."""
    # The buffer protocol copies int[5][size][size] in one call, where indexing would cross to Java for each row.
    planes = np.asarray(memoryview(state.getMatrixObservation())).reshape(len(Unit._fields), -1)  # (5, cells)
    if player:
        planes = planes[:, ::-1].copy()
        owners = planes[Unit._fields.index("owner")]
        owners[:] = np.array([0, ENEMY, SELF])[owners]
    [cells] = planes[Unit._fields.index("type")].nonzero()
    return dict(zip(cells.tolist(), map(Unit._make, planes.take(cells, 1).T.tolist())))


def draw(units: dict[int, Unit], size: int) -> np.ndarray:
    """Piles are green, we are blue and the bot orange. Buildings are squares, and units that move are round.

    A barracks is hollow, and so is a ranged unit. A green dot is a worker's load, and a building fades as it is hit.
    """
    side = SIDE // size
    y, x = np.abs(np.mgrid[:side, :side] - (side - 1) / 2) / side  # from the middle of a cell
    square = np.maximum(y, x)
    disc = np.hypot(y, x)
    shapes = {
        PILE: y + x < 0.4,
        BASE: square < 0.42,
        BARRACKS: (square < 0.42) & (square > 0.2),
        WORKER: disc < 0.24,
        LIGHT: disc < 0.34,
        HEAVY: disc < 0.44,
        RANGED: (disc < 0.36) & (disc > 0.18),
    }
    frame = np.full((size, side, size, side, 3), 245, np.uint8)  # (y, row, x, column, rgb)
    frame[:, 0] = 215
    frame[:, :, :, 0] = 215
    for cell, unit in units.items():
        tile = frame[cell // size, :, cell % size]
        health = unit.hit_points / {BASE: 10, BARRACKS: 4}.get(unit.type, unit.hit_points)
        tile[shapes[unit.type]] = 245 + (0.3 + 0.7 * health) * (np.array(COLOURS[unit.owner]) - 245)
        if unit.type == WORKER and unit.load:
            tile[disc < 0.12] = COLOURS[0]
    return frame.reshape(SIDE, SIDE, 3)
