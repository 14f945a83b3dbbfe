"""The ACER and torchrun scripts pass the checks of the four main scripts that apply to them."""

from dataclasses import fields
from pathlib import Path

import pytest
import test_minimal_training as training
from minimal_toys import ByInfo, each, name_of, register, run, updates
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from minimal import acer_mask, ppo_mask, ppo_mask_torchrun

MORE = (acer_mask, ppo_mask_torchrun)
FOR_ALL = [
    training.test_nothing_is_asked_of_an_env_that_has_ended,
    training.test_a_dict_observation_gives_the_same_run_as_its_parts_side_by_side,
]
FOR_FLAT_MASKS = [
    training.test_every_source_and_form_of_a_mask_gives_the_same_run,
    training.test_the_outermost_action_masks_wins,
]
CHECKS = [
    *((check, script, ()) for check in FOR_ALL for script in MORE),
    *((check, acer_mask, ()) for check in FOR_FLAT_MASKS),
    (training.test_an_env_that_reuses_its_buffers_gives_the_same_run, acer_mask, (ByInfo,)),
    (training.test_an_ending_needs_no_mask, acer_mask, ({},)),
    *((training.test_nan_is_an_error_and_never_a_forbidden_action, s, ("observation",)) for s in MORE),
    *((training.test_nan_is_an_error_and_never_a_forbidden_action, s, ("reward",)) for s in MORE),
]


@pytest.mark.parametrize(
    ("check", "script", "arguments"), CHECKS, ids=[f"{name_of(s)}-{check.__name__[5:]}" for check, s, _ in CHECKS]
)
def test_shared(check, script, arguments):
    check(script, *arguments)


@each(acer_mask)
@pytest.mark.parametrize(
    ("form", "message"),
    [(lambda mask: mask[:-1], "must be 4"), (lambda mask: mask * 2, "must be 4"), (lambda mask: mask * 0, "is empty")],
    ids=["too short", "not 0 and 1", "empty"],
)
def test_a_wrong_mask_is_an_error(script, form, message):
    training.test_a_wrong_mask_is_an_error(script, form, message)


@each(*MORE)
def test_it_has_ppos_flags_and_tags(script):
    def flags(script):
        return {field.name for field in fields(script.Args)}

    def tags(script):
        return set(EventAccumulator(run(script, exp_name=name_of(script))["run_dir"]).Reload().Tags()["scalars"])

    ppo_flags = {"gae_lambda", "num_minibatches", "update_epochs", "norm_adv", "clip_coef", "clip_vloss", "target_kl"}
    ppo_tags = {f"losses/{name}" for name in ("old_approx_kl", "approx_kl", "clipfrac", "explained_variance")}
    assert flags(ppo_mask) - flags(script) == (ppo_flags if script is acer_mask else set())
    assert tags(ppo_mask) - tags(script) == (ppo_tags if script is acer_mask else set())


@each(*MORE)
def test_it_records_a_video(script):
    result = run(script, capture_video=True, total_timesteps=4, num_steps=1, eval_episodes=0)
    assert list(Path(result["run_dir"]).glob("videos/*.mp4"))


@pytest.mark.parametrize(("terminates", "low", "high"), [(False, 9, 11), (True, 2, 4.5)], ids=["limit", "ending"])
def test_to_acer_a_reward_of_one_for_ever_is_worth_ten_under_a_time_limit(terminates, low, high):
    class Constant(ByInfo):
        def play(self, action):
            return 1.0

        def observe(self):
            return super().observe() * 0 + 1

    env_id = register(Constant, length=5, terminates=terminates)
    flags = {"gamma": 0.9, "learning_rate": 0.02, "total_timesteps": 768, "replay_ratio": 3, "norm_reward": False}
    last = updates(acer_mask, env_id, only=["agent", "data"], **flags)[-1]
    assert low < last.agent.get_value(last.data.observations, last.data.masks).mean() < high
