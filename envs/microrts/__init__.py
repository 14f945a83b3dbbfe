"""microRTS on the real engine: the mining task, and the rules and the picture of the whole game for envs/battle.py."""

from envs.microrts.engine import find_engine
from envs.microrts.mining import MicrortsMiningEnv, scripted_worker

__all__ = ["MicrortsMiningEnv", "find_engine", "scripted_worker"]
