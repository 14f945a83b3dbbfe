"""What envpool and Gymnasium's own vector envs need, beyond the interface of a VectorEnv."""

import os
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np
from torch import Tensor

from mask_tools.reading.arrays import as_array


def is_envpool(info: dict[str, Any]) -> bool:
    return "env_id" in info and "elapsed_step" in info


def in_order_of_env_id(answer: tuple[Any, ...], num_envs: int) -> tuple[Any, ...]:
    """What `reset` or `step` returned, with row i for env i. Threads may finish in any order; actions go by id."""
    info = answer[-1]
    if "env_id" not in info:
        return answer
    ids = as_array(info["env_id"])
    in_order = np.arange(num_envs)
    if ids.dtype.kind not in "iu" or np.array_equal(ids, in_order) or not np.array_equal(np.sort(ids, None), in_order):
        return answer  # in order already, or the key means something else
    return reordered(answer, np.argsort(ids, None))


def reordered(batch: Any, order: np.ndarray) -> Any:
    if isinstance(batch, dict):
        return {key: reordered(part, order) for key, part in batch.items()}
    if isinstance(batch, tuple):  # the parts of a Tuple observation
        return tuple(reordered(part, order) for part in batch)
    if isinstance(batch, list) and len(batch) == len(order):
        return [batch[index] for index in order]
    if isinstance(batch, np.ndarray | Tensor) and batch.ndim and len(batch) % len(order) == 0:
        rows_each = len(batch) // len(order)  # more than 1 where a game has a row for each player
        return as_array(batch).reshape(len(order), rows_each, *batch.shape[1:])[order].reshape(batch.shape)
    return batch


def shield_workers(env: gym.vector.VectorEnv) -> None:
    """A signal to the whole process group would end the workers of an AsyncVectorEnv before they close their envs."""
    if isinstance(env.unwrapped, gym.vector.AsyncVectorEnv) and hasattr(os, "setpgid"):
        for process in env.unwrapped.processes:
            assert process.pid is not None, "a vector env starts its workers when it is made"
            with suppress(OSError):  # only a forked child can be moved
                os.setpgid(process.pid, process.pid)


def close_vector_env(env: gym.vector.VectorEnv) -> None:
    try:
        env.close()
    except (EOFError, ConnectionError):
        if not isinstance(env.unwrapped, gym.vector.AsyncVectorEnv):
            raise
        env.unwrapped.closed = True  # a worker has died, which the run has reported. The others end with this process
