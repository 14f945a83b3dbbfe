"""Writes a run's progress to TensorBoard, wandb, episodes.csv and the terminal."""

import csv
import time
from collections import deque
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from mask_tools.evaluating.episodes import column_means
from mask_tools.runs.args import RunArgs
from mask_tools.runs.episodes import as_cell, rewind_episodes
from mask_tools.runs.metrics import Metrics
from mask_tools.runs.tracking import Tracker
from mask_tools.stepping.stepper import Episode, info_column


def as_number(value: Tensor | float) -> float:
    return value.float().mean().item() if isinstance(value, Tensor) else float(value)


class Logs:
    """TensorBoard, episodes.csv and the progress bar, from `step` on."""

    def __init__(self, args: RunArgs, folder: Path, step: int, tracker: Tracker | None, stack: ExitStack) -> None:
        self.tracker = tracker
        # `tensorboard --load_fast false` drops the steps that a resume plays again, if the first run gave this too.
        # The default queue holds fewer scalars than one update logs, so training would wait for the writer.
        self.writer = stack.enter_context(SummaryWriter(folder.resolve(), purge_step=step + 1, max_queue=100))
        path = folder / "episodes.csv"
        self.info_columns = [info_column(key) for key in args.log_info]
        columns = rewind_episodes(path, step, self.info_columns)
        file = stack.enter_context(path.open("a", buffering=1, encoding="utf-8", newline=""))
        self.episodes = csv.DictWriter(file, columns, extrasaction="ignore")
        self.bar: Any = stack.enter_context(tqdm(total=args.total_timesteps, initial=step, unit="step", disable=None))
        self.recent_returns: deque[float] = deque(maxlen=100)
        self.printed_at = time.monotonic()
        cells = {name: str(value).replace("|", "\\|").replace("\n", " ") for name, value in asdict(args).items()}
        table = "".join(f"|{name}|{cell}|\n" for name, cell in cells.items())
        self.writer.add_text("hyperparameters", f"|param|value|\n|-|-|\n{table}", step)

    def scalars(self, metrics: Metrics, step: int) -> None:
        numbers = {tag: as_number(value) for tag, value in metrics.items() if value is not None}
        for tag, number in numbers.items():
            self.writer.add_scalar(tag, number, step)
        if self.tracker:
            self.tracker.log(numbers, step)

    def progress(self, metrics: Metrics, episodes: list[Episode], step: int, sps: float) -> None:
        for episode in episodes:
            self.episodes.writerow({column: as_cell(value) for column, value in episode.items()})
        charts = column_means(episodes, ["return", "length"], "charts/episodic_{}") | {"charts/SPS": sps}
        self.scalars(metrics | charts | column_means(episodes, self.info_columns, "info/{}"), step)
        self.recent_returns.extend(episode["return"] for episode in episodes)
        recent = f"return {np.mean(self.recent_returns):.4g}" if self.recent_returns else "no episode has ended yet"
        self.bar.set_postfix_str(recent, refresh=False)
        self.bar.update(min(step, self.bar.total) - self.bar.n)
        if self.bar.disable and time.monotonic() - self.printed_at >= 10:  # there is no terminal to draw a bar in
            print(f"step {step}: {recent}, {sps:.0f} steps/s", flush=True)
            self.printed_at = time.monotonic()
