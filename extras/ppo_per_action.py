"""Masked PPO in which action i picks item i of the observation: a job, a crate, a city. One network scores all items.

    python extras/ppo_per_action.py
    python extras/ppo_per_action.py --env-id envs:Packing-v0 --num-envs 16 --attention --eval-best-of 16

The items are the rows of an array or of a Dict's entries, a Sequence, or a Graph's nodes. Their order and number mean
nothing to the weights, which therefore run on other sizes. `grep ITEMS:` lists what differs from ppo_mask.py.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.distributions import Categorical
from torch.utils.checkpoint import checkpoint

sys.path.append(str(Path(__file__).parent.parent))  # finds mask_tools in a clone that is not installed

from mask_tools import InputError, ItemArgs, ItemSpace, ObsNorm, Policy, RewardScale, Run, SavedRun, Step, mask_metrics


@dataclass
class Args(ItemArgs):  # ItemArgs has the flags for the env, wandb, checkpoints and evaluation
    algorithm = "ppo_per_action"  # names this script in its checkpoints
    # When a checkpoint is opened, these flags come from it, since they give its weights their meaning.
    network_flags = ("rows", "hidden_sizes", "attention", "hide_masked", "norm_obs", "norm_reward")

    exp_name: str = Path(__file__).stem  # name of the experiment, part of the run's name
    env_id: str = "envs.job_shop:JobShop"  # Gymnasium id, module:Id, module:Class or module:factory
    total_timesteps: int = 300_000  # env steps to train on, such as 1e6
    learning_rate: float = 2e-3  # of Adam
    anneal_lr: bool = True  # lower the learning rate and --mask-ent-coef linearly to zero
    num_envs: int = 128  # parallel envs
    num_steps: int = 32  # steps of each env per rollout
    gamma: float = 0.99  # discount factor
    gae_lambda: float = 0.95  # lambda of generalised advantage estimation
    num_minibatches: int = 8  # minibatches per epoch
    update_epochs: int = 2  # passes over each rollout
    norm_adv: bool = False  # standardise each minibatch's advantages, which underweights rare rewards
    clip_coef: float = 0.2  # how far the probability ratio may move from 1
    clip_vloss: bool = False  # clip the change of the value too
    mask_ent_coef: float = 0.003  # weight of the entropy, as a share of its maximum under the mask
    ent_coef: float | None = None  # CleanRL's plain entropy bonus, in place of that one
    vf_coef: float = 0.5  # weight of the value loss
    max_grad_norm: float = 0.5  # limit on the gradient's norm
    target_kl: float | None = None  # end an update's epochs early above this approximate KL

    hidden_sizes: tuple[int, ...] = (48, 48)  # layer widths. In each but the first, the items look at each other
    attention: bool = False  # they look by attention, not at their mean. A Graph's nodes attend to their neighbours
    hide_masked: bool = False  # treat every masked item as padding, and not only those that are all zero
    norm_obs: bool = True  # centre and scale observations by their running statistics
    norm_reward: bool = True  # divide rewards by the recent size of returns; the logs keep raw ones


class CategoricalMasked(Categorical):
    """A Categorical over the actions where `mask` is True. Both are (..., num_actions)."""

    def __init__(self, logits: Tensor, mask: Tensor) -> None:
        self.mask = mask
        logits = logits + torch.where(mask, 0.0, -torch.inf)  # MASK: probability and gradient exactly 0
        super().__init__(logits=logits, validate_args=False)  # `envs` has already raised if no action is legal

    def sample(self) -> Tensor:  # type: ignore[override]
        gumbel = -torch.log(-torch.log(torch.rand_like(self.logits).clamp(min=1e-20)))
        return (self.logits + gumbel).argmax(-1)  # the Gumbel-max trick: exact, and quicker than torch's own

    def entropy(self) -> Tensor:
        logprobs = self.logits.nan_to_num(neginf=0.0)  # MASK: an illegal action adds 1 * 0, not 0 * -inf = NaN
        return -(logprobs.exp() * logprobs).sum(-1)


def layer_init(layer: nn.Linear, std: float = 2**0.5) -> nn.Linear:
    nn.init.orthogonal_(layer.weight, std)
    nn.init.zeros_(layer.bias)
    return layer


class Inputs(NamedTuple):
    """A batch of observations as the networks take it. Graphs are joined into one, with all their edges in a list."""

    items: Tensor  # (batch, num_items, features)
    present: Tensor  # (batch, num_items), False for padding
    ends: Tensor | None = None  # (num_edges, 2), each edge's source and target among batch * num_items nodes
    shares: Tensor | None = None  # (num_edges,), 1 for a single edge, 1 / k for k parallel ones, and 0 for padding
    edges: Tensor | None = None  # (num_edges, edge features)


def mean_over_items(x: Tensor, present: Tensor) -> Tensor:
    """From (batch, num_items, width) to (batch, 1, width)."""
    weights = present / present.sum(-1, keepdim=True).clamp(min=1)  # ITEMS: padding weighs nothing, and is not counted
    return weights[:, None] @ x


class Pool(nn.Module):
    """What each item hears of the others is their mean."""

    def __init__(self, width: int, next_width: int, obs_space: ItemSpace) -> None:
        super().__init__()
        self.own = layer_init(nn.Linear(width, next_width), 1.0)
        self.others = layer_init(nn.Linear(width, next_width), 1.0)

    def forward(self, x: Tensor, inputs: Inputs) -> Tensor:
        return self.own(x) + self.others(mean_over_items(x, inputs.present))


class Attend(nn.Module):
    """Each item attends to the others with four heads. In a Graph, two look back along the edges and two forward."""

    def __init__(self, width: int, next_width: int, obs_space: ItemSpace) -> None:
        super().__init__()
        if next_width % 4:
            raise InputError(f"each but the first of --hidden-sizes must be a multiple of 4 heads, unlike {next_width}")
        self.own = layer_init(nn.Linear(width, next_width), 1.0)
        self.query_key_value = layer_init(nn.Linear(width, 3 * next_width), 1.0)
        if obs_space.is_graph:
            self.edge = nn.Linear(obs_space.edge_features + 1, next_width, bias=False)

    def forward(self, x: Tensor, inputs: Inputs) -> Tensor:
        qkv = self.query_key_value(x).unflatten(-1, (3, 4, -1))  # (batch, num_items, 3, heads, size)
        if inputs.ends is None:
            query, key, value = qkv.permute(2, 0, 3, 1, 4)
            allowed = inputs.present[:, None, None]  # ITEMS: none attends to padding
            heard = nn.functional.scaled_dot_product_attention(query, key, value, allowed).transpose(1, 2)
        else:
            qkv_back, qkv_forward = qkv.flatten(0, 1).chunk(2, -2)
            edges_back, edges_forward = self.edge(inputs.edges).unflatten(-1, (4, -1)).chunk(2, -2)
            source, target = inputs.ends.unbind(-1)
            back = attend_along_edges(qkv_back, edges_back, target, source, inputs.shares)
            forward = attend_along_edges(qkv_forward, edges_forward, source, target, inputs.shares)
            heard = torch.cat([back, forward], -2)
        return self.own(x) + heard.reshape(*x.shape[:2], -1)


def attend_along_edges(qkv: Tensor, edges: Tensor, node: Tensor, neighbour: Tensor, shares: Any) -> Tensor:
    """Sparse attention, in which edge e lets `node[e]` hear `neighbour[e]` and the edge's own features."""
    query, key, value = qkv.unbind(1)  # (num_nodes, heads, size), while `edges` is (num_edges, heads, size)
    keys = key.index_select(0, neighbour) + edges
    values = value.index_select(0, neighbour) + edges
    scores = (query.index_select(0, node) * keys).sum(-1, keepdim=True) / query.shape[-1] ** 0.5
    scores = scores + shares.log()[:, None, None]

    # A softmax over each node's edges. Less the node's highest score, no exp overflows and the total is at least 1.
    zeros = torch.zeros_like(query[..., :1])
    highest = (zeros - 1e30).scatter_reduce(0, node[:, None, None].expand_as(scores), scores.detach(), "amax")
    weights = (scores - highest[node]).exp()
    totals = zeros.index_add(0, node, weights).clamp(min=0.5)  # padding has no edges, and so a total of 0
    return torch.zeros_like(query).index_add(0, node, weights * values) / totals


class Network(nn.Module):
    """ITEMS: the same weights make one number of each item, (batch, num_items, 1)."""

    def __init__(self, obs_space: ItemSpace, std: float, args: Args) -> None:
        super().__init__()
        layer = Attend if args.attention or obs_space.is_graph else Pool
        self.first = layer_init(nn.Linear(obs_space.features + 1, args.hidden_sizes[0]))
        self.layers = nn.ModuleList(layer(*widths, obs_space) for widths in pairwise(args.hidden_sizes))
        self.last = layer_init(nn.Linear(args.hidden_sizes[-1], 1), std)

    def forward(self, inputs: Inputs) -> Tensor:
        x = self.first(inputs.items).relu()
        for layer in self.layers:
            x = layer(x, inputs).relu()
        return self.last(x)


class Agent(nn.Module):
    def __init__(self, obs_space: ItemSpace, args: Args) -> None:
        super().__init__()
        self.obs_space = obs_space
        self.hide_masked = args.hide_masked
        self.normalise = ObsNorm(obs_space.item_space, args.norm_obs)  # ITEMS: one for all, or their order would matter
        self.actor = Network(obs_space, 0.01, args)
        self.critic = Network(obs_space, 1.0, args)
        if obs_space.is_graph:
            self.normalise_edges = ObsNorm(obs_space.edge_space, args.norm_obs)

    def items(self, obs: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """The items' raw features, and which items are no padding."""
        items, filled = self.obs_space.items(obs)
        return items, mask if self.hide_masked else mask | filled

    def update_statistics(self, obs: Tensor, mask: Tensor) -> None:
        items, present = self.items(obs, mask)
        self.normalise.update(items[present])
        if self.obs_space.is_graph:
            _, _, given, edges = self.obs_space.edges(obs)
            self.normalise_edges.update(edges[given])

    def inputs(self, obs: Tensor, mask: Tensor) -> Inputs:
        items, present = self.items(obs, mask)
        items = torch.cat([self.normalise(items), mask[..., None]], -1)  # MASK: an item is told whether it is legal
        if not self.obs_space.is_graph:
            return Inputs(items, present)
        ends, shares, given, edges = self.obs_space.edges(obs)  # all but the given ones are self-loops or padding
        edges = torch.cat([self.normalise_edges(edges), given[..., None]], -1) * given[..., None]
        first_node = torch.arange(mask.shape[0], device=mask.device) * mask.shape[1]
        ends = (ends + first_node[:, None, None]).flatten(0, 1)
        shares = shares.flatten() * present.flatten()[ends].all(-1)
        return Inputs(items, present, ends, shares, edges.flatten(0, 1))

    def get_logits(self, inputs: Inputs) -> Tensor:
        return self.actor(inputs).squeeze(-1)

    def get_value(self, inputs: Inputs) -> Tensor:
        return mean_over_items(self.critic(inputs), inputs.present).flatten()

    def in_pieces(self, head: Callable[[Inputs], Tensor], obs: Tensor, mask: Tensor) -> Tensor:
        """ITEMS: `head` of a batch. A large one goes in pieces, whose activations the backward pass computes again."""
        size = max(1, 250_000 // obs.shape[1])  # observations in a piece
        if len(obs) <= size:
            return head(self.inputs(obs, mask))
        pieces = zip(obs.split(size), mask.split(size))
        return torch.cat([checkpoint(self.in_pieces, head, *piece, use_reentrant=False) for piece in pieces])

    def distribution(self, logits: Tensor, mask: Tensor) -> CategoricalMasked:
        return CategoricalMasked(logits[:, None], mask[:, None])  # an action has one component

    @torch.no_grad()
    def act(self, obs: Tensor, mask: Tensor, greedy: bool = False) -> Tensor:
        """Actions (batch, 1). Training, evaluation, `load` and export all act through this."""
        dist = self.distribution(self.get_logits(self.inputs(obs, mask)), mask)
        return dist.mode if greedy else dist.sample()


def gae(steps: Step, rewards: Tensor, values: Tensor, next_values: Tensor, args: Args) -> Tensor:
    """All are (num_steps, num_envs). A time limit is `done` but not `terminated`, so it bootstraps."""
    deltas = rewards + args.gamma * next_values * ~steps.terminated - values
    decay = args.gamma * args.gae_lambda * ~steps.done
    advantages = deltas.clone()
    for t in reversed(range(len(deltas) - 1)):
        advantages[t] += decay[t] * advantages[t + 1]
    return advantages


def update(agent: Agent, optimizer: torch.optim.Optimizer, batch: list[Tensor], frac: float, args: Args) -> dict:
    """Several epochs on one batch. As in CleanRL, the logged losses are those of the last minibatch."""
    clipfracs = []
    for _ in range(args.update_epochs):
        for mb_inds in torch.randperm(len(batch[0]), device=batch[0].device).chunk(args.num_minibatches):
            obs, mask, action, logprob, value, advantage = (field[mb_inds] for field in batch)
            logits = agent.in_pieces(agent.get_logits, obs, mask)
            dist = agent.distribution(logits, mask)  # MASK: the mask that was stored when sampling
            entropy = dist.entropy().sum(-1)
            logratio = dist.log_prob(action).sum(-1) - logprob
            ratio = logratio.exp()
            clipfracs.append(((ratio - 1).abs() > args.clip_coef).float().mean())

            returns = value + advantage
            if args.norm_adv and len(mb_inds) > 1:
                advantage = (advantage - advantage.mean()) / (advantage.std(correction=0) + 1e-8)
            clipped = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
            pg_loss = -torch.min(advantage * ratio, advantage * clipped).mean()

            newvalue = agent.in_pieces(agent.get_value, obs, mask)
            v_error = (newvalue - returns) ** 2
            if args.clip_vloss:
                v_clipped = newvalue.clamp(value - args.clip_coef, value + args.clip_coef)
                v_error = torch.max(v_error, (v_clipped - returns) ** 2)
            v_loss = 0.5 * v_error.mean()

            # MASK: the maximum entropy, log(legal actions), varies by state and task. Divided by it, one weight suits
            # them all. The clamp is for forced moves, whose maximum is 0.
            max_entropy = dist.mask.sum(-1).log().sum(-1)
            mask_ent_coef = frac * args.mask_ent_coef / max_entropy.clamp(min=1)
            ent_coef = mask_ent_coef if args.ent_coef is None else args.ent_coef
            loss = pg_loss - (ent_coef * entropy).mean() + args.vf_coef * v_loss

            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm)
            optimizer.step()

        approx_kl = (ratio - 1 - logratio).mean()
        if args.target_kl is not None and approx_kl > args.target_kl:
            break
    return {
        "losses/policy_loss": pg_loss,
        "losses/value_loss": v_loss,
        "losses/entropy": entropy.mean(),
        "losses/old_approx_kl": -logratio.mean(),
        "losses/approx_kl": approx_kl,
        "losses/clipfrac": torch.stack(clipfracs).mean(),
    }


def train(args: Args) -> dict:
    """Trains, evaluates, and returns what result.json holds."""
    # MASK: the critic sees the mask too, so the value of a state that a time limit cuts off needs that state's.
    with Run(args, needs_next_mask=True) as run:  # the folder, envs, seeds and logs; it saves however it ends
        args, envs = run.args, run.envs  # with a checkpoint's network_flags; with the current `obs` and `mask`
        agent = Agent(cast(ItemSpace, envs.obs_space), args).to(run.device)
        agent.update_statistics(envs.obs, envs.mask)
        reward_scale = RewardScale(args.gamma, args.norm_reward)
        optimizer = torch.optim.Adam(agent.parameters(), lr=args.learning_rate, eps=1e-5, fused=True)
        run.restore(agent=agent, optimizer=optimizer, reward_scale=reward_scale)  # what checkpoints hold

        while run.should_train():
            frac = 1.0 - envs.global_step / args.total_timesteps if args.anneal_lr else 1.0
            if args.anneal_lr:
                optimizer.param_groups[0]["lr"] = frac * args.learning_rate

            rollout = []
            for _ in range(args.num_steps):
                action = agent.act(envs.obs, envs.mask)  # MASK: each env under its own
                rollout.append(envs.step(action))  # an env whose episode ends is reset
            steps = Step.stack(rollout)  # fields such as obs, mask, action and reward: (num_steps, num_envs, ...)
            reward_scale.update(steps)

            with torch.no_grad():
                values = torch.stack([agent.in_pieces(agent.get_value, s.obs, s.mask) for s in rollout])
                next_values = torch.stack([agent.in_pieces(agent.get_value, s.next_obs, s.next_mask) for s in rollout])
                advantages = gae(steps, reward_scale(steps.reward), values, next_values, args)

                # `valid` is False only on a step that a vector env spends on its reset. Indexing flattens.
                columns = (steps.obs, steps.mask, steps.action, values, advantages)
                obs, masks, actions, values, advantages = (column[steps.valid] for column in columns)
                logits = agent.in_pieces(agent.get_logits, obs, masks)
                metrics = mask_metrics(logits, masks, envs.nvec, actions)
                logprobs = agent.distribution(logits, masks).log_prob(actions).sum(-1)

            metrics |= update(agent, optimizer, [obs, masks, actions, logprobs, values, advantages], frac, args)
            agent.update_statistics(obs, masks)  # only now, so that sampling and the update saw the same inputs

            returns = values + advantages
            metrics["losses/explained_variance"] = 1 - advantages.var(correction=0) / returns.var(correction=0)
            metrics["charts/learning_rate"] = optimizer.param_groups[0]["lr"]
            run.log(metrics)  # also evaluates and saves, when either is due
        return run.finish()  # MASK: the evaluation goes through `agent.act`, so it is masked too


def load(run_dir: str | Path, env: Any = None, best: bool = False) -> Policy:
    """A trained `policy(obs, mask)`, for observations and masks as the env gives them."""
    saved = SavedRun(Args, run_dir, env, best)
    return saved.policy(Agent(saved.obs_space, saved.args))


def load_agent(run_dir: str | Path, env: Any = None, best: bool = False) -> tuple[Agent, Callable, Args]:
    """Returns the trained agent, a function from the env's observation to its input array, and its training flags."""
    policy = load(run_dir, env, best)
    return policy.agent, policy.observations, policy.args


if __name__ == "__main__":
    train(Args.from_command_line(__doc__))
