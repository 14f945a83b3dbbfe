"""Reads an observation as an item for each action: from an array, a Dict's entries, a Sequence or a Graph's nodes."""

from typing import Any

import numpy as np
from gymnasium import spaces
from torch import Tensor

from mask_tools.errors import InputError
from mask_tools.reading.arrays import as_array
from mask_tools.reading.observations import Entry, find_entries, one_hot
from mask_tools.reading.places import pick

WHOLE = "observation"  # the name of an observation that is no Dict or Tuple
EDGE_HEAD = 4  # the numbers before an edge's features: its source, target, share, and whether it was given


class ItemSpace(spaces.Box):
    """The space of flat observations that hold an item for each action. `items` and `edges` take them apart.

    A Graph's edges follow its nodes. So its observations are longer than `shape`, and are padded with zeros to stack.
    """

    def __init__(self, num_items: int, features: int, edge_features: int | None) -> None:
        super().__init__(-np.inf, np.inf, (num_items * (features + 1),), np.float32)
        self.num_items = num_items
        self.features = features
        self.is_graph = edge_features is not None
        self.edge_features = edge_features or 0
        self.item_space = spaces.Box(-np.inf, np.inf, (self.features,))
        self.edge_space = spaces.Box(-np.inf, np.inf, (self.edge_features,))

    def items(self, obs: Any) -> tuple[Any, Any]:
        """Of an array or a tensor (..., length):

        - the items (..., num_items, features), each with a copy of the context;
        - which are filled, (..., num_items). The rest are zeros in an array, or beyond a Sequence's end.
        """
        table = obs[..., : self.shape[0]].reshape(*obs.shape[:-1], self.num_items, self.features + 1)
        return table[..., :-1], table[..., -1] != 0

    def edges(self, obs: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Of a Graph's observations (..., length), in which each node has a self-loop:

        - each edge's source and target, (..., num_edges, 2);
        - its share, (..., num_edges): 1 / k where k edges have the same source and target, and 0 for padding;
        - whether the env gave it, (..., num_edges), unlike an added self-loop or padding;
        - its features, (..., num_edges, edge_features).
        """
        table = obs[..., self.shape[0] :].unflatten(-1, (-1, EDGE_HEAD + self.edge_features))
        return table[..., :2].long(), table[..., 2].float(), table[..., 3] != 0, table[..., EDGE_HEAD:]

    def count_edges(self, obs: np.ndarray) -> int:
        return (obs.shape[-1] - self.shape[0]) // (EDGE_HEAD + self.edge_features)


def varies(space: Any) -> bool:
    return isinstance(space, spaces.Sequence | spaces.Graph)


def choose_item_entries(parts: dict[str, Any], num_rows: int, named: tuple[str, ...]) -> list[str]:
    shapes = {name or WHOLE: part.shape or () for name, part in parts.items()}
    if unknown := set(named) - set(shapes):
        raise InputError(f"--rows names {sorted(unknown)}, but the observation's entries are {list(shapes)}")
    chosen = [name for name, part in parts.items() if varies(part) or (name or WHOLE) in (named or ["rows"])]
    if not chosen:
        if doubtful := {name: shape for name, shape in shapes.items() if num_rows in shape[1:]}:
            raise InputError(
                f"there are {num_rows} actions, and that number is on a later axis of {doubtful}. Name with --rows "
                "the entries whose first axis has an item for each action. Every item gets a copy of the others"
            )
        chosen = [name for name in parts if shapes[name or WHOLE][:1] == (num_rows,)]
    if not chosen or not all(varies(parts[name]) or shapes[name or WHOLE][:1] == (num_rows,) for name in chosen):
        raise InputError(f"items need a first axis as long as the {num_rows} actions, but the shapes are {shapes}")
    return chosen


def flatten_each(space: Any, values: Any, stacked: bool) -> np.ndarray:
    """Gymnasium's `flatten` of many values at once. If `stacked`, a Dict or Tuple has a batch in each entry."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        columns = []
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            columns.append(flatten_each(part, values[key] if stacked else [value[key] for value in values], stacked))
        return np.concatenate(columns, -1)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        flat = one_hot(as_array(values).reshape(len(values), len(sizes)) - np.ravel(space.start), sizes)
        if flat.sum() != len(values) * len(sizes):
            raise ValueError(f"a value is outside {space}")
        return flat
    if not isinstance(space, spaces.Box | spaces.MultiBinary):
        values, space = [spaces.flatten(space, value) for value in values], spaces.flatten_space(space)
    flat = as_array(values).reshape(len(values), spaces.flatdim(space))
    return flat.astype(np.result_type(space.dtype, np.float32))


def table_of(what: str, space: Any, values: Any, stacked: bool) -> np.ndarray:
    try:
        return flatten_each(space, values, stacked)
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(f"{what} are no batch of {space}, laid out as the space's sample() is: {error!r}") from error


class Listed:
    """Reads a Sequence or a Graph."""

    def __init__(self, name: str, space: Any, num_rows: int) -> None:
        self.name = name
        self.title = f"the observation {name}".strip()
        self.num_rows = num_rows
        self.space = space
        self.is_graph = isinstance(space, spaces.Graph)
        self.item = space.node_space if self.is_graph else space.feature_space
        self.edge = space.edge_space if self.is_graph else None
        for part in self.item, self.edge:
            if part is not None and not part.is_np_flattenable:
                raise InputError(f"an item or edge must have a fixed size, unlike one of {part}")
        self.width = spaces.flatdim(self.item)
        self.edge_width = 0 if self.edge is None else spaces.flatdim(self.edge)

    def raw(self, obs: Any) -> Any:
        raw = pick(obs, self.name) if self.name else obs
        if raw is None:
            raise InputError(f"{self.title} is missing")
        return raw

    def read(self, obs: Any) -> tuple[np.ndarray, int]:
        """The items padded with zeros, and their number."""
        values = self.raw(obs).nodes if self.is_graph else self.raw(obs)
        items = table_of(f"the items of {self.title}", self.item, values, self.is_graph or self.space.stack)
        if len(items) > self.num_rows:
            raise InputError(f"{self.title} has {len(items)} items, but there are only {self.num_rows} actions")
        rows = np.zeros((self.num_rows, self.width), np.result_type(items, np.float32))
        rows[: len(items)] = items
        return rows, len(items)

    def read_edges(self, obs: Any, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The links (num_edges, 2) among a Graph's `count` nodes, and their features (num_edges, edge_width)."""
        graph = self.raw(obs)
        if graph.edge_links is None or not len(graph.edge_links):
            return np.zeros((0, 2), np.int64), np.zeros((0, self.edge_width), np.float32)
        links = as_array(graph.edge_links)
        if links.shape[1:] != (2,) or links.dtype.kind not in "iu" or links.min() < 0 or links.max() >= count:
            raise InputError(f"edge_links must be (edges, 2), with the numbers of the {count} nodes: {links}")
        features = np.zeros((len(links), 0), np.float32)
        if self.edge is not None:
            features = table_of(f"the edges of {self.title}", self.edge, graph.edges, stacked=True)
        if len(features) != len(links):
            raise InputError(f"{self.title} has {len(features)} edges, but {len(links)} edge_links")
        return links.astype(np.int64), features


def edge_table(graphs: list[Listed], obs: Any, count: int) -> np.ndarray:
    """As `ItemSpace.edges` takes it apart. Several Graphs over the same nodes keep their features in own columns."""
    links, features = zip(*(graph.read_edges(obs, count) for graph in graphs))
    given = np.concatenate(links)
    has_loop = np.zeros(count, bool)
    has_loop[given[given[:, 0] == given[:, 1], 0]] = True
    ends = np.concatenate([given, np.argwhere(~has_loop).repeat(2, 1)])
    _, pair, parallel = np.unique(ends[:, 0] * count + ends[:, 1], return_inverse=True, return_counts=True)

    width = EDGE_HEAD + sum(graph.edge_width for graph in graphs)
    table = np.zeros((len(ends), width), np.result_type(*features, np.float32))
    table[:, :2], table[:, 2], table[: len(given), 3] = ends, 1 / parallel[pair], 1
    row, column = 0, EDGE_HEAD
    for block in features:
        table[row : row + block.shape[0], column : column + block.shape[1]] = block
        row, column = row + block.shape[0], column + block.shape[1]
    return table


class ItemObservations:
    """Turns a raw observation, less its mask, into a value of `self.space`."""

    def __init__(self, space: Any, action_space: Any, source: str, named: tuple[str, ...] = ()) -> None:
        if not isinstance(action_space, spaces.Discrete):
            raise InputError(f"action i picks item i, so the actions must be Discrete, not {action_space}")
        self.num_rows = int(action_space.n)
        parts = find_entries(space, source)
        chosen = choose_item_entries(parts, self.num_rows, named)
        self.listed = [Listed(name, parts[name], self.num_rows) for name in chosen if varies(parts[name])]
        self.rows = [Entry(name, parts[name]) for name in chosen if not varies(parts[name])]
        self.context = [Entry(name, part) for name, part in parts.items() if name not in chosen]
        for entry in self.rows:
            if entry.discrete and (entry.sizes != entry.sizes[0]).any():
                raise InputError(f"all items of {entry.name} need the same numbers of values, unlike {entry.space}")
        features = sum(listed.width for listed in self.listed)
        features += sum(spaces.flatdim(entry.space) // self.num_rows for entry in self.rows)
        features += sum(spaces.flatdim(entry.space) for entry in self.context)
        self.names = [name or WHOLE for name in chosen]
        self.graphs = [listed for listed in self.listed if listed.is_graph]
        edge_features = sum(graph.edge_width for graph in self.graphs) if self.graphs else None
        self.space = ItemSpace(self.num_rows, features, edge_features)

    def __call__(self, obs: Any) -> np.ndarray:
        """For a loaded policy. In training, `Envs` checks the values of all envs at once."""
        value = self.convert(obs)
        if not np.isfinite(value).all():
            raise InputError("the observation holds NaN or infinity")
        return value

    def convert(self, obs: Any, which: np.ndarray | None = None) -> np.ndarray:
        if self.listed and which is not None:
            raise InputError("a batched env gives its items as an array, padded with zeros, not as a Sequence or Graph")
        batch = () if which is None else (int(which.sum()),)

        def flat(entry: Entry) -> np.ndarray:
            value = np.reshape(entry.read(obs, which), (*batch, -1))
            return one_hot(value, entry.sizes.ravel()) if entry.discrete else value

        columns = [flat(entry).reshape(*batch, self.num_rows, -1) for entry in self.rows]
        if self.listed:
            rows, counts = zip(*(listed.read(obs) for listed in self.listed))
            if len(set(counts)) > 1:
                raise InputError(f"the entries {[listed.name for listed in self.listed]} differ in length: {counts}")
            columns = [*rows, *columns]
            filled = np.arange(self.num_rows) < counts[0]
        else:
            filled = np.any([column.any(-1) for column in columns], 0)
        columns += [flat(entry)[..., None, :].repeat(self.num_rows, -2) for entry in self.context]
        joined = np.concatenate([*columns, filled[..., None]], -1).reshape(*batch, -1)
        if self.graphs:
            joined = np.concatenate([joined, edge_table(self.graphs, obs, counts[0]).ravel()])
        return joined.astype(np.result_type(joined, np.float32), copy=False)
