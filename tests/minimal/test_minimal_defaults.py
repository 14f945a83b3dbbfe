"""Tiny envs with a known answer, on which each minimal script must be right or stop.

The learning tests leave out ppo_mask_torchrun.py, which test_torchrun.py finds equal to ppo_mask.py.
"""

from itertools import count
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from minimal_toys import TOYS, each, register, run, same_weights, updates, weights

from minimal import acer_mask, ddpg_bounded, dqn_mask, ppo_full_mask, ppo_mask

SPACES = {ppo_full_mask: MultiDiscrete([2]), ddpg_bounded: Box(0, 1, (1,))}
PPO = {"num_steps": 16, "num_minibatches": 2, "update_epochs": 2, "learning_rate": 0.005}
REPLAY = {"learning_starts": 1024, "batch_size": 256, "train_frequency": 16, "buffer_size": 4096}
LEARN = {
    ppo_mask: PPO,
    ppo_full_mask: PPO,
    acer_mask: {"num_steps": 16, "replay_ratio": 3},
    dqn_mask: REPLAY | {"target_network_frequency": 16},
    ddpg_bounded: REPLAY | {"tau": 1.0, "policy_frequency": 1, "train_frequency": 8, "learning_rate": 0.006},
}
STOCHASTIC = [script for script in TOYS if script not in (dqn_mask, ddpg_bounded)]


class Choice(gym.Env):
    """Each step offers 0 or 1, or for DDPG anything between. `play` gives the reward, and whether that is the end."""

    observation_space = Discrete(2)

    def __init__(self, script, **settings):
        self.action_space = SPACES.get(script, Discrete(2))
        vars(self).update(settings)

    def action_masks(self):
        return np.ones(2, bool)

    def conditional_action_mask(self, prefix):
        return self.action_masks()

    def action_bounds(self):
        return 0.0, 1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def observe(self):
        return min(self.steps, self.observation_space.n - 1)

    def step(self, action):
        reward, terminated = self.play(float(np.ravel(action)[0]))
        self.steps += 1
        return self.observe(), reward, terminated, False, {}


def learned_return(script, toy, flags=None, **settings):
    """Of one greedy episode, after a short training."""
    flags = {"total_timesteps": 2048, "num_envs": 16, "eval_episodes": 1} | LEARN[script] | (flags or {})
    result = run(script, register(toy, script=script, **settings), **flags)
    return result.get("eval_greedy_return_mean", result["eval_return_mean"])


class Bet(Choice):
    """Declining pays `sure`. Betting pays `usual`, but `rare` once in 40 times: never in the evaluated episode."""

    limit = np.inf

    def play(self, share):
        outcome = self.rare if self.np_random.random() < 1 / 40 else self.usual
        return np.clip((1 - share) * self.sure + share * outcome, -self.limit, self.limit), True


@each(*LEARN)
def test_it_declines_a_bet_with_a_rare_ruin_unless_rewards_are_clipped(script):
    bet = {"sure": 1.0, "usual": 2.0, "rare": -400.0}  # worth -8.05, and 1.7 if clipped to 10
    assert learned_return(script, Bet, **bet) == pytest.approx(1, abs=0.1)
    assert learned_return(script, Bet, limit=10, **bet) == pytest.approx(2, abs=0.1)


@each(*LEARN)
def test_it_takes_a_bet_with_a_rare_prize(script):
    assert learned_return(script, Bet, sure=1.0, usual=0.0, rare=400.0) == pytest.approx(0, abs=0.1)  # worth 10


def test_standardising_each_minibatchs_advantages_is_what_takes_the_ruinous_bet():
    bet = {"sure": 1.0, "usual": 2.0, "rare": -400.0}
    assert learned_return(ppo_mask, Bet, {"num_minibatches": 16, "update_epochs": 1}, **bet) == 1
    assert learned_return(ppo_mask, Bet, {"num_minibatches": 16, "update_epochs": 1, "norm_adv": True}, **bet) == 2


@each(*LEARN)
def test_a_glitch_in_the_rewards_is_forgotten(script):
    """Every reward is 3 but the first. PPO's window is 20 rollouts of 4 steps, and the buffers hold 80 steps too."""

    class Glitch(Choice):
        def play(self, share):
            return -1e7 if next(self.clock) == 0 else 3.0, True

    ppo = LEARN[script] is PPO
    flags = {"num_steps": 1, "num_minibatches": 1} if ppo else {"buffer_size": 80}
    flags |= {"num_steps": 1} if script is acer_mask else {}
    for steps, low, high in [(80, 0, 1e-5), (88, 0.999, 1.001)]:
        env_id = register(Glitch, script=script, clock=count())
        last = updates(script, env_id, only=["rewards" if ppo else "data"], total_timesteps=steps, **flags)[-1]
        assert low < (last if ppo else last.data).rewards.max() < high


class Patience(Choice):
    """What is not invested at the first step is paid at once. The rest comes back 1.4 times, 8 steps later.

    That is worth 1.29 with gamma 0.99, and 0.93 with 0.95.
    """

    observation_space = Box(0, 1, (10,))

    def observe(self):
        invested = self.invested if self.steps else 0
        return np.float32([*np.eye(10)[self.steps, :9], invested])

    def play(self, share):
        if self.steps == 0:
            self.invested = share
            return 1 - share, False
        return 1.4 * self.invested * (self.steps == 8), self.steps == 8


@each(dqn_mask, ddpg_bounded)
def test_it_waits_for_a_larger_reward_unless_gamma_is_lowered(script):
    flags = {"total_timesteps": 2400, "train_frequency": 4, "batch_size": 64, "learning_starts": 600}
    flags |= {"exploration_noise": 1.0, "tau": 0.2, "learning_rate": 0.01} if script is ddpg_bounded else {}
    assert learned_return(script, Patience, flags) > 1.35
    assert learned_return(script, Patience, flags | {"gamma": 0.95}) < 1.05


@each(*TOYS)
def test_every_script_has_one_gamma_and_a_name_of_its_own(script):
    assert script.Args().gamma == 0.99
    assert script.Args().exp_name == script.__name__.replace(".", "_")


def complaining(script, steps, at, key="illegal_action"):
    class Complaining(TOYS[script]):
        def play(self, action):
            steps.append(action)
            return super().play(action)

        def info(self):
            return {key: len(steps) == at}

    return register(Complaining)


@each(*TOYS)
@pytest.mark.parametrize("at", [1, 44, 66], ids=["the first step", "later", "in the evaluation"])
def test_a_reported_illegal_action_stops_the_run_at_once_with_weights_saved(script, at):
    steps = []
    with pytest.raises(ValueError, match=r"is illegal: fix its (mask|bounds), or pass --allow-illegal"):
        run(script, complaining(script, steps, at), run_dir="stopped")
    assert len(steps) == at
    assert torch.load("stopped/model.pt")


def test_the_weights_of_a_stopped_ppo_run_are_the_latest():
    with pytest.raises(ValueError, match="is illegal"):
        run(ppo_mask, complaining(ppo_mask, [], 44, key="invalid_move"), run_dir="stopped", anneal_lr=False)
    assert same_weights(weights({"run_dir": "stopped"}), weights(run(ppo_mask, total_timesteps=32, anneal_lr=False)))


@each(*TOYS)
def test_allow_illegal_goes_on_as_if_nothing_were_reported(script):
    allowed = run(script, complaining(script, [], 5), allow_illegal=True)
    assert same_weights(weights(allowed), weights(run(script)))


@each(*TOYS)
@pytest.mark.parametrize("where", ["attribute", "info"])
def test_a_game_of_turns_is_refused_unless_it_is_declared_to_have_one_player(script, where):
    class Game(TOYS[script]):
        def info(self):
            if where == "info":
                return {"current_player": self.steps % 2}
            self.current_player = self.steps % 2
            return {}

    with pytest.raises(ValueError, match="has a current_player: use self-play, or --one-player"):
        run(script, register(Game))
    assert run(script, register(Game), one_player=True)["global_step"] == 64


class Alternate(Choice):
    """Pays 1 for each change of action in 21 steps that look alike: 0 for any fixed action, and 10 for a fair coin."""

    def observe(self):
        return 0

    def play(self, share):
        changed = self.steps > 0 and share != self.last
        self.last = share
        return self.sign * changed, self.steps == 20


@each(*STOCHASTIC, dqn_mask)
@pytest.mark.parametrize("sign", [1, -1])
def test_the_headline_is_the_better_of_greedy_play_and_sampling(script, sign):
    flags = {"end_e": 1.0} if script is dqn_mask else {}
    result = run(script, register(Alternate, script=script, sign=sign), total_timesteps=0, eval_episodes=8, **flags)
    assert result["eval_greedy_return_mean"] == 0
    assert result["eval_sampled_return_mean"] == pytest.approx(10 * sign, abs=2.5)
    assert result["eval_return_mean"] == (result["eval_sampled_return_mean"] if sign == 1 else 0)


@each(*STOCHASTIC)
@pytest.mark.parametrize(("first", "style"), [(0.0, "sampled"), (-1000.0, "greedy")])
def test_sampling_must_lead_by_more_than_a_rare_loss_seen_in_training_could_explain(script, first, style):
    class RareLoss(Alternate):
        def play(self, share):
            reward, terminated = super().play(share)
            return reward + first * (next(self.clock) == 0), terminated

    env_id = register(RareLoss, script=script, sign=1, clock=count())
    result = run(script, env_id, total_timesteps=96, learning_rate=0.0)
    assert result["eval_sampled_return_mean"] > result["eval_greedy_return_mean"] + 5
    assert result["eval_return_mean"] == result[f"eval_{style}_return_mean"]


@each(*TOYS)
def test_evaluation_is_on_several_problems_that_training_did_not_see(script):
    played = []

    class FixedWhenBuilt(Choice):
        def __init__(self, script):
            super().__init__(script, problem=np.random.random())

        def play(self, share):
            played.append(self.problem)
            return 0.0, True

    run(script, register(FixedWhenBuilt, script=script), eval_episodes=4)
    training, evaluation = set(played[:64]), set(played[64:68])
    assert len(training) == len(evaluation) == 4
    assert not training & set(played[64:])


@each(*TOYS)
def test_an_evaluation_with_a_cut_episode_has_no_mean(script, capsys):
    class PaidAtTheEnd(Choice):
        def play(self, share):
            return float(self.steps == 11), self.steps == 11

    env_id = register(PaidAtTheEnd, script=script)
    assert run(script, env_id, total_timesteps=0, eval_max_steps=11)["eval_return_mean"] is None
    printed = capsys.readouterr().out
    assert "outlasted --eval-max-steps" in printed
    assert "return_mean" not in printed
    assert run(script, env_id, total_timesteps=0, eval_max_steps=12)["eval_return_mean"] == 1
    assert len(list(Path().glob("runs/*/model.pt"))) == 2
