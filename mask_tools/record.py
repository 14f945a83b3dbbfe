"""Records a player's episodes as a log, for the --demonstrations of extras/imitate_mask.py.

python -m mask_tools.record --env-id envs:Vault-v0 --player envs.vault:apprentice --out vault.npz
python -m mask_tools.record --env-id envs:Maze-v0 --player ppo_mask:runs/maze --out maze.npz
"""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mask_tools.errors import InputError, run_program
from mask_tools.files import replacing
from mask_tools.imitating.logs import entry_names
from mask_tools.imitating.players import LivePlayer, raw_observations
from mask_tools.imitating.students import import_student
from mask_tools.reading.arrays import as_array
from mask_tools.reading.places import pick
from mask_tools.runs.limits import checked
from mask_tools.stepping.envs import TRAINING, Envs

FOR_THE_ENV = ("seed", "env_id", "env_kwargs", "env_wrapper", "mask_source", "mask_indices", "end_on_empty_mask")


@dataclass
class Args:
    env_id: str  # Gymnasium id, module:Id, module:Class or module:factory
    player: str  # random, module:function, module:Class, MODULE:RUN_DIR, method:NAME or info:KEY
    out: Path  # the .npz file to write
    episodes: int = 100  # number of episodes to record
    max_steps: int = 10_000  # cut an episode here. The log then holds no rewards, since its returns are not known
    seed: int = 1  # the same seed gives the same log
    student: str = "ppo_mask"  # the script that will learn from the log, if the masks are conditional or a team's
    env_kwargs: str = "{}"  # keywords for the env, as JSON
    env_wrapper: tuple[str, ...] = ()  # module:Name, applied in order; keywords follow as JSON
    mask_source: str = "auto"  # auto, none, method:NAME, obs:KEY, info:KEY or attr:NAME
    mask_indices: bool = False  # the env lists its legal action numbers in place of a 0/1 mask
    end_on_empty_mask: bool = False  # a state with no legal action ends the episode


def record(envs: Envs, player: LivePlayer, episodes: int) -> dict[str, np.ndarray]:
    """The arrays of a log. Of a batched env whose size is fixed, they hold the first env's episodes."""
    keys = entry_names(envs.form)
    steps: list[dict[str, Any]] = []
    ended: list[dict[str, Any]] = []
    while len(ended) < episodes:
        obs = raw_observations(envs)[0]
        entry = {array: as_array(pick(obs, key) if key else obs).copy() for array, key in keys.items()}
        labels = player.label(envs)
        mask, action = as_array(labels.mask[0]), as_array(labels.action[0])
        step = envs.step(labels.action)
        own = [episode for episode in envs.episodes if episode["env"] == 0]
        envs.episodes.clear()
        ended += own
        if step.valid[0]:
            entry |= {"mask": mask, "action": envs.form.to_env(action, mask)}
            steps.append(entry | {"reward": step.reward[0].item(), "done": bool(own)})
        if own and own[0]["cut"] and envs.batched:  # which would play on
            envs.restart([envs.args.seed, len(ended), TRAINING], own[0]["length"])
    arrays = {name: np.array([entry[name] for entry in steps]) for name in steps[0]}
    if any(episode["cut"] for episode in ended):
        del arrays["reward"]
    return arrays


def main(args: Args) -> None:
    if args.out.suffix != ".npz" or args.out.exists():
        raise InputError(f"--out must be a new file that ends in .npz, not {args.out}")
    if min(args.episodes, args.max_steps) < 1:
        raise InputError("--episodes and --max-steps must be at least 1")
    torch.set_num_threads(1)  # one observation at a time runs slower on more
    flags = {name: getattr(args, name) for name in FOR_THE_ENV}
    with ExitStack() as stack, replacing(args.out) as draft:
        draft.parent.mkdir(parents=True, exist_ok=True)
        draft.touch()  # a folder that cannot be written shows now, and not after the last episode
        envs = Envs(checked(import_student(args.student).Args(num_envs=1, num_steps=1, **flags)), 0, stack)
        envs.restart([args.seed, 0, TRAINING], args.max_steps)
        arrays: dict[str, Any] = record(envs, LivePlayer(args.player, envs), args.episodes)
        np.savez_compressed(draft, **arrays)
    mean = f"the mean return is {arrays['reward'].sum() / args.episodes:.4g}" if "reward" in arrays else "some were cut"
    print(f"{args.out} holds {len(arrays['action']):,} steps of {args.episodes:,} episodes, and {mean}")


if __name__ == "__main__":
    run_program(main, Args, __doc__)
