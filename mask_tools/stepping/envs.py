"""Steps all the envs of a run together, checks what they give, and makes transitions of it."""

import math
import time
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from mask_tools.errors import DOCTOR, IllegalAction, InputError
from mask_tools.reading.actions import EMPTY_MASK, KEEP_THE_LARGEST
from mask_tools.reading.answers import Answers
from mask_tools.reading.arrays import as_array
from mask_tools.reading.forms import Bounded, Conditional, Form
from mask_tools.runs.args import RunArgs
from mask_tools.runs.limits import check_sizes
from mask_tools.stepping.building import make_stepper
from mask_tools.stepping.stepper import Episode, Report
from mask_tools.stepping.transitions import Outcomes, Step, Waiting, outcomes_of
from mask_tools.stepping.workers import GRACE_SECONDS, Worker

TRAINING, EVALUATION, BUILDING = range(3)  # the last number of a seed, which keeps the seeds of each purpose apart
MIDDLE_STATES = 4  # of the first envs, that `middle` takes the mean over
NO_NEXT_MASK = (
    "a time limit cut the episode, and its last state has no legal action or none can be read, so its value is not "
    "known. Give that state's mask in the observation or info, to each player of a game. If it is a dead end, report "
    "it as terminated, or add --end-on-empty-mask"
)


class Envs:
    """All the envs of a run, stepped together. A script gets them as `run.envs`.

    `obs` and `mask` (or `bounds`) are what the envs show now. `step` takes an action for each, and never waits for a
    reset: when an episode ends, they show the next one's first state.

    In a game, `seat` is the mover's, counted from 1. In half of the games it is 0, for not told, so that a policy also
    learns to play where its caller gives no seat. Without a game it is always 0.
    """

    obs: Tensor  # (num_envs, *obs_space.shape)
    mask: Tensor  # (num_envs, sum(nvec)), True where legal
    seat: Tensor  # (num_envs,)

    def __init__(
        self,
        args: RunArgs,
        global_step: int,
        stack: ExitStack,
        ablation: bool = False,
        needs_next_mask: bool = False,
        records: bool = False,
    ) -> None:
        self.args = args
        self.global_step = global_step  # the actions that have been taken
        self.ablation = ablation
        self.needs_next_mask = needs_next_mask
        self.reported = 0  # illegal actions
        self.device = torch.device("cpu")
        self.steppers: list[Any] = []
        self.batched = False
        stack.callback(self.close, GRACE_SECONDS)

        self.add_env(records)
        [batch_size] = self.query("batch_size")
        self.batched = batch_size > 0
        self.num_envs: int = batch_size or args.num_envs
        [first] = self.map("start", [0], [math.inf], [False])  # which finds the mask, and shows the sizes
        self.form: Form = self.query("form")[0]
        self.num_players: int = self.query("num_players")[0]
        self.obs_space: spaces.Space = self.form.observations.space
        self.action_space: Any = self.form.action_space
        self.nvec = self.form.nvec
        one_obs, one_legal = (first.obs[0], first.legal[0]) if self.batched else (first.obs, first.legal)
        check_sizes(args, self.form, self.num_envs * self.num_players, one_obs, one_legal)
        self.has_graphs: bool = getattr(self.obs_space, "is_graph", False)
        self.longest_obs = one_obs.size

        while len(self.steppers) < self.num_envs and not self.batched:
            self.add_env(False)
        self.restart([args.seed, global_step, TRAINING])  # so a resumed run gets new seeds

    def add_env(self, records: bool) -> None:
        # The same on a resume, so that an env which draws its problem when it is built draws the same one again.
        seed = int(np.random.default_rng([self.args.seed, len(self.steppers), BUILDING]).integers(2**31))
        make = partial(make_stepper, self.args, seed, records)
        try:
            self.steppers.append(Worker(make) if self.args.async_envs else make())
        except InputError as error:
            raise InputError(f"{str(error).removesuffix(DOCTOR).rstrip()}\n{DOCTOR}") from error

    def rebuild(self, entropy: list[int], records: bool = False) -> None:
        """Closes the envs and builds new ones, of which the first may record a video. `restart` must follow."""
        seeds = np.random.default_rng([*entropy, BUILDING]).integers(2**31, size=len(self.steppers)).tolist()
        self.map("rebuild", seeds, [records and index == 0 for index in range(len(seeds))])

    def restart(self, entropy: list[int], max_steps: float = math.inf, unmasked: bool = False) -> None:
        """Resets all envs, and seeds them, torch and `rng`. With `unmasked`, actions may go against the mask."""
        self.rng = np.random.default_rng(entropy)
        self.seeds = self.rng.integers(2**31, size=len(self.steppers)).tolist()
        self.episodes: list[Episode] = []  # those that have ended, until somebody takes them
        self.is_training = entropy[-1] == TRAINING
        self.checks_actions = not (self.ablation or unmasked)
        is_partial = isinstance(self.form, Conditional) and not self.form.asks
        tolerant = self.args.allow_illegal or is_partial or not self.checks_actions
        reports = self.map("start", self.seeds, repeat(max_steps), repeat(tolerant))
        for form in self.query("form"):
            if form.nvec != self.nvec or spaces.flatdim(form.observations.space) != spaces.flatdim(self.obs_space):
                raise InputError(
                    f"the envs differ in size: one has {form.observation_space} and {form.action_space}, the first "
                    f"{self.form.observation_space} and {self.action_space}. {KEEP_THE_LARGEST}"
                )
        torch.manual_seed(self.rng.integers(2**31))
        self.waiting = Waiting(self.num_envs, self.num_players)
        self.seat_is_told = np.arange(self.num_envs) % 2 == 0
        self.seat = self.tensor(np.zeros(self.num_envs, np.int64))
        self.show(self.joined(reports))

    def move_to(self, device: torch.device) -> None:
        self.device = device
        self.obs, self.mask, self.seat = self.obs.to(device), self.mask.to(device), self.seat.to(device)

    def tensor(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor if self.device.type == "cpu" else tensor.to(self.device)

    @property
    def bounds(self) -> Tensor:
        """The low and high of a continuous action, (num_envs, 2, action_size) in float64."""
        return self.mask

    def mask_after(self, prefix: Tensor) -> Tensor:
        """Asks each env what may follow the k parts of an action in `prefix`, (num_envs, k): (num_envs, nvec[k])."""
        assert isinstance(self.form, Conditional), "only a script with ConditionalArgs has conditional masks"
        if prefix.shape[1] == 0:
            ask = partial(self.map, "answer") if self.form.asks else None
            self.answers = Answers(self.form.actions, self.now.legal, ask)
        mask = self.answers(prefix)
        self.mask = self.tensor(self.now.legal)
        return mask

    @property
    def parts(self) -> list[spaces.Space]:
        """The Discrete and Box parts of an action, in the order in which they are chosen. A Box alone is one part."""
        assert isinstance(self.form, Bounded), "only a script with BoundedArgs has parts"
        return self.form.parts.spaces

    def bounds_after(self, prefix: Tensor) -> Tensor:
        """The bounds (num_envs, 2, size) of the part that follows those in `prefix`, (num_envs, their sizes).

        A discrete part is one-hot, with its mask for the upper bounds. Ask for the parts in their order.
        """
        assert isinstance(self.form, Bounded), "only a script with BoundedArgs has parts"
        if self.form.asks and self.form.parts.index_at.get(prefix.shape[1]):  # the first came with the state
            self.now.legal[:] = self.map("bounds_after", as_array(prefix))
            self.mask = self.tensor(self.now.legal)
        return self.form.parts.lookup(self.mask)(prefix)

    def middle(self) -> Tensor:
        """(action_size,): the middle of the legal actions, from 0 to 1 between the bounds of each amount."""
        assert isinstance(self.form, Bounded), "only a script with BoundedArgs has parts"
        found = self.map("middle", range(MIDDLE_STATES)) if self.form.asks else [np.full(self.form.outputs, 0.5)]
        return self.tensor(np.array(found, np.float32)).mean(0)

    def step(self, action: Tensor, logprob: Tensor | None = None) -> Step:
        """`logprob` comes back with the action's transition, which in a game may be many steps later."""
        actions = as_array(action)
        before = self.now
        if self.checks_actions and not self.form.allows(before.legal, actions):
            raise InputError(
                f"step {self.global_step}: the script chose an action that {self.form.source} forbids, and it was not "
                "sent. Either the network has diverged to NaN (lower --learning-rate), or an edit lost the mask"
            )
        taken = [self.obs, self.mask, action, self.seat, self.seat if logprob is None else logprob]  # as in a Step
        after = self.joined(self.map("advance", [actions] if self.batched else actions))
        if self.num_players == 1:
            outcomes = outcomes_of(after, ~before.idle, 1)
        else:
            kept, outcomes = self.waiting.pair(before, [as_array(field) for field in taken], after)
            taken = [self.tensor(field) for field in kept]
        self.check_outcomes(outcomes, has_endings=bool(after.endings))

        self.global_step += self.num_envs - int(np.count_nonzero(before.idle))
        self.episodes += [episode | {"step": self.global_step} for episode in after.episodes]
        self.reported += after.reported
        if self.batched and after.idle.all():  # so that no rollout holds only resets
            after = self.joined(self.map("advance", [actions]))
        self.show(after)
        return Step(*taken, *map(self.tensor, outcomes))

    def joined(self, reports: list[Report]) -> Report:
        """The reports of single envs as that of one batched env."""
        if self.batched:
            return reports[0]
        if self.has_graphs:
            reports = self.padded(reports)
        obs, legal, reward, player, idle, endings, episodes, reported = zip(*reports)
        arrays = np.array(obs), np.array(legal), np.array(reward), np.array(player), np.array(idle)
        if not any(endings) and not any(episodes):
            return Report(*arrays, reported=sum(reported))
        all_endings = [ending._replace(env=env) for env, own in enumerate(endings) for ending in own]
        all_episodes = [episode | {"env": env} for env, own in enumerate(episodes) for episode in own]
        return Report(*arrays, all_endings, all_episodes, sum(reported))

    def padded(self, reports: list[Report]) -> list[Report]:
        """A Graph's observation grows with its edges. Zeros make all as long as the longest, if that fits in memory."""
        longest = max([part.obs for part in reports] + [end.obs for part in reports for end in part.endings], key=len)
        if len(longest) > self.longest_obs:
            self.longest_obs = len(longest)
            check_sizes(self.args, self.form, self.num_envs, longest, reports[0].legal)

        def pad(part: Any) -> Any:
            return part._replace(obs=np.append(part.obs, np.zeros(len(longest) - len(part.obs), part.obs.dtype)))

        return [pad(report)._replace(endings=list(map(pad, report.endings))) for report in reports]

    def show(self, report: Report) -> None:
        self.require_finite(report.obs)
        self.require(self.form.has_choice(report.legal), EMPTY_MASK)
        self.now = report
        self.obs = self.tensor(report.obs)
        self.mask = self.tensor(report.legal)
        if self.num_players > 1:
            for episode in report.episodes:
                self.seat_is_told[episode["env"]] ^= True
            self.seat = self.tensor((report.player + 1) * self.seat_is_told)

    def check_outcomes(self, outcomes: Outcomes, has_endings: bool) -> None:
        self.require(np.isfinite(outcomes.reward), "the reward is {}, not a finite number", outcomes.reward)
        if has_endings and (cut := outcomes.done & ~outcomes.terminated).any():
            self.require_finite(outcomes.next_obs)
            if self.needs_next_mask and self.is_training:
                self.require(self.form.has_choice(outcomes.next_mask) | ~cut, NO_NEXT_MASK)

    def require_finite(self, obs: np.ndarray) -> None:
        if obs.dtype.kind == "f":
            self.require(np.abs(obs) < 2.0**63, "the observation holds NaN, infinity or a huge number: {}", obs)

    def require(self, holds: np.ndarray, message: str, values: np.ndarray | None = None) -> None:
        if np.count_nonzero(holds) < holds.size:
            env = np.argwhere(~holds)[0, 0] * self.num_envs // len(holds)  # a game has a place for each player
            message = message if values is None else message.format(values[~holds][0])
            raise InputError(f"env {env}, step {self.global_step}: {message}\n{DOCTOR}")

    def map(self, method: str, *values: Iterable[Any]) -> list[Any]:
        """Calls a method of every stepper, like Python's `map`: each gets its own item of `values`."""
        calls = list(zip(self.steppers, zip(*values)))
        if self.args.async_envs:  # all workers are asked before any is waited for
            for worker, items in calls:
                worker.send((method, items))
        answers: list[Any] = []
        try:
            for stepper, items in calls:
                answers.append(stepper.receive() if self.args.async_envs else getattr(stepper, method)(*items))
        except Exception as error:
            who = "the batched env" if self.batched else f"env {len(answers)}"
            if isinstance(error, InputError):
                self.reported += isinstance(error, IllegalAction)
                message = str(error).removesuffix(DOCTOR).rstrip()
                raise type(error)(f"{who}, step {self.global_step}: {message}\n{DOCTOR}") from error
            error.add_note(f"This came from {who}. {DOCTOR}")  # the env's own error: its author needs the traceback
            raise
        return answers

    def query(self, name: str, *args: Any) -> list[Any]:
        """Each env's attribute `name`, or its latest "info". A method is called with `args`."""
        return self.map("query", repeat(name), repeat(args))

    def close(self, patience: float = 600) -> None:
        """Workers that have not closed their env within `patience` seconds are killed."""
        if self.args.async_envs:
            deadline = time.monotonic() + patience
            for worker in self.steppers:
                worker.send("close")
            for worker in self.steppers:
                worker.end_by(deadline)
        else:
            while self.steppers:
                self.steppers.pop().close()
