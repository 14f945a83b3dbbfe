"""PPO with action masks, in many processes that train one policy. For envs that are slow.

    torchrun --standalone --nproc-per-node 2 ppo_mask_torchrun.py --env-id my_env:MyEnv-v0
    python ppo_mask_torchrun.py

Each process, or rank, has its own --num-envs envs. --total-timesteps counts the steps of all.
The env gives its mask as `action_masks()` or `info["action_mask"]`, with 1 for legal. For
MultiDiscrete, the components' masks lie side by side. `grep MASK:` shows what masking adds to PPO,
and `grep -A1 RANKS:` what the processes add.
Observations are used as they come, so keep them near 1.
"""

import json
import os
import random
import sys
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

import gymnasium as gym
import numpy as np
import torch
import tyro
from torch import Tensor, distributed, nn
from torch.distributions import Categorical
from torch.nn.parallel import DistributedDataParallel
from torch.utils.tensorboard import SummaryWriter

ILLEGAL_KEYS = ("illegal_action", "invalid_action", "illegal_move", "invalid_move", "illegal", "invalid")  # in info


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
    save_model: bool = True  # keep the latest weights in model.pt, in the run's folder
    eval_episodes: int = 100  # episodes of evaluation at the end, played greedily and again by sampling
    eval_max_steps: int = 10_000  # give up on an evaluation if an episode lasts longer

    env_id: str = "Taxi-v4"  # a Gymnasium id, or module:Id to import the module first
    total_timesteps: int = 500_000  # env steps to train on, rounded up to whole rollouts
    learning_rate: float = 2e-3  # of Adam
    anneal_lr: bool = True  # lower the learning rate linearly to zero
    num_envs: int = 16  # parallel envs on this rank; the one flag that machines may differ in
    num_steps: int = 64  # steps of each env per rollout
    gamma: float = 0.99  # discount factor
    gae_lambda: float = 0.95  # lambda of generalised advantage estimation
    num_minibatches: int = 4  # minibatches per epoch
    update_epochs: int = 4  # passes over each rollout
    norm_adv: bool = False  # standardise each minibatch's advantages, which underweights rare rewards
    clip_coef: float = 0.2  # how far the probability ratio may move from 1
    clip_vloss: bool = False  # clip the change of the value too
    ent_coef: float = 0.03  # weight of the entropy bonus
    vf_coef: float = 0.5  # weight of the value loss
    max_grad_norm: float = 0.5  # limit on the gradient's norm
    target_kl: float | None = None  # end an update's epochs early above this approximate KL
    norm_reward: bool = True  # divide rewards by the RMS of those in the last 20 rollouts
    allow_illegal: bool = False  # go on when the env reports an illegal action
    one_player: bool = False  # accept an env that has a current_player, and take every reward as one player's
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


def read_mask(env: gym.Env, obs: Any, info: dict[str, Any]) -> np.ndarray:
    """A flat array, True where legal. A mask may come as a tensor, a list, or one array for each component."""
    entry = info.get("action_mask", obs.get("action_mask") if isinstance(obs, dict) else None)
    answer = env.get_wrapper_attr("action_masks")() if env.has_wrapper_attr("action_masks") else entry
    if answer is None:
        raise ValueError('no action mask: the env needs action_masks() or info["action_mask"]')
    mask = answer.ravel() if isinstance(answer, np.ndarray) else np.concatenate(list(answer), axis=None)
    if entry is not None and entry is not answer and not np.array_equal(mask, np.concatenate(list(entry), axis=None)):
        raise ValueError('action_masks() and the "action_mask" entry disagree: give one')
    size = gym.spaces.flatdim(env.action_space)
    if len(mask) != size or not np.array_equal(mask, mask.astype(bool)):
        raise ValueError(f"the mask must be {size} zeros and ones, not {mask}")
    return mask.astype(bool)


class Tidy(gym.Wrapper):
    """Stops at what would make the run wrong. Keeps only the mask of info: a vector env cannot batch every entry."""

    def __init__(self, env: gym.Env, allow_illegal: bool, one_player: bool) -> None:
        super().__init__(env)
        self.allow_illegal = allow_illegal
        self.one_player = one_player

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**kwargs)
        if not self.one_player and ("current_player" in info or self.has_wrapper_attr("current_player")):
            raise ValueError("the env has a current_player: use self-play, or --one-player if all turns are one side's")
        return obs, {"action_mask": read_mask(self.env, obs, info)}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if not self.allow_illegal and any(np.count_nonzero(info[key]) for key in ILLEGAL_KEYS if key in info):
            raise ValueError(f"the env reports that action {action} is illegal: fix its mask, or pass --allow-illegal")
        info = {} if terminated or truncated else {"action_mask": read_mask(self.env, obs, info)}
        return obs, float(reward), terminated, truncated, info


def make_env(
    env_id: str, video_dir: str | None = None, allow_illegal: bool = False, one_player: bool = False, **env_kwargs: Any
) -> gym.Env:
    env_kwargs |= {"render_mode": "rgb_array"} if video_dir else {}
    env: gym.Env = Tidy(gym.make(env_id, **env_kwargs), allow_illegal, one_player)
    if not isinstance(env.action_space, gym.spaces.Discrete | gym.spaces.MultiDiscrete):
        raise ValueError(f"the actions must be Discrete or MultiDiscrete, not {env.action_space}")
    if video_dir:
        env = gym.wrappers.RecordVideo(env, video_dir)
    env = gym.wrappers.RecordEpisodeStatistics(env)  # change rewards after this line, to log raw returns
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

    def forward(self, x: Tensor, mask: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The log-probability and entropy of whole actions, and the value: (batch,) each."""
        dists = self.get_distributions(x, mask)
        logprob = torch.stack([dist.log_prob(action[:, k]) for k, dist in enumerate(dists)])
        entropy = torch.stack([dist.entropy() for dist in dists])
        return logprob.sum(0), entropy.sum(0), self.get_value(x)


def evaluate(agent: Agent, env_fn: Callable[[], Any], args: Args, device: torch.device, greedy: bool) -> float | None:
    """The mean return on new envs, or None if no episode is asked for or one does not end."""
    envs = [env_fn() for _ in range(min(args.num_envs, args.eval_episodes))]  # each may draw a problem when built
    returns = []
    for episode in range(args.eval_episodes):
        env = envs[episode % len(envs)]
        obs, info = env.reset(seed=args.seed + args.num_envs + episode)
        for _ in range(args.eval_max_steps):
            x = torch.tensor(obs, dtype=torch.float32, device=device).unsqueeze(0)
            mask = torch.tensor(info["action_mask"], device=device).unsqueeze(0)  # MASK: here too
            action = agent.act(x, mask, greedy).cpu().numpy().reshape(env.action_space.shape)
            obs, _, terminated, truncated, info = env.step(action + env.action_space.start)
            if terminated or truncated:
                break
        else:
            print(f"No mean return with {greedy=}: an episode outlasted --eval-max-steps. Raise that limit.")
            break
        returns.append(info["episode"]["r"])
    for env in envs:
        env.close()
    return float(np.mean(returns)) if 0 < len(returns) == args.eval_episodes else None


def joint_mean(values: Tensor) -> Tensor:
    """The mean over the values of all ranks, however many each has. Every rank must call it."""
    totals = torch.stack([values.detach().sum(), values.new_tensor(values.numel())])
    if distributed.is_initialized():
        distributed.all_reduce(totals)
    return totals[0] / totals[1]


def gather_num_envs(args: Args) -> list[int]:
    """Each rank's --num-envs. Other flags must agree, or a rank could wait for one that is done."""
    all_args = [args]
    if distributed.is_initialized():
        all_args = [args] * distributed.get_world_size()
        distributed.all_gather_object(all_args, args)
    for other in all_args:
        for name, value in vars(other).items():
            if name != "num_envs" and value != getattr(args, name):
                raise ValueError(f"the ranks differ in {name}: {getattr(args, name)} and {value}")
        if other.num_envs * args.num_steps < args.num_minibatches:
            raise ValueError("--num-minibatches is more than the steps in a rank's rollout")
    return [other.num_envs for other in all_args]


def train(args: Args) -> dict[str, Any]:
    rank = int(os.environ.get("RANK", 0))  # torchrun sets these
    local_rank = int(os.environ.get("LOCAL_RANK", 0))  # the rank within this machine
    device = torch.device("cpu")
    if args.cuda and torch.cuda.is_available():
        if local_rank >= torch.cuda.device_count():
            raise ValueError("each rank needs a GPU: lower --nproc-per-node, or pass --no-cuda")
        device = torch.device("cuda", local_rank)
        torch.cuda.set_device(device)
    if "RANK" in os.environ:
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    envs_by_rank = gather_num_envs(args)
    total_envs = sum(envs_by_rank)
    seed = args.seed + sum(envs_by_rank[:rank])  # RANKS: env i gets seed + i, so none is repeated

    env_kwargs = json.loads(args.env_kwargs)
    run_name = f"{args.env_id}__{args.exp_name}__{args.seed}__{int(time.time())}"
    folder = run_name.replace(":", "-").replace("/", "-")
    run_dir = args.run_dir or f"runs/{folder}-{uuid4().hex[:8]}"  # runs may start in one second
    if rank == 0 and (any(Path(run_dir).glob("*tfevents*")) or Path(run_dir, "model.pt").exists()):
        raise FileExistsError(f"{run_dir} holds another run: choose another --run-dir")
    if args.track and rank == 0:
        import wandb

        wandb.init(
            project=args.wandb_project_name,
            entity=args.wandb_entity,
            sync_tensorboard=True,
            config=vars(args),
            name=run_name,
            save_code=True,
        )
    if rank == 0:  # RANKS: only one logs, evaluates and saves
        writer = SummaryWriter(run_dir)
        table = "\n".join(f"|{key}|{value}|" for key, value in vars(args).items())
        writer.add_text("hyperparameters", f"|param|value|\n|-|-|\n{table}")

    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    torch.backends.cudnn.deterministic = args.torch_deterministic
    torch.set_num_threads(1)  # small networks run slower on more

    env_fn = partial(make_env, args.env_id, allow_illegal=args.allow_illegal, one_player=args.one_player, **env_kwargs)
    env_fns = [env_fn] * args.num_envs
    if args.capture_video and rank == 0:
        env_fns[0] = partial(env_fn, video_dir=f"{run_dir}/videos")
    # MASK: SAME_STEP resets in an episode's last step, so no action is ever chosen for an ended episode.
    envs: Any = gym.vector.SyncVectorEnv(env_fns, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)
    obs_size = gym.spaces.flatdim(envs.single_observation_space)
    space = envs.single_action_space
    nvec = [int(space.n)] if isinstance(space, gym.spaces.Discrete) else space.nvec.ravel().tolist()
    agent = Agent(obs_size, nvec).to(device)
    # RANKS: this copies rank 0's weights to all, and makes backward() average the ranks' gradients.
    model = DistributedDataParallel(agent) if distributed.is_initialized() else agent
    optimizer = torch.optim.Adam(agent.parameters(), lr=args.learning_rate, eps=1e-5)

    # Storage
    shape = (args.num_steps, args.num_envs)
    obs = torch.zeros((*shape, obs_size), device=device)
    masks = torch.zeros((*shape, sum(nvec)), dtype=torch.bool, device=device)  # MASK: stored
    actions = torch.zeros((*shape, len(nvec)), dtype=torch.long, device=device)
    rewards = torch.zeros(shape, device=device)
    dones = torch.zeros(shape, device=device)  # 1 where the step ended its episode
    advantages = torch.zeros(shape, device=device)
    recent_rewards: deque[np.ndarray] = deque(maxlen=20 * args.num_steps)  # a window, so a glitch is forgotten

    global_step = 0
    start_time = time.time()
    episodic_returns = []
    next_obs, infos = envs.reset(seed=seed)

    while global_step < args.total_timesteps:
        if args.save_model and rank == 0:  # so that a run that stops keeps its weights
            torch.save(agent.state_dict(), f"{run_dir}/model.pt")
        if args.anneal_lr:
            frac = 1.0 - global_step / args.total_timesteps
            optimizer.param_groups[0]["lr"] = frac * args.learning_rate

        # Rollout
        final_values = torch.zeros(shape, device=device)
        for step in range(args.num_steps):
            global_step += total_envs
            obs[step] = torch.tensor(next_obs)
            masks[step] = torch.tensor(infos["action_mask"])  # MASK: read anew after every step
            actions[step] = agent.act(obs[step], masks[step])  # MASK: each env under its own
            action = actions[step].cpu().numpy().reshape(envs.action_space.shape) + envs.single_action_space.start
            next_obs, reward, terminations, truncations, infos = envs.step(action)
            rewards[step] = torch.tensor(reward)
            dones[step] = torch.tensor(terminations | truncations)
            recent_rewards.append(reward)

            # A time limit is not an ending: the last state's value stands in for what was cut off.
            for i in np.flatnonzero(truncations & ~terminations):
                final_obs = torch.tensor(infos["final_obs"][i], dtype=torch.float32, device=device)
                final_values[step, i] = agent.get_value(final_obs).item()
            if rank == 0:
                for i in np.flatnonzero(terminations | truncations):
                    episode = infos["final_info"]["episode"]
                    episodic_returns.append(episode["r"][i])
                    writer.add_scalar("charts/episodic_return", episode["r"][i], global_step)
                    writer.add_scalar("charts/episodic_length", episode["l"][i], global_step)

        b_obs = obs.flatten(0, 1)  # (batch_size, obs_size)
        b_masks = masks.flatten(0, 1)
        b_actions = actions.flatten(0, 1)
        with torch.no_grad():  # in one pass, which is quicker than at every step
            b_logprobs, _, b_values = agent(b_obs, b_masks, b_actions)
            next_value = agent.get_value(torch.tensor(next_obs, dtype=torch.float32, device=device))

        # Advantages
        if args.norm_reward:  # and never clipped, which would underweight a rare one
            rewards /= (
                joint_mean(torch.tensor(np.square(recent_rewards), device=device)).sqrt() + 1e-8
            )  # RANKS: one scale
        rewards += args.gamma * final_values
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
            # RANKS: chunk() can give a rank fewer minibatches, and the others would wait for it.
            for mb_inds in torch.randperm(len(b_obs)).tensor_split(args.num_minibatches):
                mb_masks = b_masks[mb_inds]  # MASK: as sampled, or the ratio mixes two policies
                newlogprob, entropy, newvalue = model(b_obs[mb_inds], mb_masks, b_actions[mb_inds])
                logratio = newlogprob - b_logprobs[mb_inds]
                ratio = logratio.exp()

                mb_advantages = b_advantages[mb_inds]
                if args.norm_adv:  # RANKS: over the joined minibatch
                    mb_advantages = mb_advantages - joint_mean(mb_advantages)
                    mb_advantages = mb_advantages / (joint_mean(mb_advantages**2).sqrt() + 1e-8)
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
                size = loss.new_tensor(len(mb_inds))
                loss = loss * (size / joint_mean(size))  # RANKS: every transition counts the same
                optimizer.zero_grad()
                loss.backward()
                nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm)
                optimizer.step()

            approx_kl = joint_mean(ratio - 1 - logratio)  # RANKS: so that all stop together
            if args.target_kl is not None and approx_kl > args.target_kl:
                break

        # Logging. The losses are those of rank 0's part of the last minibatch.
        if rank != 0:
            continue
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
    if distributed.is_initialized():
        distributed.destroy_process_group()
    if rank != 0:
        return {"eval_return_mean": None, "global_step": global_step, "run_dir": None}
    if args.save_model:
        torch.save(agent.state_dict(), f"{run_dir}/model.pt")
    eval_args = replace(args, num_envs=total_envs)  # RANKS: its seeds follow those of all envs

    # Greedy play can loop where sampling gets through, so both are evaluated and the better counts.
    greedy = evaluate(agent.eval(), env_fn, eval_args, device, greedy=True)
    sampled = evaluate(agent, env_fn, eval_args, device, greedy=False)
    margin = 3 * np.ptp(episodic_returns or [0]) / max(args.eval_episodes, 100)  # a few episodes can miss a rare loss
    best = sampled if greedy is None or (sampled is not None and sampled > greedy + margin) else greedy
    result = {"eval_greedy_return_mean": greedy, "eval_sampled_return_mean": sampled, "eval_return_mean": best}
    for name, mean in result.items():
        if mean is not None:
            writer.add_scalar(name.replace("eval_", "eval/"), mean, global_step)
            print(f"{name}: {mean:.6g}")
    writer.close()
    if args.track:
        wandb.finish()
    return result | {"global_step": global_step, "run_dir": run_dir}


if __name__ == "__main__":
    sys.path.insert(0, "")  # so that --env-id my_env:MyEnv-v0 finds my_env.py in the current folder
    train(tyro.cli(Args, description=__doc__))
