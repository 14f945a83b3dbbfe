"""Makes AEC games of OpenSpiel's."""

import copy

import numpy as np
from gymnasium import spaces

from mask_tools.adapters.bases import Game, Info
from mask_tools.errors import InputError

USAGE = """--env-id mask_tools:OpenSpiel --env-kwargs '{"game": "tic_tac_toe"}'"""


def refuse_shimmy(env: object) -> None:
    if type(getattr(env, "unwrapped", env)).__module__.startswith("shimmy.openspiel"):
        raise InputError(
            "shimmy's wrapper of OpenSpiel pays wrong rewards and cuts some games short. "
            f"Use mask_tools.OpenSpiel in its place, as in {USAGE}"
        )


class OpenSpiel(Game):
    """Any turn-based game of OpenSpiel, as a PettingZoo AEC game.

        --env-id mask_tools:OpenSpiel --env-kwargs '{"game": "hex(board_size=5)"}'

    `game` is a name with any parameters, as for `pyspiel.load_game`. A player observes its information state, or the
    observation tensor in a game that has none, beside its "action_mask". A step pays what it adds to the game's
    returns. Cards and dice are drawn from a generator that `reset` seeds. `spiel_state` is OpenSpiel's own state.
    """

    def __init__(self, game: str, render_mode: str | None = None) -> None:
        try:
            import pyspiel
            from open_spiel.python.observation import INFO_STATE_OBS_TYPE, make_observation
        except ModuleNotFoundError as error:
            raise InputError("mask_tools.OpenSpiel needs OpenSpiel: pip install open-spiel") from error
        if not isinstance(game, str) or game.partition("(")[0] not in pyspiel.registered_names():
            raise ValueError(f"OpenSpiel has no game {game!r}. Name one of pyspiel.registered_names(), as in {USAGE}")
        self.load_game = pyspiel.load_game
        self.game = self.load_game(game)
        self.kind = kind = self.game.get_type()
        if kind.dynamics != pyspiel.GameType.Dynamics.SEQUENTIAL:
            raise ValueError(
                f"the players of {game} do not take turns. If they move simultaneously, OpenSpiel can hide each move "
                f'from the others: give the game as "turn_based_simultaneous_game(game={self.game})"'
            )
        if not (kind.provides_information_state_tensor or kind.provides_observation_tensor):
            raise ValueError(f"OpenSpiel gives no tensor for {game}, so a network has nothing to observe")
        # The observation tensor may forget the order of moves, such as bets, on which a best strategy can depend.
        if kind.provides_information_state_tensor:
            self.observer = make_observation(self.game, INFO_STATE_OBS_TYPE)
            self.shape = tuple(self.game.information_state_tensor_shape())
        else:
            self.observer = make_observation(self.game)
            self.shape = tuple(self.game.observation_tensor_shape())
        self.has_chance = kind.chance_mode != pyspiel.GameType.ChanceMode.DETERMINISTIC
        self.hidden_moves = kind.information != pyspiel.GameType.Information.PERFECT_INFORMATION
        self.possible_agents = [f"player_{player}" for player in range(self.game.num_players())]
        self.num_actions = self.game.num_distinct_actions()
        seen = spaces.Dict(
            observation=spaces.Box(-np.inf, np.inf, self.shape), action_mask=spaces.MultiBinary(self.num_actions)
        )
        self.observation_spaces = dict.fromkeys(self.possible_agents, seen)
        self.action_spaces = dict.fromkeys(self.possible_agents, spaces.Discrete(self.num_actions))
        self.metadata = {"name": kind.short_name, "render_modes": ["ansi"], "is_parallelizable": False}
        self.render_mode = render_mode
        self.rng = np.random.default_rng()

    def observation_space(self, agent: str) -> spaces.Space:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> spaces.Space:
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: Info | None = None) -> None:
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        if "rng_seed" in self.kind.parameter_specification:  # a few games deal from a generator of their own
            parameters = self.game.get_parameters() | {"rng_seed": int(self.rng.integers(2**31))}
            self.game = self.load_game(self.kind.short_name, parameters)
        self.spiel_state = self.game.new_initial_state()
        self.begin()
        self.paid = [0.0] * len(self.agents)  # the returns so far
        self.pass_turn()
        self._accumulate_rewards()

    def move(self, action: int) -> None:
        legal = self.spiel_state.legal_actions()
        if action not in legal:  # OpenSpiel would play on from a broken state, or crash
            raise ValueError(f"the action {action!r} is illegal: the legal ones are {legal}")
        self.spiel_state.apply_action(int(action))
        self.pass_turn()

    def pass_turn(self) -> None:
        """Plays the chance nodes up to the next move, and pays what has been earned since the last."""
        state = self.spiel_state
        while state.is_chance_node():
            outcomes, probs = zip(*state.chance_outcomes())
            state.apply_action(outcomes[self.rng.choice(len(outcomes), p=np.divide(probs, sum(probs)))])
        returns = state.returns()
        self.rewards = {agent: now - before for agent, now, before in zip(self.agents, returns, self.paid)}
        self.paid = returns
        self.terminations = dict.fromkeys(self.agents, state.is_terminal())
        self.agent_selection = self.agents[0 if state.is_terminal() else state.current_player()]

    def observe(self, agent: str) -> dict[str, np.ndarray]:
        player = self.possible_agents.index(agent)
        self.observer.set_from(self.spiel_state, player)
        mask = np.zeros(self.num_actions, np.int8)
        mask[self.spiel_state.legal_actions(player)] = 1
        return {"observation": self.observer.tensor.reshape(self.shape).copy(), "action_mask": mask}

    def clone(self) -> "OpenSpiel":
        """The same position, to play on apart. It draws chance events of its own, so a search cannot foresee ours."""
        twin = copy.copy(self)
        twin.spiel_state = self.spiel_state.clone()
        for name in ("agents", "rewards", "_cumulative_rewards", "terminations", "truncations", "infos"):
            setattr(twin, name, getattr(self, name).copy())
        if self.has_chance:
            [twin.rng] = self.rng.spawn(1)
        return twin

    def render(self) -> str:
        return str(self.spiel_state)

    def render_for(self, agent: str) -> str:
        player = self.possible_agents.index(agent)
        if not self.hidden_moves:
            return self.render()
        if self.kind.provides_information_state_string:
            return self.spiel_state.information_state_string(player)
        if self.kind.provides_observation_string:
            return self.spiel_state.observation_string(player)
        return str(self.observe(agent)["observation"])

    def action_name(self, action: int) -> str:
        return self.spiel_state.action_to_string(action)

    def close(self) -> None:
        """PettingZoo asks for this of every env that renders."""
