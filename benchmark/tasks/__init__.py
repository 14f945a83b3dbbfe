"""Envs that only the benchmarks train on."""

from benchmark.tasks.probes import Cue, TwoIntervals

__all__ = ["Cue", "TwoIntervals"]
