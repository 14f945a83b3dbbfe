"""Tools for other people's envs: `python -m mask_tools.doctor`, and adapters for `--env-wrapper mask_tools:NAME`."""

from mask_tools.adapters.agent_dicts import AgentDicts
from mask_tools.adapters.batch_mask_in_info import BatchMaskInInfo
from mask_tools.adapters.bounds_in_info import BoundsInInfo
from mask_tools.adapters.budget import Budget
from mask_tools.adapters.flat_actions import FlatActions
from mask_tools.adapters.from_vec_env import FromVecEnv
from mask_tools.adapters.hot_seat import HotSeat
from mask_tools.adapters.joint_actions import JointActions
from mask_tools.adapters.mask_in_info import GameMaskInInfo, MaskInInfo
from mask_tools.adapters.mask_per_part import MaskPerPart
from mask_tools.adapters.old_gym import OldGym
from mask_tools.adapters.open_spiel import OpenSpiel
from mask_tools.adapters.player_rows import PlayerRows
from mask_tools.adapters.take_turns import TakeTurns
from mask_tools.adapters.team import Team
from mask_tools.adapters.versus import Versus

__all__ = [
    "AgentDicts",
    "BatchMaskInInfo",
    "BoundsInInfo",
    "Budget",
    "FlatActions",
    "FromVecEnv",
    "GameMaskInInfo",
    "HotSeat",
    "JointActions",
    "MaskInInfo",
    "MaskPerPart",
    "OldGym",
    "OpenSpiel",
    "PlayerRows",
    "TakeTurns",
    "Team",
    "Versus",
]
