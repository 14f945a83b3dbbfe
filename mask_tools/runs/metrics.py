"""The statistics about masks and bounds that scripts log. Nothing is learned from them."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from gymnasium.spaces import Discrete, Space, flatdim
from torch import Tensor

SAMPLE = 256  # states that masks/illegal_probability is worked out for, since it costs a softmax

Metrics = dict[str, Any]  # TensorBoard tag -> a number, or a tensor whose mean is logged


def mask_metrics(logits: Tensor, masks: Tensor, nvec: list[int], actions: Tensor, greedy: bool = False) -> Metrics:
    """The `masks/` tags for `Run.log`, from unmasked `logits` and their `masks`, both (batch, sum(nvec)).

    `actions` are those that were sent. With `greedy` the logits are Q-values, of which the largest would be taken.
    """
    if len(logits) == 0:  # in a game, every move may still await its outcome
        return {}
    legal = logits.new_ones(len(logits[:SAMPLE]))  # the chance of a legal action, were the mask removed
    for part, mask in zip(logits[:SAMPLE].split(nvec, -1), masks[:SAMPLE].split(nvec, -1)):
        legal *= mask.gather(-1, part.argmax(-1, keepdim=True))[:, 0] if greedy else (part.softmax(-1) * mask).sum(-1)
    sent_legal = masks.gather(-1, actions + actions.new_tensor([0, *accumulate(nvec[:-1])])).all(-1)
    return {
        "masks/legal_share": masks.count_nonzero() / masks.numel(),
        "masks/illegal_probability": 1 - legal.mean(),
        "masks/illegal_actions": (~sent_legal).sum(),
    }


def bound_metrics(actions: Tensor, bounds: Tensor, parts: Sequence[Space] = ()) -> Metrics:
    """For `Run.log`: the share of `actions` (..., size) that lie on their `bounds` (..., 2, size), where low < high.

    With the `parts` of a mixed action, also the share of the discrete parts' values that are legal.
    """
    low, high = bounds.unbind(-2)
    one_hot = [isinstance(part, Discrete) for part in parts for _ in range(flatdim(part))]
    is_discrete = torch.tensor(one_hot or [False], device=bounds.device)
    is_choice = (low < high) & ~is_discrete
    on_bound = torch.minimum(actions - low, high - actions) <= 1e-7 * (high - low)
    metrics = {"bounds/on_bound_share": (on_bound & is_choice).sum() / is_choice.sum().clamp(min=1)}
    return metrics | ({"masks/legal_share": high[..., is_discrete].mean()} if any(one_hot) else {})
