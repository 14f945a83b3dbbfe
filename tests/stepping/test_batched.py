"""The scripts learn from a batched env what its rules say, in either autoreset mode."""

import json
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pettingzoo
import pytest
import torch
from batched_envs import Ledger, Walks, legal, rule
from scripts import DQN, LSTM, PPO_MASK, SELFPLAY, each, episodes, spy

from envs.connect_four import ConnectFour
from mask_tools import Envs, Step, make_env
from mask_tools.errors import InputError
from mask_tools.runs.replay import Ring

MODES = ["NextStep", "SameStep"]
PLACES = ["obs", "info", "method"]
RAW = {"norm_obs": False, "norm_reward": False, "eval_episodes": 0, "save_model": False}
KINDS = [("Walk", {})] + [(name, {"mode": mode}) for name in ("Walks", "synced") for mode in MODES]
each_kind = pytest.mark.parametrize("name, kwargs", KINDS, ids=lambda value: str(value))


def named(name, **kwargs):
    return {"env_id": f"batched_envs:{name}", "env_kwargs": json.dumps(kwargs)}


def stored_transitions(monkeypatch, folder, **flags):
    """All that DQN put in its replay buffer, and the steps that it counted."""
    calls = spy(monkeypatch, Ring, "add")
    result = DQN.train(folder, learning_starts=10_000, **RAW, **flags)
    columns = map(np.concatenate, zip(*(arguments[1:] for arguments, _ in calls)))
    names = "observations", "next_observations", "actions", "rewards", "next_masks", "terminated"
    return SimpleNamespace(**dict(zip(names, columns))), result["global_step"]


def batches(script, monkeypatch, folder, **flags):
    """What PPO would have learned from, and its critic, which no update has changed."""
    calls = []
    monkeypatch.setattr(script.module, "update", lambda agent, _, batch, *rest: calls.append((agent, batch)) or {})
    script.train(folder, gamma=0.5, **RAW, **flags)
    names = ["obs", *["seats"] * (script is SELFPLAY), "masks", "actions", "logprobs", "values", "advantages"]

    def value(obs):
        seats = [torch.zeros(len(obs), dtype=torch.int64)] * (script is SELFPLAY)
        return calls[0][0].get_value(torch.tensor(obs), *seats).numpy(force=True)

    return [SimpleNamespace(**dict(zip(names, batch))) for _, batch in calls], value


@pytest.mark.parametrize("where", PLACES)
@pytest.mark.parametrize("name, mode", [(name, mode) for name in ("Walks", "synced") for mode in MODES])
def test_a_batch_gives_the_transitions_and_episodes_of_separate_envs(name, mode, where):
    def play(name, **kwargs):
        """Each env always takes the same one of its two legal strides."""
        args = PPO_MASK.module.Args(**named(name, where=where, **kwargs), num_envs=2, log_info=("walked",))
        with ExitStack() as stack:
            envs = Envs(args, 0, stack)
            liking = torch.tensor([[3, 2, 1], [1, 2, 3]])
            steps = Step.stack([envs.step((liking * envs.mask).argmax(-1, keepdim=True)) for _ in range(20)])
        assert steps.terminated.any() and (steps.done & ~steps.terminated).any()
        assert envs.global_step == steps.valid.sum()
        next_obs = steps.next_obs * ~steps.terminated[..., None]
        fields = steps.obs, steps.mask, steps.action, steps.reward, next_obs, steps.terminated, steps.done
        transitions = [field[:, env][steps.valid[:, env]][:12].tolist() for env in (0, 1) for field in fields]
        return transitions, {tuple(map(one.get, ("env", "return", "length", "walked"))) for one in envs.episodes}

    assert play(name, mode=mode) == play("Walk")


@pytest.mark.parametrize("where", PLACES)
@each_kind
def test_dqn_stores_each_transition_once_with_the_state_that_followed(name, kwargs, where, tmp_path, monkeypatch):
    flags = named(name, where=where, **kwargs)
    if where == "method" and kwargs.get("mode") == "SameStep":  # the method already shows the next episode
        with pytest.raises(InputError, match=r"a time limit cut the episode.*mask in the observation or info"):
            DQN.train(tmp_path, **flags)
        return
    data, steps = stored_transitions(monkeypatch, tmp_path, **flags)
    after, rewards, terminated, truncated = rule(data.observations, data.actions[:, 0])
    assert len(rewards) == steps
    assert terminated.any() and (truncated & ~terminated).any()
    assert np.array_equal(data.rewards, rewards)
    assert np.array_equal(data.terminated, terminated)
    assert np.array_equal(data.next_observations[~terminated], after[~terminated])
    assert np.array_equal(data.next_masks[~terminated], legal(after)[~terminated])


@pytest.mark.parametrize("num_envs, gae_lambda", [(4, 0.0), (1, 0.9)])
@each_kind
def test_ppo_bootstraps_a_time_limit_and_keeps_episodes_apart(
    name, kwargs, num_envs, gae_lambda, tmp_path, monkeypatch
):
    flags = named(name, **kwargs) | {"num_envs": num_envs, "gae_lambda": gae_lambda}
    seen, value = batches(PPO_MASK, monkeypatch, tmp_path, **flags)
    time_limits = 0
    for batch in seen:
        places = batch.obs.numpy()
        after, rewards, terminated, truncated = rule(places, batch.actions[:, 0].numpy())
        expected = rewards + 0.5 * value(after) * ~terminated - value(places)
        for t in reversed(range(len(expected) - 1)):  # one env's steps are in order
            expected[t] += 0.5 * gae_lambda * expected[t + 1] * ~(terminated | truncated)[t]
        assert batch.advantages.numpy() == pytest.approx(expected, abs=1e-5)
        assert np.array_equal(batch.masks, legal(places))
        time_limits += (truncated & ~terminated).sum()
    assert time_limits


@pytest.mark.parametrize("mode", MODES)
def test_episodes_are_logged_with_their_last_info_and_evaluated_in_full(mode, tmp_path):
    result = PPO_MASK.train(tmp_path, **named("Walks", mode=mode), log_info=("walked",), eval_episodes=7)
    # The first stride is 1 or 2, the second 0 or 2, and the third 0 or 1.
    possible = set()
    for strides in np.ndindex(2, 2, 2):
        place = np.zeros(2)
        total = 0.0
        for stride in (1 + strides[0], 2 * strides[1], strides[2]):
            if place[0] < 4:
                place, reward, _, _ = rule(place, stride)
                total += reward
        possible.add((total, place[1], place[0]))
    logged = {tuple(float(row[key]) for key in ("return", "length", "walked")) for row in episodes(tmp_path)}
    assert len(logged) > 2 and logged <= possible
    assert result["eval_greedy_return_mean"] in {total for total, _, _ in possible}


@pytest.mark.parametrize("mode", MODES)
def test_dqn_pays_each_player_of_a_batched_game_until_its_next_turn(mode, tmp_path, monkeypatch):
    data, steps = stored_transitions(monkeypatch, tmp_path, total_timesteps=300, **named("Ledger", mode=mode))
    numbers = data.observations[:, 0].tolist()
    assert len(set(numbers)) == len(numbers) >= steps - 9  # three players of three games may be waiting
    following = np.where(data.terminated, None, data.next_observations[:, 0])
    assert list(zip(data.rewards, following)) == [Ledger.settled[number] for number in numbers]


@pytest.mark.parametrize("mode", MODES)
def test_ppo_pays_each_player_of_a_batched_game_until_its_next_turn(mode, tmp_path, monkeypatch):
    flags = named("Ledger", mode=mode) | {"total_timesteps": 200, "gae_lambda": 0.0}
    seen, value = batches(SELFPLAY, monkeypatch, tmp_path, **flags)
    numbers = torch.cat([batch.obs[:, 0] for batch in seen]).tolist()
    assert len(set(numbers)) == len(numbers) >= 200 - 9
    expected = [
        earned + (0 if following is None else 0.5 * value(np.float32([[following]])).item())
        for earned, following in map(Ledger.settled.get, numbers)
    ]
    assert torch.cat([batch.advantages + batch.values for batch in seen]).tolist() == pytest.approx(expected, abs=1e-4)


@each([SELFPLAY, DQN])
def test_a_policy_from_the_batched_connect_four_plays_pettingzoos(script, tmp_path):
    pytest.importorskip("pygame")
    result = script.train(tmp_path, env_id="envs.connect_four:ConnectFour", env_kwargs="{}")
    assert result["eval_win_rate"] + result["eval_draw_rate"] + result["eval_loss_rate"] == 1
    game = pettingzoo.make("aec", "classic/connect_four-v3")
    policy = script.module.load(tmp_path, game)
    batch = ConnectFour(1)
    game.reset()
    boards, _ = batch.reset()
    while not game.last()[2]:
        obs = game.last()[0]
        column = policy(obs, obs["action_mask"], deterministic=True)
        seat = game.possible_agents.index(game.agent_selection)
        board = {key: value[0] for key, value in boards.items()}
        assert obs["action_mask"][column] and column == policy(board, board["action_mask"], True, seat)
        game.step(column)
        boards, _, terminated, _, _ = batch.step([column])
    assert terminated.all()


@each([PPO_MASK, DQN])
def test_a_batched_run_resumes_and_a_worker_gives_the_same_one(script, tmp_path):
    flags = named("Walks")
    script.train(tmp_path / "here", **flags)
    script.train(tmp_path / "worker", async_envs=True, **flags)
    assert episodes(tmp_path / "here") == episodes(tmp_path / "worker")
    assert script.train(tmp_path / "here", resume=True, total_timesteps=128, **flags)["global_step"] >= 128


@pytest.mark.parametrize(
    "script, flags, cause",
    [
        (PPO_MASK, named("Walks", declared="Disabled"), "must reset itself"),
        (PPO_MASK, named("Walks") | {"end_on_empty_mask": True}, "--end-on-empty-mask"),
        (PPO_MASK, named("Walks", mode="SameStep", final_obs=False), "final_obs"),
        (DQN, named("Walks", where="nowhere"), "no action mask"),
        (PPO_MASK, named("Ledger"), "ppo_selfplay_mask.py"),
        (SELFPLAY, named("Ledger", first_seat=1), "must be from 0 to 2"),
        (SELFPLAY, named("Ledger", truncates=True), "a batched game was truncated.*AEC env"),
        (DQN, named("Ledger", truncates=True, mode="SameStep"), "a batched game was truncated.*AEC env"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_batched_env_that_cannot_be_trained_is_refused(script, flags, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        script.train(tmp_path, **flags)


def test_only_a_batched_factory_or_one_that_requires_it_is_given_the_seed(monkeypatch):
    import batched_envs

    def given(factory, **kwargs):
        monkeypatch.setattr(batched_envs, "factory", factory, raising=False)
        return make_env("batched_envs:factory", kwargs, num_envs=4, seed=7)

    assert given(lambda num_envs, seed=0: (num_envs, seed)) == (4, 7)
    assert given(lambda num_envs, seed=0: (num_envs, seed), num_envs=2, seed=3) == (2, 3)
    assert given(lambda seed: seed) == 7
    assert given(lambda seed=0: seed) == 0  # it often picks the map
    assert given(lambda **kwargs: kwargs) == {}


@each([PPO_MASK, DQN])
def test_a_same_step_reset_that_is_declared_as_next_step_is_refused(script, tmp_path):
    flags = named("Walks", mode="SameStep", declared="NextStep", strict=False)
    with pytest.raises(InputError, match="must be SAME_STEP"):
        script.train(tmp_path, **flags)


@each([PPO_MASK, DQN, SELFPLAY, LSTM])
@pytest.mark.parametrize("mode", MODES)
def test_an_env_that_declares_no_autoreset_mode_is_refused_before_its_first_step(script, mode, tmp_path, monkeypatch):
    steps = spy(monkeypatch, Walks, "step")
    with pytest.raises(InputError, match=r'no metadata\["autoreset_mode"\].*SAME_STEP.*NEXT_STEP'):
        script.train(tmp_path, **named("Walks", mode=mode, declared="nothing", final_obs=False))
    assert not steps


@each([PPO_MASK, DQN])
def test_a_reward_for_a_reset_is_in_no_episodes_return(script, tmp_path):
    script.train(tmp_path, **named("taxed"))
    taxes = [round(float(episode["return"]) / 100) == -int(episode["length"]) for episode in episodes(tmp_path)]
    assert len(taxes) > 3 and all(taxes)
