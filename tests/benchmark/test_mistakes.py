"""The edits behind the page on masking correctly still fit the scripts, and do the harm that they stand for."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from benchmark.mistakes import MISTAKES, Counted, edited, measure

SENDS_ILLEGAL = {"logits times mask", "one mask for all envs", "no mask in evaluation", "no mask in exploration"}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_count_is_of_taxis_illegal_actions(monkeypatch):
    monkeypatch.setattr(Counted, "illegal", 0)
    env = Counted()
    env.reset(seed=0)
    env.unwrapped.s = env.unwrapped.encode(0, 0, 1, 2)  # in the top left corner, with the passenger elsewhere
    counts = []
    for action in (1, 3, 4, 5, 0, 1):  # north, west, pick up, drop off, south, north
        env.step(action)
        counts.append(Counted.illegal)
    assert counts == [1, 2, 3, 4, 4, 4]


@pytest.mark.parametrize(("algorithm", "mistake"), MISTAKES)
def test_which_mistakes_send_illegal_actions_and_which_end_in_nan(algorithm, mistake):
    row = measure(algorithm, mistake, 1, total_timesteps=64, num_envs=2, eval_episodes=1)
    assert (row["illegal"] > 0) == (mistake in SENDS_ILLEGAL)
    assert (row["return"] == "NaN weights") == (mistake == "plain entropy")


def test_only_an_unmasked_evaluation_sends_illegal_actions_and_pays_for_them():
    right, wrong = (
        measure("PPO", m, 1, total_timesteps=0, eval_episodes=3) for m in ("(none)", "no mask in evaluation")
    )
    assert right == {"return": "-200", "illegal": 0}  # 200 steps that cost 1 each
    assert wrong["illegal"] > 0
    assert float(wrong["return"]) < -200


@pytest.mark.parametrize(
    ("mistake", "old_is_masked", "new_is_masked"),
    [
        ("(none)", True, True),
        ("no mask in the update", True, False),
        ("no mask in either log-probability", False, False),
    ],
)
def test_which_of_ppos_log_probabilities_a_mistake_leaves_unmasked(mistake, old_is_masked, new_is_masked):
    """An untrained policy is all but uniform: over the legal actions, or over all six."""
    script = edited("PPO", mistake)
    score = script.Agent.score
    scored = []

    def noting(agent, x, mask, action):
        logprob, entropy, value = score(agent, x, mask, action)
        taxi = Counted().unwrapped
        num_legal = np.array([taxi.action_mask(state).sum() for state in x.argmax(1).tolist()])
        scored.append((logprob.detach().exp().numpy(), num_legal))
        return logprob, entropy, value

    flags = {"total_timesteps": 64, "num_envs": 1, "eval_episodes": 0, "cuda": False}
    with mock.patch.object(script.Agent, "score", noting):
        script.train(script.Args(env_id="CountedTaxi-v0", **flags))
    for (probs, num_legal), is_masked in zip(scored[:2], [old_is_masked, new_is_masked], strict=True):
        assert num_legal.max() < 6
        assert probs == pytest.approx(1 / num_legal if is_masked else 1 / 6, abs=0.01)


@pytest.mark.parametrize(("mistake", "expected"), [("(none)", 1 + 0.5 * 4), ("no mask in the target", 1 + 0.5 * 10)])
def test_an_unmasked_target_takes_the_value_of_an_illegal_action(mistake, expected):
    masks = torch.tensor([[True, False, True]])
    data = SimpleNamespace(rewards=torch.ones(1), terminations=torch.tensor([False]), next_masks=masks)
    q_values = torch.tensor([[2.0, 10.0, 4.0]])
    assert edited("DQN", mistake).td_target(data, q_values, q_values, gamma=0.5).item() == expected


def test_an_edit_that_no_longer_fits_is_an_error(monkeypatch):
    monkeypatch.setitem(MISTAKES, ("PPO", "stale"), ("no such line", ""))
    with pytest.raises(ValueError, match="no longer fits"):
        edited("PPO", "stale")
