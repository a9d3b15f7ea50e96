"""DINOv2."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from zoo import nn
from zoo.models._config import ACTIVATIONS, attention_options, layer_options
from zoo.models._vision import patches, vit
from zoo.nn import call_part, scaled_normal, split_key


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

        activation = jax.nn.silu if c.gated else ACTIVATIONS[c.activation]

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
                    dim, c.intermediate_size, activation, gated=c.gated, **layer_options(c), key=k2
                ),
                nn.LayerNorm(dim, c.norm_eps),
                nn.LayerNorm(dim, c.norm_eps),
                after_attention=nn.LayerScale(dim, c.layer_scale),
                after_feed_forward=nn.LayerScale(dim, c.layer_scale),
                drop_path=c.drop_path,
                sequence_parallel=c.sequence_parallel,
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
