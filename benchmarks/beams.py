"""A summary from bart-large-cnn under its own settings, which search with four beams."""

import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks.common import torch_device

NAME = "facebook/bart-large-cnn"
ARTICLE = (
    "The old bridge over the river was closed on Monday, after engineers found cracks in two of "
    "its piers. The council said that repairs would take at least six months and cost four million "
    "pounds. Until then, buses will go round by the new road, and a ferry will carry people on "
    "foot. Shop owners on both banks fear that they will lose much of their trade. The bridge was "
    "built of local stone two hundred years ago, and was last repaired after the great flood. The "
    "mayor has asked the government for help, and has promised free parking for the summer. A "
    "meeting for all who live nearby will be held in the town hall on Friday evening."
)


def _rounds(generate: Callable[[], list[int]]) -> Iterator[Any]:
    yield
    while True:
        tokens = generate()
        yield {"check": zlib.crc32(np.int32(tokens[: tokens.index(2)]).tobytes())}


def zoo_generate() -> Iterator[Any]:
    import zoo

    model, prompt = (
        zoo.from_pretrained(NAME),
        zoo.data.Tokenizer.from_pretrained(NAME).encode(ARTICLE),
    )
    return _rounds(lambda: zoo.generate(model, [prompt])[0].tolist())


def torch_transformers() -> Iterator[Any]:
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    model = AutoModelForSeq2SeqLM.from_pretrained(NAME).to(torch_device())
    inputs = AutoTokenizer.from_pretrained(NAME)(ARTICLE, return_tensors="pt").to(model.device)
    return _rounds(lambda: model.generate(**inputs)[0, 1:].tolist())
