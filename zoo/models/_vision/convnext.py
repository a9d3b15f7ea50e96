"""ConvNeXt."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from zoo import nn
from zoo._base import UsageError
from zoo._kernels import Remat
from zoo.models._config import ACTIVATIONS, check_config
from zoo.nn import call_part, dropped_at_random, split_key


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConvNeXtConfig:
    """The sizes of a `ConvNeXt`. The defaults are ConvNeXt-T's.

    Args:
        num_classes: with None, there is no head.
        in_channels: of the images.
        patch_size: the side of the square that the stem makes one pixel of.
        hidden_sizes: the channels of each stage.
        depths: the number of blocks in each stage.
        activation: "gelu", "gelu_new", "relu" or "silu".
        norm_eps: is added to the variance in the last norm.
        layer_scale: the first value of the weights that scale each block's output; 0 for none.
        drop_path: the probability that the last block is skipped in training. It falls to 0 at
            the first.
        labels: the names of the classes.
        init_std: of the normal distribution that weights are drawn from.
        remat: what the backward pass computes again, to save memory, as in `zoo.nn.Stack`.
        split_bias: splits the biases of column layers. Otherwise all biases are replicated.
        extras: as JSON, what a checkpoint says beyond the model. It is kept for export.
        origin: the name and revision of the checkpoint that the weights were read from.
    """

    num_classes: int | None = 1000
    in_channels: int = 3
    patch_size: int = 4
    hidden_sizes: tuple[int, ...] = (96, 192, 384, 768)
    depths: tuple[int, ...] = (3, 3, 9, 3)
    activation: str = "gelu"
    norm_eps: float = 1e-12
    layer_scale: float = 1e-6
    drop_path: float = 0.0
    labels: tuple[str, ...] | None = None
    init_std: float = 0.02
    remat: Remat = False
    split_bias: bool = False
    extras: str | None = dataclasses.field(default=None, repr=False)
    origin: tuple[str, str | None] | None = dataclasses.field(
        default=None, repr=False, compare=False
    )

    def __post_init__(self) -> None:
        check_config(self)
        if len(self.hidden_sizes) != len(self.depths):
            raise UsageError(f"Give one depth for each of {self.hidden_sizes}.")


Features = Float[Array, "channels height width"]
_EPS = 1e-6  # of all norms but the last


def _over_channels(norm: nn.LayerNorm, x: Features) -> Features:
    return call_part(norm, x.transpose(1, 2, 0)).transpose(2, 0, 1)


class Branch(eqx.Module):
    """What a block adds to its input."""

    depthwise: nn.Conv2d
    norm: nn.LayerNorm
    feed_forward: nn.FeedForward
    scale: nn.LayerScale | None

    def __init__(self, c: ConvNeXtConfig, dim: int, key: PRNGKeyArray):
        (k1, k2), activation = jax.random.split(key), ACTIVATIONS[c.activation]
        self.depthwise = nn.Conv2d(dim, dim, 7, padding=3, groups=dim, init_std=c.init_std, key=k1)
        self.norm = nn.LayerNorm(dim, _EPS)
        self.feed_forward = nn.FeedForward(
            dim, 4 * dim, activation, split_bias=c.split_bias, init_std=c.init_std, key=k2
        )
        self.scale = nn.LayerScale(dim, c.layer_scale) if c.layer_scale > 0 else None

    def __call__(self, x: Features) -> Features:
        y = self.depthwise(x).transpose(1, 2, 0)
        y = call_part(self.feed_forward, call_part(self.norm, y))
        return (y if self.scale is None else self.scale(y)).transpose(2, 0, 1)


class Stage(eqx.Module):
    """Blocks at one resolution. All stages but the first halve it before them."""

    norm: nn.LayerNorm | None
    downsample: nn.Conv2d | None
    branches: nn.Stack

    def __init__(self, c: ConvNeXtConfig, index: int, key: PRNGKeyArray):
        dim, (k1, k2) = c.hidden_sizes[index], jax.random.split(key)
        self.norm, self.downsample = None, None
        if index:
            before = c.hidden_sizes[index - 1]
            self.norm = nn.LayerNorm(before, _EPS)
            self.downsample = nn.Conv2d(before, dim, 2, 2, init_std=c.init_std, key=k1)
        self.branches = nn.Stack(
            lambda k: Branch(c, dim, k), c.depths[index], remat=c.remat, key=k2
        )

    def __call__(self, x: Features, rates: Float[Array, " depth"] | None, key: Any) -> Features:
        def block(branch: Branch, x: Features, key: Any, each: Any = None) -> tuple[Array, None]:
            return x + (
                branch(x) if each is None else dropped_at_random(branch(x), each, key)
            ), None

        if self.norm is not None and self.downsample is not None:
            x = self.downsample(_over_channels(self.norm, x))
        return self.branches.scan(block, x, each=rates, key=key)[0]


class ConvNeXt(eqx.Module):
    """A convolutional network of depthwise convolutions and feed-forward layers.

    Args:
        config: a `ConvNeXtConfig`.
        key: for the initial values.
    """

    stem: nn.Conv2d
    stem_norm: nn.LayerNorm
    stages: tuple[Stage, ...]
    norm: nn.LayerNorm
    head: nn.Linear | None
    inference: bool
    config: ConvNeXtConfig = eqx.field(static=True)

    def __init__(self, config: ConvNeXtConfig, *, key: PRNGKeyArray):
        c, (k1, k2, *keys) = config, jax.random.split(key, len(config.depths) + 2)
        first, last, size, std = c.hidden_sizes[0], c.hidden_sizes[-1], c.patch_size, c.init_std
        self.stem = nn.Conv2d(c.in_channels, first, size, size, init_std=std, key=k1)
        self.stem_norm, self.norm = nn.LayerNorm(first, _EPS), nn.LayerNorm(last, c.norm_eps)
        self.stages = tuple(Stage(c, index, key) for index, key in enumerate(keys))
        self.head = nn.Linear(last, c.num_classes, init_std=std, key=k2) if c.num_classes else None
        self.inference, self.config = False, config

    def features(
        self, image: Float[Array, "channels height width"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, " features"]:
        """The last stage's mean over the image, normalised.

        Args:
            image: one image, channels first.
            key: for dropout.
        """
        c, x = self.config, _over_channels(self.stem_norm, self.stem(image))
        rates = jnp.split(jnp.linspace(0, c.drop_path, sum(c.depths)), np.cumsum(c.depths)[:-1])
        drops = c.drop_path and not self.inference
        for stage, own, k in zip(self.stages, rates, split_key(key, len(rates)), strict=True):
            x = stage(x, own if drops else None, k)
        return call_part(self.norm, x.mean((1, 2)))

    def __call__(
        self, image: Float[Array, "channels height width"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, " classes"]:
        x = self.features(image, key=key)
        return x if self.head is None else call_part(self.head, x)
