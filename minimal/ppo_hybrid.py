"""PPO for actions with discrete and continuous parts: pick a machine, then how much to use of it.

    python ppo_hybrid.py
    python ppo_hybrid.py --env-id my_env:MyEnv-v0 --track

Actions are a Tuple of Discrete and Box parts, decided in order. The env's
`conditional_action_mask(prefix)` takes a tuple of the parts chosen so far and answers for the next:
a mask with 1 for legal, or a Box's `(low, high)`. Without it, `action_masks()` covers the Discrete
parts, side by side, and the Boxes keep their own bounds.
`grep -A1 -E 'MASK:|BOUNDS:'` shows what this adds to PPO. The default env comes with masked-rl.
Observations are used as they come, so keep them near 1.
"""

import json
import random
import sys
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

import gymnasium as gym
import numpy as np
import torch
import tyro
from torch import Tensor, nn
from torch.distributions import Beta, Categorical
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

    env_id: str = "envs:Machines-v0"  # a Gymnasium id, or module:Id to import the module first
    total_timesteps: int = 100_000  # env steps to train on, rounded up to whole rollouts
    learning_rate: float = 2e-3  # of Adam
    anneal_lr: bool = True  # lower the learning rate linearly to zero
    num_envs: int = 16  # parallel envs
    num_steps: int = 64  # steps of each env per rollout
    gamma: float = 0.99  # discount factor
    gae_lambda: float = 0.95  # lambda of generalised advantage estimation
    num_minibatches: int = 8  # minibatches per epoch
    update_epochs: int = 4  # passes over each rollout
    norm_adv: bool = False  # standardise each minibatch's advantages, which underweights rare rewards
    clip_coef: float = 0.2  # how far the probability ratio may move from 1
    clip_vloss: bool = False  # clip the change of the value too
    ent_coef: float = 0.001  # weight of the entropy bonus
    vf_coef: float = 0.5  # weight of the value loss
    max_grad_norm: float = 0.5  # limit on the gradient's norm
    target_kl: float | None = None  # end an update's epochs early above this approximate KL
    even_split: int = 0  # start from this many equal shares of a budget: one a Box, one unspent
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


def cast_inside(action: np.ndarray, low: np.ndarray, high: np.ndarray, dtype: Any) -> np.ndarray:
    """The nearest value of `dtype` inside the bounds, or just the nearest if it has none there."""
    nearest = np.clip(action, low, high).astype(dtype)
    outside = (nearest < low) | (nearest > high)  # BOUNDS: float32 can round past a float64 bound
    inward = np.nextafter(nearest, np.where(nearest < low, np.inf, -np.inf).astype(dtype))
    return np.where(outside & (low <= inward) & (inward <= high), inward, nearest)


def ask_next_part(env: Any, prefix: tuple) -> Any:
    """The mask or the bounds of the part that follows `prefix`."""
    if env.has_wrapper_attr("conditional_action_mask"):
        return env.get_wrapper_attr("conditional_action_mask")(prefix)
    if not env.has_wrapper_attr("action_masks"):
        raise ValueError("no mask: the env needs conditional_action_mask(prefix) or action_masks()")
    space = env.action_space[len(prefix)]
    if isinstance(space, gym.spaces.Box):
        if env.has_wrapper_attr("action_bounds"):
            raise ValueError("action_bounds() is not read: use conditional_action_mask(prefix)")
        return space.low, space.high
    sizes = [part.n if isinstance(part, gym.spaces.Discrete) else 0 for part in env.action_space]
    masks = np.concatenate(list(env.get_wrapper_attr("action_masks")()), axis=None)
    if len(masks) != sum(sizes):
        raise ValueError(f"the mask must be {sum(sizes)} zeros and ones, not {masks}")
    return np.split(masks, np.cumsum(sizes))[len(prefix)]


class Tidy(gym.Wrapper):
    """Stops at what would make the run wrong. Drops the env's info, since a vector env cannot batch every entry."""

    def __init__(self, env: gym.Env, allow_illegal: bool, one_player: bool) -> None:
        super().__init__(env)
        self.allow_illegal = allow_illegal
        self.one_player = one_player

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**kwargs)
        if not self.one_player and ("current_player" in info or self.has_wrapper_attr("current_player")):
            raise ValueError("the env has a current_player: use self-play, or --one-player if all turns are one side's")
        return obs, {}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if not self.allow_illegal and any(np.count_nonzero(info[key]) for key in ILLEGAL_KEYS if key in info):
            raise ValueError(f"the env reports that action {action} is illegal: fix its mask, or pass --allow-illegal")
        return obs, float(reward), terminated, truncated, {}


def make_env(
    env_id: str, video_dir: str | None = None, allow_illegal: bool = False, one_player: bool = False, **env_kwargs: Any
) -> gym.Env:
    env_kwargs |= {"render_mode": "rgb_array"} if video_dir else {}
    env: gym.Env = Tidy(gym.make(env_id, **env_kwargs), allow_illegal, one_player)
    if not isinstance(env.action_space, gym.spaces.Tuple):  # a Dict would sort the parts by name
        raise ValueError(f"the actions must be a Tuple, in order of choice, not {env.action_space}")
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


class DiscretePart(nn.Module):
    """Chooses a Discrete part. Its limits are its mask, and its action is stored one-hot."""

    def __init__(self, space: gym.spaces.Discrete, inputs: int) -> None:
        super().__init__()
        self.space = space
        self.size = int(space.n)
        self.limits_size = self.size
        self.actor = mlp(inputs + self.limits_size, self.size, std=0.01)

    def read_limits(self, answer: Any) -> np.ndarray:
        mask = np.ravel(answer).astype(np.float64)
        if len(mask) != self.size or not np.array_equal(mask, mask.astype(bool)):
            raise ValueError(f"the mask of {self.space} must be {self.size} 0s and 1s, not {mask}")
        return mask

    def act(self, x: Tensor, mask: Tensor, greedy: bool) -> Tensor:
        dist = CategoricalMasked(self.actor(x), mask)
        return nn.functional.one_hot(dist.mode if greedy else dist.sample(), self.size).float()

    def score(self, x: Tensor, mask: Tensor, one_hot: Tensor) -> tuple[Tensor, Tensor]:
        dist = CategoricalMasked(self.actor(x), mask)
        return dist.log_prob(one_hot.argmax(-1)), dist.entropy()

    def to_env(self, one_hot: np.ndarray, mask: np.ndarray) -> np.ndarray:
        return (one_hot.argmax(-1) + self.space.start).astype(self.space.dtype)


class BoxPart(nn.Module):
    """Chooses a Box part. Its limits are low, then high. Its action is 0 at low and 1 at high."""

    def __init__(self, space: gym.spaces.Box, inputs: int, later_shares: int) -> None:
        super().__init__()
        self.space = space
        self.size = gym.spaces.flatdim(space)
        self.limits_size = 2 * self.size
        self.actor = mlp(inputs + self.limits_size, 2 * self.size, std=0.01)
        # BOUNDS: start as Beta(2, 2 * later_shares), which takes one share and leaves the others.
        self.beta_shift = 2 * (later_shares - 1)

    def read_limits(self, answer: Any) -> np.ndarray:
        try:
            low, high = (np.full(self.space.shape, bound, np.float64).ravel() for bound in answer)
        except (TypeError, ValueError) as error:
            message = f"the bounds of {self.space} must be (low, high) in its shape, not {answer}"
            raise ValueError(message) from error
        if not (np.isfinite([low, high]).all() and (low <= high).all()):
            raise ValueError(f"the bounds must be finite with low <= high, not {low} and {high}")
        return np.concatenate([low, high])

    def get_distribution(self, x: Tensor) -> Beta:
        a, b = self.actor(x).chunk(2, -1)  # 2 + elu is above 1, so no density is infinite
        return Beta(2 + nn.functional.elu(a), 2 + nn.functional.elu(b + self.beta_shift))

    def act(self, x: Tensor, bounds: Tensor, greedy: bool) -> Tensor:
        low, high = bounds.chunk(2, -1)
        dist = self.get_distribution(x)
        unit = dist.mean if greedy else dist.sample().clamp(1e-6, 1 - 1e-6)  # never log(0)
        return unit.masked_fill(low == high, 0.5)  # BOUNDS: later parts must not see an unused draw

    def score(self, x: Tensor, bounds: Tensor, unit: Tensor) -> tuple[Tensor, Tensor]:
        """Rescaling would add -log(high - low) to a log-density, which cancels in PPO's ratio."""
        low, high = bounds.chunk(2, -1)
        forced = low == high  # BOUNDS: no choice, so nothing to learn
        dist = self.get_distribution(x)
        logprob = dist.log_prob(unit).masked_fill(forced, 0.0)
        entropy = dist.entropy().masked_fill(forced, 0.0)
        return logprob.sum(-1), entropy.sum(-1)

    def to_env(self, unit: np.ndarray, bounds: np.ndarray) -> np.ndarray:
        low, high = np.split(bounds, 2, -1)
        action = low + unit * (high - low)  # BOUNDS: rescale, and never clip
        return cast_inside(action, low, high, self.space.dtype).reshape(-1, *self.space.shape)


def with_limits(x: Tensor, limits: Tensor) -> Tensor:
    features = limits.sign() * limits.abs().log1p()  # BOUNDS: 1e6 must not swamp the rest
    return torch.cat([x, features.float()], -1)


class Agent(nn.Module):
    """Each part sees the observation, earlier parts' limits and actions, and its own limits."""

    def __init__(self, obs_size: int, action_space: gym.spaces.Tuple, even_split: int = 0) -> None:
        super().__init__()
        self.critic = mlp(obs_size, 1, std=1.0)
        parts: list[DiscretePart | BoxPart] = []
        inputs = obs_size
        later_shares = even_split
        for space in action_space:
            if isinstance(space, gym.spaces.Discrete):
                parts.append(DiscretePart(space, inputs))
            elif isinstance(space, gym.spaces.Box) and np.issubdtype(space.dtype, np.floating):
                later_shares = max(later_shares - 1, 1)
                parts.append(BoxPart(space, inputs, later_shares))
            else:
                raise ValueError(f"each part must be a Discrete or a Box of floats, not {space}")
            inputs += parts[-1].limits_size + parts[-1].size
        self.parts: Any = nn.ModuleList(parts)
        self.sizes = [part.size for part in parts]
        self.limits_sizes = [part.limits_size for part in parts]

    def get_value(self, x: Tensor) -> Tensor:
        return self.critic(x).squeeze(-1)

    @torch.no_grad()
    def act(self, x: Tensor, envs: list, greedy: bool = False) -> tuple[Tensor, Tensor, list]:
        """The actions and limits to store, parts side by side, and a tuple to send to each env."""
        actions = []
        all_limits = []
        prefixes: list[tuple] = [() for _ in envs]
        for part in self.parts:
            rows = []
            for env, prefix in zip(envs, prefixes):
                rows.append(part.read_limits(ask_next_part(env, prefix)))  # MASK: given the prefix
            limits = torch.tensor(np.stack(rows), device=x.device)  # (num_envs, part.limits_size)
            x = with_limits(x, limits)
            action = part.act(x, limits, greedy)  # (num_envs, part.size)
            x = torch.cat([x, action], -1)
            values = part.to_env(action.cpu().numpy(), limits.cpu().numpy())
            prefixes = [(*prefix, value) for prefix, value in zip(prefixes, values)]
            actions.append(action)
            all_limits.append(limits)
        return torch.cat(actions, -1), torch.cat(all_limits, -1), prefixes

    def score(self, x: Tensor, limits: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The log-probability and entropy of whole actions, and the value: (batch,) each."""
        value = self.get_value(x)
        logprobs = []
        entropies = []
        columns = zip(self.parts, limits.split(self.limits_sizes, -1), action.split(self.sizes, -1))
        for part, part_limits, part_action in columns:
            x = with_limits(x, part_limits)
            logprob, entropy = part.score(x, part_limits, part_action)
            x = torch.cat([x, part_action], -1)
            logprobs.append(logprob)
            entropies.append(entropy)
        return torch.stack(logprobs).sum(0), torch.stack(entropies).sum(0), value


def evaluate(agent: Agent, env_fn: Callable[[], Any], args: Args, device: torch.device, greedy: bool) -> float | None:
    """The mean return on new envs, or None if no episode is asked for or one does not end."""
    envs = [env_fn() for _ in range(min(args.num_envs, args.eval_episodes))]  # each may draw a problem when built
    returns = []
    for episode in range(args.eval_episodes):
        env = envs[episode % len(envs)]
        obs, info = env.reset(seed=args.seed + args.num_envs + episode)
        for _ in range(args.eval_max_steps):
            x = torch.tensor(obs, dtype=torch.float32, device=device).unsqueeze(0)
            _, _, [action] = agent.act(x, [env], greedy)  # MASK: here too
            obs, _, terminated, truncated, info = env.step(action)
            if terminated or truncated:
                break
        else:
            print(f"No mean return with {greedy=}: an episode outlasted --eval-max-steps. Raise that limit.")
            break
        returns.append(info["episode"]["r"])
    for env in envs:
        env.close()
    return float(np.mean(returns)) if 0 < len(returns) == args.eval_episodes else None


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

    env_fn = partial(make_env, args.env_id, allow_illegal=args.allow_illegal, one_player=args.one_player, **env_kwargs)
    env_fns = [env_fn] * args.num_envs
    if args.capture_video:
        env_fns[0] = partial(env_fn, video_dir=f"{run_dir}/videos")
    # MASK: SAME_STEP resets in an episode's last step, so no action is ever chosen for an ended episode.
    envs: Any = gym.vector.SyncVectorEnv(env_fns, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)
    obs_size = gym.spaces.flatdim(envs.single_observation_space)
    agent = Agent(obs_size, envs.single_action_space, args.even_split).to(device)
    optimizer = torch.optim.Adam(agent.parameters(), lr=args.learning_rate, eps=1e-5)

    # Storage
    shape = (args.num_steps, args.num_envs)
    obs = torch.zeros((*shape, obs_size), device=device)
    # BOUNDS: stored with the masks, in float64, since float32 could close a narrow interval
    limits = torch.zeros((*shape, sum(agent.limits_sizes)), dtype=torch.float64, device=device)
    actions = torch.zeros((*shape, sum(agent.sizes)), device=device)
    rewards = torch.zeros(shape, device=device)
    dones = torch.zeros(shape, device=device)  # 1 where the step ended its episode
    advantages = torch.zeros(shape, device=device)
    recent_rewards: deque[np.ndarray] = deque(maxlen=20 * args.num_steps)  # a window, so a glitch is forgotten

    global_step = 0
    start_time = time.time()
    episodic_returns = []
    next_obs, _ = envs.reset(seed=args.seed)

    while global_step < args.total_timesteps:
        if args.save_model:  # so that a run that stops keeps its weights
            torch.save(agent.state_dict(), f"{run_dir}/model.pt")
        if args.anneal_lr:
            frac = 1.0 - global_step / args.total_timesteps
            optimizer.param_groups[0]["lr"] = frac * args.learning_rate

        # Rollout
        final_values = torch.zeros(shape, device=device)
        for step in range(args.num_steps):
            global_step += args.num_envs
            obs[step] = torch.tensor(next_obs)
            actions[step], limits[step], chosen = agent.act(obs[step], envs.envs)
            by_part = zip(*chosen)  # `chosen` is by env
            action = tuple(np.stack(part) for part in by_part)  # a (num_envs, ...) per part
            next_obs, reward, terminations, truncations, infos = envs.step(action)
            rewards[step] = torch.tensor(reward)
            dones[step] = torch.tensor(terminations | truncations)
            recent_rewards.append(reward)

            # A time limit is not an ending: the last state's value stands in for what was cut off.
            for i in np.flatnonzero(truncations & ~terminations):
                final_obs = torch.tensor(infos["final_obs"][i], dtype=torch.float32, device=device)
                final_values[step, i] = agent.get_value(final_obs).item()
            for i in np.flatnonzero(terminations | truncations):
                episode = infos["final_info"]["episode"]
                episodic_returns.append(episode["r"][i])
                writer.add_scalar("charts/episodic_return", episode["r"][i], global_step)
                writer.add_scalar("charts/episodic_length", episode["l"][i], global_step)

        b_obs = obs.flatten(0, 1)  # (batch_size, obs_size)
        b_limits = limits.flatten(0, 1)
        b_actions = actions.flatten(0, 1)
        with torch.no_grad():  # in one pass, which is quicker than at every step
            b_logprobs, _, b_values = agent.score(b_obs, b_limits, b_actions)
            next_value = agent.get_value(torch.tensor(next_obs, dtype=torch.float32, device=device))

        # Advantages
        if args.norm_reward:  # and never clipped, which would underweight a rare one
            rewards /= np.sqrt(np.mean(np.square(recent_rewards))) + 1e-8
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
            for mb_inds in torch.randperm(len(b_obs)).chunk(args.num_minibatches):
                mb_limits = b_limits[mb_inds]  # MASK: as sampled, or the ratio mixes two policies
                newlogprob, entropy, newvalue = agent.score(b_obs[mb_inds], mb_limits, b_actions[mb_inds])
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
        columns = zip(agent.parts, b_limits.split(agent.limits_sizes, -1))
        masks = [mask for part, mask in columns if isinstance(part, DiscretePart)]
        if masks:
            writer.add_scalar("masks/legal_share", torch.cat(masks, -1).mean().item(), global_step)
        sps = int(global_step / (time.time() - start_time))
        writer.add_scalar("charts/SPS", sps, global_step)
        recent = np.mean(episodic_returns[-100:]) if episodic_returns else np.nan
        print(f"global_step={global_step}, episodic_return={recent:.4g}, SPS={sps}")

    envs.close()
    if args.save_model:
        torch.save(agent.state_dict(), f"{run_dir}/model.pt")

    # Greedy play can loop where sampling gets through, so both are evaluated and the better counts.
    greedy = evaluate(agent.eval(), env_fn, args, device, greedy=True)
    sampled = evaluate(agent, env_fn, args, device, greedy=False)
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
