"""A small convolutional classifier."""

import dataclasses

import equinox as eqx
import jax
from jaxtyping import Array, Float, PRNGKeyArray

from zoo import nn
from zoo._errors import UsageError
from zoo._parallel.saving import a_few_at_a_time
from zoo._sharding.split import COLUMN, REPLICATED, ROW
from zoo.models._family import check_config


@dataclasses.dataclass(frozen=True, kw_only=True)
class CNNConfig:
    """Each of `channels` is a 3x3 convolution, with ReLU and 2x2 average pooling."""

    num_classes: int = 10
    image_size: int = 28
    in_channels: int = 1
    channels: tuple[int, ...] = (32, 64)
    hidden_size: int = 256

    def __post_init__(self) -> None:
        check_config(self)


def _convolved(
    convolutions: tuple[nn.Conv2d, ...], image: Float[Array, "channels height width"]
) -> Float[Array, " flat"]:
    x = image.transpose(1, 2, 0)  # as the convolutions compute, which saves two copies a layer
    for convolution in convolutions:
        x = jax.nn.relu(convolution._channels_last(x))
        half = len(x) // 2
        x = x[: 2 * half, : 2 * half].reshape(half, 2, half, 2, -1).mean((1, 3))
    return x.transpose(2, 0, 1).reshape(-1)


class CNN(eqx.Module):
    """Convolutions with pooling, a hidden layer and a head."""

    convolutions: tuple[nn.Conv2d, ...]
    hidden: nn.Linear
    head: nn.Linear
    config: CNNConfig = eqx.field(static=True)

    def __init__(self, config: CNNConfig, *, key: PRNGKeyArray):
        depth, widths = len(config.channels), (config.in_channels, *config.channels)
        if not (side := config.image_size >> depth):
            raise UsageError(f"image_size={config.image_size} cannot be halved {depth} times.")
        *keys, k1, k2 = jax.random.split(key, depth + 2)
        splits = [COLUMN, ROW] * (depth // 2) + [REPLICATED] * (depth % 2)
        self.convolutions = tuple(
            nn.Conv2d(widths[i], widths[i + 1], 3, padding=1, split=split, split_bias=True, key=key)
            for i, (split, key) in enumerate(zip(splits, keys, strict=True))
        )
        flat = widths[-1] * side * side
        self.hidden = nn.Linear(flat, config.hidden_size, split=COLUMN, split_bias=True, key=k1)
        self.head = nn.Linear(config.hidden_size, config.num_classes, split=ROW, key=k2)
        self.config = config

    def features(
        self, image: Float[Array, "channels height width"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, " hidden"]:
        if image.shape != (shape := (self.config.in_channels, *[self.config.image_size] * 2)):
            raise UsageError(f"This CNN takes one image of shape {shape}, but got {image.shape}.")
        sizes = (len(c.weight) * (shape[1] >> i) ** 2 for i, c in enumerate(self.convolutions))
        x = a_few_at_a_time(_convolved, self.convolutions, image, max(sizes, default=1))
        return jax.nn.relu(self.hidden(x))

    def __call__(
        self, image: Float[Array, "channels height width"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, " classes"]:
        return self.head(self.features(image))
