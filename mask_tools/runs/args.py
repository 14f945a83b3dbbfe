"""The flags that scripts share. A script's `Args` derives from the class for the kind of env that it takes."""

from dataclasses import dataclass
from typing import ClassVar, Literal, Self, TypeVar

from tyro.conf import Suppress

from mask_tools.runs.command_line import parse_flags


@dataclass
class RunArgs:
    """The flags that all scripts share, and the base of `Args` for one player with a flat mask.

    A script's `Args` derives from this class or from a subclass, sets `algorithm`, and adds its hyperparameters.
    """

    algorithm: ClassVar[str]  # marks the script's checkpoints, whatever its file is called
    network_flags: ClassVar[tuple[str, ...]] = ()  # these give stored weights their meaning, so stored values count
    form: ClassVar[str] = "masked"  # how envs are read: a key of `reading.forms.FORMS`
    takes_games: ClassVar[bool] = False
    takes_parts: ClassVar[bool] = False  # actions that are a Tuple or Dict of discrete and Box parts

    exp_name: str = "masked-rl"  # name of the experiment, part of the run's name
    seed: int = 1  # the same seed gives the same run on a CPU
    torch_deterministic: bool = True  # ask cuDNN for deterministic kernels
    cuda: bool = True  # use a GPU if there is one
    total_timesteps: int = 100_000  # env steps to train on, such as 1e6; the last rollout is finished

    env_id: str = "envs:Maze-v0"  # Gymnasium id, module:Id, module:Class or module:factory
    env_kwargs: str = "{}"  # keywords for the env, as JSON
    env_wrapper: tuple[str, ...] = ()  # wrappers to apply in order, each module:Name or 'module:Name{"keyword": 1}'
    num_envs: int = 16  # parallel envs
    async_envs: bool = False  # step each env in its own process
    mask_source: str = "auto"  # auto, none, method:NAME, obs:KEY, info:KEY or attr:NAME
    mask_indices: bool = False  # the env lists its legal action numbers in place of a 0/1 mask
    end_on_empty_mask: bool = False  # a state with no legal action ends the episode, in place of being an error
    allow_illegal: bool = False  # continue when the env reports an illegal action, for masks that are partial
    one_player: bool = False  # the env has one player, though something like its `current_player` alternates

    track: bool = False  # log to Weights & Biases
    wandb_project_name: str = "masked-rl"  # the wandb project
    wandb_entity: str | None = None  # the wandb team
    capture_video: bool = False  # record some episodes of the first env in the run's folder
    log_info: tuple[str, ...] = ()  # info keys of each episode's last step to record in episodes.csv

    run_dir: str | None = None  # the run's folder (None: runs/{run_name})
    save_model: bool = True  # write checkpoint.pt
    checkpoint_seconds: float = 60.0  # time between checkpoints
    resume: bool = False  # continue from the checkpoint in --run-dir; omitted flags keep their stored values
    init_from: str | None = None  # the folder of another run, whose weights this new run starts from

    eval_only: bool = False  # evaluate the checkpoint in --run-dir and train no further
    eval_episodes: int = 100  # evaluation episodes at the end, from each seat of a game (0: none)
    eval_every: int = 0  # steps between evaluations during training, which also keep best.pt (0: none)
    eval_max_steps: int = 10_000  # cut an evaluation episode here, since a policy can loop for ever
    eval_sample: bool = False  # always sample in evaluation and in `load`, even where greedy play scores more
    eval_unmasked: bool = False  # ablation: also evaluate with the mask removed

    @classmethod
    def from_command_line(cls, description: str | None = None) -> Self:
        """Reads the flags. From here on, an InputError ends the program with its message and no traceback."""
        return parse_flags(cls, description)


Args = TypeVar("Args", bound=RunArgs)  # a script's own


@dataclass
class GameArgs(RunArgs):
    """The base of `Args` for a script that also takes turn-based games, as AEC envs or batched envs."""

    takes_games = True
    eval_opponent: str | None = None  # evaluate against module:function or MODULE:RUN_DIR, in place of random play
    eval_unmasked: Suppress[bool] = False


@dataclass
class SearchArgs(GameArgs):
    """The base of `Args` for a script that searches in clones of a deterministic, fully observed env or game."""

    perfect_information: bool = False  # vouch that the observation shows the whole state, where that cannot be tested
    eval_simulations: int = 32  # search simulations per move in evaluation (0: the network alone)
    async_envs: Suppress[bool] = False
    eval_sample: Suppress[bool] = False


@dataclass
class ConditionalArgs(RunArgs):
    """The base of `Args` for envs that give the mask of each part of an action once the earlier parts are chosen."""

    form = "conditional"
    masking: Literal["full", "partial"] = "full"  # ablation: partial uses the env's unconditional mask
    eval_unmasked: Suppress[bool] = False


@dataclass
class ItemArgs(RunArgs):
    """The base of `Args` for envs in which action i picks item i of the observation."""

    form = "items"
    rows: tuple[str, ...] = ()  # observation keys that list the items, if their shapes are ambiguous
    eval_best_of: int = 0  # at the end, also sample this many episodes of each problem and keep the best
    eval_unmasked: Suppress[bool] = False


@dataclass
class TeamArgs(RunArgs):
    """The base of `Args` for envs in which several agents act at once, each under its own mask."""

    form = "team"
    mask_indices: Suppress[bool] = False
    end_on_empty_mask: Suppress[bool] = False
    eval_unmasked: Suppress[bool] = False


@dataclass
class BoundedArgs(RunArgs):
    """The base of `Args` for continuous actions whose bounds move with the state."""

    form = "bounded"
    bounds_source: str = "auto"  # auto, none, space, method:NAME, obs:KEY, info:KEY, attr:NAME or attr:LOW,HIGH
    mask_source: Suppress[str] = "auto"
    mask_indices: Suppress[bool] = False
    end_on_empty_mask: Suppress[bool] = False
    eval_unmasked: Suppress[bool] = False


@dataclass
class MixedArgs(BoundedArgs):
    """The base of `Args` for a script that also takes a Tuple or Dict of discrete and Box parts as its action."""

    takes_parts = True
    mask_source: str = "auto"  # for the discrete parts: auto, none, method:NAME, obs:KEY, info:KEY or attr:NAME
