"""The inputs of an exported policy, and how its network's observation is put together from them, in torch.

This is what the readers of mask_tools/reading do in NumPy, which cannot be exported.
"""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array
from torch import Tensor

from mask_tools.errors import InputError
from mask_tools.reading.places import pick

MOST_NODES = 512  # a file's shapes are fixed, so it scores every pair of nodes as a possible edge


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
    batch: Any = create_empty_array(space, count)
    return concatenate(space, values, batch)


def reads_items(reader: Any) -> bool:
    return hasattr(reader, "listed")  # by what it has, since a standalone script brings its own classes


def named_inputs(reader: Any, obs: Any) -> dict[str, np.ndarray]:
    """One observation as the file takes it: each entry in its space's dtype, and a Sequence or Graph padded."""
    inputs = {}
    for listed in reader.listed if reads_items(reader) else ():
        name = listed.name or "obs"
        inputs[name], count = listed.read(obs)
        inputs[f"{name}_count"] = np.array(count, np.int64)
        if listed.is_graph:
            inputs |= edge_matrices(name, listed.num_rows, *listed.read_edges(obs, count))
    for entry in [*reader.rows, *reader.context] if reads_items(reader) else reader.entries:
        if entry.shape is None:
            raise InputError(f"a file takes arrays, and the observation {entry.name} is {entry.space}")
        inputs[entry.name or "obs"] = np.asarray(pick(obs, entry.name) if entry.name else obs, entry.space.dtype)
    return inputs


def edge_matrices(name: str, nodes: int, links: np.ndarray, features: np.ndarray) -> dict[str, np.ndarray]:
    """Both begin with (source, target)."""
    if nodes > MOST_NODES:
        raise InputError(f"a file takes a Graph of at most {MOST_NODES} nodes, not {nodes}: use the script's `load`")
    is_linked = np.zeros((nodes, nodes), bool)
    is_linked[*links.T] = True
    edges = np.zeros((nodes, nodes, features.shape[1]), np.result_type(features, np.float32))
    edges[*links.T] = features
    return {f"{name}_links": is_linked} | ({f"{name}_edges": edges} if edges.size else {})


def flat(entry: Any, x: Tensor, dtype: torch.dtype) -> Tensor:
    x = x.reshape(x.shape[0], -1)
    if entry.discrete:
        sizes = np.ravel(entry.sizes)
        values = np.concatenate([start + np.arange(n) for start, n in zip(np.ravel(entry.space.start), sizes)])
        x = x.long()[:, torch.tensor(np.arange(len(sizes)).repeat(sizes))] == torch.tensor(values)
    return x.to(dtype)


def edge_lines(links: list[Tensor], edges: list[Tensor | None], filled: Tensor, dtype: torch.dtype) -> Tensor:
    """Like `reading.items.edge_table`, with a line for each pair of nodes in each Graph, and for each self-loop."""
    batch, nodes = filled.shape
    pairs = torch.tensor(np.indices((nodes, nodes)).reshape(2, -1).T.copy())
    loops = torch.tensor(np.arange(nodes) * (nodes + 1))  # their places among the pairs
    linked = [(link & filled[:, :, None] & filled[:, None]).flatten(1).to(dtype) for link in links]
    parallel = torch.stack(linked).sum(0)
    added_loops = (filled & (parallel[:, loops] == 0)).to(dtype)

    ends = torch.cat([pairs] * len(links) + [pairs[loops]]).to(dtype).expand(batch, -1, -1)
    shares = torch.cat([link / parallel.clamp(min=1) for link in linked] + [added_loops], 1)
    given = torch.cat([*linked, added_loops * 0], 1)
    columns = [ends, shares[..., None], given[..., None]]
    for index, (link, features) in enumerate(zip(linked, edges)):
        if features is not None:
            block = torch.where(link[..., None] > 0, features.flatten(1, 2).to(dtype), 0)
            before, after = index * nodes**2, (len(links) - index - 1) * nodes**2 + nodes
            columns.append(torch.nn.functional.pad(block, (0, 0, before, after)))
    return torch.cat(columns, -1)


def joined_items(reader: Any, inputs: list[Tensor], dtype: torch.dtype) -> Tensor:
    given = iter(inputs)
    columns, links, edges = [], [], []
    for listed in reader.listed:
        items = next(given)
        filled = torch.arange(reader.num_rows) < next(given)[:, None]
        columns.append(torch.where(filled[..., None], items, 0).to(dtype))
        if listed.is_graph:
            links.append(next(given))
            edges.append(next(given) if listed.edge_width else None)
    columns += [flat(entry, next(given), dtype).unflatten(1, (reader.num_rows, -1)) for entry in reader.rows]
    if not reader.listed:
        filled = (torch.cat(columns, -1) != 0).any(-1)
    columns += [flat(entry, next(given), dtype)[:, None].expand(-1, reader.num_rows, -1) for entry in reader.context]
    table = torch.cat([*columns, filled[..., None].to(dtype)], -1).flatten(1)
    return torch.cat([table, edge_lines(links, edges, filled, dtype).flatten(1)], 1) if links else table


def joined(reader: Any, inputs: list[Tensor], dtype: torch.dtype) -> Tensor:
    """From a batch of each of `named_inputs`, in their order. `dtype` is that of what `reader` gives."""
    if reads_items(reader):
        return joined_items(reader, inputs, dtype)
    if hasattr(reader, "units"):  # a team's actor needs no state
        return torch.nn.functional.pad(inputs[0].flatten(1).to(dtype), (0, reader.blank.size))
    if reader.single_entry:
        [entry] = reader.entries
        return inputs[0].long() - int(entry.space.start) if entry.discrete else inputs[0]
    return torch.cat([flat(entry, x, dtype) for entry, x in zip(reader.entries, inputs)], -1)
