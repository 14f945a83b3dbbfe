"""The replay buffer of the off-policy scripts."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from mask_tools.errors import InputError
from mask_tools.reading.arrays import as_array
from mask_tools.runs.limits import require_memory
from mask_tools.runs.run import Run

LARGE = 1000  # bytes of an observation, from which on it is worth the time to store it only once


class ReplayBuffer:
    """Holds the last `size` transitions in main memory. Each is an observation, the next one, and any other fields.

    Without `has_next_obs`, each is an observation and any other fields, such as a target for each action. Pass the
    buffer to `Run.restore` to have it saved.
    """

    def __init__(self, size: int, run: Run, has_next_obs: bool = True) -> None:
        envs = run.envs
        self.device = run.device
        self.rng = envs.rng
        most_added = max(run.args.total_timesteps, envs.global_step) + envs.num_envs * envs.num_players
        capacity = min(size, most_added)
        obs_bytes = envs.obs[0].nbytes
        self.ring = LinkedRing(capacity) if has_next_obs and obs_bytes >= LARGE else Ring(capacity)
        if not run.args.eval_only:
            second = 4 * envs.mask[0].numel() if not has_next_obs else 0 if obs_bytes >= LARGE else obs_bytes
            total = capacity * (obs_bytes + second + envs.mask[0].nbytes + 32)
            require_memory(f"{capacity:,} transitions", total, "lower --buffer-size")
            print(f"the replay buffer's {capacity:,} transitions take about {tqdm.format_sizeof(total)}B")

    def __len__(self) -> int:
        return min(self.ring.added, self.ring.capacity)

    def add(self, *columns: Tensor, where: Tensor | None = None) -> None:
        """Stores a batch of transitions, as one tensor (batch, ...) per field. `where` says which to keep."""
        arrays = [as_array(column) for column in columns]
        if where is not None and not (kept := as_array(where)).all():
            arrays = [array[kept] for array in arrays]
        self.ring.add(*arrays)

    def sample(self, batch_size: int) -> list[Tensor]:
        """Transitions drawn uniformly, on the run's device, with the fields in the order of `add`."""
        columns = self.ring.take(self.rng.integers(len(self), size=batch_size))
        return [torch.as_tensor(column, device=self.device) for column in columns]

    def state_dict(self) -> dict[str, Any]:
        return self.ring.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.ring.load_state_dict(state)


class Ring:
    """A ring of transitions, which are tuples of arrays. Each column keeps the dtype that it arrives in."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.added = 0
        self.columns: list[np.ndarray] = []

    def add(self, *columns: np.ndarray) -> None:
        if not self.columns:
            self.columns = [np.zeros((self.capacity, *new.shape[1:]), new.dtype) for new in columns]
        start = self.added % self.capacity
        end = start + len(columns[0])
        places = slice(start, end) if end <= self.capacity else np.arange(start, end) % self.capacity
        for column, new in zip(self.columns, columns):
            column[places] = new
        self.added += end - start

    def take(self, places: np.ndarray) -> list[np.ndarray]:
        return [column.take(places, axis=0) for column in self.columns]

    def state_dict(self) -> dict[str, Any]:
        """The transitions, oldest first. They are stored in pieces, so that loading can free each one as it goes."""
        size = min(self.added, self.capacity)
        oldest = self.added % self.capacity if self.added > size else 0
        pieces = []
        for span in (slice(oldest, size), slice(oldest)):
            split_columns = [np.array_split(column[span], 16) for column in self.columns]
            for piece in zip(*split_columns):
                pieces.append([torch.from_numpy(column) for column in piece])
        return {"pieces": pieces}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A smaller --buffer-size keeps the newest."""
        pieces = state["pieces"]
        while pieces:
            self.add(*[column.numpy()[-self.capacity :] for column in pieces.pop(0)])


class LinkedRing(Ring):
    """For large observations. A transition begins with its observation and the next one, which is stored only once.

    Column 1 says how many rows further on the next observation stands in column 0. Until a row brings it, and for
    good after an episode's end, it is kept in `loose`. Rows are matched by their bytes, so any order of envs and
    players will do. A link points to a newer row, which the ring overwrites later.
    """

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self.loose: dict[int, bytes] = {}  # by the number of the row, counted from the first ever added
        self.waiting: dict[bytes, list[int]] = {}  # the reverse

    def add(self, *columns: np.ndarray) -> None:
        obs, next_obs, *rest = (column[-self.capacity :] for column in columns)
        if (obs.shape, obs.dtype) != (next_obs.shape, next_obs.dtype):
            raise InputError("a transition must begin with its observation and the next one, which are stored as one")
        first = self.added
        self.add_linked(obs, np.zeros(len(obs), np.int64), *rest)
        for row, (this, following) in enumerate(zip(obs, next_obs), first):
            self.keep_loose(row, following.tobytes())
            for earlier in self.waiting.pop(this.tobytes(), []):
                del self.loose[earlier]
                self.columns[1][earlier % self.capacity] = row - earlier

    def add_linked(self, *columns: np.ndarray) -> None:
        oldest = self.added - self.capacity
        for overwritten in range(oldest, oldest + len(columns[0])):
            if (content := self.loose.pop(overwritten, None)) is not None:
                self.waiting[content].remove(overwritten)
                if not self.waiting[content]:
                    del self.waiting[content]
        super().add(*columns)

    def keep_loose(self, row: int, content: bytes) -> None:
        rows = self.waiting.setdefault(content, [])
        self.loose[row] = self.loose[rows[0]] if rows else content  # equal ones share their memory
        rows.append(row)

    def take(self, places: np.ndarray) -> list[np.ndarray]:
        obs, links, *rest = super().take(places)
        next_obs = self.columns[0].take(places + links, axis=0, mode="wrap")
        rows = self.added - 1 - (self.added - 1 - places) % self.capacity
        for i, row in enumerate(rows.tolist()):
            if row in self.loose:
                next_obs[i] = np.frombuffer(self.loose[row], obs.dtype).reshape(obs.shape[1:])
        return [obs, next_obs, *rest]

    def state_dict(self) -> dict[str, Any]:
        """A loose observation is stored with the ages of its rows, where the newest row has the age 1."""
        loose = []
        for content, rows in self.waiting.items():
            loose.append((torch.frombuffer(bytearray(content), dtype=torch.uint8), [self.added - row for row in rows]))
        return super().state_dict() | {"loose": loose}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "loose" not in state:  # they come from a plain ring
            super().load_state_dict(state)
            return
        while state["pieces"]:
            self.add_linked(*[column.numpy()[-self.capacity :] for column in state["pieces"].pop(0)])
        while state["loose"]:
            content, ages = state["loose"].pop()
            for age in ages:
                if age <= self.capacity:
                    self.keep_loose(self.added - age, content.numpy().tobytes())
