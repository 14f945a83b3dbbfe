"""The simulations a second of our search and of OpenSpiel's Python MCTS, with one network, and our search's memory.

python -m benchmark.search.speed
"""

import time
import tracemalloc
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from open_spiel.python.algorithms import mcts

from benchmark.search.exact_value import game_after, roots_of
from extras.alphazero_mask import Agent, Args
from mask_tools.reading.forms import Masked


class Evaluator(mcts.Evaluator):
    """As in OpenSpiel's own AlphaZero, the value and the prior of a state cost one call of the network together."""

    def __init__(self, agent: Agent) -> None:
        self.agent = agent
        self.infer = lru_cache(maxsize=1000)(self.network)

    @torch.no_grad()
    def network(self, obs: tuple[float, ...], mask: tuple[int, ...], player: int) -> tuple[np.ndarray, np.ndarray]:
        inputs = np.array(obs, np.float32).reshape(1, 3, 6, 7), np.array([mask], bool), np.array([player + 1])
        logprobs, values = self.agent(*map(torch.from_numpy, inputs))
        return logprobs[0].exp().numpy(), np.roll(values[0].numpy(), player)

    def answer(self, state: Any) -> tuple[np.ndarray, np.ndarray]:
        return self.infer(tuple(state.observation_tensor()), tuple(state.legal_actions_mask()), state.current_player())

    def evaluate(self, state: Any) -> np.ndarray:
        return self.answer(state)[1]

    def prior(self, state: Any) -> list[tuple[int, float]]:
        probs = self.answer(state)[0]
        return [(action, probs[action]) for action in state.legal_actions()]


def main() -> None:
    torch.set_num_threads(1)
    args, rng = Args(), np.random.default_rng(0)
    games = [game_after(rng.integers(7, size=6).tolist()) for _ in range(args.num_envs)]
    form = Masked(games[0].observation_space("player_0"), games[0].action_space("player_0"), "obs:action_mask", args)
    agent, roots = Agent(form.observations.space, 7, 2, args), roots_of(games, form)
    for simulations in args.simulations, 200:
        rates = []
        for _ in range(3):
            bot = mcts.MCTSBot(games[0].game, 2, simulations, Evaluator(agent), solve=False)
            start = time.process_time()
            agent.search(roots, simulations)
            middle = time.process_time()
            for game in games[:32]:
                bot.step(game.spiel_state)
            rates.append([len(roots) / (middle - start), 32 / (time.process_time() - middle)])
        ours, theirs = simulations * np.median(rates, 0)
        print(
            f"{simulations} simulations a move: {ours:,.0f} a second against {theirs:,.0f}, {ours / theirs:.1f} times"
        )
    for simulations in 50, 200, 800:
        tracemalloc.start()  # which sees the trees and the positions, but not OpenSpiel's own states
        agent.search(roots[:16], simulations)
        print(f"{simulations} simulations: {tracemalloc.get_traced_memory()[1] / (16 * simulations):.0f} bytes each")
        tracemalloc.stop()


if __name__ == "__main__":
    main()
