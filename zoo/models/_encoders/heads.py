"""What the text encoders share on the Hugging Face hub."""

from collections.abc import Mapping
from typing import Any

from zoo.models._encoders.encoder import TextEncoderConfig, pools
from zoo.models._formats import bert_like
from zoo.models._formats.keys import (
    architecture,
    read_labels,
    require,
    write_labels,
)


def read_head(stored: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Fields of the config of a `{name}Model`, or of that with a head."""
    ends = (
        "Model",
        "ForSequenceClassification",
        "ForTokenClassification",
        "ForMaskedLM",
        "ForPreTraining",
    )
    kind = architecture(stored, *(name + end for end in ends))
    require(stored, is_decoder=(False,), is_causal=(False,))
    classify = "tokens" if kind.endswith("TokenClassification") else "sequence"
    return read_labels(stored, kind.endswith("Classification")) | {"classify": classify}


def write_head(c: TextEncoderConfig, model_type: str, name: str) -> dict[str, Any]:
    end = "ForSequenceClassification" if pools(c) else "ForTokenClassification"
    kind = name + (end if c.num_classes else "Model")
    return {"model_type": model_type, "architectures": [kind], **write_labels(c)}


def example_sizes(n: int) -> dict[str, Any]:
    return bert_like.example_sizes(n) | {"vocab_size": 53, "max_length": 64}
