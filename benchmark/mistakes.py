"""What each common masking mistake costs: a minimal script with that one edit, trained on Taxi.

python -m benchmark.mistakes
"""

import contextlib
import importlib.util
import sys
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import tyro

from benchmark import store
from benchmark.training import quiet_folder

ROOT = Path(__file__).parent.parent
STEPS = {"PPO": 150_000, "DQN": 75_000}
SCRIPTS = {"PPO": "minimal/ppo_mask.py", "DQN": "minimal/dqn_mask.py"}
# Each mistake is the text to find in the script, and the text to put in its place.
MISTAKES = {
    ("PPO", "(none)"): ("", ""),
    ("PPO", "logits times mask"): ("logits.masked_fill(~self.mask, -torch.inf)", "logits * self.mask"),
    ("PPO", "plain entropy"): ("self.logits.masked_fill(~self.mask, 0.0)", "self.logits"),
    ("PPO", "no mask in the update"): ("= b_masks[mb_inds]", "= torch.ones_like(b_masks[mb_inds])"),
    ("PPO", "no mask in either log-probability"): ("= masks.flatten(0, 1)", "= torch.ones_like(masks).flatten(0, 1)"),
    ("PPO", "one mask for all envs"): ('torch.tensor(infos["action_mask"])', 'torch.tensor(infos["action_mask"][0])'),
    ("PPO", "no mask in evaluation"): ('torch.tensor(info["action_mask"], device=device)', "torch.ones(6)"),
    ("DQN", "(none)"): ("", ""),
    ("DQN", "no mask in the target"): ("masked_argmax(chooser_q, data.next_masks)", "chooser_q.argmax(-1)"),
    ("DQN", "no mask in exploration"): (
        "masked_argmax(torch.rand_like(q_values), mask)",
        "torch.rand_like(q_values).argmax(-1)",
    ),
}


class Counted(gym.Wrapper):
    """Taxi, which tolerates illegal actions. They are counted over all envs in this process."""

    illegal = 0

    def __init__(self) -> None:
        super().__init__(gym.make("Taxi-v4"))

    def step(self, action: Any) -> Any:
        taxi: Any = self.unwrapped
        Counted.illegal += not taxi.action_mask(taxi.s)[action]
        return super().step(action)


def edited(algorithm: str, mistake: str) -> Any:
    """The script with the mistake, saved in the current folder and imported."""
    source = (ROOT / SCRIPTS[algorithm]).read_text("utf-8")
    right, wrong = MISTAKES[algorithm, mistake]
    if right and source.count(right) != 1:
        raise ValueError(f"the edit for '{mistake}' no longer fits {SCRIPTS[algorithm]}")
    Path("mistaken.py").write_text(source.replace(right, wrong), "utf-8")
    spec: Any = importlib.util.spec_from_file_location("mistaken", "mistaken.py")
    module = sys.modules["mistaken"] = importlib.util.module_from_spec(spec)  # a dataclass looks its module up
    spec.loader.exec_module(module)
    return module


def measure(algorithm: str, mistake: str, seed: int, **flags: Any) -> store.Row:
    Counted.illegal = 0
    with quiet_folder() as folder, contextlib.chdir(folder):
        script = edited(algorithm, mistake)
        try:
            result = script.train(script.Args(env_id="CountedTaxi-v0", seed=seed, cuda=False, **flags))
        except ValueError as error:
            if "nan" not in str(error):  # torch refuses to make a distribution of NaN logits
                raise
            return {"return": "NaN weights", "illegal": Counted.illegal}
    return {"return": f"{result['eval_return_mean']:.5g}", "illegal": Counted.illegal}


def main(seeds: tuple[int, ...] = (1, 2, 3), results: Path = store.NEW / "mistakes.csv") -> None:
    for seed in seeds:
        for algorithm, mistake in MISTAKES:
            run = partial(measure, algorithm, mistake, seed, total_timesteps=STEPS[algorithm])
            store.run_once(results, {"task": algorithm, "learner": mistake, "seed": seed}, run)


gym.register("CountedTaxi-v0", lambda **kwargs: Counted())

if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
