"""Refuses flags that make no sense, and runs that would not fit in memory, before they cost any time."""

import math
import os
import sys
from dataclasses import fields, replace
from importlib.util import find_spec
from itertools import pairwise

import numpy as np
from gymnasium import spaces
from tqdm import tqdm

from mask_tools.errors import InputError
from mask_tools.reading.forms import Form
from mask_tools.reading.items import ItemSpace
from mask_tools.runs.args import Args, RunArgs
from mask_tools.runs.flags import as_flag, env_keywords

MOST_WEIGHTS = 100_000_000  # of one network
MOST_SIMULATIONS = 100_000  # of one search
# The values that a flag may take, in any script that has a flag of that name.
RANGES = {
    (0, 1): "gamma gae_lambda td_lambda tau start_e end_e teacher_fraction label_smoothing",
    (0, math.inf): """seed checkpoint_seconds eval_episodes eval_every eval_best_of learning_rate learning_starts
        clip_coef ent_coef mask_ent_coef vf_coef learn_mask_coef kl_coef barrier_coef saturation_coef max_grad_norm
        target_kl exploration_fraction exploration_noise opening_moves q_scale play_q_scale""",
    (1, math.inf): """total_timesteps eval_max_steps num_steps num_minibatches update_epochs buffer_size
        target_network_frequency train_frequency policy_frequency reference_every candidates num_updates""",
    (0, 100): "sight",
    (0.001, 1000): "replay_ratio",
    (1, 8192): "hidden_sizes lstm_size channels",
    (0, MOST_SIMULATIONS): "eval_simulations",
    (1, MOST_SIMULATIONS): "simulations",
    (1, 65_536): "num_envs batch_size",
}
RANGE_OF = {name: limits for limits, names in RANGES.items() for name in names.split()}


def checked(args: Args) -> Args:
    """A copy of `args`, in which a whole number such as 1e6 is an int."""
    args = replace(args)
    for field in fields(args):
        flag, value = as_flag(field.name), getattr(args, field.name)
        if isinstance(value, np.generic):
            raise InputError(f"{flag} is a NumPy scalar, which a checkpoint cannot hold: pass value.item()")
        if field.type in (int, "int") and isinstance(value, float):
            if not value.is_integer():
                raise InputError(f"{flag} must be a whole number such as 1000 or 1e9, not {value}")
            setattr(args, field.name, int(value))
        if field.name in RANGE_OF and value is not None:
            low, high = RANGE_OF[field.name]
            if np.size(value) == 0 or not all(low <= number <= high for number in np.ravel(value)):
                raise InputError(f"{flag} must be from {low} to {high}, not {value}")
    if (args.resume or args.eval_only) and not args.run_dir:
        raise InputError("--resume and --eval-only need --run-dir")
    if args.eval_every and not args.eval_episodes:
        raise InputError("--eval-every needs --eval-episodes above 0")
    if args.async_envs and args.num_envs > 1024:
        raise InputError(f"--async-envs starts a process for each env, and at most 1024, not {args.num_envs}")
    if args.capture_video and not find_spec("moviepy"):
        raise InputError("--capture-video needs moviepy: pip install moviepy")
    env_keywords(args.env_kwargs)
    return args


def require_memory(what: str, size: float, remedy: str) -> None:
    """`size` is in bytes. The memory is the machine's, or the process's own limit if that is lower."""
    if sys.platform == "win32":
        return
    import resource

    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    cap, _ = resource.getrlimit(resource.RLIMIT_AS)
    memory = memory if cap == resource.RLIM_INFINITY else min(memory, cap)
    if size > memory:
        needed, there = tqdm.format_sizeof(size), tqdm.format_sizeof(memory)
        raise InputError(f"{what} would take about {needed}B of memory, and there are {there}B: {remedy}")


def check_sizes(args: RunArgs, form: Form, num_envs: int, obs: np.ndarray, legal: np.ndarray) -> None:
    """Refuses a network, a rollout or search trees that are too large. `obs` and `legal` are those of one env."""
    # Where weights are shared between items, agents or pixels, the size of the observation costs none.
    has_pixels = getattr(args, "cnn", "none") != "none" and (args.cnn != "auto" or obs.ndim == 3)  # type: ignore[attr-defined]
    shares_weights = args.form in ("items", "team") or has_pixels
    inputs, outputs = 1 if shares_weights else spaces.flatdim(form.observations.space), form.outputs
    weights = sum(a * b for a, b in pairwise([inputs, *getattr(args, "hidden_sizes", ()), outputs]))
    if weights > MOST_WEIGHTS:
        raise InputError(
            f"a network from {inputs:,} inputs to {outputs:,} outputs would have {weights:,} weights, and the limit is "
            f"{MOST_WEIGHTS:,}: lower --hidden-sizes, or make the observation or the action space smaller"
        )
    # Each is held for this state and the next, step by step and stacked, and then as floats for the networks.
    step_bytes = 4 * (obs.nbytes + legal.nbytes) + 8 * obs.size + 16 * len(form.nvec) * max(form.nvec, default=0)
    steps = 1 if args.eval_only else getattr(args, "num_steps", 1)
    size = steps * (num_envs * step_bytes + 2000)
    if isinstance(space := form.observations.space, ItemSpace):  # a network has activations for each item and edge
        item_bytes = 16 * sum(getattr(args, "hidden_sizes", ()))
        size += (num_envs + 4) * (space.num_items + space.count_edges(obs)) * item_bytes
    require_memory("a rollout", size, "lower --num-envs or --num-steps")
    if nodes := max(getattr(args, "simulations", 0), getattr(args, "eval_simulations", 0)):
        size = args.num_envs * nodes * (obs.nbytes + 9 * legal.size + 1000)  # the env's own copies come on top
        require_memory("the search trees", size, "lower --num-envs or the simulations")
