"""Random states with what a loaded policy does in them, for an exported file to be traced on and compared with."""

from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array

from mask_tools.errors import InputError
from mask_tools.evaluating.ranges import RangeWatch
from mask_tools.exporting.files import Arrays
from mask_tools.exporting.inputs import named_inputs
from mask_tools.exporting.policy import Noise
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


def random_obs(space: Any, items: int, rng: np.random.Generator) -> Any:
    """A Sequence or a Graph gets that many `items`."""
    if isinstance(space, spaces.Dict):
        return {name: random_obs(part, items, rng) for name, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(random_obs(part, items, rng) for part in space)
    if isinstance(space, spaces.Graph):
        links = np.unique(rng.integers(items, size=(2 * items, 2)), axis=0)
        edges = None if space.edge_space is None else stacked(space.edge_space, len(links), rng)
        return spaces.GraphInstance(stacked(space.node_space, items, rng), edges, links)
    if isinstance(space, spaces.Sequence):
        if space.stack:
            return stacked(space.feature_space, items, rng)
        return tuple(random_obs(space.feature_space, items, rng) for _ in range(items))
    if isinstance(space, spaces.Box):  # bounds are often far wider than the values, so sizes of all kinds are tried
        sizes = rng.standard_normal(space.shape) * 10 ** rng.uniform(-1, 3)
        return sizes.clip(space.low, space.high).astype(space.dtype)
    space.seed(int(rng.integers(2**31)))
    return space.sample()


def stacked(space: Any, count: int, rng: np.random.Generator) -> Any:
    values = [random_obs(space, count, rng) for _ in range(count)]
    return concatenate(space, values, create_empty_array(space, count))


def random_state(policy: Policy, rng: np.random.Generator) -> tuple[Any, Arrays, list[Any]]:
    """An observation, and what is legal: as the file takes it, and as `policy` does."""
    form: Any = policy.form
    if policy.args.form == "bounded":
        low, high = np.sort([random_obs(form.action_space, 0, rng) for _ in range(2)], 0).astype(np.float64)
        return random_obs(form.observation_space, 0, rng), {"low": low, "high": high}, [low, high]
    actions = form.actions
    items = int(rng.integers(actions.size)) + 1 if getattr(form.observations, "listed", ()) else actions.size
    mask = (rng.random(actions.size) < rng.random()) & (np.arange(actions.size) < items)
    mask[actions.offsets + rng.integers(np.minimum(actions.nvec, items))] = True
    lists = [start + np.flatnonzero(part) for start, part in zip(actions.start, np.split(mask, actions.offsets[1:]))]
    indices = lists[0] if actions.discrete else lists
    return random_obs(form.observation_space, items, rng), {"mask": mask}, [indices if actions.mask_indices else mask]


def example(policy: Policy, greedy: bool, rng: np.random.Generator) -> Examples:
    """One state. A recurrent policy goes on from its last call."""
    obs, others, legal = random_state(policy, rng)
    entries = named_inputs(policy.observations, obs)
    seat: dict[str, Any] = {"seat": rng.integers(policy.num_players)} if policy.needs_seat else {}
    memory = policy.player.memory
    with Noise() as noise:
        outputs = {"action": np.asarray(policy(obs, *legal, deterministic=greedy, **seat))}
    others |= seat
    if (next_memory := policy.player.memory) is not None:
        others["memory"] = (torch.zeros_like(next_memory) if memory is None else memory)[0].numpy()
        outputs["next_memory"] = next_memory[0].numpy()
    if not greedy:
        if len(noise.draws) != 1:
            raise InputError(
                "the run plays by sampling, as its evaluation chose, and a file can sample only where the script draws "
                "its noise with one torch.rand_like. Use the script's `load`, or export greedy play with --greedy"
            )
        others["noise"] = noise.draws[0][0].numpy()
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
