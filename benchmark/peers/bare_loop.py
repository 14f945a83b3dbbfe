"""Masked PPO with nothing around it: no checks, statistics, logs or checkpoints. A yardstick for speed only."""

from typing import Any

import torch
from torch import nn


def mlp(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))


def masked(logits: torch.Tensor, mask: torch.Tensor) -> Any:
    return torch.distributions.Categorical(logits=logits.masked_fill(~mask, -1e8), validate_args=False)


def learn(env: Any, total_timesteps: int, num_steps: int, update_epochs: int, num_minibatches: int) -> None:
    """`env` is batched, resets within the step and has `action_masks()`."""
    torch.set_num_threads(1)
    [inputs] = env.single_observation_space.shape
    actor = mlp(inputs, env.single_action_space.n)
    critic = mlp(inputs, 1)
    weights = [*actor.parameters(), *critic.parameters()]
    optimizer = torch.optim.Adam(weights, lr=3e-4, eps=1e-5, fused=True)
    next_obs = torch.as_tensor(env.reset(seed=0)[0])

    for _ in range(0, total_timesteps, num_steps * env.num_envs):
        with torch.no_grad():
            steps = []
            for _ in range(num_steps):
                obs = next_obs
                mask = torch.as_tensor(env.action_masks())
                policy = masked(actor(obs), mask)
                action = policy.sample()
                next_obs, reward, done = map(torch.as_tensor, env.step(action.numpy())[:3])
                steps.append((obs, mask, action, policy.log_prob(action), critic(obs).view(-1), reward, done))
            obs, masks, actions, logprobs, values, rewards, dones = map(torch.stack, zip(*steps))

            advantages = torch.zeros_like(values)
            next_value = critic(next_obs).view(-1)
            running = torch.zeros(env.num_envs)
            for t in reversed(range(num_steps)):
                discount = 0.99 * ~dones[t]
                running = rewards[t] + discount * next_value - values[t] + 0.95 * discount * running
                advantages[t] = running
                next_value = values[t]

        columns = [column.flatten(0, 1) for column in (obs, masks, actions, logprobs, advantages, advantages + values)]
        for _ in range(update_epochs):
            for indices in torch.randperm(num_steps * env.num_envs).tensor_split(num_minibatches):
                obs, mask, action, logprob, advantage, returns = (column[indices] for column in columns)
                policy = masked(actor(obs), mask)
                ratio = (policy.log_prob(action) - logprob).exp()
                advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
                pg_loss = -torch.min(advantage * ratio, advantage * ratio.clamp(0.8, 1.2)).mean()
                v_loss = 0.5 * nn.functional.mse_loss(critic(obs).view(-1), returns)
                loss = pg_loss - 0.01 * policy.entropy().mean() + 0.5 * v_loss
                optimizer.zero_grad()
                loss.backward()
                nn.utils.clip_grad_norm_(weights, 0.5)
                optimizer.step()
