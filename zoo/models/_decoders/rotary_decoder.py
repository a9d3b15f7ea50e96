"""What the decoders with rotary positions share: Llama's layout, with their own blocks."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jaxtyping import PRNGKeyArray

from zoo import nn
from zoo.models import _hugging_face as hf
from zoo.models import _rope
from zoo.models._config import ACTIVATIONS, TransformerConfig
from zoo.models._family import StoredWeight
from zoo.models._layering import Names, names_in_stacks, stacked


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecoderConfig(TransformerConfig):
    """What all their configs have.

    Args:
        vocab_size: the number of tokens.
        hidden_size: the width of the residual stream.
        num_layers: the number of blocks.
        num_heads: the number of attention heads.
        intermediate_size: the feed-forward layers' width.
        max_length: the longest text that `zoo.generate` will make.
        activation: "gelu", "gelu_new", "relu" or "silu".
        norm_eps: is added to the norms' variances.
        rotary: the rotary embedding of positions.
        tie_embeddings: whether the embedding's table also gives the logits.
        bos_id: the token that starts a text.
        eos_id: the token that ends one, or several.
        init_std: of the normal distribution that weights are drawn from.
        split_bias: splits the biases of column layers. Otherwise all biases are replicated.
    """

    vocab_size: int = 32000
    hidden_size: int = 4096
    num_layers: int = 32
    num_heads: int = 32
    intermediate_size: int = 11008
    max_length: int = 2048
    activation: str = "silu"
    norm_eps: float = 1e-6
    rotary: nn.Rotary = dataclasses.field(default_factory=nn.Rotary)
    tie_embeddings: bool = False
    init_std: float = 0.02
    bos_id: int | None = None
    eos_id: int | tuple[int, ...] | None = None
    split_bias: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class GroupedConfig(DecoderConfig):
    """For those whose queries may share keys and values.

    Args:
        num_kv_heads: the number of key and value heads; by default `num_heads`.
        head_size: by default `hidden_size // num_heads`.
    """

    num_kv_heads: int | None = None
    head_size: int | None = None


def attention(c: DecoderConfig, key: PRNGKeyArray, **changes: Any) -> nn.Attention:
    options: dict[str, Any] = {
        "causal": True,
        "rotary": c.rotary,
        "dropout": c.attention_dropout,
        "split_bias": c.split_bias,
        "implementation": c.implementation,
        "init_std": c.init_std,
    }
    if isinstance(c, GroupedConfig):
        options |= {"num_kv_heads": c.num_kv_heads, "head_size": c.head_size}
    return nn.Attention(c.hidden_size, c.num_heads, **options | changes, key=key)


def feed_forward(c: DecoderConfig, key: PRNGKeyArray, **changes: Any) -> nn.FeedForward:
    options: dict[str, Any] = {
        "hidden": c.intermediate_size,
        "activation": ACTIVATIONS[c.activation],
        "gated": True,
        "use_bias": False,
        "split_bias": c.split_bias,
        "init_std": c.init_std,
    }
    return nn.FeedForward(c.hidden_size, **options | changes, key=key)


def norm(c: DecoderConfig) -> nn.RMSNorm:
    return nn.RMSNorm(c.hidden_size, c.norm_eps)


def block(c: DecoderConfig, attention: Any, feed_forward: Any, **changes: Any) -> nn.Block:
    options: dict[str, Any] = {"attention_norm": norm(c), "feed_forward_norm": norm(c)}
    return nn.Block(
        attention, feed_forward, sequence_parallel=c.sequence_parallel, **options | changes
    )


def parts(
    c: DecoderConfig,
    make_block: Callable[[Any, PRNGKeyArray, PRNGKeyArray], nn.Block],
    key: PRNGKeyArray,
    kinds: Sequence[Any] | None = None,
) -> tuple[nn.Embedding, Any, nn.OutputHead | None]:
    """The embedding, blocks and head. `make_block` gets its layer's kind, and two keys."""
    dim, std, keys = c.hidden_size, c.init_std, jax.random.split(key, 3)

    def layer(kind: Any, key: PRNGKeyArray) -> nn.Block:
        return make_block(kind, *jax.random.split(key))

    return (
        nn.Embedding(c.vocab_size, dim, init_std=std, key=keys[0]),
        stacked(kinds or [None] * c.num_layers, layer, c.remat, keys[1]),
        None if c.tie_embeddings else nn.OutputHead(dim, c.vocab_size, init_std=std, key=keys[2]),
    )


KEYS = {
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "num_layers": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "intermediate_size": "intermediate_size",
    "max_length": "max_position_embeddings",
    "activation": "hidden_act",
    "norm_eps": "rms_norm_eps",
    "attention_dropout": "attention_dropout",
    "tie_embeddings": "tie_word_embeddings",
    "init_std": "initializer_range",
    "bos_id": "bos_token_id",
    "eos_id": "eos_token_id",
}
GROUPED_KEYS = KEYS | {"num_kv_heads": "num_key_value_heads", "head_size": "head_dim"}
OTHER_SETTINGS = rf"{_rope.OTHER_SETTINGS}|clip_qkv|\w+_logit_softcapping|pretraining_tp"
FAMILY_OPTIONS: dict[str, Any] = {
    "prefix": "model.",
    "tied": {"lm_head.weight": "model.embed_tokens.weight"},
    "ignored": r".*rotary_emb\.inv_freq",
}


def read(
    stored: Mapping[str, Any], name: str, keys: Mapping[str, str], *, partial: bool = False
) -> dict[str, Any]:
    """Fields of the config of a `{name}ForCausalLM`. `partial` is as in `_rope.read`."""
    hf.architecture(stored, f"{name}ForCausalLM")
    hf.require(stored, attn_logit_softcapping=(), final_logit_softcapping=(), clip_qkv=())
    hf.require(stored, is_causal=(True,))
    length = stored.get("max_position_embeddings", DecoderConfig.max_length)
    rotary = _rope.read(_rope.settings_in(stored), length, partial=partial)
    return hf.read_keys(stored, keys) | {"rotary": rotary}


def write(c: DecoderConfig, model_type: str, name: str, keys: Mapping[str, str]) -> dict[str, Any]:
    stored = {"model_type": model_type, "architectures": [f"{name}ForCausalLM"]}
    written: dict[str, Any] = stored | hf.write_keys(c, keys) | _rope.write(c.rotary)
    if isinstance(c, GroupedConfig):
        written["num_key_value_heads"] = c.num_kv_heads or c.num_heads
        written["head_dim"] = c.head_size or c.hidden_size // c.num_heads
    return written


ATTENTION_NAMES = {
    "attention_norm": "input_layernorm",
    "attention.query": "self_attn.q_proj",
    "attention.key": "self_attn.k_proj",
    "attention.value": "self_attn.v_proj",
    "attention.output": "self_attn.o_proj",
    "attention.query_norm": "self_attn.q_norm",
    "attention.key_norm": "self_attn.k_norm",
    "feed_forward_norm": "post_attention_layernorm",
}
DENSE_NAMES = {f"feed_forward.{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")}
EXPERT_NAMES = {"feed_forward.router": "mlp.gate"} | {
    f"feed_forward.{name}": f"mlp.experts.{{}}.{name}_proj.weight"
    for name in ("gate", "up", "down")
}


def names(
    c: DecoderConfig, in_block: Callable[[Any], Names], kinds: Sequence[Any] | None = None
) -> dict[str, str | StoredWeight]:
    """The whole table. `in_block` gives a block's rows, from its kind."""
    blocks = names_in_stacks(kinds or [None] * c.num_layers, "model.layers.{}.", in_block)
    return {"embedding": "model.embed_tokens", **blocks, "norm": "model.norm", "head": "lm_head"}


def example_sizes(n: int, *, grouped: bool = True) -> dict[str, Any]:
    widths = {"vocab_size": 53, "hidden_size": 8 * n, "intermediate_size": 6 * n}
    sizes = widths | {"num_layers": n, "num_heads": 2 * n}
    return sizes | {"num_kv_heads": n} if grouped else sizes
