"""The vision transformer."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array, Float, PRNGKeyArray

from zoo import nn
from zoo.models import _hugging_face as hf
from zoo.models import _transformer
from zoo.models._family import Family, StoredWeight
from zoo.models._vision import patches
from zoo.nn._keys import split_key
from zoo.nn._weights import scaled_normal


@dataclasses.dataclass(frozen=True, kw_only=True)
class ViTConfig(_transformer.EncoderConfig):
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
        self.patches = nn.Conv2d(c.in_channels, dim, size, size, init_std=std, key=keys[0])
        self.class_token = scaled_normal(keys[1], (dim,), std)
        self.position_embedding = scaled_normal(keys[2], (tokens, dim), std)
        self.dropout = eqx.nn.Dropout(c.dropout)
        self.blocks = _transformer.blocks(c, keys[3], use_bias=c.qkv_bias)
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
    resized = eqx.tree_at(lambda m: m.position_embedding, model, positions)
    config = dataclasses.replace(model.config, image_size=image_size)
    object.__setattr__(resized, "config", config)  # tree_at, which copied it, skips static fields
    return resized


KEYS = {
    **_transformer.KEYS,
    "image_size": "image_size",
    "patch_size": "patch_size",
    "in_channels": "num_channels",
    "qkv_bias": "qkv_bias",
}
_CLASSIFIER = "ViTForImageClassification"


def _read(stored: Mapping[str, Any], tensors: set[str] | None) -> ViTConfig:
    classifier = hf.architecture(stored, _CLASSIFIER, "ViTModel") == _CLASSIFIER
    hf.require(stored, is_causal=(False,))
    return ViTConfig(**hf.read_keys(stored, KEYS), **hf.read_labels(stored, classifier))


def _write(config: ViTConfig) -> dict[str, Any]:
    fixed = {
        "model_type": "vit",
        "architectures": [_CLASSIFIER if config.num_classes else "ViTModel"],
    }
    return fixed | hf.write_keys(config, KEYS) | hf.write_labels(config)


def names(base: str, **in_block: str | StoredWeight) -> dict[str, str | StoredWeight]:
    """`base` starts all names but the head's. `in_block` replaces rows of a block."""
    block: dict[str, str | StoredWeight] = {
        **_transformer.NAMES,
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
        **hf.in_blocks(base + "encoder.layer.{}.", block | in_block),
        "norm": base + "layernorm",
        "head": "classifier",
    }


FAMILY = Family(
    model=ViT,
    model_types=("vit",),
    read_config=_read,
    write_config=_write,
    names=lambda c: names("vit." if c.num_classes else ""),
    kind="image",
    example=lambda n: ViTConfig(**_transformer.example_sizes(n), image_size=16, patch_size=4),
    prefix="vit.",
    other_settings=r"encoder_stride|pooler_(output_size|act)",
    dropped=r"pooler\..*",
    checkpoints={"vit": "google/vit-base-patch16-224"},
)
