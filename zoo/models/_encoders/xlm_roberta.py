"""XLM-RoBERTa."""

import dataclasses

from jaxtyping import PRNGKeyArray

from zoo.models._encoders import roberta


class XLMRoBERTa(roberta.RoBERTa):
    """RoBERTa for many languages. Only its name in a checkpoint differs.

    Args:
        config: a `RoBERTaConfig`.
        key: for the initial values.
    """

    def __init__(self, config: roberta.RoBERTaConfig, *, key: PRNGKeyArray):
        super().__init__(config, key=key)


FAMILY = dataclasses.replace(
    roberta.FAMILY,
    model=XLMRoBERTa,
    model_types=("xlm-roberta",),
    read_config=lambda stored, tensors: roberta.read(
        {"vocab_size": 30522, **stored}, tensors, "XLMRoberta"
    ),
    write_config=lambda c: roberta.write(c, "xlm-roberta", "XLMRoberta"),
    checkpoints={"xlm-roberta": "FacebookAI/xlm-roberta-base"},
)
