"""ppo_full_mask.py: masks that depend on the sub-actions chosen so far."""

import itertools
from collections import Counter

import numpy as np
import pytest
import torch
from scripts import PPO_FULL, fingerprint, scalars
from toy_envs import Tree

import ppo_full_mask as script
from mask_tools import InputError
from mask_tools.reading.actions import Actions
from mask_tools.reading.answers import Answers

THREE_LEVELS = {"nvec": [3, 2, 3], "legal": [(0, 0, 1), (0, 1, 0), (0, 1, 2), (2, 1, 0), (2, 1, 1), (2, 1, 2)]}
ONE_OF_TWO = {"nvec": [2, 2], "legal": [(0, 1), (1, 0)]}


@pytest.mark.parametrize("autoregressive", [True, False])
@pytest.mark.parametrize("tree", [THREE_LEVELS, ONE_OF_TWO])
def test_joint_probabilities_cover_the_legal_actions_and_match_the_draws(tree, autoregressive):
    torch.manual_seed(0)
    env = Tree(**tree)
    agent = script.Agent(env.observation_space, tree["nvec"], script.Args(autoregressive=autoregressive))
    for head in agent.heads:
        torch.nn.init.normal_(head.weight, std=0.3)
    probability = {}
    for action in itertools.product(*map(range, tree["nvec"])):
        # After an illegal prefix the env allows nothing; any mask will do there, as the product is already 0.
        parts = [env.conditional_action_mask(action[:k]) for k in range(len(action))]
        mask = torch.tensor([[legal or not any(part) for part in parts for legal in part]])
        logits = agent.get_logits(torch.zeros(1, dtype=int), torch.tensor([action]))
        probs = agent.distribution(logits, mask)
        probability[action] = probs.log_prob(torch.tensor([action])).sum().exp().item()
    assert {action for action, p in probability.items() if p != 0} == set(tree["legal"])
    assert sum(probability.values()) == pytest.approx(1)

    def ask(prefixes):
        return [np.array(env.conditional_action_mask(prefix)) for prefix in prefixes]

    mask_after = Answers(Actions(env.action_space), np.ones((8000, sum(tree["nvec"])), bool), ask)
    drawn = Counter(map(tuple, agent.act(torch.zeros(8000).long(), mask_after).tolist()))
    assert set(drawn) == set(tree["legal"])
    assert {action: drawn[action] / 8000 for action in probability} == pytest.approx(probability, abs=0.02)


def test_the_env_is_asked_once_a_component_and_never_during_an_update(tmp_path, monkeypatch):
    Tree.asked = 0
    result = PPO_FULL.train(tmp_path, "Tree", THREE_LEVELS, eval_episodes=0)
    assert Tree.asked == 3 * result["global_step"]
    Tree.asked = 0
    independent = {"nvec": [2, 2, 2], "legal": [(0, 0, 0), (0, 0, 1), (1, 1, 1)], "reach": 2}
    result = PPO_FULL.train(tmp_path / "two", "Tree", independent, eval_episodes=0)
    assert Tree.asked == 2 * result["global_step"]


def test_envs_may_answer_different_numbers_of_components():
    env = Tree([2, 2, 2], [])
    agent, asked = script.Agent(env.observation_space, [2, 2, 2], script.Args()), []
    answers = iter([([0, 1, 1, 0, 0, 1], [1, 0]), ([], [0, 1]), ([], [1, 0])])

    def ask(prefixes):
        asked.append([None if prefix is None else prefix.tolist() for prefix in prefixes])
        return [np.array(answer, bool) for answer in next(answers)]

    mask_after = Answers(Actions(env.action_space), np.ones((2, 6), bool), ask)
    assert agent.act(torch.zeros(2).long(), mask_after).tolist() == [[1, 0, 1], [0, 1, 0]]
    assert asked == [[[], []], [None, [0]], [None, [0, 1]]]


def test_prefixes_are_in_the_envs_own_numbering_in_workers_too(tmp_path):
    tree = {"nvec": [2, 2, 2], "start": [5, -1, 0], "legal": [(5, -1, 1), (6, 0, 0), (6, -1, 0)]}
    PPO_FULL.train(tmp_path / "here", "Tree", tree)
    PPO_FULL.train(tmp_path / "there", "Tree", tree, async_envs=True)
    assert fingerprint(tmp_path / "here") == fingerprint(tmp_path / "there")


def test_the_methods_of_gym_microrts_work_and_an_unused_parameter_is_forced(tmp_path):
    assert PPO_FULL.train(tmp_path, "OldMicrorts")["eval_return_mean"] == 1
    assert set(scalars(tmp_path)["losses/entropy"]) == {0}


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ([0, 0], "is empty"),
        ([0, 0, 1, 1], "is empty"),
        ([1, 1, 1], r"must be .* component boundary, so of a length in \[2, 4\]; found 3"),
        ([], "must be .* found 0"),
        ([1] * 6, "must be .* found 6"),
        ([0, 2], "must be zeros and ones"),
        (None, "must be zeros and ones"),
    ],
)
def test_a_bad_answer_shows_the_prefix(answer, message, tmp_path):
    with pytest.raises(InputError, match=rf"env 0, step 0: the mask for prefix \[2\] {message}"):
        PPO_FULL.train(tmp_path, "BadAnswer", {"answer": answer})


def test_an_env_with_only_a_flat_mask_is_not_silently_trained_on_it(tmp_path):
    with pytest.raises(InputError, match=r"no conditional mask in .* --masking partial"):
        PPO_FULL.train(tmp_path, "Masked")


@pytest.mark.parametrize("autoregressive", [True, False])
def test_later_heads_learn_from_earlier_choices_only_if_they_see_them(autoregressive, tmp_path):
    flags = {"total_timesteps": 1500, "learning_rate": 0.02, "num_envs": 8, "eval_episodes": 100}
    score = PPO_FULL.train(tmp_path, "Echo", autoregressive=autoregressive, **flags)["eval_return_mean"]
    assert score == 1 if autoregressive else score < 0.5


def test_the_conditional_card_game_gets_no_illegal_move(tmp_path):
    result = PPO_FULL.train(tmp_path, env_id="envs:Cards-v0", env_kwargs='{"conditional": true}', total_timesteps=300)
    assert result["global_step"] >= 300 and set(scalars(tmp_path)["masks/illegal_actions"]) == {0}
