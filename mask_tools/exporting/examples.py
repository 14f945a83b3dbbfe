"""Random states with what a loaded policy does in them, for an exported file to be traced on and compared with."""

from typing import Any, NamedTuple

import numpy as np
import torch

from mask_tools.errors import InputError
from mask_tools.evaluating.ranges import RangeWatch
from mask_tools.exporting.files import Arrays
from mask_tools.exporting.inputs import named_inputs
from mask_tools.exporting.limits import limits_of
from mask_tools.exporting.noise import FreshNoise
from mask_tools.runs.loading import Policy

MOST_STATES = 1000
FEWEST_STATES = 32
MOST_NUMBERS = 2**22  # in the states together, above the fewest


class Examples(NamedTuple):
    entries: Arrays  # of the observation
    others: Arrays  # the mask or the bounds, and then those of seat, memory and noise that the policy needs
    outputs: Arrays
    dtype: torch.dtype  # of the agent's observations

    @property
    def inputs(self) -> Arrays:
        taken = {"mask", "action", *self.others, *self.outputs}
        return {f"obs_{name}" if name in taken else name: x for name, x in self.entries.items()} | self.others


def example(policy: Policy, greedy: bool, rng: np.random.Generator) -> Examples:
    """One state. A recurrent policy goes on from its last call."""
    limits = limits_of(policy)
    obs, others, legal = limits.random_state(rng)
    deciders = limits.deciders(others)
    entries = named_inputs(policy.observations, obs)
    seat: dict[str, Any] = {"seat": rng.integers(policy.num_players)} if policy.needs_seat else {}
    memory = policy.player.memory
    with FreshNoise(torch.zeros(deciders.sum(), 0)) as noise:
        outputs = {"action": limits.as_output(policy(obs, *legal, **seat | {"deterministic": greedy}))}
    others |= seat
    if (next_memory := policy.player.memory) is not None:
        others["memory"] = (torch.zeros_like(next_memory) if memory is None else memory)[0].numpy()
        outputs["next_memory"] = next_memory[0].numpy()
    if not greedy:
        if not noise.used:
            raise InputError(
                "the run plays by sampling, as its evaluation chose, and a file can sample only with torch.rand_like, "
                "randn_like, or the `sample` of a Categorical, Normal or Beta. Export greedy play with --greedy"
            )
        others["noise"] = np.zeros((*deciders.shape, noise.used), np.float32)
        others["noise"][deciders] = noise.given
    return Examples(entries, others, outputs, torch.as_tensor(np.asarray(policy.observations(obs))).dtype)


def examples(policy: Policy, greedy: bool) -> Examples:
    """A batch of states, the same each time."""
    policy.watch = RangeWatch(torch.nn.Identity())  # which watches nothing, since these states are unlike training's
    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    states = [example(policy, greedy, rng)]
    count = MOST_NUMBERS // sum(x.size for x in states[0].inputs.values())
    states += [example(policy, greedy, rng) for _ in range(1, min(max(count, FEWEST_STATES), MOST_STATES))]
    entries, others, outputs, dtypes = zip(*states)
    return Examples(batched(entries), batched(others), batched(outputs), dtypes[0])


def batched(states: tuple[Arrays, ...]) -> Arrays:
    return {name: np.array([state[name] for state in states]) for name in states[0]}
