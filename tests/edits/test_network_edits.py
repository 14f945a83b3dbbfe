"""Ordinary edits of the network do what they would do in any PyTorch program."""

import numpy as np
import pytest
import torch
import toy_envs
from editing import (
    AGENT_CLASS,
    EDITABLE,
    LAST_NETWORK,
    LAYOUTS,
    NORMALISER,
    RESTORE,
    after,
    before,
    edited,
    has_learned,
    instead_of,
    loaded_actions,
    loaded_agent,
    part,
)
from gymnasium import spaces
from scripts import ALL, DDPG, DQN, LSTM, PPO_BOUNDED, PPO_FULL, PPO_MASK, SELFPLAY, each
from torch.nn.modules.module import register_module_forward_hook


@pytest.mark.parametrize(
    ("script", "function"),
    [(script, "spectral_norm") for script in ALL] + [(DQN, "parametrizations.spectral_norm")],
    ids=lambda value: getattr(value, "name", value),
)
def test_spectral_norm_holds_a_learning_layer_at_norm_1(script, function, tmp_path):
    head = LAYOUTS[script.name].head
    copy = edited(script, after(LAST_NETWORK, f"nn.utils.{function}(self.{head}, n_power_iterations=20)"))
    copy.train(tmp_path, learning_rate=1e-4)
    layer = part(copy.agent, head)
    [raw] = [weight for name, weight in layer.named_parameters() if name != "bias"]
    assert not raw.equal(copy.first_weights[raw])
    assert torch.linalg.matrix_norm(raw, 2).item() < 0.2
    assert torch.linalg.matrix_norm(layer.weight, 2).item() == pytest.approx(1, abs=0.1)
    loaded_actions(copy, tmp_path)


@each(EDITABLE)
def test_forward_hooks_see_acting_learning_and_evaluation(script, tmp_path):
    code = f"""
        agent.seen = set()
        agent.{LAYOUTS[script.name].head}.register_forward_hook(
            lambda module, *_: agent.seen.add((module.training, torch.is_grad_enabled()))
        )
    """
    copy = edited(script, after(RESTORE, code))
    copy.train(tmp_path, eval_episodes=1)
    assert copy.agent.seen == {(True, False), (True, True), (False, False)}


# For each script with a critic: its layer or module that is replaced, and the policy's that takes its place.
TRUNKS = {
    PPO_MASK.name: ("critic[0]", "actor[0]"),
    SELFPLAY.name: ("critic[0]", "actor[0]"),
    PPO_FULL.name: ("critic[0]", "body[0]"),
    LSTM.name: ("critic.body", "actor.body"),
    PPO_BOUNDED.name: ("critic.encoder", "actor[0].encoder"),
    DDPG.name: ("qf1.encoder", "actor.encoder"),
}


@each([script for script in ALL if script is not DQN])
def test_a_shared_trunk_learns_from_the_critic_and_is_resumed_and_loaded(script, tmp_path):
    of_critic, of_policy = TRUNKS[script.name]
    # A head of zeros that is frozen passes no gradient back, so the trunk can only learn from the critic.
    mute = f"self.{LAYOUTS[script.name].head}.weight.requires_grad_(False).zero_()"
    keywords = {"obs": "discrete"}
    control = edited(script, after(LAST_NETWORK, mute))
    control.train(tmp_path / "control", env=keywords, save_model=False)
    assert not has_learned(control, part(control.agent, of_policy))

    copy = edited(script, after(LAST_NETWORK, f"{mute}\nself.{of_critic} = self.{of_policy}"))
    for total in (24, 48):
        copy.train(tmp_path / "run", env=keywords, total_timesteps=total, resume=True)
        assert has_learned(copy, part(copy.agent, of_policy))
    loaded = loaded_agent(copy, tmp_path / "run", **keywords)
    torch.testing.assert_close(part(loaded, of_critic).state_dict(), part(copy.agent, of_policy).state_dict())


@each(EDITABLE)
def test_dropout_is_on_in_training_and_off_in_evaluation_and_load(script, tmp_path):
    copy = edited(script, after(LAST_NETWORK, f"self.{LAYOUTS[script.name].mlp}.insert(1, nn.Dropout(0.9))"))
    seen = set()

    def note_dropping(module, inputs, output):
        if isinstance(module, torch.nn.Dropout) and inputs[0].any():
            seen.add((torch.is_grad_enabled(), not output.equal(inputs[0])))

    with register_module_forward_hook(note_dropping):
        copy.train(tmp_path, total_timesteps=70, eval_every=40, eval_episodes=1)
        assert (True, True) in seen and (True, False) not in seen  # also in the updates after an evaluation
        seen.clear()
        copy.train(tmp_path, eval_only=True, eval_episodes=1)
        loaded_actions(copy, tmp_path)
    assert seen == {(False, False)}


BY_NAME = """
    class ByName(nn.Module):
        def __init__(self, space, outputs):
            super().__init__()
            self.space = space
            self.rows = nn.Linear(3, outputs)
            self.rest = nn.Linear(5, outputs)

        def forward(self, obs):
            self.entries = entries = self.space.split(obs)
            rest = torch.cat([entries["player.gold"], entries["turn"]], -1)
            return self.rows(entries["board"]).mean(1) + self.rest(rest)
"""


@each(EDITABLE)
def test_a_dict_network_gets_the_entries_by_name_in_their_own_shapes(script, tmp_path, monkeypatch):
    board = np.arange(6, dtype=np.float32).reshape(2, 3)
    space = spaces.Dict(
        turn=spaces.Discrete(4),
        board=spaces.Box(board, board + 0.5),
        player=spaces.Dict(gold=spaces.Box(10, 99, (), np.int64)),
    )
    monkeypatch.setitem(toy_envs.OBSERVATION_SPACES, "dict", space)
    layout = LAYOUTS[script.name]
    use = f"self.{layout.reader} = ByName(obs_space, {layout.reader_outputs})"
    copy = edited(script, before(AGENT_CLASS, BY_NAME), after(LAST_NETWORK, use))
    copy.train(tmp_path, env={"obs": "dict"}, norm_obs=False)
    assert has_learned(copy, part(copy.agent, layout.reader))

    seen = []
    with register_module_forward_hook(lambda module, *_: seen.append(getattr(module, "entries", None))):
        [(obs, _, _)] = loaded_actions(copy, tmp_path, 1, obs="dict")
    *_, entries = filter(None, seen)  # `load` first tries its stored states
    assert {name: entry.tolist() for name, entry in entries.items()} == {
        "board": [obs["board"].tolist()],
        "player.gold": [[obs["player"]["gold"]]],
        "turn": [np.eye(4)[obs["turn"]].tolist()],
    }


BY_LARGEST = """
    class ByLargest(nn.Module):
        def __init__(self):
            super().__init__()
            self.largest = nn.Buffer(torch.tensor(1e-8))

        def update(self, obs):
            self.largest.clamp_(min=float(obs.abs().max()))

        def forward(self, obs):
            return obs.float() / self.largest
"""


@each(EDITABLE)
def test_another_normaliser_is_updated_saved_and_used(script, tmp_path):
    copy = edited(script, before(AGENT_CLASS, BY_LARGEST), instead_of(NORMALISER, "self.normalise = ByLargest()"))
    copy.train(tmp_path, env={"obs": "int32"})  # from 0 to 9
    inputs = []
    with register_module_forward_hook(lambda _, given, __: inputs.append(given[0])):
        [(obs, _, _)] = loaded_actions(copy, tmp_path, 1, obs="int32")
    assert any(given.shape == (1, 2, 4) and np.allclose(given[0], obs / 9) for given in inputs)
