"""Scales observations by their running statistics, so that their units do not matter."""

import math

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from mask_tools.reading.arrays import as_array
from mask_tools.reading.observations import Joined

LIMIT = 10.0  # of a normalised input. Every value within the known range stays below it


class ObsNorm(nn.Module):
    """Normalises observations (..., *space.shape) to (obs - mean) / std, as float32. A Discrete stays as it is.

    `std` is the standard deviation, but at least min(1, range) and range / 10. So tiny inputs are enlarged, a rare 1
    on a one-hot board stays near 1, and rare large values stay apart.

    With `sparse` it gives only the inputs that have varied so far, flat and oldest first. With `items`, the first axis
    of each entry lists items that share their statistics, so that a network can compare them.
    """

    def __init__(self, space: spaces.Space, enabled: bool = True, sparse: bool = False, items: bool = False) -> None:
        super().__init__()
        self.discrete = isinstance(space, spaces.Discrete)
        self.enabled = enabled
        self.sparse = sparse
        self.groups = item_groups(space) if items else None
        shape = space.shape or ()
        self.count = nn.Buffer(torch.tensor(0.0))  # of batches
        self.mean = nn.Buffer(torch.zeros(shape))
        self.var = nn.Buffer(torch.zeros(shape))
        self.std = nn.Buffer(torch.ones(shape))
        self.exact_mean = nn.Buffer(torch.zeros(shape, dtype=torch.float64))
        self.low = nn.Buffer(torch.full(shape, math.inf, dtype=torch.float64))
        self.high = nn.Buffer(torch.full(shape, -math.inf, dtype=torch.float64))
        self.limit = nn.Buffer(torch.tensor(math.inf))
        self.varied: Tensor = nn.Buffer(torch.zeros(0).long(), persistent=False)  # it grows, so it is extra state

    def forward(self, obs: Tensor) -> Tensor:
        if self.discrete:
            return obs
        # In float32, a large offset such as a timestamp's would round the signal away.
        is_wide = obs.itemsize >= 4 and obs.dtype != torch.float32
        mean: Tensor = self.exact_mean if is_wide else self.mean
        std: Tensor = self.std
        if self.sparse:
            obs = obs.flatten(-mean.ndim).index_select(-1, self.varied)
            mean, std = mean.take(self.varied), std.take(self.varied)
        limit = self.limit  # one huge input would stall Adam for long after
        return ((obs.to(mean.dtype) - mean).float() / std).clamp(-limit, limit)

    def update(self, obs: Tensor) -> None:
        """Updates the statistics from a batch. The first batch is provisional, since one reset tells little."""
        if self.discrete or obs.numel() == 0:
            return
        batch = as_array(obs).reshape(-1, self.mean.numel())
        parts = np.array_split(batch, min(5, len(batch)))
        lows = np.array([part.min(0) for part in parts], np.float64)
        highs = np.array([part.max(0) for part in parts], np.float64)
        moving = np.flatnonzero(lows.min(0) < highs.max(0))
        if self.sparse:
            new = np.setdiff1d(moving, as_array(self.varied))
            self.varied = torch.cat([self.varied, self.varied.new_tensor(new)])
        if not self.enabled:
            return

        low, high = self._widened_range(lows, highs, can_stray=batch.itemsize > 1)
        mean, var = lows[0].clip(low, high), np.zeros(len(low))  # of the inputs that are constant in this batch
        mean[moving], var[moving] = moments(batch.take(moving, 1), low[moving], high[moving])
        if self.groups is not None:
            mean, var, low, high = pooled(self.groups, mean, var, low, high)

        def as_statistic(values: np.ndarray) -> Tensor:
            return self.exact_mean.new_tensor(values).view_as(self.mean)

        weight = 1 / max(self.count.item(), 1)
        self.count.add_(1)
        self.exact_mean.lerp_(as_statistic(mean), weight)
        self.mean.copy_(self.exact_mean)
        self.var.lerp_((as_statistic(var) + (as_statistic(mean) - self.exact_mean) ** 2).float(), weight)
        self.low.copy_(as_statistic(low))
        self.high.copy_(as_statistic(high))
        width = as_statistic(high - low)
        floor = torch.where(width > 0, width.clamp(max=1).maximum(width / LIMIT), 1.0)
        self.std.copy_(self.var.sqrt().maximum(floor))
        self.limit.fill_(LIMIT)

    def _widened_range(self, lows: np.ndarray, highs: np.ndarray, can_stray: bool) -> tuple[np.ndarray, np.ndarray]:
        """It takes in what most parts of the batch reach. A rarer value may be a glitch, and at most doubles it."""
        low, high = np.median(lows, 0), np.median(highs, 0)
        if self.count > 1:
            low, high = np.minimum(low, as_array(self.low).ravel()), np.maximum(high, as_array(self.high).ravel())
        margin = np.where(high > low, high - low, 1.0) if can_stray else np.inf
        return lows.min(0).clip(low - margin, low), highs.max(0).clip(high, high + margin)

    def get_extra_state(self) -> Tensor:
        return self.varied.cpu()

    def set_extra_state(self, state: Tensor) -> None:
        self.varied = state.to(self.mean.device, copy=True)


def moments(values: np.ndarray, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and variance of each column, clipped to its range. A batch of images would be too large in float64."""
    dtype = np.result_type(values, np.float32)
    values = values.clip(low.astype(dtype), high.astype(dtype))
    mean = values.mean(0, np.float64)
    values -= mean.astype(dtype)
    return mean, np.square(values, out=values).mean(0, np.float64)


def item_groups(space: spaces.Space) -> np.ndarray:
    """For each input, the first input that holds the same feature of an item."""
    shapes = space.shapes.values() if isinstance(space, Joined) else [space.shape or (1,)]
    groups: list[int] = []
    for num_items, *features in shapes:
        groups += list(range(len(groups), len(groups) + math.prod(features))) * num_items
    return np.array(groups)


def pooled(
    groups: np.ndarray, mean: np.ndarray, var: np.ndarray, low: np.ndarray, high: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The same statistics, of each input's whole group."""
    sizes = np.bincount(groups)[groups]
    group_mean = np.bincount(groups, mean)[groups] / sizes
    group_var = np.bincount(groups, var + (mean - group_mean) ** 2)[groups] / sizes
    np.minimum.at(low, groups, low.copy())
    np.maximum.at(high, groups, high.copy())
    return group_mean, group_var, low[groups], high[groups]
