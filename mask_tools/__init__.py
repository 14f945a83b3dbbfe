"""All of masked-rl that is not an algorithm. The names here are its whole public API, and later releases keep them.

A script takes its flags from `RunArgs` or a subclass, opens a `Run`, and steps `run.envs`, which gives a `Step`. Its
`load` opens a `SavedRun`. The adapters are for `--env-wrapper mask_tools:NAME`.
"""

from mask_tools.adapters.agent_dicts import AgentDicts, TakeTurns
from mask_tools.adapters.batch_mask_in_info import BatchJointActions, BatchMaskInInfo
from mask_tools.adapters.gathering import BoundsInInfo, MaskPerPart
from mask_tools.adapters.hot_seat import HotSeat
from mask_tools.adapters.linear_constraints import LinearConstraints
from mask_tools.adapters.mask_in_info import GameMaskInInfo, MaskInInfo
from mask_tools.adapters.new_actions import FlatActions, JointActions
from mask_tools.adapters.old_gym import OldGym
from mask_tools.adapters.open_spiel import OpenSpiel
from mask_tools.adapters.team import Team
from mask_tools.adapters.vector_envs import FromVecEnv, PlayerRows
from mask_tools.adapters.versus import Versus
from mask_tools.errors import InputError
from mask_tools.imitating.labels import Labels
from mask_tools.imitating.students import ImitationArgs
from mask_tools.imitating.teachers import Teacher
from mask_tools.networks.layers import ByComponent, input_layer
from mask_tools.networks.obs_norm import ObsNorm
from mask_tools.networks.reward_scale import RewardScale
from mask_tools.reading.items import ItemSpace
from mask_tools.runs.args import (
    BoundedArgs,
    ConditionalArgs,
    GameArgs,
    ItemArgs,
    MixedArgs,
    RunArgs,
    SearchArgs,
    TeamArgs,
)
from mask_tools.runs.checkpoints import read_checkpoint
from mask_tools.runs.loading import Policy, SavedRun
from mask_tools.runs.metrics import bound_metrics, mask_metrics
from mask_tools.runs.replay import ReplayBuffer
from mask_tools.runs.run import Run
from mask_tools.searching.positions import Position
from mask_tools.stepping.envs import Envs
from mask_tools.stepping.making import make_env
from mask_tools.stepping.transitions import Step

__all__ = [
    "AgentDicts",
    "BatchJointActions",
    "BatchMaskInInfo",
    "BoundedArgs",
    "BoundsInInfo",
    "ByComponent",
    "ConditionalArgs",
    "Envs",
    "FlatActions",
    "FromVecEnv",
    "GameArgs",
    "GameMaskInInfo",
    "HotSeat",
    "ImitationArgs",
    "InputError",
    "ItemArgs",
    "ItemSpace",
    "JointActions",
    "Labels",
    "LinearConstraints",
    "MaskInInfo",
    "MaskPerPart",
    "MixedArgs",
    "ObsNorm",
    "OldGym",
    "OpenSpiel",
    "PlayerRows",
    "Policy",
    "Position",
    "ReplayBuffer",
    "RewardScale",
    "Run",
    "RunArgs",
    "SavedRun",
    "SearchArgs",
    "Step",
    "TakeTurns",
    "Teacher",
    "Team",
    "TeamArgs",
    "Versus",
    "bound_metrics",
    "input_layer",
    "make_env",
    "mask_metrics",
    "read_checkpoint",
]
