"""DINOv2."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from zoo import nn
from zoo.models import _hugging_face as hf
from zoo.models import _transformer
from zoo.models._family import Family, StoredWeight
from zoo.models._layering import Names
from zoo.models._vision import patches, vit
from zoo.nn._keys import split_key
from zoo.nn._parts import call_part
from zoo.nn._weights import scaled_normal


@dataclasses.dataclass(frozen=True, kw_only=True)
class DINOv2Config(vit.ViTConfig):
    """The sizes of a `DINOv2`: those of a `ViTConfig`, and these.

    Args:
        layer_scale: the first value of the weights that scale each part's output.
        gated: whether the feed-forward layers are gated, with SiLU as their activation.
        drop_path: as in `zoo.nn.Block`.
        mask_token: whether it keeps the vector that stood for hidden patches in pretraining.
    """

    num_classes: int | None = None
    patch_size: int = 14
    norm_eps: float = 1e-6
    layer_scale: float = 1.0
    gated: bool = False
    drop_path: float = 0.0
    mask_token: bool = True


class DINOv2(eqx.Module):
    """A vision transformer with layer scale, whose head reads the patches too.

    Args:
        config: a `DINOv2Config`.
        key: for the initial values.
    """

    patches: nn.Conv2d
    class_token: Float[Array, " dim"]
    mask_token: Float[Array, " dim"] | None
    position_embedding: Float[Array, "tokens dim"]
    dropout: eqx.nn.Dropout
    blocks: nn.Stack
    norm: nn.LayerNorm
    head: nn.Linear | None
    config: DINOv2Config = eqx.field(static=True)

    def __init__(self, config: DINOv2Config, *, key: PRNGKeyArray):
        c, dim, std, keys = config, config.hidden_size, config.init_std, jax.random.split(key, 5)

        def block(key: PRNGKeyArray) -> nn.Block:
            k1, k2 = jax.random.split(key)
            gate = {"gated": True, "activation": jax.nn.silu} if c.gated else {}
            return _transformer.block(
                c,
                _transformer.attention(c, k1, use_bias=c.qkv_bias),
                _transformer.feed_forward(c, k2, **gate),
                after_attention=nn.LayerScale(dim, c.layer_scale),
                after_feed_forward=nn.LayerScale(dim, c.layer_scale),
                drop_path=c.drop_path,
            )

        size, tokens = c.patch_size, patches.token_count(c.image_size, c.patch_size)
        self.patches = nn.Conv2d(c.in_channels, dim, size, size, init_std=std, key=keys[0])
        self.class_token = scaled_normal(keys[1], (dim,), std)
        self.mask_token = jnp.zeros(dim) if c.mask_token else None
        self.position_embedding = scaled_normal(keys[2], (tokens, dim), std)
        self.dropout, self.norm = eqx.nn.Dropout(c.dropout), nn.LayerNorm(dim, c.norm_eps)
        self.blocks = nn.Stack(block, c.num_layers, remat=c.remat, key=keys[3])
        self.head = (
            nn.Linear(2 * dim, c.num_classes, init_std=std, key=keys[4]) if c.num_classes else None
        )
        self.config = config

    def features(
        self, image: Float[Array, "channels height width"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, " features"]:
        """The class token's last hidden state; for a head, followed by the mean of the patches'.

        Args:
            image: one image, channels first.
            key: for dropout.
        """
        x = patches.as_tokens(self.patches(image), self.class_token, self.position_embedding)
        keys = split_key(key, 2)
        x = call_part(self.norm, self.blocks(self.dropout(x, key=keys[0]), key=keys[1]))
        return x[0] if self.head is None else jnp.concatenate([x[0], x[1:].mean(0)])

    def __call__(
        self, image: Float[Array, "channels height width"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, " classes"]:
        x = self.features(image, key=key)
        return x if self.head is None else call_part(self.head, x)


_KEYS = {field: key for field, key in vit.KEYS.items() if field != "intermediate_size"} | {
    "layer_scale": "layerscale_value",
    "gated": "use_swiglu_ffn",
    "drop_path": "drop_path_rate",
    "mask_token": "use_mask_token",
}
_CLASSIFIER = "Dinov2ForImageClassification"


def _width(dim: int, ratio: float, gated: bool) -> int:
    """Of the feed-forward layers. Gated, they have about as many weights as otherwise."""
    width = int(dim * ratio)
    return (int(width * 2 / 3) + 7) // 8 * 8 if gated else width


def _read(stored: Mapping[str, Any], tensors: set[str] | None) -> DINOv2Config:
    classifier = hf.architecture(stored, "Dinov2Model", _CLASSIFIER) == _CLASSIFIER
    hf.require(stored, is_causal=(False,))
    c = DINOv2Config(**hf.read_keys(stored, _KEYS), **hf.read_labels(stored, classifier))
    width = _width(c.hidden_size, stored.get("mlp_ratio", 4), c.gated)
    return dataclasses.replace(c, intermediate_size=width)


def _write(c: DINOv2Config) -> dict[str, Any]:
    ratio = round(c.intermediate_size / c.hidden_size * (1.5 if c.gated else 1))
    kind = _CLASSIFIER if c.num_classes else "Dinov2Model"
    fixed = {"model_type": "dinov2", "architectures": [kind], "mlp_ratio": max(ratio, 1)}
    return fixed | hf.write_keys(c, _KEYS) | hf.write_labels(c)


def _names(c: DINOv2Config) -> Names:
    base = "dinov2." if c.num_classes else ""
    block: dict[str, str | StoredWeight] = {
        "attention_norm": "norm1",
        "after_attention.weight": "layer_scale1.lambda1",
        "feed_forward_norm": "norm2",
        "feed_forward.up": "mlp.fc1",
        "feed_forward.down": "mlp.weights_out" if c.gated else "mlp.fc2",
        "after_feed_forward.weight": "layer_scale2.lambda1",
    }
    if c.gated:
        block |= hf.fused("mlp.weights_in", {"feed_forward.gate": 1, "feed_forward.up": 1})
    mask_token = StoredWeight(name=base + "embeddings.mask_token", leading=1)
    return vit.names(base, **block) | {"mask_token": mask_token}


def _example(n: int) -> DINOv2Config:
    sizes: dict[str, Any] = _transformer.example_sizes(n) | {"intermediate_size": 8 * n}
    return DINOv2Config(**sizes, image_size=16, patch_size=4, drop_path=0.1)


FAMILY = Family(
    model=DINOv2,
    model_types=("dinov2",),
    read_config=_read,
    write_config=_write,
    names=_names,
    kind="image",
    example=_example,
    prefix="dinov2.",
    other_settings=r"stage_names|out_(features|indices)|apply_layernorm|reshape_hidden_states",
    checkpoints={"dinov2": "facebook/dinov2-small"},
)
