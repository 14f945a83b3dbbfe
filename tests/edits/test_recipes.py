"""The edits in docs/runs.md do what the page says, and an edited network's runs are told from the script's own."""

import re
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch
import toy_envs
import tyro
from editing import LAST_NETWORK, after, edited, instead_of, loaded_agent, recipe, take_logged
from gymnasium import spaces
from scripts import PPO_MASK, ROOT, checkpoint

from mask_tools import InputError, export


class Shelf(gym.Env):
    """The last of three items is always worth the most, which statistics kept for each place would hide."""

    observation_space = spaces.Dict(weights=spaces.Box(0, 1, (3,)), values=spaces.Box(0, 3, (3,)))
    action_space = spaces.Discrete(3)

    def action_masks(self):
        return [True] * 3

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = {"weights": np.ones(3, np.float32), "values": np.float32(np.arange(3) + self.np_random.random(3))}
        return self.obs, {}

    def step(self, action):
        return self.obs, float(action == 2), True, False, {}


class Quadrants(gym.Env):
    """Pays for naming the quadrant that a point lies in, counted around the origin, modulo 2."""

    observation_space = spaces.Box(-1, 1, (2,))
    action_space = spaces.Discrete(2)

    def action_masks(self):
        return [True] * 2

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.point = np.float32(self.np_random.uniform(-1, 1, 2))
        return self.point, {}

    def step(self, action):
        return self.point, float(action == np.arctan2(*self.point) // (np.pi / 2) % 2), True, False, {}


@pytest.fixture(autouse=True)
def toys(monkeypatch):
    for env in (Shelf, Quadrants):
        monkeypatch.setattr(toy_envs, env.__name__, env, raising=False)


def test_the_swapped_network_compares_items_with_no_flag(tmp_path):
    def score(name, *edits):
        copy = edited(PPO_MASK, recipe("Swap the network"), *edits)
        flags = {"total_timesteps": 2000, "num_envs": 8, "num_steps": 16, "update_epochs": 4, "eval_episodes": 100}
        return copy.train(tmp_path / name, "Shelf", **flags)["eval_return_mean"]

    assert score("recipe") == 1
    assert score("control", lambda text: text.replace("items=True", "items=False")) < 0.6


def test_the_schedule_goes_on_after_a_resume(tmp_path):
    copy = edited(PPO_MASK, recipe("Another optimiser and schedule"))
    logged = []
    for total in (48, 96):
        copy.train(tmp_path, learning_rate=0.01, anneal_lr=False, total_timesteps=total, resume=True)
        logged += take_logged(tmp_path, "charts/learning_rate")
    assert logged == pytest.approx([0.01 * 0.98**update for update in range(4)])


def test_the_auxiliary_loss_learns_what_the_observation_tells_of_info(tmp_path, monkeypatch):
    copy = edited(PPO_MASK, recipe("An auxiliary loss from `info`"))
    show = toy_envs.Toy.show

    def last_losses(folder, secret):
        def show_secret(env):
            obs, info = show(env)
            return obs, info | {"action_mask": np.full(6, secret(env, obs))}

        monkeypatch.setattr(toy_envs.Toy, "show", show_secret)
        flags = {"mask_source": "method:action_masks", "learning_rate": 0.05, "total_timesteps": 600}
        copy.train(folder, env={"obs": "discrete"}, **flags)
        return np.mean(take_logged(folder, "losses/aux_loss")[-3:])

    # Both are 0 or 1, with a variance of a quarter. Only the first can be told from the observation.
    assert last_losses(tmp_path / "told", lambda env, obs: obs % 2) < 0.05
    assert last_losses(tmp_path / "control", lambda env, obs: env.np_random.integers(2)) > 0.2
    assert "aux_head" in checkpoint(tmp_path / "told")["state"]


def test_the_a2c_recipe_trains_as_a2cs_own_loss_does(tmp_path):
    [words] = re.findall(r"python ppo_mask.py (--update-epochs 1 .*)", (ROOT / "docs/ppo_mask.md").read_text("utf-8"))

    def weights(script, name, *more):
        args = tyro.cli(script.module.Args, args=[*words.split(), *more])
        script.module.train(replace(args, total_timesteps=500, eval_episodes=0, run_dir=str(tmp_path / name)))
        return checkpoint(tmp_path / name)["state"]["agent"]["actor.2.weight"]

    a2c = edited(PPO_MASK, instead_of("pg_loss = ", "pg_loss = -(logratio * mb_advantages).mean()"))
    assert torch.allclose(weights(PPO_MASK, "recipe"), weights(a2c, "a2c"), atol=1e-4)
    twice = "--update-epochs", "2"
    assert not torch.allclose(weights(PPO_MASK, "ppo", *twice), weights(a2c, "control", *twice), atol=1e-4)


def test_the_unedited_script_refuses_the_run_of_a_copy_with_another_activation(tmp_path):
    copy = edited(PPO_MASK, lambda text: text.replace("nn.Tanh", "nn.ReLU"))
    flags = {"hidden_sizes": (32, 32), "num_envs": 8, "num_steps": 16, "learning_rate": 0.01, "update_epochs": 4}
    assert copy.train(tmp_path, "Quadrants", total_timesteps=3000, eval_episodes=100, **flags)["eval_return_mean"] > 0.9
    stored = (tmp_path / "checkpoint.pt").read_bytes()
    for opening in (
        lambda: PPO_MASK.module.load(tmp_path),
        lambda: PPO_MASK.train(tmp_path, "Quadrants", resume=True, total_timesteps=4000),
        lambda: PPO_MASK.train(tmp_path, "Quadrants", eval_only=True),
        lambda: export.main(export.Args(tmp_path, tmp_path / "policy.pt2", PPO_MASK.path)),
    ):
        with pytest.raises(InputError, match="acts differently"):
            opening()
    assert (tmp_path / "checkpoint.pt").read_bytes() == stored and not (tmp_path / "policy.pt2").exists()
    assert copy.module.load(tmp_path)([0.5, 0.5], [1, 1]) == 0


def test_init_from_loads_what_a_copy_with_one_more_head_shares_and_names_the_rest(tmp_path, capsys):
    PPO_MASK.train(tmp_path / "first", eval_episodes=0)
    copy = edited(PPO_MASK, after(LAST_NETWORK, "self.extra = nn.Linear(8, 2)"))
    copy.train(tmp_path / "second", init_from=str(tmp_path / "first"), learning_rate=0, seed=2)
    assert "New: ['extra.weight', 'extra.bias']" in capsys.readouterr().out
    first, second = loaded_agent(PPO_MASK, tmp_path / "first"), loaded_agent(copy, tmp_path / "second")
    for name, weight in first.named_parameters():
        assert torch.equal(second.get_parameter(name), weight)
