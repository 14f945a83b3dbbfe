"""Scores trained policies: `learning`, `battle` and `job_shop` read run folders, and `exact` has the known answers."""
