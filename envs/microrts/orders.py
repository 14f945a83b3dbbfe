"""The orders that a unit of microRTS can be given, in the engine's numbering."""

NOOP, MOVE, HARVEST, RETURN, PRODUCE, ATTACK = range(6)
DIRECTIONS = ((-1, 0), (0, 1), (1, 0), (0, -1))  # (dy, dx): up, right, down, left
