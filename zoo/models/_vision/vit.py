"""The vision transformer."""

import dataclasses

import equinox as eqx
import jax
from jaxtyping import Array, Float, PRNGKeyArray

from zoo import nn
from zoo._base import with_fields
from zoo.models._config import ACTIVATIONS, attention_options, layer_options
from zoo.models._encoder_config import EncoderConfig
from zoo.models._vision import patches
from zoo.nn import scaled_normal, split_key


@dataclasses.dataclass(frozen=True, kw_only=True)
class ViTConfig(EncoderConfig):
    """The sizes of a `ViT`. The defaults are ViT-base's.

    Args:
        num_classes: with None, there is no head.
        image_size: the side of the images that the positions are for.
        patch_size: the side of the square that becomes one token.
        in_channels: of the images.
        qkv_bias: whether queries, keys and values have biases.
    """

    num_classes: int | None = 1000
    image_size: int = 224
    patch_size: int = 16
    in_channels: int = 3
    qkv_bias: bool = True


class ViT(eqx.Module):
    """A transformer over the patches of an image.

    Args:
        config: a `ViTConfig`.
        key: for the initial values.
    """

    patches: nn.Conv2d
    class_token: Float[Array, " dim"]
    position_embedding: Float[Array, "tokens dim"]
    dropout: eqx.nn.Dropout
    blocks: nn.Stack
    norm: nn.LayerNorm
    head: nn.Linear | None
    config: ViTConfig = eqx.field(static=True)

    def __init__(self, config: ViTConfig, *, key: PRNGKeyArray):
        c, dim, std, keys = config, config.hidden_size, config.init_std, jax.random.split(key, 5)
        size, tokens = c.patch_size, patches.token_count(c.image_size, c.patch_size)

        def block(key: PRNGKeyArray) -> nn.Block:
            k1, k2 = jax.random.split(key)
            return nn.Block(
                nn.Attention(
                    dim,
                    c.num_heads,
                    use_bias=c.qkv_bias,
                    output_bias=True,
                    **attention_options(c),
                    key=k1,
                ),
                nn.FeedForward(
                    dim, c.intermediate_size, ACTIVATIONS[c.activation], **layer_options(c), key=k2
                ),
                nn.LayerNorm(dim, c.norm_eps),
                nn.LayerNorm(dim, c.norm_eps),
                dropout=c.dropout,
                sequence_parallel=c.sequence_parallel,
            )

        self.patches = nn.Conv2d(c.in_channels, dim, size, size, init_std=std, key=keys[0])
        self.class_token = scaled_normal(keys[1], (dim,), std)
        self.position_embedding = scaled_normal(keys[2], (tokens, dim), std)
        self.dropout = eqx.nn.Dropout(c.dropout)
        self.blocks = nn.Stack(block, c.num_layers, remat=c.remat, key=keys[3])
        self.norm = nn.LayerNorm(dim, c.norm_eps)
        self.head = (
            nn.Linear(dim, c.num_classes, init_std=std, key=keys[4]) if c.num_classes else None
        )
        self.config = config

    def features(
        self, image: Float[Array, "channels height width"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, " dim"]:
        """The class token's last hidden state. Positions are interpolated for another size.

        Args:
            image: one image, channels first.
            key: for dropout.
        """
        x = patches.as_tokens(self.patches(image), self.class_token, self.position_embedding)
        keys = split_key(key, 2)
        return self.norm(self.blocks(self.dropout(x, key=keys[0]), key=keys[1])[0])

    def __call__(
        self, image: Float[Array, "channels height width"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, " classes"]:
        x = self.features(image, key=key)
        return x if self.head is None else self.head(x)


def at_size(model: ViT, image_size: int) -> ViT:
    """The same model with its positions interpolated for good: transformers takes one size."""
    side = image_size // model.config.patch_size
    positions = patches.positions_at(model.position_embedding, side, side)
    config = dataclasses.replace(model.config, image_size=image_size)
    return with_fields(model, position_embedding=positions, config=config)
