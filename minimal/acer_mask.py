"""ACER with action masks, for Discrete actions (Wang et al., arXiv 1611.01224).

    python acer_mask.py
    python acer_mask.py --env-id my_env:MyEnv-v0 --track

The env gives its mask as `action_masks()` or `info["action_mask"]`, with 1 for legal, also at a
time limit. `grep MASK:` shows what masking adds to ACER.
Observations are used as they come, so keep them near 1.
"""

import json
import random
import sys
import time
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from uuid import uuid4

import gymnasium as gym
import numpy as np
import torch
import tyro
from torch import Tensor, nn
from torch.distributions import Categorical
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
    total_timesteps: int = 100_000  # env steps to train on, rounded up to whole rollouts
    learning_rate: float = 2e-3  # of Adam
    anneal_lr: bool = True  # lower the learning rate linearly to zero
    num_envs: int = 16  # parallel envs
    num_steps: int = 16  # steps of each env per rollout, which make one trajectory
    gamma: float = 0.99  # discount factor
    buffer_size: int = 20_000  # transitions in the replay buffer; a glitch in the rewards lasts as long
    learning_starts: int = 2_000  # env steps before the first replay
    replay_ratio: int = 4  # updates on replayed trajectories after the one on each rollout
    truncation: float = 10.0  # the paper's c: the limit on an importance weight
    trust_delta: float = 1.0  # the paper's delta: the limit on the KL's growth; inf for none
    tau: float = 0.01  # how far the average policy moves towards the policy at each update
    ent_coef: float = 0.03  # weight of the entropy bonus
    vf_coef: float = 0.5  # weight of the value loss
    max_grad_norm: float = 0.5  # limit on the gradient's norm
    norm_reward: bool = True  # divide rewards by the RMS of those in the replay buffer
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


def retrace(data: SimpleNamespace, q_taken: Tensor, next_values: Tensor, rho: Tensor, gamma: float) -> Tensor:
    """The targets for the Q-values of the actions taken. All are (batch, num_steps)."""
    q_ret = torch.zeros_like(q_taken)
    trace = torch.zeros_like(q_taken[:, 0])  # what the later steps add to the next state's value
    for t in reversed(range(q_taken.shape[1])):
        trace = trace.masked_fill(data.dones[:, t], 0.0)
        q_ret[:, t] = data.rewards[:, t] + gamma * (next_values[:, t] + trace)
        trace = rho[:, t].clamp(max=1.0) * (q_ret[:, t] - q_taken[:, t])
    return q_ret


def bias_correction(probs: Tensor, mu: Tensor, advantages: Tensor, truncation: float) -> Tensor:
    """Each action's weight on grad log pi that makes up for truncation. All are (..., num_actions).

    The paper's pi * max(0, 1 - c / rho), with rho = pi / mu, is max(0, pi - c * mu).
    """
    return (probs - truncation * mu).clamp(min=0.0) * advantages  # MASK: rho would be 0 / 0


def trust_region(weights: Tensor, probs: Tensor, average_probs: Tensor, delta: float) -> Tensor:
    """The direction for `probs` that is nearest to the policy gradient and keeps to the region.

    `weights` are those on grad log pi. All are (..., num_actions).
    """
    probs = probs.clamp(min=1e-8)  # MASK: so that g and k are 0, not 0 / 0, where illegal
    g = weights / probs  # the objective's gradient with respect to the probabilities
    k = -average_probs / probs  # that of KL(average policy || policy)
    excess = ((k * g).sum(-1, keepdim=True) - delta).clamp(min=0.0)
    return g - excess / k.square().sum(-1, keepdim=True) * k


def taken(per_action: Tensor, actions: Tensor) -> Tensor:
    """Picks each action's entry: (..., num_actions) and (...) give (...)."""
    return per_action.gather(-1, actions.unsqueeze(-1)).squeeze(-1)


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
        info = {} if terminated else {"action_mask": read_mask(self.env, obs, info)}  # MASK: an ending needs none
        if truncated and not terminated and not info["action_mask"].any():  # MASK: it is needed for the target
            raise ValueError("the mask is empty at a time limit: give the last state's, or set terminated")
        return obs, float(reward), terminated, truncated, info


def make_env(
    env_id: str, video_dir: str | None = None, allow_illegal: bool = False, one_player: bool = False, **env_kwargs: Any
) -> gym.Env:
    env_kwargs |= {"render_mode": "rgb_array"} if video_dir else {}
    env: gym.Env = Tidy(gym.make(env_id, **env_kwargs), allow_illegal, one_player)
    if not isinstance(env.action_space, gym.spaces.Discrete):
        raise ValueError(f"the actions must be Discrete, not {env.action_space}")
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
    def __init__(self, obs_size: int, num_actions: int) -> None:
        super().__init__()
        self.critic = mlp(obs_size, num_actions, std=1.0)
        self.actor = mlp(obs_size, num_actions, std=0.01)

    def get_distribution(self, x: Tensor, mask: Tensor) -> CategoricalMasked:
        return CategoricalMasked(self.actor(x), mask)

    def get_q_values(self, x: Tensor, mask: Tensor) -> Tensor:
        return self.critic(x).masked_fill(~mask, 0.0)  # MASK: untrained, so may be anything

    def get_value(self, x: Tensor, mask: Tensor) -> Tensor:
        """The expectation of Q under the policy, and 0 where nothing is legal."""
        probs = self.actor(x).masked_fill(~mask, -torch.inf).softmax(-1)  # MASK: over legal actions
        probs = probs.masked_fill(~mask, 0.0)  # MASK: an ending's empty mask made them NaN
        return (probs * self.get_q_values(x, mask)).sum(-1)


class ReplayBuffer:
    """A ring of transitions. The fields that `add` gets by name come back from `sample`."""

    def __init__(self, capacity: int, device: torch.device) -> None:
        self.capacity = capacity
        self.device = device
        self.added = 0
        self.fields: dict[str, np.ndarray] = {}

    def add(self, **transitions: np.ndarray) -> None:
        """Each field is (num_envs, ...)."""
        rows = (self.added + np.arange(len(transitions["actions"]))) % self.capacity
        for name, values in transitions.items():
            if name not in self.fields:
                self.fields[name] = np.zeros((self.capacity, *values.shape[1:]), values.dtype)
            self.fields[name][rows] = values
        self.added += len(rows)

    def sample(self, batch_size: int) -> SimpleNamespace:
        rows = np.random.randint(min(self.added, self.capacity), size=batch_size)
        batch = {name: torch.as_tensor(values[rows], device=self.device) for name, values in self.fields.items()}
        return SimpleNamespace(**batch)

    def reward_rms(self) -> float:
        """Rewards are divided by this, and never clipped, which would underweight a rare one."""
        return float(np.sqrt(np.mean(np.square(self.fields["rewards"][: self.added])))) + 1e-8


def acer_losses(agent: Agent, average_agent: Agent, data: SimpleNamespace, args: Args) -> tuple[Tensor, Tensor, Tensor]:
    """The policy loss, value loss and entropy. Each field of `data` is (batch, num_steps, ...)."""
    dist = agent.get_distribution(data.observations, data.masks)  # MASK: as sampled, like mu
    q_values = agent.get_q_values(data.observations, data.masks)
    q_taken = taken(q_values, data.actions)
    probs = dist.probs

    with torch.no_grad():
        values = (probs * q_values).sum(-1)
        next_values = agent.get_value(data.next_observations, data.next_masks)  # MASK: its own
        rho = taken(probs, data.actions) / taken(data.mu, data.actions)  # MASK: only taken: mu > 0
        q_ret = retrace(data, q_taken, next_values, rho, args.gamma)

        truncated = rho.clamp(max=args.truncation) * (q_ret - values)
        weights = bias_correction(probs, data.mu, q_values - values.unsqueeze(-1), args.truncation)
        weights.scatter_add_(-1, data.actions.unsqueeze(-1), truncated.unsqueeze(-1))
        average = average_agent.get_distribution(data.observations, data.masks)  # MASK: or KL = inf
        direction = trust_region(weights, probs, average.probs, args.trust_delta)

    pg_loss = -(direction * probs).sum(-1).mean()  # its gradient moves `probs` in that direction
    v_loss = 0.5 * ((q_taken - q_ret) ** 2).mean()
    return pg_loss, v_loss, dist.entropy().mean()


@torch.no_grad()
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
            dist = agent.get_distribution(x, mask)
            action = dist.mode if greedy else dist.sample()
            obs, _, terminated, truncated, info = env.step(action.item() + env.action_space.start)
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
    if args.buffer_size < args.num_envs * args.num_steps:
        raise ValueError("--buffer-size must hold a rollout: --num-envs times --num-steps")
    if not 0 < args.truncation < np.inf:
        raise ValueError(f"--truncation must be positive and finite, not {args.truncation}")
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
    num_actions = int(envs.single_action_space.n)
    agent = Agent(obs_size, num_actions).to(device)
    average_agent = deepcopy(agent)  # only its actor is used
    optimizer = torch.optim.Adam(agent.parameters(), lr=args.learning_rate, eps=1e-5)

    # Storage. A row is one env's trajectory, which may run over several episodes.
    rb = ReplayBuffer(args.buffer_size // args.num_steps, device)
    shape = (args.num_envs, args.num_steps)
    rollout = SimpleNamespace(
        observations=np.zeros((*shape, obs_size), np.float32),
        masks=np.zeros((*shape, num_actions), bool),  # MASK: stored
        mu=np.zeros((*shape, num_actions), np.float32),  # the behaviour policy's probabilities
        actions=np.zeros(shape, np.int64),
        rewards=np.zeros(shape, np.float32),
        dones=np.zeros(shape, bool),  # True where the step ended its episode
        next_observations=np.zeros((*shape, obs_size), np.float32),
        next_masks=np.zeros((*shape, num_actions), bool),  # MASK: empty after an ending
    )

    global_step = 0
    start_time = time.time()
    episodic_returns = []
    next_obs, infos = envs.reset(seed=args.seed)

    while global_step < args.total_timesteps:
        if args.save_model:  # so that a run that stops keeps its weights
            torch.save(agent.state_dict(), f"{run_dir}/model.pt")
        if args.anneal_lr:
            frac = 1.0 - global_step / args.total_timesteps
            optimizer.param_groups[0]["lr"] = frac * args.learning_rate

        # Rollout
        for step in range(args.num_steps):
            global_step += args.num_envs
            rollout.observations[:, step] = next_obs
            rollout.masks[:, step] = infos["action_mask"]
            with torch.no_grad():
                x = torch.tensor(next_obs, dtype=torch.float32, device=device)
                dist = agent.get_distribution(x, torch.tensor(infos["action_mask"], device=device))
            rollout.mu[:, step] = dist.probs.cpu().numpy()  # MASK: after masking, as sampled
            rollout.actions[:, step] = dist.sample().cpu().numpy()
            action = rollout.actions[:, step] + envs.single_action_space.start
            next_obs, reward, terminations, truncations, infos = envs.step(action)
            rollout.rewards[:, step] = reward
            rollout.dones[:, step] = terminations | truncations
            rollout.next_observations[:, step] = next_obs
            rollout.next_masks[:, step] = infos["action_mask"] & ~terminations[:, None]

            # A time limit is not an ending: the last state's value stands in for what was cut off.
            for i in np.flatnonzero(truncations & ~terminations):
                rollout.next_observations[i, step] = infos["final_obs"][i]
                rollout.next_masks[i, step] = infos["final_info"]["action_mask"][i]
            for i in np.flatnonzero(terminations | truncations):
                episode = infos["final_info"]["episode"]
                episodic_returns.append(episode["r"][i])
                writer.add_scalar("charts/episodic_return", episode["r"][i], global_step)
                writer.add_scalar("charts/episodic_length", episode["l"][i], global_step)

        # Update: once on the new trajectories, then on replayed ones
        rb.add(**vars(rollout))
        fields = {name: torch.tensor(field, device=device) for name, field in vars(rollout).items()}
        batches = [SimpleNamespace(**fields)]
        if global_step >= args.learning_starts:
            batches += [rb.sample(args.num_envs) for _ in range(args.replay_ratio)]
        for data in batches:
            if args.norm_reward:
                data.rewards /= rb.reward_rms()
            pg_loss, v_loss, entropy = acer_losses(agent, average_agent, data, args)
            loss = pg_loss - args.ent_coef * entropy + args.vf_coef * v_loss
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm)
            optimizer.step()

            for average, online in zip(average_agent.actor.parameters(), agent.actor.parameters()):
                average.data.copy_(args.tau * online.data + (1.0 - args.tau) * average.data)

        # Logging. The losses are those of the last batch.
        writer.add_scalar("charts/learning_rate", optimizer.param_groups[0]["lr"], global_step)
        writer.add_scalar("losses/value_loss", v_loss.item(), global_step)
        writer.add_scalar("losses/policy_loss", pg_loss.item(), global_step)
        writer.add_scalar("losses/entropy", entropy.item(), global_step)
        writer.add_scalar("masks/legal_share", rollout.masks.mean(), global_step)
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
