"""What every kind of env shares: building it, the calls of `reset` and `step`, and the records of episodes."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mask_tools.errors import IllegalAction, InputError
from mask_tools.reading.arrays import as_scalar
from mask_tools.reading.complaints import complaints
from mask_tools.reading.forms import Form, Info, form_of
from mask_tools.reading.places import attribute, look_up
from mask_tools.runs.args import RunArgs
from mask_tools.stepping.making import seed_globals
from mask_tools.stepping.vector_envs import in_order_of_env_id

TURN_NAMES = ("current_player", "to_play", "active_player", "current_agent", "player_turn", "turn")

Episode = dict[str, Any]  # its return, length, whether it was cut, and the values of --log-info


def info_column(key: str) -> str:
    return f"info_{key}" if key in ("step", "return", "length", "env", "cut") else key


class Ending(NamedTuple):
    """A player's last state in an episode. If that terminated, `obs` and `legal` are those of an earlier state."""

    player: int
    obs: np.ndarray
    legal: np.ndarray
    reward: float  # since the player's last action
    terminated: bool
    env: int = 0  # within a batched env


class Report(NamedTuple):
    """What an env shows after a reset or a step. A batched env gives each of the first five for all its envs."""

    obs: np.ndarray  # of the player to move. After an ending, the next episode's first
    legal: np.ndarray
    reward: Any = 0.0  # since that player's last action
    player: Any = 0
    idle: Any = False  # the next step is a batched env's reset, and ignores its action
    endings: Sequence[Ending] = ()
    episodes: Sequence[Episode] = ()
    reported: int = 0  # illegal actions


class Stepper:
    """One env, in this process or in a worker. A subclass has `begin(seed)` and `advance(action)` for its kind."""

    batch_size = 0  # of a batched env
    num_players = 1
    form: Form
    begin: Callable[..., Report]
    advance: Callable[[np.ndarray], Report]

    def __init__(self, env: Any, make: Callable[..., Any], args: RunArgs) -> None:
        self.env = env
        self.make = make
        self.args = args
        self.info: Info = {}
        self.action_space = getattr(env, "single_action_space", env.action_space)
        self.steps_to_watch = 0 if args.one_player else 100  # for signs of a second player
        self.turns_seen: dict[str, list[str]] = {}

    def rebuild(self, seed: int, records: bool) -> None:
        self.close()  # first, since a simulator may hold a port or a licence
        self.env = self.make(seed, records)

    def start(self, seed: int, max_steps: float, tolerant: bool) -> Report:
        """An episode is cut after `max_steps`. If `tolerant`, a reported illegal action is only counted."""
        seed_globals(seed)
        self.env.action_space.seed(seed)
        self.max_steps = max_steps
        self.tolerant = tolerant
        return self.begin(seed)

    def reset(self, seed: int | None) -> Any:
        try:
            answer = self.env.reset(seed=seed)
        except TypeError as error:
            if "seed" not in str(error):
                raise
            raise InputError(f"reset takes no seed, as in the old gym API: {error}") from error
        if not (isinstance(answer, tuple) and len(answer) == 2 and isinstance(answer[1], dict)):
            raise InputError("reset does not return (obs, info), as in the old gym API")
        obs, self.info = in_order_of_env_id(answer, self.batch_size) if self.batch_size else answer
        self.raw_obs = obs  # for a teacher or an --eval-opponent
        if not hasattr(self, "form"):
            form = form_of(self.args, self.action_space)
            space = getattr(self.env, "single_observation_space", self.env.observation_space)
            self.form = form(space, self.action_space, form.find(self.env, obs, self.info, self.args), self.args)
        self.turns_seen = {}
        if self.steps_to_watch > 0:
            self.watch_turns()
        return obs

    def step(self, action: Any) -> tuple[Any, Any, Any, Any]:
        answer = self.env.step(action)
        if len(answer) != 5:
            raise InputError(f"step returns {len(answer)} values and not 5, as in the old gym API")
        if self.batch_size:
            answer = in_order_of_env_id(answer, self.batch_size)
        obs, reward, terminated, truncated, self.info = answer
        self.raw_obs = obs
        if self.steps_to_watch > 0:
            if self.batch_size and (terminated[0] or truncated[0]):  # it resets itself, and so any counter of turns
                self.turns_seen = {}
            else:
                self.watch_turns()
        return obs, reward, terminated, truncated

    def watch_turns(self) -> None:
        """Two players who are trained as one would help each other to win."""
        self.steps_to_watch -= 1
        for name in self.turns_seen or TURN_NAMES:
            value = self.info.get(name, attribute(self.env, name))
            if value is None or callable(value):
                continue
            seen = self.turns_seen.setdefault(name, [])
            seen.append(repr(np.ravel(value)[:1] if self.batch_size else value))
            if seen[-1] in seen[:-2] and seen[-1] != seen[-2]:  # it has changed, back to an earlier value
                raise InputError(
                    f"`{name}` alternates, so this looks like a game of several players, who would be trained as one. "
                    "Give it to a self-play script through an adapter, or add --one-player if it has only one"
                )

    def listen(self, info: Info, action: np.ndarray, legal: np.ndarray) -> int:
        """1 if the env reports an action that we took for legal. One that an ablation sent is no news."""
        keys = complaints(info)
        if not keys or self.form.source == "none" or not self.form.allows(legal[None], action[None]):
            return 0
        if self.tolerant:
            return 1
        shown = np.array2string(legal.astype(int) if legal.dtype == bool else legal, threshold=40)
        causes = "is inverted (1 must mean legal), has another layout than the action, " * (legal.dtype == bool)
        raise IllegalAction(
            f'info["{keys[0]}"] reports that the action {self.form.to_env(action, legal)} was illegal, though '
            f"{self.form.source} gave {shown}, which allows it. That probably {causes}is a step late, or leaves out a "
            "rule. If it is partial on purpose, add --allow-illegal"
        )

    def episode(self, returns: list[float], length: int, cut: bool, info: Info) -> Episode:
        """`returns` has one for each seat."""
        if missing := [key for key in self.args.log_info if key not in info]:  # no error: some keys come and go
            warnings.warn(f"--log-info {missing} is not in an episode's last info, {list(info)}", stacklevel=1)
        logged = {info_column(key): as_scalar(info.get(key)) for key in ("win", *self.args.log_info)}
        own = {"return": returns[0], "by seat": returns, "length": length, "cut": cut}
        return logged | own

    def look_up(self, source: str) -> Any:
        return look_up(source, self.env, self.raw_obs, self.info)

    def query(self, name: str, args: tuple[Any, ...]) -> Any:
        value = getattr(self, name) if hasattr(self, name) else attribute(self.env, name)
        return value(*args) if callable(value) else value

    def close(self) -> None:
        self.env.close()
