"""Takes a script's random draws from an input, so that a file samples as the script does and holds no generator."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

TRIES = 4  # of a Gamma draw. Each fails less than 5% of the time, and if all do, the draw is about the mode


class Noise(TorchFunctionMode):
    """Inside it, torch's uniform, normal, categorical and Beta draws are made of the columns of `given`, in turn.

    `given` has a row of uniform numbers for each state or unit. `used` counts the columns that have been read.
    """

    def __init__(self, given: Tensor) -> None:
        super().__init__()
        self.given = given
        self.used = 0

    def __torch_function__(self, func: Callable, types: object, args: tuple = (), kwargs: dict | None = None) -> Any:
        ours: dict[Callable, Callable] = {
            torch.rand_like: self.uniform,
            torch.randn_like: self.standard_normal,
            torch.normal: lambda mean, std: mean + std * self.standard_normal(mean),
            torch.multinomial: self.categorical,
            torch._sample_dirichlet: self.dirichlet,  # behind Beta.sample
        }
        return ours.get(func, func)(*args, **kwargs or {})

    def uniform(self, like: Tensor) -> Tensor:
        start, self.used = self.used, self.used + int(like.numel() // self.given.shape[0])
        draws = self.columns(start, self.used)
        return draws.clamp(2**-24, 1 - 2**-24).reshape(like.shape)  # rounding to float32 can turn a draw into 1

    def columns(self, start: int, end: int) -> Tensor:
        return self.given[:, start:end]

    def standard_normal(self, like: Tensor) -> Tensor:
        """Box and Muller's method."""
        return (-2 * self.uniform(like).log()).sqrt() * (2 * math.pi * self.uniform(like)).cos()

    def categorical(self, probs: Tensor, num_samples: int, replacement: bool = False) -> Tensor:
        return (probs / -self.uniform(probs).log()).argmax(-1, keepdim=True)

    def dirichlet(self, concentration: Tensor) -> Tensor:
        return self.log_gamma(concentration).softmax(-1)

    def log_gamma(self, shape: Tensor) -> Tensor:
        """The log of a Gamma draw, by Marsaglia and Tsang's rejection method. A file cannot loop until one is accepted.

        The method needs a shape of 1 or more, so it draws for `shape + 1`, and a uniform number scales that down.
        """
        d = (shape + 2 / 3)[..., None].expand(*shape.shape, TRIES)
        x = self.standard_normal(d)
        log_v = 3 * (1 + x / (9 * d).sqrt()).clamp(min=1e-9).log()
        accepts = self.uniform(d).log() < x**2 / 2 + d * (1 - log_v.exp() + log_v)
        first = accepts.float().argmax(-1, keepdim=True)
        return (d.log() + log_v * accepts).gather(-1, first).squeeze(-1) + self.uniform(shape).log() / shape


class FreshNoise(Noise):
    """Draws each column when it is first read, so that `given` comes to hold all that the script needs."""

    def columns(self, start: int, end: int) -> Tensor:
        self.given = torch.cat([self.given, torch.rand(len(self.given), end - start)], 1)
        return super().columns(start, end)
