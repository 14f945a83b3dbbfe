"""A run's teacher, whether it is live or a log: its labels, and how the student compares with it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from mask_tools.errors import InputError
from mask_tools.evaluating.episodes import Scores, summarise
from mask_tools.imitating.labels import LabelBuffer, Labels, agreements
from mask_tools.imitating.logs import read_log
from mask_tools.imitating.players import LivePlayer
from mask_tools.runs.run import Run
from mask_tools.stepping.envs import Envs

HELD_OUT = 0.1  # of a log's episodes


def held_out_rows(episode: np.ndarray | None, count: int) -> Tensor:
    """Whole episodes, since neighbouring steps are alike. Where a log has none to choose from, its end."""
    if episode is None or episode[-1] == 0:
        return torch.arange(count) >= count - int(HELD_OUT * count)
    shuffled = np.random.default_rng(0).permutation(episode[-1] + 1)  # the same in every run, and so for --init-from
    return torch.from_numpy(np.isin(episode, shuffled[: max(1, int(HELD_OUT * len(shuffled)))]))


class Teacher:
    """The source of a run's labels: the live player of --teacher, or the log of --demonstrations."""

    def __init__(self, run: Run[Any], buffer_size: int) -> None:
        self.run = run
        args, envs = run.args, run.envs
        if bool(args.teacher) == bool(args.demonstrations):
            raise InputError("give either --teacher or --demonstrations")
        self.is_live = bool(args.teacher)
        if self.is_live:
            self.player = LivePlayer(args.teacher, envs)
            self.buffer = LabelBuffer(buffer_size)
            return
        labels, episode, self.returns = read_log(args.demonstrations, envs.form)
        is_held_out = held_out_rows(episode, len(labels.obs))
        self.held_out = labels.select(is_held_out)
        self.buffer = LabelBuffer(len(labels.obs))
        self.buffer.add(labels.select(~is_held_out))
        if not self.buffer:
            raise InputError(f"--demonstrations {args.demonstrations}: every move to learn from is forced")
        print(f"{len(self.buffer):,} steps with a choice are learned from, and {len(self.held_out.obs):,} held out")

    def __len__(self) -> int:
        return len(self.buffer)

    def label(self, envs: Envs) -> Tensor:
        """A live teacher's action in each env, which is also kept to learn from."""
        labels = self.player.label(envs)
        self.buffer.add(labels.select(envs.tensor(~envs.now.idle)))
        return labels.action

    def sample(self, count: int) -> Labels:
        """Draws labels from the log, or from the latest `buffer_size` that a live teacher gave."""
        return self.buffer.sample(count).to(self.run.device)

    def scores(self) -> Scores:
        """The teacher's return, and the student's agreement with it on episodes that were not learned from.

        A live teacher plays the problems of the student's evaluation for both.
        """
        run = self.run
        if self.is_live:
            examiner = Examiner(self.player, run.agent)
            episodes = run.evaluator.arena(run.envs).play(examiner) if run.args.eval_episodes else []
            scores, agreed = summarise(episodes, run.args.log_info, "teacher"), examiner.agreed
        else:
            scores = {"teacher_return_mean": None if self.returns is None else float(self.returns.mean())}
            agreed = agreements(run.agent, run.envs.form, self.held_out)
        return scores | {"held_out_agreement": float(np.mean(agreed)) if agreed else None}


class Examiner:
    """Plays as the teacher, and notes whether the student would have done the same."""

    def __init__(self, player: LivePlayer, agent: Any) -> None:
        self.player = player
        self.agent = agent
        self.agreed: list[bool] = []

    def begin(self) -> None:
        """The player sees for itself where an episode begins."""

    def act_in(self, envs: Envs, wanted: np.ndarray) -> Tensor:
        labels = self.player.label(envs)
        self.agreed += agreements(self.agent, envs.form, labels.select(envs.tensor(wanted & ~envs.now.idle)))
        return labels.action
