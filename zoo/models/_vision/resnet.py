"""ResNet."""

import dataclasses
import math
from typing import Any, Literal

import equinox as eqx
import jax
from jaxtyping import Array, Float, PRNGKeyArray

from zoo import nn
from zoo._base import UsageError
from zoo._kernels import Remat
from zoo._sharding import COLUMN, REPLICATED, ROW, Split
from zoo.models._config import check_config
from zoo.nn import name_statistics

State = eqx.nn.State | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class ResNetConfig:
    """The sizes of a `ResNet`. The defaults are ResNet-50's.

    Args:
        num_classes: with None, there is no head.
        in_channels: of the images.
        stem_size: the channels after the first convolution.
        hidden_sizes: the channels of each stage.
        depths: the number of residual blocks in each stage.
        block: "basic" has two convolutions, and "bottleneck" three.
        labels: the names of the classes.
        remat: what the backward pass computes again, to save memory, as in `zoo.nn.Stack`.
        extras: as JSON, what a checkpoint says beyond the model, such as how to generate. It is
            kept for export.
        origin: the name and revision of the checkpoint that the weights were read from.
    """

    num_classes: int | None = 1000
    in_channels: int = 3
    stem_size: int = 64
    hidden_sizes: tuple[int, ...] = (256, 512, 1024, 2048)
    depths: tuple[int, ...] = (3, 4, 6, 3)
    block: Literal["basic", "bottleneck"] = "bottleneck"
    labels: tuple[str, ...] | None = None
    remat: Remat = False
    extras: str | None = dataclasses.field(default=None, repr=False)
    origin: tuple[str, str | None] | None = dataclasses.field(
        default=None, repr=False, compare=False
    )

    def __post_init__(self) -> None:
        check_config(self)
        if len(self.hidden_sizes) != len(self.depths) or min(self.depths) < 1:
            raise UsageError(f"Give one positive depth for each of {self.hidden_sizes}.")
        if self.block not in ("basic", "bottleneck"):
            raise UsageError(f'block is {self.block!r}; use "basic" or "bottleneck".')


class ConvNorm(eqx.Module):
    convolution: nn.Conv2d
    norm: nn.BatchNorm

    def __init__(
        self, size: int, out: int, kernel: int, stride: int, split: Split, key: PRNGKeyArray
    ):
        std = math.sqrt(2 / (out * kernel * kernel))
        self.convolution = nn.Conv2d(
            size, out, kernel, stride, kernel // 2, False, split=split, init_std=std, key=key
        )
        self.norm = nn.BatchNorm(out)

    def __call__(self, x: Array, state: State) -> tuple[Array, State]:
        return _with_state(self.norm, self.convolution(x), state)


def _with_state(layer: Any, x: Array, state: State) -> tuple[Array, State]:
    return (layer(x), None) if state is None else layer(x, state)


class Residual(eqx.Module):
    layers: tuple[ConvNorm, ...]
    shortcut: ConvNorm | None

    def __init__(self, block: str, size: int, out: int, stride: int, key: PRNGKeyArray):
        shapes = [(size, out, 3, stride, COLUMN), (out, out, 3, 1, ROW)]
        if block == "bottleneck":
            mid = out // 4
            shapes = [(size, mid, 1, 1, ROW), (mid, mid, 3, stride, COLUMN), (mid, out, 1, 1, ROW)]
        key, *keys = jax.random.split(key, len(shapes) + 1)
        self.layers = tuple(ConvNorm(*shape, key) for shape, key in zip(shapes, keys, strict=True))
        same = size == out and stride == 1
        self.shortcut = None if same else ConvNorm(size, out, 1, stride, ROW, key)

    def __call__(self, x: Array, state: State = None) -> Any:
        y = x
        for i, layer in enumerate(self.layers):
            y, state = layer(jax.nn.relu(y) if i else y, state)
        if self.shortcut is not None:
            x, state = self.shortcut(x, state)
        return jax.nn.relu(x + y) if state is None else (jax.nn.relu(x + y), state)


class Stage(eqx.Module):
    first: Residual
    rest: nn.Stack | None

    def __init__(self, c: ResNetConfig, index: int, key: PRNGKeyArray):
        size, out = (c.stem_size, *c.hidden_sizes)[index : index + 2]
        (k1, k2), more = jax.random.split(key), c.depths[index] - 1
        self.first, self.rest = Residual(c.block, size, out, 2 if index else 1, k1), None
        if more:
            self.rest = nn.Stack(
                lambda key: Residual(c.block, out, out, 1, key), more, remat=c.remat, key=k2
            )


class ResNet(eqx.Module):
    """A residual network. `model(image)` uses the stored statistics.

    Args:
        config: a `ResNetConfig`.
        key: for the initial values.
    """

    stem: ConvNorm
    stages: tuple[Stage, ...]
    head: nn.Linear | None
    config: ResNetConfig = eqx.field(static=True)

    def __init__(self, config: ResNetConfig, *, key: PRNGKeyArray):
        k1, k2, *keys = jax.random.split(key, len(config.depths) + 2)
        stem = ConvNorm(config.in_channels, config.stem_size, 7, 2, REPLICATED, k1)
        stages = tuple(Stage(config, index, key) for index, key in enumerate(keys))
        self.stem, self.stages = name_statistics((stem, stages), "ResNet")
        width, classes = config.hidden_sizes[-1], config.num_classes
        self.head = nn.Linear(width, classes, split=ROW, key=k2) if classes else None
        self.config = config

    def features(
        self,
        image: Float[Array, "channels height width"],
        state: State = None,
        *,
        key: PRNGKeyArray | None = None,
    ) -> Any:
        """The last stage's mean over the image; with a `state`, that and the new state.

        Args:
            image: one image, channels first.
            state: from `eqx.nn.State(model)`, to train the statistics.
            key: unused.
        """
        x, state = self.stem(image, state)
        x = eqx.nn.MaxPool2d(3, 2, 1)(jax.nn.relu(x))
        for stage in self.stages:
            x, state = _with_state(stage.first, x, state)
            if stage.rest is not None:
                x, state = _with_state(stage.rest, x, state)
        return x.mean((1, 2)) if state is None else (x.mean((1, 2)), state)

    def __call__(
        self,
        image: Float[Array, "channels height width"],
        state: State = None,
        *,
        key: PRNGKeyArray | None = None,
    ) -> Any:
        """The logits, and any new state. `image`, `state` and `key` are as in `features`."""
        x, state = _with_state(self.features, image, state)
        x = x if self.head is None else self.head(x)
        return x if state is None else (x, state)
