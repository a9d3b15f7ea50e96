"""CLIP."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from zoo import nn
from zoo._kernels.broadcast import widened
from zoo.models import _hugging_face as hf
from zoo.models import _transformer
from zoo.models._config import TransformerConfig, check_config
from zoo.models._family import Family
from zoo.models._vision import patches
from zoo.nn._keys import split_key
from zoo.nn._parts import call_part
from zoo.nn._positions import add_rows, in_range_where_masked, positions_for
from zoo.nn._weights import scaled_normal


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
    shared = ("remat", "sequence_parallel", "split_bias", "attention_dropout", "implementation")
    sizes = _transformer.EncoderConfig(**vars(tower), **{name: vars(c)[name] for name in shared})
    return _transformer.blocks(sizes, key, causal=causal)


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
        c, keys, size, std = config, jax.random.split(key, 9), config.patch_size, 0.02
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


_TOWER_KEYS = {field.name: _transformer.KEYS[field.name] for field in dataclasses.fields(CLIPTower)}
_TEXT_KEYS = {
    "vocab_size": "vocab_size",
    "max_length": "max_position_embeddings",
    "eos_id": "eos_token_id",
    "attention_dropout": "attention_dropout",
}
_VISION_KEYS = {
    "image_size": "image_size",
    "patch_size": "patch_size",
    "in_channels": "num_channels",
    "attention_dropout": "attention_dropout",
}
_IN_BLOCK = {
    "attention_norm": "layer_norm1",
    **{f"attention.{name}": f"self_attn.{name[0]}_proj" for name in ("query", "key", "value")},
    "attention.output": "self_attn.out_proj",
    "feed_forward_norm": "layer_norm2",
    "feed_forward.up": "mlp.fc1",
    "feed_forward.down": "mlp.fc2",
}
_NAMES = {
    "patches": "vision_model.embeddings.patch_embedding",
    "class_token": "vision_model.embeddings.class_embedding",
    "image_positions": "vision_model.embeddings.position_embedding.weight",
    "patch_norm": "vision_model.pre_layrnorm",  # so it is spelled
    **hf.in_blocks("vision_model.encoder.layers.{}.", _IN_BLOCK, "image_blocks"),
    "image_norm": "vision_model.post_layernorm",
    "image_projection": "visual_projection",
    "embedding": "text_model.embeddings.token_embedding",
    "text_positions": "text_model.embeddings.position_embedding.weight",
    **hf.in_blocks("text_model.encoder.layers.{}.", _IN_BLOCK, "text_blocks"),
    "text_norm": "text_model.final_layer_norm",
    "text_projection": "text_projection",
    "logit_scale": "logit_scale",
}


def _read(stored: Mapping[str, Any], tensors: set[str] | None) -> CLIPConfig:
    hf.architecture(stored, "CLIPModel")

    def section(name: str) -> Mapping[str, Any]:
        older = stored.get(f"{name}_config_dict")  # which takes the whole other's place
        return (stored.get(f"{name}_config") or {}) if older is None else older

    text, vision = section("text"), section("vision")
    hf.require(vision, attention_dropout=(text.get("attention_dropout", 0),))
    return CLIPConfig(
        **hf.read_keys(vision, _VISION_KEYS) | hf.read_keys(text, _TEXT_KEYS),
        text=CLIPTower(**hf.read_keys(text, _TOWER_KEYS)),
        vision=dataclasses.replace(_VISION, **hf.read_keys(vision, _TOWER_KEYS)),
        projection_size=stored.get("projection_dim", 512),
    )


def _write(c: CLIPConfig) -> dict[str, Any]:
    return {
        "model_type": "clip",
        "architectures": ["CLIPModel"],
        "projection_dim": c.projection_size,
        "text_config": hf.write_keys(c.text, _TOWER_KEYS) | hf.write_keys(c, _TEXT_KEYS),
        "vision_config": hf.write_keys(c.vision, _TOWER_KEYS) | hf.write_keys(c, _VISION_KEYS),
    }


def _example(n: int) -> CLIPConfig:
    tower = CLIPTower(hidden_size=4 * n, num_layers=n, num_heads=n, intermediate_size=8 * n)
    sizes: dict[str, Any] = {"vocab_size": 53, "max_length": 32, "image_size": 8, "patch_size": 2}
    return CLIPConfig(text=tower, vision=tower, projection_size=5, eos_id=2, **sizes)


FAMILY = Family(
    model=CLIP,
    model_types=("clip",),
    read_config=_read,
    write_config=_write,
    names=lambda _: _NAMES,
    kind="image-text",
    example=_example,
    ignored=r".*\.position_ids",
    other_settings=r"(text|vision)_config_dict|logit_scale_init_value|initializer_factor",
    checkpoints={"clip": "openai/clip-vit-base-patch32"},
)
