"""Scores trained policies: `learning`, `battle` and `job_shop` read run folders, and `exact` has the known answers."""

from benchmark.judges.exact import maze_return, taxi_return

__all__ = ["maze_return", "taxi_return"]
