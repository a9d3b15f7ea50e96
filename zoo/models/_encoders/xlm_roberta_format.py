"""XLM-RoBERTa on the Hugging Face hub."""

import dataclasses

from zoo.models._encoders import roberta_format
from zoo.models._encoders.xlm_roberta import XLMRoBERTa

FAMILY = dataclasses.replace(
    roberta_format.FAMILY,
    model=XLMRoBERTa,
    model_types=("xlm-roberta",),
    read_config=lambda stored, tensors: roberta_format.read(
        {"vocab_size": 30522, **stored}, tensors, "XLMRoberta"
    ),
    write_config=lambda c: roberta_format.write(c, "xlm-roberta", "XLMRoberta"),
    checkpoints={"xlm-roberta": "FacebookAI/xlm-roberta-base"},
)
