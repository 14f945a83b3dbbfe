"""Judges that score a policy against an exact answer. Each takes a plain callable, such as a script's `load` gives."""

import functools
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from envs.restock import MEAN_DEMAND

MaskedPolicy = Callable[..., Any]  # (obs, mask) -> action. In a game it also takes `seat`
BoundedPolicy = Callable[[np.ndarray, np.ndarray, np.ndarray], Any]  # (obs, low, high) -> action

EPISODES = 1000  # of a task with mixed actions
TAXI_STEP_LIMIT = 200
TICTACTOE_ROWS = ((0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6))


def taxi_return(policy: MaskedPolicy) -> float:
    """The mean undiscounted return of a deterministic policy over all 300 start states of Taxi-v4."""
    taxi: Any = gym.make("Taxi-v4").unwrapped

    @functools.cache  # a stuck policy would otherwise be asked 60,000 times
    def transition(state: int) -> tuple[int, float, bool]:
        action = int(policy(state, taxi.action_mask(state)))
        [(_, next_state, reward, terminated)] = taxi.P[state][action]
        return int(next_state), reward, terminated

    starts = np.flatnonzero(taxi.initial_state_distrib).tolist()
    total = 0.0
    for state in starts:
        for _ in range(TAXI_STEP_LIMIT):
            state, reward, terminated = transition(state)
            total += reward
            if terminated:
                break
    return total / len(starts)


def maze_return(policy: MaskedPolicy, env: gym.Env) -> float:
    """The mean return of a deterministic policy over all start cells of Maze-v0."""
    maze: Any = env.unwrapped
    total = 0.0
    for start in range(maze.cheese):
        obs, _ = maze.reset(options={"start": start})
        terminated = truncated = False
        while not (terminated or truncated):
            obs, reward, terminated, truncated, _ = maze.step(policy(obs, maze.action_masks()))
            total += reward
    return total / maze.cheese


def harvest_scripted_return(env: gym.Env, episodes: int = 200) -> float:
    """The mean return of Harvest-v0's scripted player over seeded episodes."""
    harvest: Any = env.unwrapped
    total = 0.0
    for seed in range(episodes):
        harvest.reset(seed=seed)
        total += sum(harvest.step(harvest.scripted_action())[1] for _ in range(harvest.max_steps))
    return total / episodes


def masked_random_return(env: gym.Env, seed: int) -> float:
    """One episode of uniform legal play, with the mask in the observation. It also ends where nothing is legal."""
    (obs, _), rng = env.reset(seed=seed), np.random.default_rng(seed)
    total, terminated, truncated = 0.0, False, False
    while not (terminated or truncated) and obs["action_mask"].any():
        obs, reward, terminated, truncated, _ = env.step(rng.choice(np.flatnonzero(obs["action_mask"])))
        total += float(reward)
    return total


def farthest_insertion(cities: np.ndarray) -> float:
    """A tour's length. It takes the city that is farthest from the tour so far, and puts it where that adds least."""
    distances = np.linalg.norm(cities[:, None] - cities, axis=-1)
    tour = [distances.max(1).argmax()]
    while len(tour) < len(cities):
        city = distances[tour].min(0).argmax()
        following = np.roll(tour, -1)
        detours = distances[tour, city] + distances[city, following] - distances[tour, following]
        tour.insert(detours.argmin() + 1, city)
    return float(distances[tour, np.roll(tour, -1)].sum())


def tictactoe_observation(mine: frozenset[int], theirs: frozenset[int]) -> dict[str, np.ndarray]:
    """What classic/tictactoe-v3 shows the player to move, given the squares that each side holds."""
    planes = np.array([(square in mine, square in theirs) for square in range(9)], dtype=np.int8)  # (9, 2)
    return {"observation": planes.reshape(3, 3, 2), "action_mask": 1 - planes.max(axis=1)}


def tictactoe_losses(policy: MaskedPolicy) -> tuple[int, int]:
    """How many lines of play a deterministic policy loses when it moves first, and second. (0, 0) is unbeatable."""

    @functools.cache
    def losses(mine: frozenset[int], theirs: frozenset[int], my_turn: bool) -> int:
        if any(theirs.issuperset(row) for row in TICTACTOE_ROWS):
            return 1
        free = set(range(9)) - mine - theirs
        if not free or any(mine.issuperset(row) for row in TICTACTOE_ROWS):
            return 0
        if not my_turn:
            return sum(losses(mine, theirs | {square}, True) for square in free)
        obs = tictactoe_observation(mine, theirs)
        square = int(policy(obs, obs["action_mask"], seat=len(theirs) - len(mine)))
        if square not in free:
            raise ValueError(f"the policy chose square {square}, but the free squares are {sorted(free)}")
        return losses(mine | {square}, theirs, False)

    return losses(frozenset(), frozenset(), True), losses(frozenset(), frozenset(), False)


def consumption_error(policy: BoundedPolicy, env: gym.Env, gamma: float, episodes: int = 100) -> float:
    """The mean of |consumption / exact consumption - 1| over the states of Savings-v0 that the policy visits."""
    savings: Any = env.unwrapped
    wealth, amounts = [], []
    for seed in range(episodes):
        obs, _ = env.reset(seed=seed)
        truncated = False
        while not truncated:
            action = policy(obs, *savings.action_bounds())
            wealth.append(savings.wealth)
            amounts.append(np.asarray(action).item())
            obs, _, _, truncated, _ = env.step(action)
    return float(np.abs(np.array(amounts) / savings.optimal_consumption(np.array(wealth), gamma) - 1).mean())


def least_consumption_error(env: gym.Env, gamma: float) -> float:
    """The least `consumption_error` of a constant share, among 0.05, 0.1, ..., 1 and the exact one at wealth 1."""

    def consume(share: float, obs: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        return share * high

    shares = [*np.linspace(0.05, 1, 20), env.get_wrapper_attr("optimal_consumption")(1.0, gamma)]
    return min(consumption_error(partial(consume, share), env, gamma) for share in shares)


def returns_by_part(policy: MaskedPolicy, env: gym.Env) -> list[float]:
    """Of seeded episodes, for a `policy(obs, env.conditional_action_mask)`."""
    returns = []
    for seed in range(EPISODES):
        (obs, _), total, terminated = env.reset(seed=seed), 0.0, False
        while not terminated:
            obs, reward, terminated, _, _ = env.step(policy(obs, env.get_wrapper_attr("conditional_action_mask")))
            total += float(reward)
        returns.append(total)
    return returns


def restock_rule_return(env: gym.Env) -> float:
    """Orders each product up to 1.2 times its mean demand, as far as the cash goes, from the first open supplier."""

    def rule(obs: np.ndarray, limits_after: Callable[[tuple], Any]) -> tuple:
        action: tuple = (np.argmax(limits_after(())),)
        for wanted in 1.2 * MEAN_DEMAND - obs[:3]:
            action += (np.clip([wanted], *limits_after(action)),)
        return action

    return float(np.mean(returns_by_part(rule, env)))


def exploitability(env: Any, probs: MaskedPolicy) -> float:
    """What a best response wins from the strategy, in chips a game, averaged over both seats; 0 at equilibrium.

    `env` is a `mask_tools.OpenSpiel`, and `probs(obs, mask, seat=)` returns one probability for each action.
    """
    import pyspiel

    table: dict[str, list[tuple[int, float]]] = {}
    states = [env.game.new_initial_state()]
    while states:
        state = env.spiel_state = states.pop()
        states += [state.child(action) for action in state.legal_actions()]
        if not state.is_player_node() or state.information_state_string() in table:
            continue
        obs = env.observe(env.possible_agents[state.current_player()])
        mask = obs["action_mask"]
        p = np.asarray(probs(obs, mask, seat=state.current_player()), dtype=np.float64)
        if p.shape != mask.shape or (p < 0).any() or p[mask == 0].any() or not abs(p.sum() - 1) < 1e-4:
            raise ValueError(f"probs must return a distribution over the legal actions of mask {mask}, not {p}")
        # Renormalised, since a float32 softmax sums to 1 only roughly.
        table[state.information_state_string()] = [(action, p[action] / p.sum()) for action in state.legal_actions()]
    return float(pyspiel.exploitability(env.game, table))
