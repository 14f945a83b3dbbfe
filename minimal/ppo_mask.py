"""PPO with action masks, for Discrete and MultiDiscrete actions.

    python ppo_mask.py
    python ppo_mask.py --env-id my_env:MyEnv-v0 --track

The env gives its mask as `action_masks()` or `info["action_mask"]`, with 1 for legal. For
MultiDiscrete, the components' masks lie side by side. `grep MASK:` shows what masking adds to PPO.
Observations and rewards are used as they come, so keep them near 1. The full script scales both.
Resuming, workers, other mask conventions and more checks are in the full ppo_mask.py of masked-rl.
"""

import json
import random
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from uuid import uuid4

import gymnasium as gym
import numpy as np
import torch
import tyro
from torch import Tensor, nn
from torch.distributions import Categorical
from torch.utils.tensorboard import SummaryWriter


@dataclass
class Args:
    exp_name: str = f"minimal_{Path(__file__).stem}"  # dashboards average the runs of one name
    seed: int = 1  # the same seed gives the same run on a CPU
    torch_deterministic: bool = True  # ask cuDNN for deterministic kernels
    cuda: bool = True  # use a GPU if there is one
    track: bool = False  # log to Weights & Biases
    wandb_project_name: str = "masked-rl"  # the wandb project
    wandb_entity: str | None = None  # the wandb team
    capture_video: bool = False  # record some episodes of the first env (needs moviepy)
    save_model: bool = True  # write the weights to model.pt in the run's folder
    eval_episodes: int = 100  # episodes of greedy evaluation at the end

    env_id: str = "Taxi-v4"  # a Gymnasium id, or module:Id to import the module first
    total_timesteps: int = 500_000  # decisions to train on, rounded up to whole rollouts
    learning_rate: float = 2e-3  # Adam's step size
    anneal_lr: bool = True  # lower the step size linearly to zero
    num_envs: int = 16  # copies of the env
    num_steps: int = 64  # steps of each copy per rollout
    gamma: float = 0.98  # discount factor
    gae_lambda: float = 0.95  # lambda of generalised advantage estimation
    num_minibatches: int = 4  # minibatches per epoch
    update_epochs: int = 4  # passes over each rollout
    norm_adv: bool = True  # standardise the advantages of each minibatch
    clip_coef: float = 0.2  # how far the probability ratio may move from 1
    clip_vloss: bool = False  # clip the change of the value too
    ent_coef: float = 0.05  # weight of the entropy bonus
    vf_coef: float = 0.5  # weight of the value loss
    max_grad_norm: float = 0.5  # limit on the gradient's norm
    target_kl: float | None = None  # end an update's epochs early above this approximate KL
    env_kwargs: str = "{}"  # keywords for the env, as JSON: '{"size": 8}'
    run_dir: str | None = None  # the run's folder; by default a new one under runs/


class CategoricalMasked(Categorical):
    """A Categorical over the actions where `mask` is True. Both are (..., num_actions)."""

    def __init__(self, logits: Tensor, mask: Tensor) -> None:
        self.mask = mask.bool()
        if not self.mask.any(-1).all():
            raise ValueError("the mask is empty: a decision needs at least one legal action")
        logits = logits.masked_fill(~self.mask, -torch.inf)  # MASK: probability and gradient 0
        super().__init__(logits=logits)

    def entropy(self) -> Tensor:
        logprobs = self.logits.masked_fill(~self.mask, 0.0)  # MASK: 0 * -inf would be NaN
        return -(self.probs * logprobs).sum(-1)


def get_masks(envs: Any, infos: dict[str, Any]) -> Tensor:
    """One row for each env, (num_envs, sum(nvec)), True where legal."""
    has_method = all(envs.call("has_wrapper_attr", "action_masks"))
    masks = envs.call("action_masks") if has_method else infos.get("action_mask")
    if masks is None:
        raise ValueError('no action mask: the env needs action_masks() or info["action_mask"]')
    if not isinstance(masks[0], np.ndarray):  # tensors or lists, perhaps of one array a component
        masks = [np.concatenate(list(mask), axis=None) for mask in masks]
    masks = np.reshape(masks, (envs.num_envs, -1))
    if has_method:
        for i in np.flatnonzero(infos.get("_action_mask", [])):  # the envs that give a second mask
            if not np.array_equal(masks[i], np.concatenate([*infos["action_mask"][i]], axis=None)):
                raise ValueError('action_masks() and the "action_mask" entry disagree: give one')
    size = gym.spaces.flatdim(envs.single_action_space)
    if masks.shape[1] != size or not np.array_equal(masks, masks.astype(bool)):
        raise ValueError(f"each mask must be {size} zeros and ones, not {masks}")
    return torch.tensor(masks, dtype=torch.bool)


def to_env(action: Tensor, envs: Any) -> np.ndarray:
    return action.cpu().numpy().reshape(envs.action_space.shape) + envs.single_action_space.start


class Tidy(gym.Wrapper):
    """Makes the reward a float, and frees info["episode"] for RecordEpisodeStatistics."""

    drop_info = False  # whether to drop all of info but the mask

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**kwargs)
        return obs, self.tidy(obs, info)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, float(reward), terminated, truncated, self.tidy(obs, info)

    def tidy(self, obs: Any, info: dict[str, Any]) -> dict[str, Any]:
        kept = {} if self.drop_info else {key: info[key] for key in info if key != "episode"}
        mask = info.get("action_mask", obs.get("action_mask") if isinstance(obs, dict) else None)
        return kept if mask is None else kept | {"action_mask": mask}  # MASK: always kept


def make_env(env_id: str, video_dir: str | None = None, **env_kwargs: Any) -> gym.Env:
    env_kwargs |= {"render_mode": "rgb_array"} if video_dir else {}
    env: gym.Env = Tidy(gym.make(env_id, **env_kwargs))
    if not isinstance(env.action_space, gym.spaces.Discrete | gym.spaces.MultiDiscrete):
        raise ValueError(f"the actions must be Discrete or MultiDiscrete, not {env.action_space}")
    if video_dir:
        env = gym.wrappers.RecordVideo(env, video_dir)
    env = gym.wrappers.RecordEpisodeStatistics(env)  # scale rewards after this line
    return gym.wrappers.FlattenObservation(env)  # a Discrete observation becomes one-hot


def layer_init(layer: nn.Linear, std: float = 2**0.5) -> nn.Linear:
    nn.init.orthogonal_(layer.weight, std)
    nn.init.zeros_(layer.bias)
    return layer


def mlp(inputs: int, outputs: int, std: float) -> nn.Sequential:
    return nn.Sequential(
        layer_init(nn.Linear(inputs, 64)),
        nn.Tanh(),
        layer_init(nn.Linear(64, 64)),
        nn.Tanh(),
        layer_init(nn.Linear(64, outputs), std),
    )


class Agent(nn.Module):
    def __init__(self, obs_size: int, nvec: list[int]) -> None:
        super().__init__()
        self.nvec = nvec  # the size of each component of an action; a Discrete has one
        self.critic = mlp(obs_size, 1, std=1.0)
        self.actor = mlp(obs_size, sum(nvec), std=0.01)

    def get_value(self, x: Tensor) -> Tensor:
        return self.critic(x).squeeze(-1)

    def get_distributions(self, x: Tensor, mask: Tensor) -> list[CategoricalMasked]:
        """One for each component. `x` is (batch, obs_size) and `mask` is (batch, sum(nvec))."""
        parts = zip(self.actor(x).split(self.nvec, -1), mask.split(self.nvec, -1))
        return [CategoricalMasked(logits, part_mask) for logits, part_mask in parts]

    @torch.no_grad()
    def act(self, x: Tensor, mask: Tensor, greedy: bool = False) -> Tensor:
        dists = self.get_distributions(x, mask)
        return torch.stack([dist.mode if greedy else dist.sample() for dist in dists], -1)

    def score(self, x: Tensor, mask: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The log-probability and entropy of whole actions, and the value: (batch,) each."""
        dists = self.get_distributions(x, mask)
        logprob = torch.stack([dist.log_prob(action[:, k]) for k, dist in enumerate(dists)])
        entropy = torch.stack([dist.entropy() for dist in dists])
        return logprob.sum(0), entropy.sum(0), self.get_value(x)


def evaluate(agent: Agent, args: Args, device: torch.device) -> float:
    env = make_env(args.env_id, **json.loads(args.env_kwargs))
    env = gym.wrappers.TimeLimit(env, 10_000)  # a greedy policy can loop
    envs: Any = gym.vector.SyncVectorEnv([lambda: env])
    total_reward = 0.0
    for episode in range(args.eval_episodes):
        obs, infos = envs.reset(seed=args.seed + args.num_envs + episode)
        terminated = truncated = False
        while not (terminated or truncated):
            x = torch.tensor(obs, dtype=torch.float32, device=device)
            action = agent.act(x, get_masks(envs, infos).to(device), greedy=True)  # MASK: here too
            obs, _, terminated, truncated, infos = envs.step(to_env(action, envs))
        total_reward += float(env.get_wrapper_attr("episode_returns"))  # raw, as in the logs
    envs.close()
    return total_reward / args.eval_episodes


def train(args: Args) -> dict[str, Any]:
    env_kwargs = json.loads(args.env_kwargs)
    run_name = f"{args.env_id}__{args.exp_name}__{args.seed}__{int(time.time())}"
    folder = run_name.replace(":", "-").replace("/", "-")
    run_dir = args.run_dir or f"runs/{folder}-{uuid4().hex[:8]}"  # runs may start in one second
    if any(Path(run_dir).glob("*tfevents*")) or Path(run_dir, "model.pt").exists():
        raise FileExistsError(f"{run_dir} holds another run: choose another --run-dir")
    if args.track:
        import wandb

        wandb.init(
            project=args.wandb_project_name,
            entity=args.wandb_entity,
            sync_tensorboard=True,
            config=vars(args),
            name=run_name,
            save_code=True,
        )
    writer = SummaryWriter(run_dir)
    table = "\n".join(f"|{key}|{value}|" for key, value in vars(args).items())
    writer.add_text("hyperparameters", f"|param|value|\n|-|-|\n{table}")

    random.seed(args.seed)
    np.random.seed(args.seed)
    torch.manual_seed(args.seed)
    torch.backends.cudnn.deterministic = args.torch_deterministic
    torch.set_num_threads(1)  # small networks run slower on more
    device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")

    # SAME_STEP resets in an episode's last step, whose results go to "final_obs" and "final_info".
    env_fns = [lambda: make_env(args.env_id, **env_kwargs)] * args.num_envs
    if args.capture_video:
        env_fns[0] = lambda: make_env(args.env_id, f"{run_dir}/videos", **env_kwargs)
    same_step = gym.vector.AutoresetMode.SAME_STEP  # MASK: never act on an ended episode's mask
    envs: Any = gym.vector.SyncVectorEnv(env_fns, autoreset_mode=same_step)
    envs.set_attr("drop_info", True)  # in Tidy: a vector env cannot batch every kind of info
    obs_size = gym.spaces.flatdim(envs.single_observation_space)
    space = envs.single_action_space
    nvec = [int(space.n)] if isinstance(space, gym.spaces.Discrete) else space.nvec.ravel().tolist()
    agent = Agent(obs_size, nvec).to(device)
    optimizer = torch.optim.Adam(agent.parameters(), lr=args.learning_rate, eps=1e-5)

    # Storage
    shape = (args.num_steps, args.num_envs)
    obs = torch.zeros((*shape, obs_size), device=device)
    masks = torch.zeros((*shape, sum(nvec)), dtype=torch.bool, device=device)  # MASK: stored
    actions = torch.zeros((*shape, len(nvec)), dtype=torch.long, device=device)
    rewards = torch.zeros(shape, device=device)
    dones = torch.zeros(shape, device=device)  # 1 where the step ended its episode
    advantages = torch.zeros(shape, device=device)

    global_step = 0
    start_time = time.time()
    episodic_returns = []
    next_obs, infos = envs.reset(seed=args.seed)

    while global_step < args.total_timesteps:
        if args.anneal_lr:
            frac = 1.0 - global_step / args.total_timesteps
            optimizer.param_groups[0]["lr"] = frac * args.learning_rate

        # Rollout
        for step in range(args.num_steps):
            global_step += args.num_envs
            obs[step] = torch.tensor(next_obs)
            masks[step] = get_masks(envs, infos)  # MASK: read anew after every step
            actions[step] = agent.act(obs[step], masks[step])  # MASK: each env under its own
            action = to_env(actions[step], envs)
            next_obs, reward, terminations, truncations, infos = envs.step(action)
            rewards[step] = torch.tensor(reward)
            dones[step] = torch.tensor(terminations | truncations)

            # A time limit is not an ending: the last state's value stands in for what was cut off.
            for i in np.flatnonzero(truncations & ~terminations):
                final_obs = torch.tensor(infos["final_obs"][i], dtype=torch.float32, device=device)
                rewards[step, i] += args.gamma * agent.get_value(final_obs).item()
            for i in np.flatnonzero(terminations | truncations):
                episode = infos["final_info"]["episode"]
                episodic_returns.append(episode["r"][i])
                writer.add_scalar("charts/episodic_return", episode["r"][i], global_step)
                writer.add_scalar("charts/episodic_length", episode["l"][i], global_step)

        b_obs = obs.flatten(0, 1)  # (batch_size, obs_size)
        b_masks = masks.flatten(0, 1)
        b_actions = actions.flatten(0, 1)
        with torch.no_grad():  # in one pass, which is quicker than at every step
            b_logprobs, _, b_values = agent.score(b_obs, b_masks, b_actions)
            next_value = agent.get_value(torch.tensor(next_obs, dtype=torch.float32, device=device))

        # Advantages
        values = b_values.view(shape)
        lastgaelam = torch.zeros_like(next_value)
        for t in reversed(range(args.num_steps)):
            nextnonterminal = 1.0 - dones[t]
            delta = rewards[t] + args.gamma * next_value * nextnonterminal - values[t]
            lastgaelam = delta + args.gamma * args.gae_lambda * nextnonterminal * lastgaelam
            advantages[t] = lastgaelam
            next_value = values[t]
        b_advantages = advantages.flatten()
        b_returns = b_advantages + b_values

        # Update
        for _ in range(args.update_epochs):
            for mb_inds in torch.randperm(len(b_obs)).chunk(args.num_minibatches):
                mb_actions = b_actions[mb_inds]
                mb_masks = b_masks[mb_inds]  # MASK: as sampled, or the ratio mixes two policies
                newlogprob, entropy, newvalue = agent.score(b_obs[mb_inds], mb_masks, mb_actions)
                logratio = newlogprob - b_logprobs[mb_inds]
                ratio = logratio.exp()

                mb_advantages = b_advantages[mb_inds]
                if args.norm_adv:
                    mb_advantages = mb_advantages - mb_advantages.mean()
                    mb_advantages = mb_advantages / (mb_advantages.std(correction=0) + 1e-8)
                pg_loss1 = -mb_advantages * ratio
                pg_loss2 = -mb_advantages * ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
                pg_loss = torch.max(pg_loss1, pg_loss2).mean()

                v_error = (newvalue - b_returns[mb_inds]) ** 2
                if args.clip_vloss:
                    v_change = (newvalue - b_values[mb_inds]).clamp(-args.clip_coef, args.clip_coef)
                    v_clipped = b_values[mb_inds] + v_change
                    v_error = torch.max(v_error, (v_clipped - b_returns[mb_inds]) ** 2)
                v_loss = 0.5 * v_error.mean()

                loss = pg_loss - args.ent_coef * entropy.mean() + args.vf_coef * v_loss
                optimizer.zero_grad()
                loss.backward()
                nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm)
                optimizer.step()

            approx_kl = (ratio - 1 - logratio).mean()
            if args.target_kl is not None and approx_kl > args.target_kl:
                break

        # Logging. The losses are those of the last minibatch.
        clipfrac = ((ratio - 1).abs() > args.clip_coef).float().mean()
        explained_var = 1 - b_advantages.var() / b_returns.var()
        writer.add_scalar("charts/learning_rate", optimizer.param_groups[0]["lr"], global_step)
        writer.add_scalar("losses/value_loss", v_loss.item(), global_step)
        writer.add_scalar("losses/policy_loss", pg_loss.item(), global_step)
        writer.add_scalar("losses/entropy", entropy.mean().item(), global_step)
        writer.add_scalar("losses/old_approx_kl", -logratio.mean().item(), global_step)
        writer.add_scalar("losses/approx_kl", approx_kl.item(), global_step)
        writer.add_scalar("losses/clipfrac", clipfrac.item(), global_step)
        writer.add_scalar("losses/explained_variance", explained_var.item(), global_step)
        writer.add_scalar("masks/legal_share", b_masks.float().mean().item(), global_step)
        sps = int(global_step / (time.time() - start_time))
        writer.add_scalar("charts/SPS", sps, global_step)
        recent = np.mean(episodic_returns[-100:]) if episodic_returns else np.nan
        print(f"global_step={global_step}, episodic_return={recent:.4g}, SPS={sps}")

    envs.close()
    if args.save_model:
        torch.save(agent.state_dict(), f"{run_dir}/model.pt")
    eval_return_mean = None
    if args.eval_episodes > 0:
        eval_return_mean = evaluate(agent.eval(), args, device)
        writer.add_scalar("eval/return_mean", eval_return_mean, global_step)
        print(f"eval_return_mean: {eval_return_mean:.6g}")
    writer.close()
    if args.track:
        wandb.finish()
    return {"eval_return_mean": eval_return_mean, "global_step": global_step, "run_dir": run_dir}


if __name__ == "__main__":
    sys.path.insert(0, "")  # so that --env-id my_env:MyEnv-v0 finds my_env.py in the current folder
    train(tyro.cli(Args, description=__doc__))
