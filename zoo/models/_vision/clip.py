"""CLIP."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from zoo import nn
from zoo._kernels import widened
from zoo.models._config import (
    ACTIVATIONS,
    TransformerConfig,
    check_config,
)
from zoo.models._vision import patches
from zoo.nn import (
    add_rows,
    call_part,
    in_range_where_masked,
    positions_for,
    scaled_normal,
    split_key,
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CLIPTower:
    """The sizes of one of a `CLIP`'s two transformers. The defaults are the text's in ViT-B/32.

    Args:
        hidden_size: the width of the residual stream.
        num_layers: the number of blocks.
        num_heads: the number of attention heads.
        intermediate_size: the feed-forward layers' width.
        activation: "quick_gelu", "gelu", "gelu_new", "relu" or "silu".
        norm_eps: is added to the norms' variances.
    """

    hidden_size: int = 512
    num_layers: int = 12
    num_heads: int = 8
    intermediate_size: int = 2048
    activation: str = "quick_gelu"
    norm_eps: float = 1e-5

    def __post_init__(self) -> None:
        check_config(self)


_STD = 0.02  # of the initial weights
_VISION = CLIPTower(hidden_size=768, num_heads=12, intermediate_size=3072)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CLIPConfig(TransformerConfig):
    """The sizes of a `CLIP`. The defaults are ViT-B/32's.

    Args:
        text: the sizes of the text's transformer.
        vision: those of the image's.
        projection_size: of the features that both give.
        vocab_size: the number of tokens.
        max_length: the most tokens in a text.
        eos_id: a text's features are those of its first such token. With 2, as in the first
            checkpoints, they are those of its highest token.
        image_size: the side of the images that the positions are for.
        patch_size: the side of the square that becomes one token.
        in_channels: of the images.
        split_bias: splits the biases of column layers. Otherwise all biases are replicated.
    """

    text: CLIPTower = dataclasses.field(default_factory=CLIPTower)
    vision: CLIPTower = dataclasses.field(default_factory=lambda: _VISION)
    projection_size: int = 512
    vocab_size: int = 49408
    max_length: int = 77
    eos_id: int = 49407
    image_size: int = 224
    patch_size: int = 32
    in_channels: int = 3
    split_bias: bool = False


def _blocks(c: CLIPConfig, tower: CLIPTower, key: PRNGKeyArray, *, causal: bool) -> nn.Stack:
    dim, activation = tower.hidden_size, ACTIVATIONS[tower.activation]
    options: dict[str, Any] = {"init_std": _STD, "split_bias": c.split_bias}

    def block(key: PRNGKeyArray) -> nn.Block:
        k1, k2 = jax.random.split(key)
        return nn.Block(
            nn.Attention(
                dim,
                tower.num_heads,
                causal=causal,
                use_bias=True,
                dropout=c.attention_dropout,
                implementation=c.implementation,
                **options,
                key=k1,
            ),
            nn.FeedForward(dim, tower.intermediate_size, activation, **options, key=k2),
            nn.LayerNorm(dim, tower.norm_eps),
            nn.LayerNorm(dim, tower.norm_eps),
            sequence_parallel=c.sequence_parallel,
        )

    return nn.Stack(block, tower.num_layers, remat=c.remat, key=key)


class CLIP(eqx.Module):
    """A transformer of images and one of text, whose features can be compared.

    Args:
        config: a `CLIPConfig`.
        key: for the initial values.
    """

    patches: nn.Conv2d
    class_token: Float[Array, " dim"]
    image_positions: Float[Array, "tokens dim"]
    patch_norm: nn.LayerNorm
    image_blocks: nn.Stack
    image_norm: nn.LayerNorm
    image_projection: nn.Linear
    embedding: nn.Embedding
    text_positions: Float[Array, "max_length dim"]
    text_blocks: nn.Stack
    text_norm: nn.LayerNorm
    text_projection: nn.Linear
    logit_scale: Float[Array, ""]
    config: CLIPConfig = eqx.field(static=True)

    def __init__(self, config: CLIPConfig, *, key: PRNGKeyArray):
        c, keys, size, std = config, jax.random.split(key, 9), config.patch_size, _STD
        dim, tokens = c.vision.hidden_size, patches.token_count(c.image_size, size)
        self.patches = nn.Conv2d(
            c.in_channels, dim, size, size, 0, False, init_std=std, key=keys[0]
        )
        self.class_token = scaled_normal(keys[1], (dim,), std)
        self.image_positions = scaled_normal(keys[2], (tokens, dim), std)
        self.patch_norm, self.image_norm = (nn.LayerNorm(dim, c.vision.norm_eps) for _ in range(2))
        self.image_blocks = _blocks(c, c.vision, keys[3], causal=False)
        self.image_projection = nn.Linear(dim, c.projection_size, False, key=keys[4])

        dim = c.text.hidden_size
        self.embedding = nn.Embedding(c.vocab_size, dim, init_std=std, key=keys[5])
        self.text_positions = scaled_normal(keys[6], (c.max_length, dim), std)
        self.text_blocks = _blocks(c, c.text, keys[7], causal=True)
        self.text_norm = nn.LayerNorm(dim, c.text.norm_eps)
        self.text_projection = nn.Linear(dim, c.projection_size, False, key=keys[8])
        self.logit_scale, self.config = jnp.log(jnp.asarray(1 / 0.07, float)), config

    def image_features(
        self, image: Float[Array, "channels height width"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, " features"]:
        """The image's projection, not normalised. Positions are interpolated for another size.

        Args:
            image: one image, channels first.
            key: for dropout.
        """
        x = patches.as_tokens(self.patches(image), self.class_token, self.image_positions)
        x = self.image_blocks(call_part(self.patch_norm, x), key=key)
        return call_part(self.image_projection, call_part(self.image_norm, x[0]))

    def text_features(
        self,
        tokens: Int[Array, " time"],
        mask: Bool[Array, " time"] | None = None,
        *,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, " features"]:
        """The text's projection, not normalised.

        Args:
            tokens: one text, with its end token.
            mask: False at padding.
            key: for dropout.
        """
        c, positions = self.config, positions_for(tokens, mask, None, None, self.config.max_length)
        x = call_part(self.embedding, in_range_where_masked(tokens, mask, c.vocab_size))
        x = self.text_blocks(add_rows(x, self.text_positions, positions), mask=mask, key=key)
        real = tokens if mask is None else jnp.where(mask, tokens, -1)
        end = jnp.argmax(real if c.eos_id == 2 else real == c.eos_id)
        x = jnp.where((jnp.arange(len(x)) == end)[:, None], x, 0).sum(0)
        return call_part(self.text_projection, call_part(self.text_norm, x))

    def __call__(
        self,
        image: Float[Array, "channels height width"],
        tokens: Int[Array, " time"],
        mask: Bool[Array, " time"] | None = None,
        *,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, ""]:
        """The logit that `image` and `tokens` belong together: their scaled cosine.

        `mask` and `key` are as in `text_features`.
        """
        keys = split_key(key, 2)
        seen = widened(self.image_features(image, key=keys[0]))
        read = widened(self.text_features(tokens, mask, key=keys[1]))
        cosine = (seen * read).sum() / (jnp.linalg.norm(seen) * jnp.linalg.norm(read))
        return jnp.exp(self.logit_scale) * cosine
