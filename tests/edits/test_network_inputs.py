"""What reaches the network: images in a Dict, the printed size, and observations with the normaliser off."""

import numpy as np
import pytest
import torch
import toy_envs
from editing import LAYOUTS, edited, has_learned, loaded_actions, part
from gymnasium import spaces
from scripts import ALL, DDPG, DQN, PPO_MASK, checkpoint, each
from torch.nn.modules.module import register_module_forward_hook

import ppo_mask


def inputs_of(kind, copy, run_dir, **keywords):
    """An observation, and what a loaded policy then gives to the first module of this kind."""
    inputs = []

    def note(module, given, _):
        if isinstance(module, kind) and not module.training:  # building a network calls it too
            inputs.append(given[0])

    with register_module_forward_hook(note):
        [(obs, _, _)] = loaded_actions(copy, run_dir, 1, **keywords)
    return obs, next(given for given in inputs if len(given) == 1)  # `load` first tries its stored states


@each(ALL)
def test_cnn_convolves_the_image_of_a_dict_and_joins_the_rest_after_it(script, tmp_path, monkeypatch):
    space = spaces.Dict(camera=spaces.Box(0, 255, (5, 6, 3), np.uint8), gear=spaces.Discrete(4))
    monkeypatch.setitem(toy_envs.OBSERVATION_SPACES, "camera", space)
    copy = edited(script)
    copy.train(tmp_path, env={"obs": "camera"}, cnn="hwc", norm_obs=False)
    layers = list(part(copy.agent, LAYOUTS[script.name].reader).modules())
    assert has_learned(copy, next(layer for layer in layers if isinstance(layer, torch.nn.Conv2d)))

    obs, image = inputs_of(torch.nn.Conv2d, copy, tmp_path, obs="camera")
    np.testing.assert_array_equal(image[0], obs["camera"].transpose(2, 0, 1))
    obs, joined = inputs_of(torch.nn.Linear, copy, tmp_path, obs="camera")
    assert joined.shape == (1, 16 * 5 * 6 + 4)
    np.testing.assert_array_equal(joined[0, -4:], np.eye(4)[obs["gear"]])


BESIDE = {
    "discrete": (spaces.Discrete(4), 1),
    "float32": (spaces.Box(0, 1, (2,)), 4),
    "int64": (spaces.Box(0, 999, (1,), np.int64), 4),
}


@each([DQN, DDPG])
@pytest.mark.parametrize("other", BESIDE)
def test_an_image_in_a_dict_is_not_widened_to_8_bytes_in_the_replay_buffer(script, other, tmp_path, monkeypatch):
    other_space, most_bytes = BESIDE[other]
    space = spaces.Dict(camera=spaces.Box(0, 255, (3, 5, 6), np.uint8), other=other_space)
    monkeypatch.setitem(toy_envs.OBSERVATION_SPACES, "camera", space)
    script.train(tmp_path, env={"obs": "camera"}, cnn="chw", total_timesteps=24, eval_episodes=0)
    pieces = checkpoint(tmp_path)["state"]["replay"]["pieces"]
    observations = [column for piece in pieces for column in piece if column.shape[1:] >= (90,)]
    assert 0 < max(column.element_size() for column in observations) <= most_bytes


@each(ALL)
def test_the_size_of_the_input_is_printed_with_the_entry_that_makes_it_large(script, tmp_path, monkeypatch, capsys):
    space = spaces.Dict(edge_index=spaces.MultiDiscrete(np.full((2, 10), 50)), nodes=spaces.Box(0, 1, (50, 2)))
    monkeypatch.setitem(toy_envs.OBSERVATION_SPACES, "graph", space)
    script.train(tmp_path, env={"obs": "graph"}, total_timesteps=1, eval_episodes=0)
    [line] = [line for line in capsys.readouterr().out.splitlines() if "edge_index" in line and "inputs" in line]
    assert "1100 inputs" in line and "1000" in line and "(50, 2)" in line


@pytest.mark.parametrize(("obs", "size"), [("box", 3), ("discrete", 5), ("chw", 3 * 30 * 20)])
def test_the_size_of_a_plain_input_is_printed(obs, size, tmp_path, capsys):
    PPO_MASK.train(tmp_path, env={"obs": obs}, total_timesteps=1, eval_episodes=0)
    assert f" {size} inputs" in capsys.readouterr().out.replace(",", "")


@each(ALL)
def test_no_norm_obs_leaves_the_observations_as_they_are_also_after_a_resume(script, tmp_path):
    keywords = {"obs": "int32"}
    script = edited(script)
    script.train(tmp_path / "off", env=keywords, norm_obs=False)
    script.train(tmp_path / "off", env=keywords, resume=True, total_timesteps=48)
    obs, given = inputs_of(torch.nn.Flatten, script, tmp_path / "off", **keywords)
    np.testing.assert_array_equal(given[0], obs)

    script.train(tmp_path / "on", env=keywords, save_model=False)
    assert script.agent.normalise(torch.tensor(obs)).min() < 0


@pytest.mark.parametrize(("scaled", "low", "high"), [(True, 0, 0.01), (False, 0.5, 1)])
def test_a_few_steps_of_adam_do_not_saturate_the_layer_after_the_convolutions(scaled, low, high):
    torch.manual_seed(0)
    net = ppo_mask.network(spaces.Box(0, 1, (1, 12, 12)), 1, ppo_mask.Args(cnn="chw"), std=1.0)
    if not scaled:
        net[0][-2].scale.fill_(1)
    optimizer = torch.optim.Adam(net.parameters(), 2e-3)
    images = torch.randn(32, 1, 12, 12)
    for _ in range(5):
        optimizer.zero_grad()
        (net(images) - 20).square().mean().backward()
        optimizer.step()
    assert low <= (net[:2](images).abs() > 0.99).float().mean() <= high
