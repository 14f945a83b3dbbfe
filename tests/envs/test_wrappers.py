import json

import pytest
from scripts import PPO_MASK, episodes
from toy_envs import Tolerant

from envs.maze import UP
from envs.wrappers import IllegalActionPenalty, MaskAsObservation


@pytest.mark.parametrize(
    "kwargs",
    [{}, {"place": "obs"}, {"place": "info", "start": 4}, {"nvec": [3, 2], "form": "ragged"}, {"binary": True, "n": 2}],
)
def test_the_penalty_falls_on_exactly_the_illegal_actions(kwargs):
    env, penalised = IllegalActionPenalty(Tolerant(**kwargs), penalty=-100), []
    env.action_space.seed(0)
    for seed in range(20):
        env.reset(seed=seed)
        before, action = Tolerant.forbidden, env.action_space.sample()
        _, reward, *_, info = env.step(action)
        penalised.append(Tolerant.forbidden - before)
        assert reward == pytest.approx(info["unpenalised_return"] - 100 * penalised[-1])
    assert set(penalised) == {0, 1}


def test_the_mask_follows_the_flattened_observation():
    env = MaskAsObservation("envs:Maze-v0", size=2)
    obs, _ = env.reset(options={"start": 0})
    assert obs.tolist() == env.step(UP)[0].tolist() == [1, 0, 0, 0, *env.unwrapped.masks[0]]
    assert env.observation_space.contains(obs)


def test_a_wrapper_can_be_named_as_the_env(tmp_path):
    kwargs = json.dumps({"env": "envs:Maze-v0", "size": 2, "penalty": -0.5})
    flags = {"masking": "off", "log_info": ("unpenalised_return",)}
    PPO_MASK.train(tmp_path, env_id="envs.wrappers:IllegalActionPenalty", env_kwargs=kwargs, **flags)
    rows = episodes(tmp_path)
    assert all(float(row["unpenalised_return"]) == -int(row["length"]) for row in rows)
    assert any(float(row["return"]) < -int(row["length"]) for row in rows)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="zero or negative"):
        IllegalActionPenalty("envs:Maze-v0", penalty=1)
    with pytest.raises(ValueError, match="no mask in method:action_masks"):
        MaskAsObservation("CartPole-v1").reset()
