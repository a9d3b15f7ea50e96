"""What the transformers that are laid out like BERT share on the Hugging Face hub."""

from typing import Any

from zoo.models._formats.keys import (
    Keys,
)

KEYS: Keys = {
    "hidden_size": "hidden_size",
    "num_hidden_layers": "num_layers",
    "num_attention_heads": "num_heads",
    "intermediate_size": "intermediate_size",
    "hidden_act": "activation",
    "layer_norm_eps": "norm_eps",
    "hidden_dropout_prob": "dropout",
    "attention_probs_dropout_prob": "attention_dropout",
    "initializer_range": "init_std",
}
NAMES = {
    "attention.output": "attention.output.dense",
    "feed_forward.up": "intermediate.dense",
    "feed_forward.down": "output.dense",
}


def example_sizes(n: int) -> dict[str, Any]:
    widths = {"hidden_size": 4 * n, "intermediate_size": 6 * n}
    return {**widths, "num_layers": n, "num_heads": n, "num_classes": 3, "dropout": 0.1}
