"""The search of extras/alphazero_mask.py against trees that were worked by hand."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from search_envs import Knockout, Table, three_players

from extras.alphazero_mask import Agent, Args, Move, Trees, halving_schedule, value_targets
from mask_tools.reading.forms import Masked
from mask_tools.searching.positions import position_in

NO_NOISE = np.zeros(1)


def root_of(game):
    form = Masked(game.seen, game.actions, "method:action_masks", Args())
    return position_in(game, form, False).restart(0)


def trees_of(game, simulations, priors=None, values=None, **flags):
    """The network is a table by node: uniform priors and values of 0, but for those given."""
    nodes, num_players = list(game.nodes), len(game.possible_agents)

    def evaluate(positions):
        [position] = positions
        node = nodes[position.obs]
        weights = np.array((priors or {}).get(node, 1.0)) * position.mask
        with np.errstate(divide="ignore"):
            return np.log([weights / weights.sum()]), np.array([(values or {}).get(node, [0.0] * num_players)])

    agent = SimpleNamespace(evaluate=evaluate, num_players=num_players, value_scale=torch.tensor(1.0))
    return Trees(agent, [root_of(game)], simulations, Args(**{"gamma": 1.0, "q_scale": 0.1} | flags))


def outcome(trees, gumbel=NO_NOISE):
    [move] = trees.search(gumbel)
    [policy], [visits] = trees.policy(trees.games, 0)
    return move, visits.tolist(), policy


def one_move(rewards):
    return Table({(): (0, list(rewards), [0])} | {(move,): (None, [], [paid]) for move, paid in rewards.items()})


@pytest.mark.parametrize(
    ("candidates", "simulations", "schedule"),
    [
        (1, 3, [0, 1, 2]),
        (2, 5, [0, 0, 1, 1, 2]),
        (4, 8, [0, 0, 0, 0, 1, 1, 2, 2]),
        (4, 16, [0] * 4 + [1] * 4 + [2, 2, 3, 3, 4, 4, 5, 5]),
        (7, 16, [0] * 7 + [1] * 3 + [2, 2, 3, 3, 4, 4]),
        (16, 3, [0, 0, 0]),
    ],
)
def test_halving_schedule(candidates, simulations, schedule):
    assert halving_schedule(candidates, simulations) == schedule


def test_the_spare_simulations_go_to_the_best_moves():
    move, visits, policy = outcome(trees_of(one_move({0: 0.2, 1: 0.6, 3: 0.4}), 6))
    assert (move, visits) == (1, [1, 3, 0, 2])
    assert policy == pytest.approx([0.08185, 0.68190, 0, 0.23625], abs=1e-5)  # softmax of 0.1 * 53 * rewards


def test_an_untried_move_gets_the_mixed_value():
    """The tried moves have (0.5 * 0.2 - 0.3 * 0.4) / 0.8 = -0.025, so the third gets (0.1 - 4 * 0.025) / 5 = 0."""
    trees = trees_of(one_move({0: 0.2, 1: -0.4, 3: 9}), 4, priors={(): [0.5, 0.3, 7, 0.2]}, values={(): [0.1]})
    move, visits, policy = outcome(trees)
    assert (move, visits) == (0, [2, 2, 0, 0])
    assert policy == pytest.approx([0.8563, 0.0227, 0, 0.1211], abs=1e-4)  # priors * exp(0.1 * 52 * Q)


def test_the_noise_picks_the_candidates_but_never_an_illegal_one():
    trees = trees_of(one_move({0: 1, 1: 0, 3: 0.1}), 4, candidates=2)
    move, visits, _ = outcome(trees, gumbel=np.array([0, 1, 99, 0.9]))
    assert (move, visits) == (3, [0, 2, 0, 2])  # 0.9 + 5.2 * 0.1 is more than 1


@pytest.mark.parametrize(("simulations", "move", "share"), [(6, 0, 0.70751), (12, 1, 0.08840)])
def test_more_simulations_find_the_refutation(simulations, move, share):
    """The visits of the trap return 0.5 (the network), 1 (the likelier reply), and -1 from then on."""
    game = Table(
        {
            (): (0, [0, 1], [0, 0]),
            (0,): (1, [0, 1], [0, 0]),
            (0, 0): (None, [], [1, -1]),
            (0, 1): (None, [], [-1, 1]),
            (1,): (None, [], [0, 0]),
        }
    )
    found = outcome(trees_of(game, simulations, priors={(0,): [0.75, 0.25, 0, 0]}, values={(0,): [0.5, -0.5]}))
    assert found[:2] == (move, [simulations // 2, simulations // 2, 0, 0])
    assert found[2] == pytest.approx([share, 1 - share, 0, 0], abs=1e-5)


def test_three_players_one_of_whom_moves_twice():
    trees = trees_of(three_players(), 400)
    assert outcome(trees)[0] == 1
    line = [trees.child[0, 0, 1]]
    while trees.child[0, line[-1]].any():
        line.append(max(trees.child[0, line[-1]], key=lambda node: trees.visits[0, node]))
    assert trees.reward[0, line].sum(0).tolist() == [3, 0, 2]  # along the most visited line


@pytest.mark.parametrize(("mover", "cut", "q"), [(0, [(0,)], 1 + 0.5 * 4), (None, [], 1)])
def test_a_time_limit_keeps_its_value_and_an_ending_has_none(mover, cut, q):
    game = Table({(): (0, [0], [0]), (0,): (mover, [0], [1])}, cut=cut)
    trees = trees_of(game, 3, values={(): [4], (0,): [4]}, gamma=0.5)
    trees.search(NO_NOISE)
    assert (trees.visits[0, 1], trees.total[0, 1, 0]) == (3, 3 * q)


def test_a_player_who_is_out_is_paid_and_passed_over():
    second = root_of(Knockout()).after(0)
    assert (second.reward, second.player, second.done) == ([1, -1, 0], 2, False)
    assert (second.after(0).reward, second.after(0).terminated) == ([3, 0, 2], True)


@given(st.integers(0, 10**6), st.integers(1, 40), st.integers(1, 5), st.integers(1, 3))
def test_no_illegal_move_gets_a_visit_or_any_probability(seed, simulations, candidates, num_players):
    """The network likes whatever is illegal, and each of the games in lockstep searches as it would alone."""
    rng, nodes = np.random.default_rng(seed), {}

    def grow(moves):
        is_end = len(moves) == 3 or (moves and rng.random() < 0.2)
        legal = [] if is_end else rng.choice(5, rng.integers(1, 5), replace=False).tolist()
        nodes[moves] = (None if is_end else int(rng.integers(num_players)), legal, rng.normal(0, 10, num_players))
        for move in legal:
            grow((*moves, move))

    grow(())
    game, args = Table(nodes, num_actions=5), Args(hidden_sizes=(8,), candidates=candidates)
    torch.manual_seed(seed)
    agent = Agent(game.seen, 5, num_players, args)
    first = root_of(game)
    agent.actor.bias.data = torch.from_numpy(~first.mask) * 1e4
    agent.critic.weight.data.normal_()
    roots = [first, *(root for move in nodes[()][1] if not (root := first.after(move)).done)]
    gumbel = rng.gumbel(size=(len(roots), 5))
    trees = Trees(agent, roots, simulations, args)
    moves = trees.search(gumbel)
    policy, visits = trees.policy(trees.games, 0)

    masks = np.array([[position.mask for position in node] for node in trees.positions]).swapaxes(0, 1)
    assert not trees.child[~masks].any() and not policy[~masks[:, 0]].any() and masks[trees.games, 0, moves].all()
    assert policy.sum(1) == pytest.approx(1) and (visits.sum(1) == simulations).all()
    alone = outcome(Trees(agent, roots[-1:], simulations, args), gumbel[-1])
    assert alone[:2] == (moves[-1], visits[-1].tolist())


def test_value_targets_follow_the_game_until_it_ends_or_strays():
    def move(player, q, reward, goes_on):
        return Move(None, None, np.array([player]), None, np.array([q]), np.array([reward]), np.array([goes_on]))

    rollout = [
        move(0, [0.2, -0.2], [1.0, 0.0], True),  # 0.5 * (0.2, -0.2) + 0.5 * ((1, 0) + 0.5 * (-1, 1))
        move(1, [-1.0, 1.0], [-1.0, 1.0], False),
        move(0, [0.4, 0.3], [0.0, 0.0], True),  # the rollout ends here
    ]
    targets = value_targets(rollout, Args(gamma=0.5, td_lambda=0.5))
    assert targets == pytest.approx(np.array([[0.35, 0.15], [1, -1], [0.4, 0.3]]))
