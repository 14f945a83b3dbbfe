"""DDPG for continuous actions whose bounds move with the state, as in spending one's wealth.

    python ddpg_bounded.py
    python ddpg_bounded.py --env-id my_env:MyEnv-v0 --track

The env's `action_bounds()` returns this state's (low, high), as scalars or in the action's shape.
`grep BOUNDS:` shows what moving bounds add to DDPG. The default env comes with masked-rl.
Observations are used as they come, so keep them near 1. The full script scales them.
Resuming, workers, other ways to give bounds and more checks are in the full ddpg_bounded.py.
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
    eval_episodes: int = 100  # episodes of evaluation at the end, without noise
    eval_max_steps: int = 10_000  # give up on an evaluation if an episode lasts longer

    env_id: str = "envs:Savings-v0"  # a Gymnasium id, or module:Id to import the module first
    total_timesteps: int = 30_000  # env steps to train on; the schedules below count them too
    learning_rate: float = 3e-3  # of Adam
    anneal_lr: bool = True  # lower the learning rate linearly to zero
    num_envs: int = 8  # parallel envs
    buffer_size: int = 20_000  # transitions in the replay buffer; a glitch in the rewards lasts as long
    gamma: float = 0.99  # discount factor
    tau: float = 0.1  # how far the target networks move towards the online ones at each update
    batch_size: int = 256  # transitions per update
    exploration_noise: float = 0.1  # standard deviation of the noise, in half-widths of the bounds
    learning_starts: int = 1_000  # env steps of uniform random play before the first update
    train_frequency: int = 4  # env steps per critic update
    policy_frequency: int = 2  # critic updates per actor update
    saturation_coef: float = 1e-4  # weight of the penalty that keeps the sigmoid from saturating
    norm_reward: bool = True  # divide rewards by the RMS of those in the replay buffer
    allow_illegal: bool = False  # go on when the env reports an illegal action
    one_player: bool = False  # accept an env that has a current_player, and take every reward as one player's
    env_kwargs: str = "{}"  # keywords for the env, as JSON: '{"size": 8}'
    run_dir: str | None = None  # the run's folder; by default a new one under runs/


def cast_inside(action: np.ndarray, low: np.ndarray, high: np.ndarray, dtype: Any) -> np.ndarray:
    """The nearest value of `dtype` inside the bounds, or just the nearest if it has none there."""
    nearest = np.clip(action, low, high).astype(dtype)
    outside = (nearest < low) | (nearest > high)  # BOUNDS: float32 can round past a float64 bound
    inward = np.nextafter(nearest, np.where(nearest < low, np.inf, -np.inf).astype(dtype))
    return np.where(outside & (low <= inward) & (inward <= high), inward, nearest)


class UnitActions(gym.Wrapper):
    """Takes actions from 0 to 1, which say where between this state's bounds to act.

    Every such action is legal, so exploring and target actions need no clipping. What one means
    depends on the bounds, so they are appended to the observation.
    """

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        if not env.has_wrapper_attr("action_bounds"):
            raise ValueError("no action bounds: the env needs a method action_bounds()")
        self.box: Any = env.action_space
        action_size = gym.spaces.flatdim(self.box)
        obs_size = gym.spaces.flatdim(env.observation_space) + 2 * action_size
        self.action_space = gym.spaces.Box(0.0, 1.0, (action_size,))
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (obs_size,))

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**kwargs)
        self.read_bounds()
        return self.with_bounds(obs), info

    def step(self, unit: np.ndarray) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        if not np.isfinite(unit).all():
            raise ValueError("the action is not finite: check the env's values and --learning-rate")
        action = self.low + unit * (self.high - self.low)  # BOUNDS: rescale, and never clip
        action = cast_inside(action, self.low, self.high, self.box.dtype).reshape(self.box.shape)
        obs, reward, terminated, truncated, info = self.env.step(action)
        if not terminated:  # BOUNDS: a time limit needs its last bounds; an ending needs none
            self.read_bounds()
        return self.with_bounds(obs), reward, terminated, truncated, info

    def read_bounds(self) -> None:
        low, high = self.env.get_wrapper_attr("action_bounds")()
        self.low = np.full(self.box.shape, low, np.float64).ravel()
        self.high = np.full(self.box.shape, high, np.float64).ravel()
        if not (np.isfinite([self.low, self.high]).all() and (self.low <= self.high).all()):
            raise ValueError(f"the bounds must be finite with low <= high, not {low} and {high}")

    def with_bounds(self, obs: np.ndarray) -> np.ndarray:
        bounds = np.concatenate([self.low, self.high])
        features = np.sign(bounds) * np.log1p(np.abs(bounds))  # BOUNDS: 1e6 must not swamp the rest
        return np.concatenate([obs, features]).astype(np.float32)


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
            raise ValueError(
                f"the env reports that action {action} is illegal: fix its bounds, or pass --allow-illegal"
            )
        return obs, float(reward), terminated, truncated, {}


def make_env(
    env_id: str, video_dir: str | None = None, allow_illegal: bool = False, one_player: bool = False, **env_kwargs: Any
) -> gym.Env:
    env_kwargs |= {"render_mode": "rgb_array"} if video_dir else {}
    env: gym.Env = Tidy(gym.make(env_id, **env_kwargs), allow_illegal, one_player)
    space = env.action_space
    if not (isinstance(space, gym.spaces.Box) and np.issubdtype(space.dtype, np.floating)):
        raise ValueError(f"the actions must be a Box of floats, not {space}")
    if video_dir:
        env = gym.wrappers.RecordVideo(env, video_dir)
    env = gym.wrappers.RecordEpisodeStatistics(env)  # change rewards after this line, to log raw returns
    return UnitActions(gym.wrappers.FlattenObservation(env))  # a Discrete observation becomes one-hot


def layer_init(layer: nn.Linear, std: float = 2**0.5) -> nn.Linear:
    nn.init.orthogonal_(layer.weight, std)
    nn.init.zeros_(layer.bias)
    return layer


def mlp(inputs: int, outputs: int, std: float) -> nn.Sequential:
    return nn.Sequential(
        layer_init(nn.Linear(inputs, 64)),
        nn.SiLU(),
        layer_init(nn.Linear(64, 64)),
        nn.SiLU(),
        layer_init(nn.Linear(64, outputs), std),
    )


class QNetwork(nn.Module):
    def __init__(self, obs_size: int, action_size: int) -> None:
        super().__init__()
        self.network = mlp(obs_size + action_size, 1, std=1.0)

    def forward(self, x: Tensor, unit: Tensor) -> Tensor:
        centred = 4 * unit - 2  # with a spread of about 1
        return self.network(torch.cat([x, centred], -1)).squeeze(-1)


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


def explore(unit: np.ndarray, noise: float) -> np.ndarray:
    noisy = (unit + np.random.normal(0, noise / 2, unit.shape)) % 2
    return np.where(noisy > 1, 2 - noisy, noisy)  # BOUNDS: reflect, as clipping piles up on a bound


@torch.no_grad()
def evaluate(actor: nn.Module, env_fn: Callable[[], Any], args: Args, device: torch.device) -> float | None:
    """The mean return on new envs, or None if no episode is asked for or one does not end."""
    envs = [env_fn() for _ in range(min(args.num_envs, args.eval_episodes))]  # each may draw a problem when built
    returns = []
    for episode in range(args.eval_episodes):
        env = envs[episode % len(envs)]
        obs, info = env.reset(seed=args.seed + args.num_envs + episode)
        for _ in range(args.eval_max_steps):
            x = torch.tensor(obs, dtype=torch.float32, device=device).unsqueeze(0)
            obs, _, terminated, truncated, info = env.step(actor(x)[0].sigmoid().cpu().numpy())
            if terminated or truncated:
                break
        else:
            print("No mean return: an episode outlasted --eval-max-steps. Raise that limit.")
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
    # BOUNDS: SAME_STEP resets in an episode's last step, so no action is ever chosen for an ended episode.
    envs: Any = gym.vector.SyncVectorEnv(env_fns, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)
    obs_size = gym.spaces.flatdim(envs.single_observation_space)
    action_size = gym.spaces.flatdim(envs.single_action_space)
    actor = mlp(obs_size, action_size, std=0.01).to(device)  # its sigmoid is the unit action
    qf1 = QNetwork(obs_size, action_size).to(device)
    target_actor = deepcopy(actor)
    qf1_target = deepcopy(qf1)
    q_optimizer = torch.optim.Adam(qf1.parameters(), lr=args.learning_rate)
    actor_optimizer = torch.optim.Adam(actor.parameters(), lr=args.learning_rate)
    rb = ReplayBuffer(args.buffer_size, device)

    global_step = 0
    start_time = time.time()
    episodic_returns = []
    obs, _ = envs.reset(seed=args.seed)

    while global_step < args.total_timesteps:
        if args.save_model and global_step % (100 * args.num_envs) == 0:  # so that a run that stops keeps its weights
            torch.save(actor.state_dict(), f"{run_dir}/model.pt")
        if args.anneal_lr:
            frac = 1.0 - global_step / args.total_timesteps
            q_optimizer.param_groups[0]["lr"] = frac * args.learning_rate
            actor_optimizer.param_groups[0]["lr"] = frac * args.learning_rate

        # Acting
        if global_step < args.learning_starts:
            actions = np.random.random((args.num_envs, action_size))
        else:
            with torch.no_grad():
                actions = actor(torch.tensor(obs, device=device)).sigmoid().cpu().numpy()
            actions = explore(actions, args.exploration_noise)
        next_obs, rewards, terminations, truncations, infos = envs.step(actions)

        # Storage. Where an episode ended, next_obs belongs to the next one.
        real_next_obs = next_obs.copy()
        for i in np.flatnonzero(truncations & ~terminations):
            real_next_obs[i] = infos["final_obs"][i]
        rb.add(
            observations=obs,
            next_observations=real_next_obs,
            actions=actions.astype(np.float32),
            rewards=rewards.astype(np.float32),
            terminations=terminations,  # not truncations: a time limit is not an ending
        )
        obs = next_obs

        # One pass for each env step, so that the frequencies mean the same for any --num-envs.
        for _ in range(args.num_envs):
            global_step += 1
            if global_step <= args.learning_starts or global_step % args.train_frequency != 0:
                continue
            data = rb.sample(args.batch_size)
            if args.norm_reward:
                data.rewards /= rb.reward_rms()
            with torch.no_grad():
                next_actions = target_actor(data.next_observations).sigmoid()
                next_q = qf1_target(data.next_observations, next_actions)
                targets = data.rewards + args.gamma * next_q.masked_fill(data.terminations, 0.0)
            qf1_values = qf1(data.observations, data.actions)
            qf1_loss = nn.functional.mse_loss(qf1_values, targets)

            q_optimizer.zero_grad()
            qf1_loss.backward()
            q_optimizer.step()

            if global_step % (args.train_frequency * args.policy_frequency) == 0:
                logits = actor(data.observations)
                saturation = logits.square().mean()  # BOUNDS: keeps a gradient for leaving a bound
                actor_q = qf1(data.observations, logits.sigmoid()).mean()
                actor_loss = args.saturation_coef * saturation - actor_q

                actor_optimizer.zero_grad()
                actor_loss.backward()
                actor_optimizer.step()

                for target, online in zip(target_actor.parameters(), actor.parameters()):
                    target.data.copy_(args.tau * online.data + (1.0 - args.tau) * target.data)
                for target, online in zip(qf1_target.parameters(), qf1.parameters()):
                    target.data.copy_(args.tau * online.data + (1.0 - args.tau) * target.data)

            if global_step % (100 * args.train_frequency * args.policy_frequency) == 0:
                writer.add_scalar("losses/qf1_values", qf1_values.mean().item(), global_step)
                writer.add_scalar("losses/qf1_loss", qf1_loss.item(), global_step)
                writer.add_scalar("losses/actor_loss", actor_loss.item(), global_step)

        # Logging
        for i in np.flatnonzero(terminations | truncations):
            episode = infos["final_info"]["episode"]
            episodic_returns.append(episode["r"][i])
            writer.add_scalar("charts/episodic_return", episode["r"][i], global_step)
            writer.add_scalar("charts/episodic_length", episode["l"][i], global_step)
        if global_step % (100 * args.num_envs) == 0:
            lrnow = q_optimizer.param_groups[0]["lr"]
            writer.add_scalar("charts/learning_rate", lrnow, global_step)
            sps = int(global_step / (time.time() - start_time))
            writer.add_scalar("charts/SPS", sps, global_step)
            recent = np.mean(episodic_returns[-100:]) if episodic_returns else np.nan
            print(f"global_step={global_step}, episodic_return={recent:.4g}, SPS={sps}")

    envs.close()
    if args.save_model:
        torch.save(actor.state_dict(), f"{run_dir}/model.pt")
    eval_return_mean = evaluate(actor.eval(), env_fn, args, device)
    if eval_return_mean is not None:
        writer.add_scalar("eval/return_mean", eval_return_mean, global_step)
        print(f"eval_return_mean: {eval_return_mean:.6g}")
    writer.close()
    if args.track:
        wandb.finish()
    return {"eval_return_mean": eval_return_mean, "global_step": global_step, "run_dir": run_dir}


if __name__ == "__main__":
    sys.path.insert(0, "")  # so that --env-id my_env:MyEnv-v0 finds my_env.py in the current folder
    train(tyro.cli(Args, description=__doc__))
