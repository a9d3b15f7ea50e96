"""The text model of Gemma 4."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from zoo import nn
from zoo._base import UsageError
from zoo.models._config import ACTIVATIONS, attention_options
from zoo.models._decoders.config import GroupedConfig
from zoo.models._decoders.parts import gated_feed_forward
from zoo.models._layering import Alone, repeated, stacked
from zoo.nn import AbstractLanguageModel


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gemma4Config(GroupedConfig):
    """The sizes of a `Gemma4`. `head_size` and `num_kv_heads` are those of its local layers.

    Args:
        local_layers: whether each block's attention has the window. The pattern repeats.
        sliding_window: there, a token sees only those fewer than this many before it.
        local_rotary: takes the place of `rotary` there.
        global_head_size: the other layers' `head_size`, if it is another.
        num_global_kv_heads: likewise their `num_kv_heads`.
        keys_as_values: whether their keys are also their values.
        num_borrowing_layers: so many blocks at the end take the keys and values of the last
            earlier block that is local, or global, as they are.
        wide_borrowers: whether their feed-forward layers are twice as wide.
        layer_input_size: of each block's own embedding of the tokens, or None.
        num_experts: beside each feed-forward layer, or None.
        top_k: how many of them each token goes to.
        expert_size: the width of each.
        capacity_factor: as in `zoo.nn.MixtureOfExperts`.
        attention_bias: whether the attention's projections have biases.
        logit_cap: if given, logits become `cap * tanh(logits / cap)`.
    """

    activation: str = "gelu_pytorch_tanh"
    tie_embeddings: bool = True
    rotary: nn.Rotary = dataclasses.field(
        default_factory=lambda: nn.Rotary(1e6, scaling="proportional", fraction=0.25)
    )
    local_layers: tuple[bool, ...] = (True, True, True, True, True, False)
    sliding_window: int = 512
    local_rotary: nn.Rotary = dataclasses.field(default_factory=nn.Rotary)
    global_head_size: int | None = None
    num_global_kv_heads: int | None = None
    keys_as_values: bool = False
    num_borrowing_layers: int = dataclasses.field(default=0, metadata={"least": 0})
    wide_borrowers: bool = False
    layer_input_size: int | None = None
    num_experts: int | None = None
    top_k: int = 8
    expert_size: int = 704
    capacity_factor: float | None = None
    attention_bias: bool = False
    logit_cap: float | None = None


class Kind(NamedTuple):
    is_local: bool
    borrows: bool
    lends: bool = False


def kinds_of(c: Gemma4Config) -> list[Kind | Alone]:
    local, first = repeated(c.local_layers, c.num_layers), c.num_layers - c.num_borrowing_layers
    kinds: list[Kind | Alone] = [Kind(x, borrows=i >= first) for i, x in enumerate(local)]
    for is_local in set(local[first:]):
        if not (alike := [i for i in range(first) if local[i] == is_local]):
            raise UsageError(
                f"The last {c.num_borrowing_layers} layers borrow keys, but no earlier one is "
                f"{'local' if is_local else 'global'} to lend them."
            )
        kinds[alike[-1]] = Alone(Kind(is_local, borrows=False, lends=True))
    return kinds


class Gemma4(AbstractLanguageModel):
    """Gemma 3 with two head sizes, shared keys, and embeddings or experts for each block.

    Args:
        config: a `Gemma4Config`.
        key: for the initial values.
    """

    layer_embeddings: nn.LayerEmbeddings | None = None

    def __init__(self, config: Gemma4Config, *, key: PRNGKeyArray):
        c, dim, keys = config, config.hidden_size, jax.random.split(key, 4)
        activation = ACTIVATIONS[c.activation]
        small: dict[str, Any] = {"eps": c.norm_eps, "init_std": c.init_std}

        def norm(size: int = dim) -> nn.RMSNorm:
            return nn.RMSNorm(size, c.norm_eps)

        def attention(kind: Kind, key: PRNGKeyArray) -> nn.Attention:
            name = "local" if kind.is_local else "global"
            return nn.Attention(
                dim,
                c.num_heads,
                c.num_kv_heads if kind.is_local else c.num_global_kv_heads or c.num_kv_heads,
                c.head_size if kind.is_local else c.global_head_size or c.head_size,
                causal=True,
                rotary=c.local_rotary if kind.is_local else c.rotary,
                window=c.sliding_window if kind.is_local else None,
                qk_norm=norm,
                value_norm=lambda size: nn.RMSNorm(size, c.norm_eps, use_weight=False),
                keys_as_values=c.keys_as_values and not kind.is_local,
                lends=name if kind.lends else None,
                borrows=name if kind.borrows else None,
                scale=1.0,
                use_bias=c.attention_bias,
                **attention_options(c),
                key=key,
            )

        def beside_experts(dense: nn.FeedForward, key: PRNGKeyArray) -> nn.MixtureOfExperts:
            return nn.MixtureOfExperts(
                dim,
                c.expert_size,
                c.num_experts or 0,
                c.top_k,
                activation,
                capacity_factor=c.capacity_factor,
                routing=nn.Routing(temperature=dim**0.5),
                expert_scales=True,
                router_norm=norm(),
                input_norm=norm(),
                output_norm=norm(),
                shared=nn.Series([norm(), dense, norm()]),
                init_std=c.init_std,
                key=key,
            )

        def block(kind: Kind, key: PRNGKeyArray) -> nn.Block:
            k1, k2, k3, k4 = jax.random.split(key, 4)
            width = c.intermediate_size * (2 if kind.borrows and c.wide_borrowers else 1)
            dense = gated_feed_forward(c, width, key=k2)
            layer_input = None
            if c.layer_input_size:
                layer_input = nn.LayerInput(dim, c.layer_input_size, activation, **small, key=k4)
            return nn.Block(
                attention(kind, k1),
                beside_experts(dense, k3) if c.num_experts else dense,
                norm(),
                None if c.num_experts else norm(),
                after_attention=norm(),
                after_feed_forward=norm(),
                layer_input=layer_input,
                output_scale=1.0,
                sequence_parallel=c.sequence_parallel,
            )

        self.embedding = nn.Embedding(c.vocab_size, dim, init_std=c.init_std, key=keys[0])
        self.blocks = stacked(kinds_of(c), block, c.remat, keys[1])
        self.norm, self.head, self.config = norm(), None, config
        if not c.tie_embeddings:
            self.head = nn.OutputHead(dim, c.vocab_size, init_std=c.init_std, key=keys[2])
        if c.layer_input_size:
            sizes = c.vocab_size, dim, c.num_layers, c.layer_input_size
            self.layer_embeddings = nn.LayerEmbeddings(*sizes, **small, key=keys[3])

    def embed_rows(
        self, rows: Array, positions: Array, *, key: PRNGKeyArray | None = None
    ) -> Array:
        return rows * jnp.asarray(self.config.hidden_size**0.5, rows.dtype)

    def block_inputs(self, tokens: Array, embedded: Array) -> dict[str, Array]:
        if self.layer_embeddings is None:
            return {}
        return {"layer_inputs": self.layer_embeddings(tokens, embedded)}

    @property
    def _logit_cap(self) -> float | None:
        return self.config.logit_cap
