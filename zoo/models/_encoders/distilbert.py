"""DistilBERT."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
from jaxtyping import Array, Float, PRNGKeyArray

from zoo._errors import UsageError
from zoo.models import _hugging_face as hf
from zoo.models._encoders import bert, encoder
from zoo.models._layering import Names
from zoo.nn._parts import call_part


@dataclasses.dataclass(frozen=True, kw_only=True)
class DistilBERTConfig(encoder.TextEncoderConfig):
    """The sizes of a `DistilBERT`. The defaults are the base model's, without dropout."""

    num_layers: int = 6


class DistilBERT(bert.AbstractBERT):
    """BERT without token types, and with a ReLU before a sequence's classes.

    Args:
        config: a `DistilBERTConfig`.
        key: for the initial values.
    """

    def __init__(self, config: DistilBERTConfig, *, key: PRNGKeyArray):
        self._build(config, key, positions=config.max_length, types=None, pooler=False)

    def _pool(self, first: Float[Array, " dim"], key: Any) -> Float[Array, " dim"]:
        return jax.nn.relu(call_part(self.pooler, first))


_KEYS = {
    "vocab_size": "vocab_size",
    "max_length": "max_position_embeddings",
    "hidden_size": "dim",
    "num_layers": "n_layers",
    "num_heads": "n_heads",
    "intermediate_size": "hidden_dim",
    "activation": "activation",
    "dropout": "dropout",
    "attention_dropout": "attention_dropout",
    "init_std": "initializer_range",
}
_DEFAULTS = {"dropout": 0.1, "attention_dropout": 0.1, "seq_classif_dropout": 0.2}
_IN_BLOCK = {
    "attention.query": "attention.q_lin",
    "attention.key": "attention.k_lin",
    "attention.value": "attention.v_lin",
    "attention.output": "attention.out_lin",
    "attention_norm": "sa_layer_norm",
    "feed_forward.up": "ffn.lin1",
    "feed_forward.down": "ffn.lin2",
    "feed_forward_norm": "output_layer_norm",
}


def _read(stored: Mapping[str, Any], tensors: set[str] | None) -> DistilBERTConfig:
    stored, head = {**_DEFAULTS, **stored}, encoder.read_head(stored, "DistilBert")
    dropout = stored["seq_classif_dropout"] if head["classify"] == "sequence" else None
    return DistilBERTConfig(**head, **hf.read_keys(stored, _KEYS), head_dropout=dropout)


def _write(c: DistilBERTConfig) -> dict[str, Any]:
    if c.norm_eps != DistilBERTConfig.norm_eps:
        raise UsageError(f"transformers' DistilBERT has norm_eps=1e-12, not {c.norm_eps}.")
    dropout = {"seq_classif_dropout": c.dropout if c.head_dropout is None else c.head_dropout}
    return encoder.write_head(c, "distilbert", "DistilBert") | hf.write_keys(c, _KEYS) | dropout


def _names(c: DistilBERTConfig) -> Names:
    base = "distilbert." if c.num_classes else ""
    blocks = hf.in_blocks(base + "transformer.layer.{}.", _IN_BLOCK)
    return bert.names(c, "distilbert.") | blocks | {"pooler": "pre_classifier"}


FAMILY = dataclasses.replace(
    bert.FAMILY,
    model=DistilBERT,
    model_types=("distilbert",),
    read_config=_read,
    write_config=_write,
    names=_names,
    example=lambda n: DistilBERTConfig(**encoder.example_sizes(n)),
    prefix="distilbert.",
    dropped=r"vocab_(transform|layer_norm|projector)\..*",
    other_settings="sinusoidal_pos_embds|qa_dropout",  # the first only sets initial values
    checkpoints={"distilbert": "distilbert/distilbert-base-uncased"},
)
