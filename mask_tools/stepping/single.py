"""Steps a Gymnasium env with one player."""

from typing import Any

import numpy as np

from mask_tools.errors import InputError
from mask_tools.reading.arrays import as_reward
from mask_tools.reading.masks import conditional_mask, conditional_method
from mask_tools.reading.middle import find_middle
from mask_tools.reading.part_sources import method_of
from mask_tools.stepping.stepper import Ending, Report, Stepper

MOST_IDLE_STEPS = 1000  # in a row, in which no agent of a team has a legal action


class Single(Stepper):
    idle_steps = 0

    def begin(self, seed: int | None) -> Report:
        obs = self.reset(seed)
        self.obs, self.legal = self.form.read(self.env, obs, self.info)
        self.total = 0.0
        self.length = 0
        self.method: Any = None  # that gives conditional masks
        self.chosen: list[Any] = []  # the parts of a mixed action so far
        return Report(self.obs, self.legal)

    def advance(self, action: np.ndarray) -> Report:
        if self.args.form == "team":
            self.watch_idle_team()
        obs, reward, terminated, truncated = self.step(self.form.to_env(action, self.legal))
        reported = self.listen(self.info, action, self.legal) if self.info else 0
        reward = as_reward(reward)
        self.total += reward
        self.length += 1
        if not terminated:  # nothing is learned from a terminal state, so anything goes there
            self.obs, self.legal = self.form.read(self.env, obs, self.info)
            terminated = self.args.end_on_empty_mask and not self.form.has_choice(self.legal[None])[0]
        if not (terminated or truncated or self.length >= self.max_steps):
            return Report(self.obs, self.legal, reward, 0, False, (), (), reported)
        ending = Ending(0, self.obs, self.legal, reward, bool(terminated))
        episode = self.episode([self.total], self.length, not (terminated or truncated), self.info)
        return self.begin(None)._replace(endings=[ending], episodes=[episode], reported=reported)

    def watch_idle_team(self) -> None:
        self.idle_steps = 0 if self.legal.any() else self.idle_steps + 1
        if self.idle_steps > MOST_IDLE_STEPS:
            raise InputError(f"no agent has had a legal action for {MOST_IDLE_STEPS} steps (1 means legal)")

    def answer(self, prefix: np.ndarray | None) -> np.ndarray:
        """The conditional mask of what may follow `prefix`."""
        if prefix is None:
            return np.zeros(0, bool)
        actions = self.form.actions  # type: ignore[attr-defined]
        self.method = self.method or conditional_method(self.env, self.args.mask_source)[1]
        answer = conditional_mask(self.method, prefix, actions)
        start = actions.offsets[len(prefix)]
        self.legal[start : start + len(answer)] = answer  # to show, should the env report the action
        return answer

    def bounds_after(self, prefix: np.ndarray) -> np.ndarray:
        """Of a whole mixed action, with those of the part that follows `prefix` filled in."""
        self.method = self.method or method_of(self.env, self.form.source)
        self.form.parts.ask(self.method, prefix, self.legal, self.chosen)  # type: ignore[attr-defined]
        return self.legal

    def middle(self, _: int) -> np.ndarray:
        return find_middle(self.form.parts, method_of(self.env, self.form.source))  # type: ignore[attr-defined]
