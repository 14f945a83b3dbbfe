"""Writes a run's policy as one file that needs nothing of ours: .pt2 for torch, or .onnx.

    python -m mask_tools.export runs/maze --out policy.onnx
    python -m mask_tools.export runs/mine --out policy.pt2 --script my_ppo.py

The file takes a batch of raw observations and their masks or bounds, and gives actions. Before it is written, its
actions are compared with those of the script's own `load` in random states.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tyro

from mask_tools.errors import InputError, run_program
from mask_tools.evaluating.player import can_sample
from mask_tools.exporting import files
from mask_tools.exporting.examples import Examples, examples
from mask_tools.exporting.policy import FilePolicy
from mask_tools.files import write_file
from mask_tools.importing import INSTALLED, import_file
from mask_tools.inlining.plumbing import UPGRADE
from mask_tools.runs.checkpoints import read_checkpoint
from mask_tools.runs.flags import env_keywords
from mask_tools.runs.origin import script_copies
from mask_tools.stepping.making import make_env, wrap
from mask_tools.studies.scripts import outline

NOTES = {
    "prefix": "the action as it is chosen so far, and then any numbers",
    "prefix_count": "how many of those numbers are chosen. The output keeps them",
    "seat": "the mover's place in possible_agents",
    "memory": "zeros at an episode's start, and then the last call's next_memory",
    "noise": "fresh uniform draws from [0, 1) at each call, since the run plays by sampling. --greedy leaves it out",
}


@dataclass
class Args:
    run_dir: tyro.conf.Positional[Path]
    out: Path  # the file to write, which ends in .pt2 or .onnx
    script: Path | None = None  # the edited copy that trained the run. It is executed
    best: bool = False  # take best.pt, which --eval-every keeps
    greedy: bool = False  # export greedy play, even where the run's evaluation chose sampling
    env_id: str | None = None  # take the spaces from this env: if the checkpoint lacks them, or for more items
    env_kwargs: str = "{}"  # keywords for that env, as JSON
    env_wrapper: tuple[str, ...] = ()  # its wrappers, each module:Name


def our_script(name: str, run_dir: Path) -> Path:
    ours = [path for folder in ("", "extras") if (path := INSTALLED / folder / f"{Path(name).name}.py").is_file()]
    if not ours:
        raise InputError(f"the run is from {name}, which is no script of ours: name its file with --script")
    copies = script_copies(run_dir, "student") or script_copies(run_dir)
    if not copies:
        print(f"note: the run keeps no copy of its script. If that was not {ours[0].name}, name it with --script")
    elif outline(copies[-1].read_bytes()).code != outline(ours[0].read_bytes()).code:
        raise InputError(
            f"the run's script differs from our {ours[0].name}, so its weights may mean something else there. Name the "
            f"right one with --script: your own copy, {copies[-1]} if you trust the run, since it is executed, or "
            f"{ours[0]} if the run is from an unedited script of another release"
        )
    return ours[0]


def env_of(args: Args) -> Any:
    if not args.env_id:
        return None
    env = make_env(args.env_id, env_keywords(args.env_kwargs), num_envs=1, seed=0)
    for wrapper in args.env_wrapper:
        env = wrap(env, wrapper)
    return env


def compare(run: files.Runner, states: Examples) -> None:
    """Rounding may break a near tie the other way, so one state in a hundred may differ."""
    count = len(states.outputs["action"])
    spans = np.split(np.arange(count), range(1, count, 8))  # one state alone, then batches
    found = [run({name: x[span] for name, x in states.inputs.items()}) for span in spans]
    differs = np.zeros(count, bool)
    for parts, expected in zip(zip(*found), states.outputs.values()):
        tolerance = 1e-3 * np.abs(expected).max(0) if expected.dtype.kind == "f" else 0
        differs |= ~np.isclose(np.concatenate(parts), expected, rtol=0, atol=tolerance).reshape(count, -1).all(1)
    if differs.mean() > 0.01:
        raise InputError(
            f"the file's action differs from the policy's in {differs.sum()} of {count} states, so it is not written. "
            "It holds only the tensor operations of the script's Agent.act: keep an edit to those"
        )


def main(args: Args) -> None:
    if args.out.suffix not in (".pt2", ".onnx"):
        raise InputError(f"--out must end in .pt2 or .onnx, not {args.out.name}")
    name = read_checkpoint(args.run_dir, lazy=True, best=args.best)["script"]
    try:
        script = import_file(args.script or our_script(name, args.run_dir))
    except ImportError as error:
        raise InputError(f"cannot import --script {args.script}: {error}. {UPGRADE}") from error
    policy = script.load(args.run_dir, env_of(args), args.best)
    states = examples(policy, greedy=args.greedy or policy.greedy or not can_sample(policy.agent))

    module = FilePolicy(policy, list(states.others), states.dtype).eval()
    example = {name: x[:7] for name, x in states.inputs.items()}
    is_onnx = args.out.suffix == ".onnx"
    content = files.as_onnx(module, example, list(states.outputs)) if is_onnx else files.as_pt2(module, example)
    compare(files.onnx_runner(content) if is_onnx else files.pt2_runner(content), states)
    write_file(args.out, content)

    count = len(states.outputs["action"])
    print(f"{args.out} gives the policy's actions in {count} random states. Its inputs, in order:")
    for name, x in example.items():
        note = f": {NOTES[name]}" if name in NOTES and name in states.others else ""
        print(f"  {name}: {x.dtype} ({', '.join(['batch', *map(str, x.shape[1:])])}){note}")


if __name__ == "__main__":
    run_program(main, Args, __doc__)
