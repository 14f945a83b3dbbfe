"""The layers that fit a network to an env's spaces: to any kind of observation, and to an action's components."""

import math

import torch
from gymnasium import spaces
from torch import Tensor, nn

from mask_tools.errors import InputError
from mask_tools.reading.observations import Joined


def input_layer(space: spaces.Space, width: int, cnn: str = "none", sparse: bool = False) -> nn.Module:
    """A network's first layer, from a batch of normalised observations to (batch, width), with no activation.

    It is an embedding for a Discrete space, and otherwise a linear layer. With `cnn` "chw" or "hwc", two small
    convolutions come first. With `sparse`, it takes what `ObsNorm(space, sparse=True)` gives.
    """
    if sparse and (cnn != "none" or isinstance(space, spaces.Discrete)):
        raise InputError(f"--sparse-obs needs an array as the observation, and no --cnn. The space is {space}")
    layer: nn.Module
    if cnn != "none":
        encoder = image_encoder(space, cnn)
        features = encoder(torch.zeros(1, *space.shape or ())).numel()
        layer = encoder.append(nn.Linear(features, width))
    elif isinstance(space, spaces.Discrete):  # a linear layer on a one-hot vector, without the products with zero
        layer = nn.Embedding(int(space.n), width)
    elif sparse or len(space.shape or ()) == 1:
        layer = nn.Linear(spaces.flatdim(space), width)
    else:
        layer = nn.Sequential(nn.Flatten(), nn.Linear(spaces.flatdim(space), width))
    for part in layer.modules():
        if isinstance(part, nn.Linear | nn.Conv2d | nn.Embedding):
            nn.init.orthogonal_(part.weight, math.sqrt(2))
        if isinstance(part, nn.Linear | nn.Conv2d) and part.bias is not None:
            nn.init.zeros_(part.bias)
    return SparseLinear(layer) if sparse and isinstance(layer, nn.Linear) else layer


class ByComponent(nn.Module):
    """Splits logits or masks (..., sum(nvec)) into (..., len(nvec), max(nvec)), padded with zeros or with False."""

    def __init__(self, nvec: list[int]) -> None:
        super().__init__()
        self.shape = (len(nvec), max(nvec))
        self.is_even = min(nvec) == max(nvec)
        columns = nn.utils.rnn.pad_sequence(torch.arange(1, sum(nvec) + 1).split(nvec), batch_first=True)
        self.columns = nn.Buffer(columns.flatten(), persistent=False)  # counted from 1, and 0 for the padding

    def forward(self, x: Tensor) -> Tensor:
        if not self.is_even:
            x = nn.functional.pad(x, (1, 0)).gather(-1, self.columns.expand(*x.shape[:-1], -1))
        return x.view(*x.shape[:-1], *self.shape)


class SparseLinear(nn.Module):
    """A linear layer that takes fewer inputs than it has. Unused blocks of weights cost no time."""

    BLOCK = 512

    def __init__(self, dense: nn.Linear) -> None:
        super().__init__()
        self.bias = dense.bias
        self.blocks = nn.ParameterList(block.contiguous() for block in dense.weight.detach().T.split(self.BLOCK))

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.bias
        for part, block in zip(x.split(self.BLOCK, -1), self.blocks):
            y = y + part @ block[: part.shape[-1]]
        return y


class ChannelsFirst(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return images.movedim(-1, 1)


class Features(nn.Flatten):
    """Flattens the last convolution's outputs, and scales them down by the root of their number.

    They are thousands, and none is negative, so Adam's steps on the next layer's weights all add up. Unscaled, they
    saturate its tanh within a few updates, and it then hears nothing else, such as the other entries of a Dict.
    """

    def __init__(self, count: int) -> None:
        super().__init__()
        self.scale = nn.Buffer(torch.tensor(2 / math.sqrt(count)))

    def forward(self, images: Tensor) -> Tensor:
        return super().forward(images) * self.scale


def convolutions(shape: tuple[int, ...], layout: str) -> nn.Sequential:
    channels, height, width = shape if layout == "chw" else (shape[2], shape[0], shape[1])
    stride = math.ceil(max(height, width) / 12)  # boards keep every cell; images shrink to 12 x 12 at most
    cnn = nn.Sequential(
        nn.Conv2d(channels, 16, 2 * stride + 1, stride, padding=stride),
        nn.ReLU(),
        nn.Conv2d(16, 16, 3, padding=1),
        nn.ReLU(),
        Features(16 * math.ceil(height / stride) * math.ceil(width / stride)),
    )
    return cnn if layout == "chw" else cnn.insert(0, ChannelsFirst())


class ImagesAndRest(nn.Module):
    """For --cnn on a Dict: each image goes through convolutions of its own, and the other entries join after them."""

    def __init__(self, space: Joined, layout: str) -> None:
        super().__init__()
        self.space = space
        self.encoders = nn.ModuleList(
            convolutions(shape, layout) if len(shape) == 3 else nn.Flatten() for shape in space.shapes.values()
        )

    def forward(self, obs: Tensor) -> Tensor:
        entries = self.space.split(obs).values()
        return torch.cat([encoder(entry) for encoder, entry in zip(self.encoders, entries)], -1)


def image_encoder(space: spaces.Space, layout: str) -> nn.Sequential:
    """From a batch of observations to a flat vector of features for each. `layout` is "chw" or "hwc"."""
    shape = space.shape or ()
    if len(shape) == 3:
        return convolutions(shape, layout)
    if isinstance(space, Joined) and any(len(entry) == 3 for entry in space.shapes.values()):
        return nn.Sequential(ImagesAndRest(space, layout))
    raise InputError(f"--cnn needs a Box observation with 3 dimensions, alone or in a Dict, not {space}")
