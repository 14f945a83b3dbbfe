"""Scripted players, each called as `policy(obs, mask)` like a loaded run.

    python -m mask_tools.play --env-id classic/connect_four-v3 --players envs.bots:depth_4 envs.bots:win_or_block
    python -m mask_tools.play --env-id envs:CardsAEC-v0 --players envs.bots:shed_lowest random

The Connect Four players read PettingZoo's observation: (6, 7, 2) with the top row first, the mover's stones in plane 0.
They read OpenSpiel's too. Among equally good columns they draw from `rng`, which Versus and a match supply.
"""

from typing import Any

import numpy as np

from envs.cards import scripted_move

ROWS = 6
COLUMNS = 7
# A player's stones are the bits of one integer, 7 bits a column from the bottom up. The seventh stays 0, so that no
# line runs from one column's top into the next one's foot.
HEIGHT = ROWS + 1
CELL_BITS = 1 << (HEIGHT * np.arange(COLUMNS, dtype=np.int64) + np.arange(ROWS)[::-1, None])  # (6, 7)
COLUMN_BITS: list[int] = CELL_BITS.sum(0).tolist()
BOTTOM_ROW = int(CELL_BITS[-1].sum())


def own_planes(obs: Any) -> np.ndarray:
    """The board as PettingZoo shows it."""
    planes = np.asarray(obs["observation"] if isinstance(obs, dict) else obs)
    if planes.shape == (3, ROWS, COLUMNS):  # OpenSpiel's: the bottom row first, and a plane for each seat
        mover = int(planes[0].sum() > planes[1].sum())
        planes = np.stack([planes[mover], planes[1 - mover]], -1)[::-1]
    if planes.shape != (ROWS, COLUMNS, 2):
        raise ValueError(f"a Connect Four board has the shape {(ROWS, COLUMNS, 2)}, not {planes.shape}")
    return planes


def bitboards(obs: Any) -> tuple[int, int]:
    """The mover's stones, and the opponent's."""
    planes = own_planes(obs)
    return int(CELL_BITS[planes[..., 0] == 1].sum()), int(CELL_BITS[planes[..., 1] == 1].sum())


def has_four(stones: int) -> bool:
    for step in (1, HEIGHT - 1, HEIGHT, HEIGHT + 1):  # up, a diagonal, across, the other diagonal
        pairs = stones & (stones >> step)
        if pairs & (pairs >> 2 * step):
            return True
    return False


def landing_cells(stones: int) -> list[int]:
    """The bit on which a stone would land in each column, or 0 if it is full."""
    lowest_free = stones + BOTTOM_ROW  # the carry runs up through each column's stones
    return [lowest_free & column for column in COLUMN_BITS]


def shuffled_columns(mask: Any, rng: np.random.Generator | None) -> list[int]:
    return np.random.default_rng(rng).permutation(np.flatnonzero(mask)).tolist()


def win_or_block(obs: Any, mask: Any, rng: np.random.Generator | None = None) -> int:
    """Connect Four: wins at once if it can, or else blocks such a win, or else plays at random."""
    mine, theirs = bitboards(obs)
    cells = landing_cells(mine | theirs)
    columns = shuffled_columns(mask, rng)
    for stones in (mine, theirs):
        for column in columns:
            if has_four(stones | cells[column]):
                return column
    return columns[0]


def move_value(mine: int, theirs: int, cell: int, depth: int, alpha: int, beta: int) -> int:
    """Negamax over `depth` moves, this one included. Exact between `alpha` and `beta`, and a bound outside them.

    A win is worth the depth left when it comes, so that a win is hastened and a loss is put off. All else is worth 0.
    """
    mine |= cell
    if has_four(mine):
        return depth
    replies = [reply for reply in landing_cells(mine | theirs) if reply] if depth > 1 else []
    if not replies:
        return 0
    for reply in replies:
        beta = min(beta, -move_value(theirs, mine, reply, depth - 1, -beta, -alpha))
        if beta <= alpha:
            break
    return beta


def search(obs: Any, mask: Any, depth: int, rng: np.random.Generator | None = None) -> int:
    """Connect Four: a best column, looking `depth` moves ahead and counting both sides' moves."""
    if depth < 1:
        raise ValueError(f"depth must be at least 1, not {depth}")
    mine, theirs = bitboards(obs)
    cells = landing_cells(mine | theirs)
    columns = shuffled_columns(mask, rng)
    best_column = columns[0]
    best_value = -depth
    for column in columns:
        value = move_value(mine, theirs, cells[column], depth, best_value, depth)
        if value > best_value:
            best_column = column
            best_value = value
    return best_column


def depth_4(obs: Any, mask: Any, rng: np.random.Generator | None = None) -> int:
    """Connect Four: sees every forced win or loss within two moves of each side, and has no other knowledge."""
    return search(obs, mask, 4, rng)


def depth_6(obs: Any, mask: Any, rng: np.random.Generator | None = None) -> int:
    """Connect Four: the same, within three moves of each side."""
    return search(obs, mask, 6, rng)


def shed_lowest(obs: Any, mask: Any) -> int:
    """The card game: lays every card of its lowest playable rank, as the opponents in Cards-v0 do."""
    return scripted_move(np.flatnonzero(mask).tolist())
