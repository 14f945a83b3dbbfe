"""Asks a live teacher for its action in each env, and checks the answers against the masks."""

import inspect
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from gymnasium.vector.utils import batch_space, iterate

from mask_tools.adapters.players import find_policy
from mask_tools.errors import InputError
from mask_tools.imitating.labels import Labels, as_indices, require_legal
from mask_tools.runs.loading import Policy
from mask_tools.stepping.envs import Envs


def raw_observations(envs: Envs) -> list[Any]:
    """As each env gave its own."""
    given = envs.query("raw_obs")
    return list(iterate(batch_space(envs.form.observation_space, envs.num_envs), given[0])) if envs.batched else given


def mask_after(envs: Envs, env: int, prefix: Any) -> np.ndarray:
    """One env's `conditional_action_mask`, even if it is in a worker."""
    prefixes: list[Any] = [None] * envs.num_envs
    prefixes[env] = np.asarray(prefix, np.int64) - envs.form.actions.start[: len(prefix)]  # type: ignore[attr-defined]
    return envs.map("answer", prefixes)[env]


def at_random(form: Any, obs: Any, mask: Any, rng: np.random.Generator) -> Any:
    """Each component is uniform among its legal values."""
    chosen: list[Any] = []
    for k, size in enumerate(form.nvec):
        if callable(mask):
            legal = mask(chosen + form.actions.start[:k])[:size]
        else:
            legal = mask[..., sum(form.nvec[:k]) :][..., :size]
        chosen.append(np.where(legal, rng.random(legal.shape), -1).argmax(-1))
    return form.to_env(np.stack(chosen, -1), mask)


class LivePlayer:
    """`name` is a place in the env, such as method:NAME, or a player as `mask_tools.play` names one."""

    def __init__(self, name: str, envs: Envs) -> None:
        self.name = name
        self.form: Any = envs.form
        self.is_conditional: bool = getattr(self.form, "asks", False)
        self.policies: list[Any] = []  # one for each env, since a policy may have a memory
        if name == "random":
            self.policies = [partial(at_random, self.form)] * envs.num_envs
        elif not name.startswith(("method:", "info:", "attr:")):
            seat: Any = SimpleNamespace(spaces=(self.form.observation_space, self.form.action_space))
            try:
                self.policies = [find_policy(name, seat) for _ in range(envs.num_envs)]
            except Exception as error:
                raise InputError(f"cannot make the teacher {name}: {type(error).__name__}: {error}") from error
        self.takes_rng = bool(self.policies) and "rng" in inspect.signature(self.policies[0]).parameters

    def answers(self, envs: Envs) -> list[Any]:
        """Each env's action, in its own numbering."""
        if not self.policies:
            answers = envs.query("look_up", self.name)
            if any(answer is None for answer in answers):
                raise InputError(f"the teacher {self.name} is not in the env, or gave None")
            if envs.batched and np.shape(answers[0])[:1] != (envs.num_envs,):
                raise InputError(f"the teacher {self.name} must give an action for each of the {envs.num_envs} envs")
            return list(answers[0]) if envs.batched else answers
        answers = []
        lengths = np.hstack(envs.query("length"))  # of the episodes so far
        for env, (policy, obs) in enumerate(zip(self.policies, raw_observations(envs))):
            mask = partial(mask_after, envs, env) if self.is_conditional else envs.now.legal[env].copy()
            if lengths[env] == 0 and hasattr(policy, "reset"):
                policy.reset()
            if envs.now.idle[env]:  # a batched env that is about to reset takes any action
                answers.append(None)
            elif isinstance(policy, Policy) and policy.args.mask_indices:  # whose call would take a list of actions
                answers.append(policy.act(obs, mask, deterministic=None))
            else:
                answers.append(policy(obs, mask, rng=envs.rng) if self.takes_rng else policy(obs, mask))
        return answers

    def label(self, envs: Envs) -> Labels:
        """For the states that the envs show now. With conditional masks, those that lead to the teacher's action."""
        answers = self.answers(envs)
        for env in np.flatnonzero(envs.now.idle).tolist():
            answers[env] = at_random(self.form, None, envs.now.legal[env], envs.rng)
        actions = np.array([self.naming(envs, env, as_indices, answer) for env, answer in enumerate(answers)])
        # An env is only asked what may follow components that are known to be legal.
        for k in range(len(self.form.nvec)) if self.is_conditional else [len(self.form.nvec) - 1]:
            if self.is_conditional:
                envs.mask_after(envs.tensor(actions[:, :k]))
            for env in range(envs.num_envs):
                self.naming(envs, env, require_legal, envs.now.legal[env], actions[env, ..., : k + 1])
        return Labels(envs.obs, envs.mask.clone(), envs.tensor(actions))

    def naming(self, envs: Envs, env: int, check: Any, *values: Any) -> Any:
        try:
            return check(self.form, *values)
        except InputError as error:
            raise InputError(f"the teacher {self.name}, in env {env} at step {envs.global_step}: {error}") from error
