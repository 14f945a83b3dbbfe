"""Steps a Gymnasium VectorEnv, which holds all the envs itself. It may be a game, with a player on turn in each."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from mask_tools.errors import InputError
from mask_tools.reading.arrays import as_array, part_of
from mask_tools.reading.complaints import complaints
from mask_tools.reading.forms import Masked
from mask_tools.reading.masks import read_mask
from mask_tools.reading.places import look_up
from mask_tools.runs.args import RunArgs
from mask_tools.stepping.making import seed_globals
from mask_tools.stepping.stepper import Ending, Episode, Report, Stepper
from mask_tools.stepping.vector_envs import close_vector_env, is_envpool, shield_workers

Mode = gym.vector.AutoresetMode
UNDECLARED = (
    'the batched env has no metadata["autoreset_mode"], and a wrong guess would spoil the first step of each episode. '
    "Set it to gymnasium.vector.AutoresetMode.SAME_STEP if an episode's last step returns the next one's first "
    "observation, or to NEXT_STEP if the step after it ignores its action and resets"
)


class Batched(Stepper):
    """A game has info["current_player"], and rewards of shape (num_envs, num_players)."""

    form: Masked

    def __init__(self, env: gym.vector.VectorEnv, make: Callable[..., Any], args: RunArgs) -> None:
        super().__init__(env, make, args)
        shield_workers(env)
        self.batch_size = env.num_envs
        self.everyone = np.ones(env.num_envs, bool)
        mode = Mode(env.metadata.get("autoreset_mode", Mode.NEXT_STEP))
        self.same_step = mode == Mode.SAME_STEP
        if mode == Mode.DISABLED or args.capture_video or args.end_on_empty_mask:
            raise InputError("a batched env must reset itself, and takes no --capture-video or --end-on-empty-mask")

    def examine(self, seed: int) -> None:
        """Finds out by trial whether the env follows `reset(seed=)`, and how many players it has."""
        self.first_obs = self.reset_all(seed)
        if "autoreset_mode" not in self.env.metadata and not is_envpool(self.info):
            raise InputError(UNDECLARED)
        self.ignores_seed = is_envpool(self.info) or not np.array_equal(self.first_obs, self.reset_all(seed))
        if self.args.takes_games and "current_player" in self.info:  # only the rewards tell, so this plays a move
            self.steps_to_watch = 0
            first_legal = [part.argmax(-1) for part in np.split(self.legal, self.form.actions.offsets[1:], -1)]
            _, rewards, _, _ = self.step(self.form.to_env(np.stack(first_legal, -1), self.legal))
            self.num_players = as_array(rewards).size // self.batch_size
            self.steps_to_watch = 100 if self.num_players == 1 and not self.args.one_player else 0

    def rebuild(self, seed: int, records: bool) -> None:
        if not self.ignores_seed:  # otherwise `begin` sees to it
            super().rebuild(seed, records)
            shield_workers(self.env)

    def build_with_seed(self, seed: int) -> None:
        """If a new env would only repeat the first problems, the one that we have goes on to others."""
        try:
            env = self.make(seed, False, seed_keyword=True)
        except InputError:
            env = self.make(seed, False)
        if env.unwrapped is self.env.unwrapped:
            return
        old, self.env = self.env, env
        if np.array_equal(self.reset_all(seed), self.first_obs):
            old, self.env = env, old
        close_vector_env(old)
        shield_workers(self.env)

    def reset_all(self, seed: int) -> np.ndarray:
        seed_globals(seed)
        obs = self.reset(seed)
        self.obs = self.form.observations.convert(obs, self.everyone)
        self.legal = np.ones((self.batch_size, self.form.actions.size), bool)
        self.read(obs, self.everyone)
        return self.obs

    def begin(self, seed: int) -> Report:
        if not hasattr(self, "form"):
            self.examine(seed)
        if self.ignores_seed:  # or a resume would replay the first problems, and an evaluation share them
            self.build_with_seed(seed)
        self.reset_all(seed)
        self.idle = ~self.everyone
        self.length = np.zeros(self.batch_size, np.int64)
        self.totals = np.zeros((self.batch_size, self.num_players))  # of the episodes in progress
        self.owed = np.zeros_like(self.totals)  # to each player, for its last action
        return self.report([], [], 0)

    def read(self, obs: Any, which: np.ndarray) -> None:
        """Into new arrays, since earlier reports hold the old ones."""
        self.obs, self.legal = self.obs.copy(), self.legal.copy()
        if which.any():
            self.obs[which] = self.form.observations.convert(obs, which)
            self.legal[which] = read_mask(self.form.source, self.env, obs, self.info, self.form.actions, which)

    def advance(self, actions: np.ndarray) -> Report:
        obs, rewards, terminated, truncated = self.step(self.form.to_env(actions, self.legal))
        reported = self.listen_to_each(actions)
        rewards = as_array(rewards)
        if rewards.size != self.totals.size:
            raise InputError(
                f'the rewards have shape {rewards.shape}. A game needs info["current_player"], and dqn_mask.py or '
                "extras/ppo_selfplay_mask.py"
            )
        rewards = np.where(self.idle[:, None], 0.0, rewards.reshape(self.totals.shape))  # a reset earns nothing
        self.owed += rewards
        self.totals += rewards
        self.length += ~self.idle
        terminated = as_array(terminated).astype(bool)
        ended = terminated | as_array(truncated).astype(bool)
        if self.num_players > 1 and (ended & ~terminated).any():
            raise InputError(
                "a batched game was truncated. It shows only the mover's last state, so the others' time limit would "
                "count as an ending. Report it as terminated if it is part of the rules, or make the game an AEC env"
            )
        if not self.same_step and ("final_obs" in self.info or (ended & self.idle).any()):
            raise InputError('the env resets within the last step: its metadata["autoreset_mode"] must be SAME_STEP')

        legal_before = self.legal
        self.read(obs, self.everyone if self.same_step else ~terminated)  # anything goes in a terminal state
        endings = [end for env in np.flatnonzero(ended).tolist() for end in self.endings(env, terminated[env])]
        episodes = self.episodes(ended)
        if not self.same_step:
            self.idle = ended
            self.legal = np.where(ended[:, None], legal_before, self.legal)  # any mask does for an ignored action
        return self.report(endings, episodes, reported)

    def endings(self, env: int, terminated: bool) -> list[Ending]:
        obs, legal = self.obs[env], self.legal[env]
        if self.same_step and not terminated:
            if "final_obs" not in self.info:
                raise InputError('a same-step reset must leave the last observation in info["final_obs"]')
            raw = part_of(self.info["final_obs"], env)
            obs = self.form.observations.convert(raw)
            if self.form.source != "none":  # a method or an attribute already shows the next episode: then it is empty
                mask = look_up(self.form.source, None, raw, part_of(self.info.get("final_info", {}), env))
                legal = np.zeros_like(legal) if mask is None else self.form.actions.mask(mask)
        rewards = self.owed[env].tolist()
        self.owed[env] = 0
        return [Ending(player, obs, legal, reward, terminated, env) for player, reward in enumerate(rewards)]

    def episodes(self, ended: np.ndarray) -> list[Episode]:
        """Those that have ended or reached `max_steps`. The latter play on, since one env cannot be reset alone."""
        info = self.info.get("final_info", self.info)
        episodes = []
        for env in np.flatnonzero(ended | (self.length == self.max_steps)).tolist():
            # Gymnasium fills in zeros for the envs that did not give a key, and marks under `_key` those that did.
            given = [
                key for key in ("win", *self.args.log_info) if key in info and part_of(info.get(f"_{key}", 1), env)
            ]
            logged = {key: part_of(info[key], env) for key in given}
            episode = self.episode(self.totals[env].tolist(), self.length[env].item(), not ended[env], logged)
            episodes.append(episode | {"env": env})
        self.totals[ended] = 0
        self.length[ended] = 0
        return episodes

    def report(self, endings: list[Ending], episodes: list[Episode], reported: int) -> Report:
        envs = np.arange(self.batch_size)
        player = np.zeros_like(envs)
        if self.num_players > 1:
            player[~self.idle] = as_array(self.info["current_player"], ~self.idle)
            if player.min() < 0 or player.max() >= self.num_players:
                raise InputError(f'info["current_player"] must be from 0 to {self.num_players - 1}, not {player}')
        rewards = self.owed[envs, player]
        self.owed[envs, player] = 0
        return Report(self.obs, self.legal, rewards, player, self.idle, endings, episodes, reported)

    def listen_to_each(self, actions: np.ndarray) -> int:
        reported = np.zeros(self.batch_size, bool)
        for info in (self.info, self.info.get("final_info", {})):
            keys = complaints(info) if isinstance(info, dict) else []
            for env in np.flatnonzero(~self.idle).tolist() if keys else []:
                own = {key: part_of(info[key], env) for key in keys}
                reported[env] |= self.listen(own, actions[env], self.legal[env])
        return int(reported.sum())

    def close(self) -> None:
        close_vector_env(self.env)
