"""--init-from starts a new run from another's weights."""

import shutil

import pytest
from scripts import ALL, DQN, PPO_MASK, ROOT, SELFPLAY, checkpoint, each, episodes

from mask_tools.errors import InputError


def weights(run_dir, part="agent"):
    return {
        name: value.tolist() for name, value in checkpoint(run_dir)["state"][part].items() if "normalise" not in name
    }


@each(ALL)
def test_the_weights_and_their_network_flags_are_taken_and_nothing_else(script, tmp_path):
    script.train(tmp_path / "old", total_timesteps=128, hidden_sizes=(5,))
    before = (tmp_path / "old/checkpoint.pt").read_bytes()
    result = script.train(tmp_path / "new", init_from=str(tmp_path / "old"), learning_rate=0.0, seed=2)
    assert weights(tmp_path / "new") == weights(tmp_path / "old")
    assert checkpoint(tmp_path / "new")["args"]["hidden_sizes"] == (5,)
    assert 64 <= result["global_step"] < 128
    assert int(episodes(tmp_path / "new")[0]["step"]) < 20
    assert (tmp_path / "old/checkpoint.pt").read_bytes() == before


def test_the_target_network_starts_as_the_agent(tmp_path):
    DQN.train(tmp_path / "old")
    assert weights(tmp_path / "old", "target") != weights(tmp_path / "old")
    DQN.train(tmp_path / "new", init_from=str(tmp_path / "old"))
    assert weights(tmp_path / "new", "target") == weights(tmp_path / "old")


def test_a_resume_goes_on_from_its_own_checkpoint(tmp_path):
    PPO_MASK.train(tmp_path / "old")
    PPO_MASK.train(tmp_path / "new", init_from=str(tmp_path / "old"))
    tuned = weights(tmp_path / "new")
    shutil.rmtree(tmp_path / "old")
    PPO_MASK.train(
        tmp_path / "new", init_from=str(tmp_path / "old"), resume=True, total_timesteps=99, learning_rate=0.0
    )
    assert weights(tmp_path / "new") == tuned


def test_another_scripts_weights_are_taken_if_they_fit(tmp_path):
    SELFPLAY.train(tmp_path / "old")
    PPO_MASK.train(tmp_path / "new", init_from=str(tmp_path / "old"), learning_rate=0.0)
    assert weights(tmp_path / "new").items() <= weights(tmp_path / "old").items()
    with pytest.raises(InputError, match="no weight of the stored ppo_selfplay_mask network"):
        DQN.train(tmp_path / "refused", init_from=str(tmp_path / "old"))
    assert not (tmp_path / "refused").exists()


def test_a_missing_run_is_named(tmp_path):
    with pytest.raises(InputError, match="nowhere"):
        PPO_MASK.train(tmp_path, init_from=str(ROOT / "nowhere"))


def test_relu_goes_with_the_weights_or_they_are_refused(tmp_path):
    SELFPLAY.train(tmp_path / "old", relu=True)
    SELFPLAY.train(tmp_path / "new", init_from=str(tmp_path / "old"))
    agent = SELFPLAY.module.load(tmp_path / "new", SELFPLAY.make()).agent
    assert "ReLU" in str(agent.actor) and "ReLU" in str(agent.critic)
    with pytest.raises(InputError, match="trained with --relu"):
        PPO_MASK.train(tmp_path / "refused", init_from=str(tmp_path / "old"))
