"""Double DQN with action masks, for Discrete actions.

    python dqn_mask.py
    python dqn_mask.py --env-id my_env:MyEnv-v0 --track

The env gives its mask as `action_masks()` or `info["action_mask"]`, with 1 for legal, also at a time limit.
`grep MASK:` shows what masking adds to DQN.
Observations are used as they come, so keep them near 1. The full script scales them.
Resuming, workers, games, other mask conventions and more checks are in the full dqn_mask.py.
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
    eval_episodes: int = 100  # episodes of evaluation at the end, played greedily and again by sampling
    eval_max_steps: int = 10_000  # give up on an evaluation if an episode lasts longer

    env_id: str = "Taxi-v4"  # a Gymnasium id, or module:Id to import the module first
    total_timesteps: int = 100_000  # env steps to train on; the schedules below count them too
    learning_rate: float = 2e-3  # of Adam
    anneal_lr: bool = True  # lower the learning rate linearly to zero
    num_envs: int = 16  # parallel envs
    buffer_size: int = 20_000  # transitions in the replay buffer; a glitch in the rewards lasts as long
    gamma: float = 0.99  # discount factor
    tau: float = 1.0  # how far the target network moves towards the online one when it is updated
    target_network_frequency: int = 100  # env steps between updates of the target network
    batch_size: int = 256  # transitions per update
    start_e: float = 1.0  # epsilon at the start
    end_e: float = 0.05  # epsilon at the end
    exploration_fraction: float = 0.5  # the share of --total-timesteps over which epsilon falls
    learning_starts: int = 2_000  # env steps of random legal play before the first update
    train_frequency: int = 16  # env steps per update
    double_q: bool = True  # the online network picks the next action, and the target values it
    norm_reward: bool = True  # divide rewards by the RMS of those in the replay buffer
    allow_illegal: bool = False  # go on when the env reports an illegal action
    one_player: bool = False  # accept an env that has a current_player, and take every reward as one player's
    env_kwargs: str = "{}"  # keywords for the env, as JSON: '{"size": 8}'
    run_dir: str | None = None  # the run's folder; by default a new one under runs/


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


class QNetwork(nn.Module):
    def __init__(self, obs_size: int, num_actions: int) -> None:
        super().__init__()
        self.network = nn.Sequential(
            layer_init(nn.Linear(obs_size, 128)),
            nn.Tanh(),  # after a one-hot input, ReLUs can all die for some states
            layer_init(nn.Linear(128, 128)),
            nn.ReLU(),
            layer_init(nn.Linear(128, num_actions), std=0.1),
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.network(x.float())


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


def masked_argmax(scores: Tensor, mask: Tensor) -> Tensor:
    return scores.masked_fill(~mask, -torch.inf).argmax(-1)  # MASK: a finite fill could still win


def epsilon_greedy(q_values: Tensor, mask: Tensor, epsilon: float) -> Tensor:
    """Actions (num_envs,) from Q-values and masks (num_envs, num_actions)."""
    if not mask.any(-1).all():
        raise ValueError("the mask is empty: a decision needs at least one legal action")
    if not q_values.isfinite().all():
        raise ValueError("the Q-values are not finite: check the env's values and --learning-rate")
    greedy_actions = masked_argmax(q_values, mask)  # MASK: the best legal action
    random_actions = masked_argmax(torch.rand_like(q_values), mask)  # MASK: uniform over the legal
    explore = torch.rand(len(mask), device=mask.device) < epsilon
    return torch.where(explore, random_actions, greedy_actions)


def td_target(data: SimpleNamespace, chooser_q: Tensor, target_q: Tensor, gamma: float) -> Tensor:
    """The reward plus the discounted `target_q` of the next action that `chooser_q` likes best."""
    next_actions = masked_argmax(chooser_q, data.next_masks)  # MASK: illegal Qs are never trained
    next_values = target_q.gather(1, next_actions.unsqueeze(1)).squeeze(1)
    return data.rewards + gamma * next_values.masked_fill(data.terminations, 0.0)


@torch.no_grad()
def evaluate(
    q_network: QNetwork, env_fn: Callable[[], Any], args: Args, device: torch.device, greedy: bool
) -> float | None:
    """The mean return on new envs, or None if no episode is asked for or one does not end."""
    envs = [env_fn() for _ in range(min(args.num_envs, args.eval_episodes))]  # each may draw a problem when built
    returns = []
    for episode in range(args.eval_episodes):
        env = envs[episode % len(envs)]
        obs, info = env.reset(seed=args.seed + args.num_envs + episode)
        for _ in range(args.eval_max_steps):
            x = torch.tensor(obs, dtype=torch.float32, device=device).unsqueeze(0)
            mask = torch.tensor(info["action_mask"], device=device).unsqueeze(0)  # MASK: here too
            action = epsilon_greedy(q_network(x), mask, 0.0 if greedy else args.end_e)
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
    q_network = QNetwork(obs_size, envs.single_action_space.n).to(device)
    target_network = deepcopy(q_network)
    optimizer = torch.optim.Adam(q_network.parameters(), lr=args.learning_rate)
    rb = ReplayBuffer(args.buffer_size, device)

    global_step = 0
    start_time = time.time()
    episodic_returns = []
    obs, infos = envs.reset(seed=args.seed)

    while global_step < args.total_timesteps:
        if args.save_model and global_step % (100 * args.num_envs) == 0:  # so that a run that stops keeps its weights
            torch.save(q_network.state_dict(), f"{run_dir}/model.pt")
        if args.anneal_lr:
            frac = 1.0 - global_step / args.total_timesteps
            optimizer.param_groups[0]["lr"] = frac * args.learning_rate

        # Acting
        duration = max(args.exploration_fraction * args.total_timesteps, 1)
        epsilon = args.start_e + min(global_step / duration, 1) * (args.end_e - args.start_e)
        if global_step < args.learning_starts:
            epsilon = 1.0
        masks = torch.tensor(infos["action_mask"], device=device)  # MASK: one row for each env
        with torch.no_grad():
            q_values = q_network(torch.tensor(obs, device=device))
        actions = epsilon_greedy(q_values, masks, epsilon).cpu().numpy()
        env_actions = actions + envs.single_action_space.start
        next_obs, rewards, terminations, truncations, infos = envs.step(env_actions)

        # Storage. Where an episode ended, next_obs and its mask belong to the next one.
        real_next_obs = next_obs.copy()
        next_masks = infos["action_mask"].copy()
        for i in np.flatnonzero(truncations & ~terminations):
            real_next_obs[i] = infos["final_obs"][i]
            next_masks[i] = infos["final_info"]["action_mask"][i]  # MASK: the final state's own
        rb.add(
            observations=obs.astype(np.float32),
            next_observations=real_next_obs.astype(np.float32),
            next_masks=next_masks,  # MASK: for the target
            actions=actions,
            rewards=rewards.astype(np.float32),
            terminations=terminations,  # not truncations: a time limit is not an ending
        )
        obs = next_obs

        # One pass for each env step, so that the frequencies mean the same for any --num-envs.
        for _ in range(args.num_envs):
            global_step += 1
            if global_step > args.learning_starts and global_step % args.train_frequency == 0:
                data = rb.sample(args.batch_size)
                if args.norm_reward:
                    data.rewards /= rb.reward_rms()
                with torch.no_grad():
                    target_q = target_network(data.next_observations)
                    chooser_q = q_network(data.next_observations) if args.double_q else target_q
                    targets = td_target(data, chooser_q, target_q, args.gamma)
                old_val = q_network(data.observations).gather(1, data.actions.unsqueeze(1))
                loss = nn.functional.mse_loss(old_val.squeeze(1), targets)

                optimizer.zero_grad()
                loss.backward()
                optimizer.step()

                if global_step % (100 * args.train_frequency) == 0:
                    writer.add_scalar("losses/td_loss", loss.item(), global_step)
                    writer.add_scalar("losses/q_values", old_val.mean().item(), global_step)

            if global_step % args.target_network_frequency == 0:
                for target, online in zip(target_network.parameters(), q_network.parameters()):
                    target.data.copy_(args.tau * online.data + (1.0 - args.tau) * target.data)

        # Logging
        for i in np.flatnonzero(terminations | truncations):
            episode = infos["final_info"]["episode"]
            episodic_returns.append(episode["r"][i])
            writer.add_scalar("charts/episodic_return", episode["r"][i], global_step)
            writer.add_scalar("charts/episodic_length", episode["l"][i], global_step)
        if global_step % (100 * args.num_envs) == 0:
            writer.add_scalar("charts/learning_rate", optimizer.param_groups[0]["lr"], global_step)
            writer.add_scalar("charts/epsilon", epsilon, global_step)
            writer.add_scalar("masks/legal_share", masks.float().mean().item(), global_step)
            sps = int(global_step / (time.time() - start_time))
            writer.add_scalar("charts/SPS", sps, global_step)
            recent = np.mean(episodic_returns[-100:]) if episodic_returns else np.nan
            print(f"global_step={global_step}, episodic_return={recent:.4g}, SPS={sps}")

    envs.close()
    if args.save_model:
        torch.save(q_network.state_dict(), f"{run_dir}/model.pt")

    # Greedy play can loop where sampling gets through, so both are evaluated and the better counts.
    greedy = evaluate(q_network.eval(), env_fn, args, device, greedy=True)
    sampled = evaluate(q_network, env_fn, args, device, greedy=False)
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
