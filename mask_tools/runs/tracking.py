"""Logs a run to Weights & Biases, for --track."""

import os
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import Any

import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mask_tools.errors import InputError
from mask_tools.runs.args import RunArgs
from mask_tools.runs.checkpoints import Checkpoint
from mask_tools.runs.flags import settings


class Tracker:
    """Numbers go to wandb directly. Its own reading of TensorBoard's files lags by seconds."""

    def __init__(self, args: RunArgs, folder: Path, resumed_id: str | None) -> None:
        self.folder = folder
        identity: dict[str, Any] = {"id": resumed_id, "resume": "allow"} if resumed_id else {"name": folder.name}
        try:
            import wandb

            project = args.wandb_project_name
            self.run = wandb.init(args.wandb_entity, project, config=settings(args), save_code=True, **identity)
        except Exception as error:
            raise InputError(f"--track failed: {error}. Install wandb and log in, or set WANDB_MODE=offline") from error
        self.run.define_metric("*", step_metric="global_step")

    def catch_up(self, step: int) -> None:
        """Sends what wandb lacks up to `step`, from TensorBoard's files. A kill loses what it had not yet written."""
        known = self.run.summary.get("global_step", 0)
        if known >= step:
            return
        events = EventAccumulator(str(self.folder), size_guidance={"scalars": 0}).Reload()
        entries: dict[int, dict[str, float]] = {}
        for tag in events.Tags()["scalars"]:
            for event in events.Scalars(tag):
                if known < event.step <= step:
                    entries.setdefault(event.step, {})[tag] = event.value
        for earlier in sorted(entries):
            self.log(entries[earlier], earlier)

    def log(self, numbers: dict[str, float], step: int) -> None:
        with suppress(ConnectionError):  # a signal to all processes has ended wandb's own, and the run must still save
            self.run.log(numbers | {"global_step": step})

    def upload(self, model: Checkpoint | None) -> None:
        """Sends TensorBoard's files, the videos, and an artifact that `load` can open as a run's folder."""
        import wandb

        for events in self.folder.glob("events.out.tfevents.*"):
            self.run.save(events, base_path=self.folder, policy="end")
        for video in sorted(self.folder.glob("videos/*.mp4"), key=os.path.getmtime):
            self.run.log({"videos": wandb.Video(str(video), format="mp4")})
        if model:
            artifact = wandb.Artifact(f"model-{self.run.id}", type="model")
            with artifact.new_file("checkpoint.pt", "wb") as file:
                torch.save(model, file)
            if (self.folder / "best.pt").exists():
                artifact.add_file(str(self.folder / "best.pt"))
            self.run.log_artifact(artifact)

    def close(self, _kind: object, error: BaseException | None, _traceback: TracebackType | None) -> None:
        if error is None:
            self.run.finish()
            return
        with suppress(Exception):  # wandb's own process may be gone, which must not hide why the run stopped
            self.run.finish(exit_code=error.code if isinstance(error, SystemExit) and type(error.code) is int else 1)
