"""--eval-every, best.pt and the curves of info keys."""

import json

import pytest
import torch
from scripts import DQN, EVERY_SCRIPT, PPO_MASK, SELFPLAY, checkpoint, each, episodes, fingerprint, scalars

from mask_tools.errors import InputError
from mask_tools.evaluating.evaluation import Evaluation, Evaluator

FIRST_SEAT_WINS = json.dumps({"turns": [[0, [0, 0]], [1, [1, -1]]]})


@each(EVERY_SCRIPT)
def test_evaluating_does_not_disturb_training(script, tmp_path):
    script.train(tmp_path / "plain", total_timesteps=100)
    script.train(tmp_path / "watched", total_timesteps=100, eval_every=20)
    assert fingerprint(tmp_path / "watched") == fingerprint(tmp_path / "plain")
    assert len(scalars(tmp_path / "watched")["eval/episodic_return"]) > 1
    assert not (tmp_path / "plain/best.pt").exists()
    env = script.make()
    assert callable(script.module.load(tmp_path / "watched", env, best=True))


def scored(monkeypatch, scores):
    """Makes the evaluations give `scores`, and records the weights that each one saw."""
    seen = []

    def evaluate(evaluator, agent, envs, during_training):
        seen.append(agent.actor[0].weight.tolist())
        score = scores[len(seen) - 1]
        return Evaluation({"eval_return_mean": score}, [True, score], greedy=True, needs_seat=False)

    monkeypatch.setattr(Evaluator, "__call__", evaluate)
    return seen


def test_best_pt_holds_the_best_evaluated_weights_across_a_resume(tmp_path, monkeypatch):
    seen = scored(monkeypatch, [1.0, 3.0] + [2.0] * 99)
    PPO_MASK.train(tmp_path, eval_every=1)
    PPO_MASK.train(tmp_path, eval_every=1, resume=True, total_timesteps=128)
    agent, _, _ = PPO_MASK.module.load_agent(tmp_path, PPO_MASK.make(), best=True)
    assert agent.actor[0].weight.tolist() == seen[1] != seen[-1]
    assert checkpoint(tmp_path)["state"]["agent"]["actor.0.weight"].tolist() == seen[-1]
    assert torch.load(tmp_path / "best.pt", weights_only=True)["eval_return_mean"] == 3


def test_best_without_eval_every_is_an_error_that_names_the_flag(tmp_path):
    PPO_MASK.train(tmp_path)
    with pytest.raises(InputError, match="--eval-every"):
        PPO_MASK.module.load(tmp_path, PPO_MASK.make(), best=True)


def test_a_numeric_info_key_becomes_a_curve(tmp_path):
    PPO_MASK.train(tmp_path, log_info=("steps",), total_timesteps=1)  # one rollout
    logged = [int(row["steps"]) for row in episodes(tmp_path)]
    assert scalars(tmp_path)["info/steps"] == pytest.approx([sum(logged) / len(logged)])


@each([DQN, SELFPLAY])
def test_a_game_is_logged_by_seat_against_random_play_and_a_snapshot(script, tmp_path):
    script.train(tmp_path, env_id="toy_envs:Scripted", env_kwargs=FIRST_SEAT_WINS, eval_every=20)
    logged = scalars(tmp_path)
    for opponent in ("eval/", "eval/snapshot_"):
        assert set(logged[f"{opponent}win_rate"]) == {0.5}
        assert set(logged[f"{opponent}seat_0_win_rate"]) == set(logged[f"{opponent}seat_1_loss_rate"]) == {1}
        assert set(logged[f"{opponent}seat_1_win_rate"]) == set(logged[f"{opponent}seat_0_draw_rate"]) == {0}


@each([DQN, SELFPLAY])
def test_the_snapshot_is_the_agent_of_the_evaluation_before(script, tmp_path, monkeypatch):
    seen = []

    def watch(evaluator, agent, arena, real=Evaluator.against_snapshot):
        seen.append([next(net.parameters()).tolist() for net in (agent, evaluator.snapshot)])
        return real(evaluator, agent, arena)

    monkeypatch.setattr(Evaluator, "against_snapshot", watch)
    monkeypatch.setattr(DQN.module, "LOG_STEPS", 32)
    script.train(tmp_path, env_id="toy_envs:Scripted", env_kwargs=FIRST_SEAT_WINS, eval_every=1)
    (first, _), (second, snapshot) = seen[:2]
    assert snapshot == first != second


def test_of_equal_scores_the_later_is_the_best(tmp_path, monkeypatch):
    seen = scored(monkeypatch, [1.0] * 99)
    PPO_MASK.train(tmp_path, eval_every=1)
    agent, _, _ = PPO_MASK.module.load_agent(tmp_path, PPO_MASK.make(), best=True)
    assert agent.actor[0].weight.tolist() == seen[-1] != seen[0]


def test_an_earlier_attempts_best_is_kept_apart(tmp_path):
    (tmp_path / "best.pt").write_text("earlier")
    PPO_MASK.train(tmp_path)
    assert (tmp_path / "best-before-restart.pt").read_text() == "earlier"
    assert not (tmp_path / "best.pt").exists()
