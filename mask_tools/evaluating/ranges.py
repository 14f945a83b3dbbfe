"""Refuses inputs that mostly lie far outside those of training, as when an env's units have changed."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from mask_tools.errors import InputError
from mask_tools.networks.obs_norm import ObsNorm

FAR = 10  # widths of training's range


class RangeWatch:
    """Counts over all the calls that it is attached for, so that a glitch among good inputs passes."""

    def __init__(self, agent: nn.Module) -> None:
        self.norms = [module for module in agent.modules() if isinstance(module, ObsNorm) and not module.discrete]
        self.far = 0
        self.seen = 0

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as stack:
            for norm in self.norms:
                stack.enter_context(norm.register_forward_pre_hook(self.count))
            yield

    def count(self, norm: Any, inputs: tuple[Tensor]) -> None:
        [obs] = inputs
        width = norm.high - norm.low
        has_unit = (width > 0) & ~((norm.low == 0) & (norm.high == 1))  # unlike a constant or a flag
        counted = has_unit & (obs != 0)  # 0 is the same in any unit, and is what padding holds
        is_far = counted & ((obs < norm.low - FAR * width) | (obs > norm.high + FAR * width))
        self.far += int(is_far.sum())
        self.seen += int(counted.sum())
        if is_far.any() and self.far > self.seen / 2:
            value, low, high = (tensor.expand_as(obs)[is_far][0].item() for tensor in (obs, norm.low, norm.high))
            raise InputError(
                f"most inputs lie far outside those of training, such as {value:.6g} where it saw {low:.6g} to "
                f"{high:.6g}, so the policy would not play well. Rescale them to training's units, or train on these"
            )
