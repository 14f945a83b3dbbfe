"""Recording logs, and reading them from .npz files and Minari datasets."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import toy_envs
from pupils import Signs, imitate, read_sign

from mask_tools import InputError, record
from mask_tools.imitating.teachers import held_out_rows

SIGNS = np.arange(80) % 4
LOG = {"obs": SIGNS + 5, "mask": np.ones((80, 4), bool), "action": SIGNS + 10}
ENOUGH = {"total_timesteps": 64, "num_updates": 16}


def recorded(folder, env_id, player, env=None, **flags):
    record.main(record.Args(env_id, player, folder / "log.npz", env_kwargs=json.dumps(env or {}), **flags))
    return dict(np.load(folder / "log.npz"))


def learn(folder, arrays, env_id="pupils:Signs", env=None, **flags):
    np.savez(folder / "given.npz", **arrays)
    return imitate(folder / "run", env_id, env, demonstrations=str(folder / "given.npz"), **flags)


def changed(name, row, value):
    array = LOG[name].astype(np.result_type(LOG[name], value))
    array[row] = value
    return LOG | {name: array}


def test_a_recorded_log_is_in_the_envs_own_numbering_and_is_cloned(tmp_path):
    log = recorded(tmp_path, "pupils:Signs", "pupils:read_sign", episodes=20)
    assert (log["action"] == log["obs"] + 5).all() and set(log["action"]) == {10, 11, 12, 13}
    assert log["done"].tolist() == [0, 0, 0, 1] * 20 and (log["mask"].sum(1) == 3).all()
    result = learn(tmp_path, log, **ENOUGH)
    assert (result["teacher_return_mean"], result["eval_return_mean"], result["held_out_agreement"]) == (4, 4, 1)
    with pytest.raises(InputError, match="must be a new file"):
        recorded(tmp_path, "pupils:Signs", "random")


def test_a_player_with_a_memory_is_reset_for_each_episode(tmp_path):
    log = recorded(tmp_path, "pupils:Signs", "pupils:Counting", episodes=3)
    assert (log["action"] < 12).tolist() == [True, False, False, False] * 3


@pytest.mark.parametrize(
    ("student", "env_id", "env", "flags"),
    [
        ("ppo_mask", "toy_envs:Masked", {"obs": "nested", "nvec": [4, 6], "start": -1}, {}),
        ("ppo_mask", "toy_envs:Masked", {"place": "obs", "reuse": True}, {}),
        ("ppo_mask", "toy_envs:Masked", {"form": "indices"}, {"mask_indices": True}),
        ("ppo_full_mask", "pupils:Pairs", {}, {}),
        ("extras.ppo_per_action", "envs.job_shop:JobShop", {"jobs": 5, "machines": 3}, {}),
        ("extras.ppo_team_mask", "envs:Crates-v0", {}, {}),
    ],
)
def test_what_is_recorded_of_any_kind_of_env_is_read(student, env_id, env, flags, tmp_path):
    log = recorded(tmp_path, env_id, "random", env, student=student, episodes=5, **flags)
    assert log["done"].sum() == 5 and len(np.unique(log["mask"], axis=0)) > 1
    result = learn(tmp_path, log, env_id, env, student=student, **flags)
    assert result["teacher_return_mean"] == pytest.approx(log["reward"].sum() / 5)


@pytest.mark.parametrize("env_id", ["pupils:Signs", "envs.job_shop:JobShop"])
def test_episodes_that_were_cut_have_no_rewards(env_id, tmp_path):
    log = recorded(tmp_path, env_id, "random", episodes=3, max_steps=2)
    assert log["done"].tolist() == [0, 1] * 3 and "reward" not in log


def test_the_end_of_a_log_without_episodes_is_held_out_and_never_learned(tmp_path):
    log = {name: array.copy() for name, array in LOG.items()}
    log["obs"][:72], log["action"][:72] = 5, 10
    log["obs"][72:], log["action"][72:] = 6, 13
    result = learn(tmp_path, log | {"notes": np.array([{}] * 80)}, **ENOUGH)
    assert result["held_out_agreement"] == 0 and result["teacher_return_mean"] is None


def test_whole_episodes_are_held_out():
    held_out = held_out_rows(np.arange(30).repeat(3), 90).view(30, 3)
    assert held_out.all(1).sum() == held_out.any(1).sum() == 3


def test_a_log_of_floats_and_columns_reads_like_a_clean_one(tmp_path):
    log = {"obs": LOG["obs"] * 1.0, "mask": LOG["mask"] * 1.0, "action": LOG["action"][:, None] * 1.0}
    assert learn(tmp_path, log | {"done": SIGNS[:, None] // 3 * 1.0}, **ENOUGH)["eval_return_mean"] == 4


@pytest.mark.parametrize(
    ("log", "message"),
    [
        (changed("mask", (37, 1), False), r"row 37: the mask forbids the action 11, and allows \[10 12 13\]"),
        (changed("action", 5, 14), "row 5: the mask forbids the action 14"),
        (changed("action", 5, 9), "row 5: the mask forbids the action 9"),
        (changed("action", 6, 10.5), "row 6: .*is no action"),
        (changed("action", 6, np.nan), "row 6: .*is no action"),
        (changed("mask", 7, False), "row 7: the mask is empty"),
        (changed("mask", 8, 2), "row 8: expected a mask"),
        (changed("obs", 9, 0), "row 9: the observation is outside"),
        (LOG | {"obs": np.array(["a"] * 80)}, "row 0: .*not made of numbers"),
        (LOG | {"action": LOG["action"][1:]}, r"same length.*'action': \(79,\)"),
        (LOG | {"reward": np.zeros(81)}, r"same length.*'reward': \(81,\)"),
        ({name: array[:0] for name, array in LOG.items()}, "not be empty"),
        ({"obs": LOG["obs"], "actions": LOG["action"]}, r"lacks \['mask', 'action'\]. It has \['obs', 'actions'\]"),
        (LOG | {"done": SIGNS}, "done must be 1"),
        (LOG | {"mask": np.eye(4)[SIGNS]}, "every move to learn from is forced"),
    ],
)
def test_a_bad_log_is_refused_with_its_row(log, message, tmp_path):
    with pytest.raises(InputError, match=message):
        learn(tmp_path, log)
    assert not (tmp_path / "run").exists()


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_log_is_never_unpickled(tmp_path):
    with pytest.raises(InputError, match="never unpickled"):
        learn(tmp_path, LOG | {"obs": np.array([Touch(tmp_path / "touched")] * 80)})
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize("content", [None, b"", b"obs,mask,action\n"])
def test_a_file_that_is_missing_or_of_another_kind_is_named(content, tmp_path):
    if content is not None:
        (tmp_path / "log.npz").write_bytes(content)
    with pytest.raises(InputError, match=r"log\.npz: it cannot be read"):
        imitate(tmp_path / "run", "pupils:Signs", demonstrations=str(tmp_path / "log.npz"))


@pytest.fixture
def make_dataset(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))

    def make(env, policy, with_infos):
        buffers = []
        for seed in range(10):
            states, actions, rewards, done = [env.reset(seed=seed)], [], [], False
            while not done:
                actions.append(policy(states[-1][0], None))
                obs, reward, terminated, truncated, info = env.step(actions[-1])
                states.append((obs, info))
                rewards.append(reward)
                done = terminated or truncated
            observations, infos = map(list, zip(*states))
            if isinstance(env.observation_space, gym.spaces.Dict):
                observations = {key: np.array([each[key] for each in observations]) for key in observations[0]}
            ends = np.arange(len(actions)) == len(actions) - 1
            infos = {"action_mask": np.array([info["action_mask"] for info in infos])} if with_infos else {}
            episode = {"observations": observations, "actions": np.array(actions), "rewards": rewards, "infos": infos}
            buffers.append(minari.data_collector.EpisodeBuffer(**episode, terminations=ends, truncations=ends & False))
        spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
        with pytest.warns(UserWarning):  # of the author and the like
            minari.create_dataset_from_buffers("test/play-v0", buffers, **spaces)
        return tmp_path / "minari/test/play-v0"

    return make


def test_a_minari_dataset_with_masks_in_its_infos_is_read_by_its_id(make_dataset, tmp_path):
    make_dataset(Signs(), read_sign, with_infos=True)
    result = imitate(tmp_path / "run", "pupils:Signs", demonstrations="test/play-v0", **ENOUGH)
    assert result["teacher_return_mean"] == result["eval_return_mean"] == 4


def test_a_minari_dataset_with_masks_in_its_observations_is_read_from_its_folder(make_dataset, tmp_path):
    folder = make_dataset(toy_envs.Masked(place="obs"), lambda obs, _: obs["action_mask"].argmax(), with_infos=False)
    result = imitate(tmp_path / "run", "toy_envs:Masked", {"place": "obs"}, demonstrations=str(folder))
    assert result["held_out_agreement"] is not None


def test_a_minari_dataset_is_refused_if_it_is_missing_or_lacks_its_masks_or_spaces(make_dataset, tmp_path):
    folder = make_dataset(Signs(), read_sign, with_infos=False)
    with pytest.raises(InputError, match="no Minari dataset on this disk"):
        imitate(tmp_path / "run", "pupils:Signs", demonstrations="test/other-v0")
    with pytest.raises(InputError, match="record_infos=True"):
        imitate(tmp_path / "run", "pupils:Signs", demonstrations="test/play-v0")
    (folder / "data/metadata.json").write_text("{}")
    with pytest.raises(InputError, match="does not hold its spaces"):
        imitate(tmp_path / "run", "pupils:Signs", demonstrations="test/play-v0")
