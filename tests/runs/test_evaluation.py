"""An evaluation plays new problems in both styles, and gives no mean that it does not know."""

import json

import gymnasium as gym
import numpy as np
import pytest
import toy_envs
from gymnasium import spaces
from scripts import (
    DQN,
    EVERY_SCRIPT,
    LSTM,
    PER_ACTION,
    PPO_FULL,
    PPO_MASK,
    SELFPLAY,
    TEAM,
    checkpoint,
    each,
    episodes,
    scalars,
)


class Choice(gym.Env):
    """A choice between 0 and 1, in the form that each script takes. A subclass has `move`, and may set `seen`."""

    seen = np.zeros(1, np.float32)

    def __init__(self, form):
        self.rows = {"items": np.eye(2), "team": np.ones((1, 1))}.get(form, np.ones(1))
        self.observation_space = spaces.Box(-1, 1, self.show().shape)
        others = {"team": spaces.MultiDiscrete([2]), "bounded": spaces.Box(0, 1, (1,))}
        self.action_space = others.get(form, spaces.Discrete(2))
        self.mask = np.ones((1, 2) if form == "team" else 2, bool)

    def show(self):
        return np.float32(np.concatenate([self.rows, np.tile(self.seen, (*self.rows.shape[:-1], 1))], -1))

    def action_masks(self):
        return self.mask

    def conditional_action_mask(self, prefix):
        return self.mask

    def action_bounds(self):
        return 0, 1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.show(), {}

    def step(self, action):
        self.steps += 1
        return self.show(), *self.move(round(np.ravel(action)[0])), {}


class Alternate(Choice):
    """Each step costs 1, until two in a row differ, or for 50 steps. Greedy play repeats itself, and a coin needs 3."""

    def move(self, action):
        differs, self.last = self.steps > 1 and action != self.last, action
        return -1.0, differs, self.steps == 50


class Repeat(Choice):
    """Each step pays 1 until two in a row differ, with no time limit."""

    def move(self, action):
        differs, self.last = self.steps > 1 and action != self.last, action
        return 1.0, differs, False


class Toll(Choice):
    """It ends at a cost of 1 when two steps in a row differ. Until then it is free, with no time limit."""

    def move(self, action):
        differs, self.last = self.steps > 1 and action != self.last, action
        return -float(differs), differs, False


class Slow(Choice):
    """It pays 1 after 20 steps, whatever is done."""

    def move(self, action):
        return float(self.steps == 20), self.steps == 20, False


class Flashcard(Choice):
    """Draws one question and its answer when it is built. Nothing carries over to another, so that scores 0.5."""

    asked = []

    def __init__(self, form):
        self.seen, self.answer = np.random.uniform(-1, 1, 8), np.random.randint(2)
        super().__init__(form)

    def move(self, action):
        self.asked.append(self.seen[0])
        return float(action == self.answer), True, False


def make(name, form, game):
    env = globals()[name](form)
    return toy_envs.Solo(env) if game else env


def many(num_envs, name):
    return gym.vector.SyncVectorEnv([lambda: globals()[name]("masked")] * num_envs)


def train(script, run_dir, name, **flags):
    kwargs = json.dumps({"name": name, "form": script.module.Args.form, "game": script is SELFPLAY})
    return script.train(run_dir, **{"env_id": f"{__name__}:make", "env_kwargs": kwargs} | flags)


def batched(name):
    return {"env_id": f"{__name__}:many", "env_kwargs": json.dumps({"name": name})}


def loaded_actions(script, run_dir, best=False, **keywords):
    env, policy = Choice(script.module.Args.form), script.module.load(run_dir, best=best)
    actions = set()
    for _ in range(30):
        policy.reset()
        actions.add(np.ravel(policy(env.show(), env.mask, **keywords))[0])
    return actions


@each([PPO_MASK, PPO_FULL, SELFPLAY, LSTM, PER_ACTION, TEAM])
def test_where_only_a_mixed_policy_does_well_the_headline_and_load_sample(script, tmp_path):
    result = train(script, tmp_path, "Alternate", learning_rate=0.0, eval_episodes=30, num_envs=15, eval_every=999)
    assert result["eval_greedy_return_mean"] == -50
    assert result["eval_return_mean"] == result["eval_sampled_return_mean"] == pytest.approx(-3, abs=1)
    assert loaded_actions(script, tmp_path) == loaded_actions(script, tmp_path, best=True) == {0, 1}
    assert len(loaded_actions(script, tmp_path, deterministic=True)) == 1


@pytest.mark.parametrize("eval_sample", [False, True])
def test_where_greedy_play_does_better_they_are_greedy_unless_told_to_sample(eval_sample, tmp_path):
    limit = ('gymnasium.wrappers:TimeLimit{"max_episode_steps": 20}',)
    result = train(PPO_MASK, tmp_path, "Repeat", learning_rate=0.0, env_wrapper=limit, eval_sample=eval_sample)
    assert result["eval_greedy_return_mean"] == 20 > result["eval_sampled_return_mean"]
    assert result["eval_return_mean"] == result[f"eval_{'sampled' if eval_sample else 'greedy'}_return_mean"]
    assert len(loaded_actions(PPO_MASK, tmp_path)) == 1 + eval_sample


def test_play_that_earns_until_it_is_cut_beats_play_that_fails_early(tmp_path):
    result = train(PPO_MASK, tmp_path, "Repeat", learning_rate=0.0, eval_max_steps=30)
    assert (result["eval_return_mean"], result["eval_return_until_cut"]) == (None, 30)
    assert checkpoint(tmp_path)["greedy"]


def test_play_that_stalls_does_not_beat_play_that_pays_its_cost(tmp_path):
    result = train(PPO_MASK, tmp_path, "Toll", learning_rate=0.0, eval_max_steps=30)
    assert (result["eval_return_mean"], result["eval_greedy_return_mean"]) == (-1, None)
    assert not checkpoint(tmp_path)["greedy"]


@pytest.mark.parametrize(
    ("script", "flags"),
    [*((script, {}) for script in EVERY_SCRIPT), (PPO_MASK, batched("Slow"))],
    ids=lambda value: getattr(value, "name", "batched" if value else "single"),
)
def test_there_is_no_mean_where_episodes_were_cut(script, flags, tmp_path, capsys):
    cut = train(script, tmp_path, "Slow", eval_max_steps=19, total_timesteps=1, **flags)
    assert cut["eval_episodes_cut"] == 4 and cut["eval_return_until_cut"] == 0
    assert {value for key, value in cut.items() if key.endswith(("_mean", "_std"))} == {None}
    assert "cut at --eval-max-steps 19" in capsys.readouterr().out
    assert "eval/episodic_return" not in scalars(tmp_path)
    whole = train(script, tmp_path, "Slow", eval_max_steps=20, eval_only=True, **flags)
    assert (whole["eval_return_mean"], whole["eval_episodes_cut"]) == (1, 0)


@pytest.mark.parametrize(
    ("script", "flags"),
    [*((script, {}) for script in EVERY_SCRIPT), (DQN, batched("Flashcard"))],
    ids=lambda value: getattr(value, "name", "batched" if value else "single"),
)
def test_each_episode_gets_a_problem_that_training_has_not_seen(script, flags, tmp_path):
    Flashcard.asked.clear()
    steps = train(script, tmp_path, "Flashcard", eval_episodes=9, **flags)["global_step"]
    trained, evaluated = set(Flashcard.asked[:steps]), set(Flashcard.asked[steps:])
    assert (len(trained), len(evaluated)) == (3, 9) and trained.isdisjoint(evaluated)


@pytest.mark.parametrize("async_envs", [False, True])
def test_answers_that_were_learned_by_heart_score_no_better_than_chance(async_envs, tmp_path):
    flags = {"total_timesteps": 600, "learning_rate": 0.03, "eval_episodes": 100, "async_envs": async_envs}
    result = train(PPO_MASK, tmp_path, "Flashcard", **flags)
    assert np.mean([float(row["return"]) for row in episodes(tmp_path)[-100:]]) > 0.95
    assert result["eval_return_mean"] == pytest.approx(0.5, abs=0.15)


def test_a_seed_beyond_32_bits_is_evaluated_too(tmp_path):
    assert train(PPO_MASK, tmp_path, "Slow", seed=2**40)["eval_return_mean"] == 1
