"""The losses and reward scales that the minimal scripts' own loops compute, against the same worked out by hand."""

import math
from statistics import fmean, pstdev

import numpy as np
import pytest
from minimal_toys import TOYS, Interval, each, register, updates

from minimal import acer_mask, ddpg_bounded, dqn_mask, ppo_full_mask, ppo_mask

PPO = (ppo_mask, ppo_full_mask)


def clip(value, low, high):
    return min(max(value, low), high)


@each(*PPO)
@pytest.mark.parametrize("options", [False, True], ids=["defaults", "norm_adv and clip_vloss"])
def test_ppos_loss_transition_by_transition(script, options):
    flags = {"norm_adv": True, "clip_vloss": True} if options else {}
    flags |= {"num_minibatches": 1, "update_epochs": 4, "learning_rate": 0.02, "ent_coef": 0.3, "vf_coef": 0.7}
    last = updates(script, total_timesteps=32, **flags)[-1]
    rows = last.mb_inds
    ratios = [math.exp(new - old) for new, old in zip(last.newlogprob, last.b_logprobs[rows])]
    assert max(abs(ratio - 1) for ratio in ratios) > 0.2, "the policy must have moved enough to be clipped"

    advantages = last.b_advantages[rows].tolist()
    if options:
        advantages = [(advantage - fmean(advantages)) / pstdev(advantages) for advantage in advantages]
    gain = fmean(min(ratio * adv, clip(ratio, 0.8, 1.2) * adv) for ratio, adv in zip(ratios, advantages))
    errors = []
    for new, old, target in zip(last.newvalue.tolist(), last.b_values[rows].tolist(), last.b_returns[rows].tolist()):
        clipped = clip(new, old - 0.2, old + 0.2) if options else new
        errors.append(max((new - target) ** 2, (clipped - target) ** 2))
    expected = -gain - 0.3 * fmean(last.entropy.tolist()) + 0.7 * 0.5 * fmean(errors)
    assert last.loss.item() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("double_q", [True, False])
def test_dqns_loss_is_the_mean_squared_td_error(double_q):
    last = updates(dqn_mask, double_q=double_q, batch_size=64)[2]
    data = last.data
    errors = []
    for i in range(64):
        target_q = last.target_network(data.next_observations[i]).tolist()
        chooser_q = last.q_network(data.next_observations[i]).tolist() if double_q else target_q
        best = max(np.flatnonzero(data.next_masks[i]), key=chooser_q.__getitem__)
        target = data.rewards[i].item() + (0 if data.terminations[i] else 0.99 * target_q[best])
        errors.append(last.q_network(data.observations[i])[data.actions[i]].item() - target)
    assert max(map(abs, errors)) > 1, "a Huber loss must differ"
    assert last.loss.item() == pytest.approx(fmean(error**2 for error in errors), rel=1e-4)


def test_ddpgs_losses_are_the_squared_td_error_and_minus_q_with_the_penalty():
    *_, critic_step, actor_step = updates(ddpg_bounded, register(Interval, shape=(2,)), saturation_coef=0.1)
    data = critic_step.data
    next_q = critic_step.qf1_target(data.next_observations, critic_step.target_actor(data.next_observations).sigmoid())
    errors = critic_step.qf1(data.observations, data.actions) - data.rewards - 0.99 * next_q * ~data.terminations
    assert critic_step.qf1_loss.item() == pytest.approx(errors.square().mean().item(), rel=1e-4)

    logits = actor_step.actor(data.observations)
    expected = 0.1 * logits.square().mean() - actor_step.qf1(data.observations, logits.sigmoid()).mean()
    assert actor_step.actor_loss.item() == pytest.approx(expected.item(), rel=1e-4)


def test_ddpg_shows_its_networks_the_signed_logarithm_of_the_bounds():
    bounds = np.array([[-3.0, 0.0], [-1.0, 1e6]])
    obs, _ = ddpg_bounded.make_env(register(Interval, choices=[bounds], shape=(2,))).reset()
    assert obs[2:] == pytest.approx([-math.log(4), 0, -math.log(2), math.log(1e6 + 1)])


def paying_6_then_8(script):
    class Paying(TOYS[script]):
        def play(self, action):
            return [6.0, 8.0][self.steps]

    return register(Paying, length=2)


@each(*PPO)
def test_ppo_divides_rewards_by_their_rms(script):
    first = updates(script, paying_6_then_8(script), only=["rewards"], total_timesteps=32)[0]
    rms = math.sqrt((6**2 + 8**2) / 2)
    assert first.rewards[:, 0].tolist() == pytest.approx([6 / rms, 8 / rms] * 4)


@each(dqn_mask, ddpg_bounded, acer_mask)
def test_replayed_rewards_are_divided_by_the_rms_of_those_in_the_buffer(script):
    def rewards(**flags):
        last = updates(script, paying_6_then_8(script), only=["data"], **flags)[-1]
        return last.data.rewards.unique().tolist()

    assert rewards() == pytest.approx([6 / math.sqrt(50), 8 / math.sqrt(50)])
    assert rewards(norm_reward=False) == [6, 8]
