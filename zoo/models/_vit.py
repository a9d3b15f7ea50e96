"""The vision transformer."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from zoo import nn
from zoo._errors import UsageError
from zoo._kernels.broadcast import add_shared
from zoo.models import _encoder
from zoo.models import _hugging_face as hf
from zoo.models._family import Family, StoredWeight
from zoo.nn._keys import split_key
from zoo.nn._weights import scaled_normal


@dataclasses.dataclass(frozen=True, kw_only=True)
class ViTConfig(_encoder.EncoderConfig):
    """The sizes of a `ViT`. The defaults are ViT-base's.

    Args:
        num_classes: with None, there is no head.
        image_size: the side of the images that the positions are for.
        patch_size: the side of the square that becomes one token.
        in_channels: of the images.
        qkv_bias: whether queries, keys and values have biases.
        hidden_size: the width of the residual stream.
        num_layers: the number of blocks.
        num_heads: the number of attention heads.
        intermediate_size: the feed-forward layers' width.
        activation: "gelu", "gelu_new", "relu" or "silu".
        norm_eps: is added to the norms' variances.
        dropout: of the embeddings and of each part's output.
        labels: the names of the classes.
        init_std: of the normal distribution that weights are drawn from.
        remat: whether the backward pass computes each block again, to save memory.
        sequence_parallel: whether `tensor` splits norms and residuals along the sequence.
        split_bias: splits the biases of column layers. Otherwise all biases are replicated.
        attention_dropout: of the attention probabilities.
        implementation: "splash" or "cudnn" for a fused kernel, as in `zoo.nn.Attention`.
        extras: as JSON, what a checkpoint says beyond the model, such as how to generate. It is
            kept for export.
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
        if c.image_size < c.patch_size:
            raise UsageError(f"patch_size={c.patch_size} is more than image_size={c.image_size}.")
        size, tokens = c.patch_size, (c.image_size // c.patch_size) ** 2 + 1
        self.patches = nn.Conv2d(c.in_channels, dim, size, size, init_std=std, key=keys[0])
        self.class_token = scaled_normal(keys[1], (dim,), std)
        self.position_embedding = scaled_normal(keys[2], (tokens, dim), std)
        self.dropout = eqx.nn.Dropout(c.dropout)
        self.blocks = _encoder.blocks(c, post_norm=False, qkv_bias=c.qkv_bias, key=keys[3])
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
        x, keys = self.patches(image), split_key(key, 2)
        tokens = jnp.pad(x.reshape(len(x), -1).T, [(1, 0), (0, 0)])
        shared = self._positions(*x.shape[1:]).at[0].add(self.class_token)
        x = self.dropout(add_shared(tokens, shared), key=keys[0])
        return self.norm(self.blocks(x, key=keys[1])[0])

    def _positions(self, rows: int, columns: int) -> Float[Array, "tokens dim"]:
        side, table = self.config.image_size // self.config.patch_size, self.position_embedding
        if (rows, columns) == (side, side):
            return jnp.asarray(table)
        grid = table[1:].reshape(side, side, -1)
        down, across = _bicubic(rows, side), _bicubic(columns, side)
        grid = jnp.einsum("yi,xj,ijd->yxd", down, across, grid, precision="highest").astype(
            grid.dtype
        )
        return jnp.concatenate([table[:1], grid.reshape(rows * columns, -1)])

    def __call__(
        self, image: Float[Array, "channels height width"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, " classes"]:
        x = self.features(image, key=key)
        return x if self.head is None else self.head(x)


def _bicubic(new: int, old: int) -> Float[np.ndarray, "new old"]:
    """Interpolates as PyTorch does, which JAX does not: with a = -0.75, and the edges repeated."""
    centres, a = (np.arange(new) + 0.5) * old / new - 0.5, -0.75
    matrix = np.zeros((new, old), np.float32)
    for offset in (-1, 0, 1, 2):
        taps = np.floor(centres).astype(int) + offset
        d = abs(centres - taps)
        near, far = (a + 2) * d**3 - (a + 3) * d**2 + 1, a * (d**3 - 5 * d**2 + 8 * d - 4)
        np.add.at(matrix, (np.arange(new), taps.clip(0, old - 1)), np.where(d <= 1, near, far))
    return matrix


def at_size(model: ViT, image_size: int) -> ViT:
    """The same model with its positions interpolated for good: transformers takes one size."""
    side = image_size // model.config.patch_size
    resized = eqx.tree_at(lambda m: m.position_embedding, model, model._positions(side, side))
    config = dataclasses.replace(model.config, image_size=image_size)
    object.__setattr__(resized, "config", config)  # tree_at, which copied it, skips static fields
    return resized


_KEYS = {
    **_encoder.KEYS,
    "image_size": "image_size",
    "patch_size": "patch_size",
    "in_channels": "num_channels",
    "qkv_bias": "qkv_bias",
}
_CLASSIFIER = "ViTForImageClassification"


def _read(stored: Mapping[str, Any], tensors: set[str] | None) -> ViTConfig:
    classifier = hf.architecture(stored, _CLASSIFIER, "ViTModel") == _CLASSIFIER
    hf.require(stored, is_causal=(False,))
    return ViTConfig(**hf.read_keys(stored, _KEYS), **hf.read_labels(stored, classifier))


def _write(config: ViTConfig) -> dict[str, Any]:
    fixed = {
        "model_type": "vit",
        "architectures": [_CLASSIFIER if config.num_classes else "ViTModel"],
    }
    return fixed | hf.write_keys(config, _KEYS) | hf.write_labels(config)


def _names(config: ViTConfig) -> dict[str, str | StoredWeight]:
    base = "vit." if config.num_classes else ""
    block = {
        **_encoder.NAMES,
        **{
            f"attention.{name}": f"attention.attention.{name}" for name in ("query", "key", "value")
        },
        "attention_norm": "layernorm_before",
        "feed_forward_norm": "layernorm_after",
    }
    return {
        "patches": base + "embeddings.patch_embeddings.projection",
        "class_token": StoredWeight(name=base + "embeddings.cls_token", leading=2),
        "position_embedding": StoredWeight(name=base + "embeddings.position_embeddings", leading=1),
        **hf.in_blocks(base + "encoder.layer.{}.", block),
        "norm": base + "layernorm",
        "head": "classifier",
    }


FAMILY = Family(
    model=ViT,
    model_types=("vit",),
    read_config=_read,
    write_config=_write,
    names=_names,
    kind="image",
    example=lambda n: ViTConfig(**_encoder.example_sizes(n), image_size=16, patch_size=4),
    prefix="vit.",
    other_settings=r"encoder_stride|pooler_(output_size|act)",
    dropped=r"pooler\..*",
)
