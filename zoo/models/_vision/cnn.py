"""A small convolutional classifier."""

import dataclasses

import equinox as eqx
import jax
from jaxtyping import Array, Float, PRNGKeyArray

from zoo import nn
from zoo._base import UsageError, inherits
from zoo._kernels import per_example, relu_and_pool
from zoo._sharding import COLUMN, REPLICATED, ROW
from zoo.models._config import check_config


@dataclasses.dataclass(frozen=True, kw_only=True)
class CNNConfig:
    """The sizes of a `CNN`.

    Args:
        num_classes: the number of logits.
        image_size: the side of the square images.
        in_channels: of the images.
        channels: each is a 3x3 convolution, with ReLU and 2x2 average pooling.
        hidden_size: of the dense layer that follows them.
        split_bias: splits the biases of column layers. Otherwise all biases are replicated.
    """

    num_classes: int = 10
    image_size: int = 28
    in_channels: int = 1
    channels: tuple[int, ...] = (32, 64)
    hidden_size: int = 256
    split_bias: bool = False

    def __post_init__(self) -> None:
        check_config(self)


def _convolve_and_pool(
    convolutions: tuple[nn.Conv2d, ...], x: Float[Array, "channels height width"]
) -> Float[Array, " flat"]:
    for convolution in convolutions:
        x = relu_and_pool(convolution(x))
    return x.reshape(-1)


class CNN(eqx.Module):
    """Convolutions with pooling, a hidden layer and a head.

    Args:
        config: a `CNNConfig`.
        key: for the initial values.
    """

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
        split_bias = config.split_bias
        self.convolutions = tuple(
            nn.Conv2d(
                widths[i], widths[i + 1], 3, padding=1, split=split, split_bias=split_bias, key=key
            )
            for i, (split, key) in enumerate(zip(splits, keys, strict=True))
        )
        flat = widths[-1] * side * side
        self.hidden = nn.Linear(
            flat, config.hidden_size, split=COLUMN, split_bias=split_bias, key=k1
        )
        self.head = nn.Linear(config.hidden_size, config.num_classes, split=ROW, key=k2)
        self.config = config

    def features(
        self, image: Float[Array, "channels height width"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, " hidden"]:
        if image.shape != (shape := (self.config.in_channels, *[self.config.image_size] * 2)):
            raise UsageError(f"This CNN takes one image of shape {shape}, but got {image.shape}.")
        if all(inherits(layer, nn.Conv2d, "__call__") for layer in self.convolutions):
            x = per_example(_convolve_and_pool, self.convolutions, image)
        else:  # another layer might look at the other examples
            x = _convolve_and_pool(self.convolutions, image)
        return jax.nn.relu(self.hidden(x))

    def __call__(
        self, image: Float[Array, "channels height width"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, " classes"]:
        return self.head(self.features(image))
