"""Reads a log of demonstrations, from an .npz file or a Minari dataset, and checks every row."""

import zipfile
import zlib
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from mask_tools.errors import InputError
from mask_tools.imitating.labels import Labels, as_indices, require_legal
from mask_tools.reading.observations import find_entries
from mask_tools.reading.places import MASK_KEYS, pick

Arrays = dict[str, np.ndarray]  # by their names in an .npz file


class Log(NamedTuple):
    labels: Labels
    episode: np.ndarray | None  # each row's, counted from 0
    returns: np.ndarray | None  # of the whole episodes


def entry_names(form: Any) -> dict[str, str]:
    """The name of each entry of the observation, by the name of its array."""
    entries = find_entries(form.observation_space, form.source)
    if not all(space.is_np_flattenable for space in entries.values()):
        raise InputError("a log holds arrays of one size, so no Sequence or Graph: learn from a live --teacher")
    return {f"obs.{name}" if name else "obs": name for name in entries}


def read_npz(path: Path, wanted: list[str]) -> Arrays:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as stored:
            # The other arrays are not read, so they may hold anything.
            return {name: stored[name] if name in wanted else np.zeros(0) for name in stored.files}
    except (OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"it cannot be read as a file of numpy.savez: {error}") from error
    except ValueError as error:
        raise InputError(f"it is damaged, or holds Python objects, which are never unpickled: {error}") from error


def read_minari(name: str, form: Any) -> Arrays:
    """From the local disk. Nothing is downloaded."""
    try:
        import minari
        from minari.dataset.minari_storage import MinariStorage

        folder = Path(name) if Path(name).is_dir() else minari.storage.get_dataset_path() / name
        folder = folder / "data" if (folder / "data").is_dir() else folder
        if not {"observation_space", "action_space"} <= set(MinariStorage.read_raw_metadata(folder)):
            raise InputError("it does not hold its spaces, so Minari would import and run the env that it names")
        episodes = list(minari.MinariDataset(folder).iterate_episodes())
    except ImportError as error:
        raise InputError(
            f"it is no .npz file, and a Minari dataset needs: pip install 'minari[hdf5]' ({error})"
        ) from None
    except (OSError, ValueError, KeyError) as error:
        raise InputError(f"it is no .npz file, and no Minari dataset on this disk: {error}") from error

    keys = [form.source.partition(":")[2], *MASK_KEYS]
    columns: dict[str, list[np.ndarray]] = {}
    for episode in episodes:
        masks = [pick(place, key) for key in keys for place in (episode.observations, episode.infos)]
        mask = next((mask for mask in masks if mask is not None), None)
        steps = len(episode.rewards)
        if mask is None or len(mask) != steps + 1:  # with one fewer, it might be that of the state before or after
            raise InputError(
                f"episode {episode.id} needs a mask for its reset and for each step, in its observations or infos "
                f"under one of {sorted(set(keys))}. Minari's DataCollector keeps infos with record_infos=True"
            )
        states = {"mask": mask}
        for array, entry in entry_names(form).items():
            states[array] = pick(episode.observations, entry) if entry else episode.observations
        arrays = {array: values[:-1] for array, values in states.items() if values is not None}
        arrays |= {"action": episode.actions, "reward": episode.rewards, "done": np.arange(steps) == steps - 1}
        for array, values in arrays.items():
            columns.setdefault(array, []).append(values)
    return {array: np.concatenate(parts) for array, parts in columns.items()}


def read_row(arrays: Arrays, row: int, form: Any, entries: dict[str, str]) -> tuple[np.ndarray, ...]:
    obs = {entry: arrays[array][row] for array, entry in entries.items()}
    try:
        value, mask = form.observations.convert(obs.get("", obs)), form.parse(arrays["mask"][row])
    except (TypeError, ValueError) as error:
        raise InputError(f"its observation or mask is not made of numbers: {error}") from error
    if not np.isfinite(value).all():
        raise InputError("the observation holds NaN or infinity")
    action = as_indices(form, arrays["action"][row])
    require_legal(form, mask, action)
    return value, mask, action


def checked(arrays: Arrays, form: Any, entries: dict[str, str]) -> Log:
    needed = [*entries, "mask", "action"]
    if missing := [name for name in needed if name not in arrays]:
        raise InputError(f"it needs the arrays {needed}, and lacks {missing}. It has {list(arrays)}")
    shapes = {name: np.shape(arrays[name]) for name in [*needed, "reward", "done"] if name in arrays}
    if len({shape[:1] for shape in shapes.values()}) > 1 or shapes["action"][:1] in ((), (0,)):
        raise InputError(f"its arrays must have the same length, a row for each step, and not be empty: {shapes}")
    rows = []
    for row in range(len(arrays["action"])):
        try:
            rows.append(read_row(arrays, row, form, entries))
        except InputError as error:
            raise InputError(f"row {row}: {error}") from error
    labels = Labels._make(torch.from_numpy(np.array(column)) for column in zip(*rows))
    if "done" not in arrays:
        return Log(labels, None, None)

    done, reward = (arrays.get(name, np.zeros(len(rows))).ravel() for name in ("done", "reward"))
    if len(done) != len(rows) or not np.isin(done, (0, 1)).all():
        raise InputError("done must be 1 in the last row of each episode, and otherwise 0")
    if len(reward) != len(rows) or reward.dtype.kind not in "biuf" or not np.isfinite(reward).all():
        raise InputError("reward must be one finite number in each row")
    episode = np.cumsum(done, dtype=np.int64) - done.astype(np.int64)
    returns = np.bincount(episode, reward)[: np.count_nonzero(done)]
    return Log(labels, episode, returns if "reward" in arrays and len(returns) else None)


def read_log(name: str, form: Any) -> Log:
    """`form` is that of the env in which the student will play. A mask in a log is always zeros and ones."""
    entries = entry_names(form)
    if getattr(form.actions, "mask_indices", False):
        form = deepcopy(form)
        form.actions.mask_indices = False
    try:
        if Path(name).is_file() or name.endswith(".npz"):
            arrays = read_npz(Path(name), [*entries, "obs", "mask", "action", "reward", "done"])
        else:
            arrays = read_minari(name, form)
        if len(entries) == 1 and not entries.keys() <= arrays.keys():  # a Dict's only entry needs no name
            entries = {"obs": next(iter(entries.values()))}
        return checked(arrays, form, entries)
    except InputError as error:
        raise InputError(f"--demonstrations {name}: {error}") from error
