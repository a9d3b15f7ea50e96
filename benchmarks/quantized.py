"""64 greedy tokens from SmolLM2-135M with smaller weights. The check is its loss on a text.

That is the first 4,096 tokens of the file that BENCHMARK_TEXT names, or else of the README.
"""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.decode import COUNT, NAME, PROMPT


def _rounds(**options: Any) -> Iterator[Any]:
    import equinox as eqx
    import jax

    import zoo

    model = zoo.from_pretrained(NAME, **options)
    text = Path(os.environ.get("BENCHMARK_TEXT", "README.md")).read_text()[:40_000]
    tokens = zoo.data.Tokenizer.from_pretrained(NAME).encode(text)[:4096]
    rows = np.reshape(tokens[: len(tokens) // 512 * 512], (-1, 512))
    loss = -float(zoo.log_probabilities(model, rows).mean())
    size = sum(x.nbytes for x in jax.tree.leaves(eqx.filter(model, eqx.is_array)))
    yield
    while True:
        np.asarray(zoo.generate(model, [PROMPT], COUNT, eos_id=[]))
        yield {"check": loss, "note": f"{size / 1e6:.1f} MB"}


def zoo_float32() -> Iterator[Any]:
    return _rounds()


def zoo_8_bits() -> Iterator[Any]:
    return _rounds(bits=8)


def zoo_4_bits() -> Iterator[Any]:
    return _rounds(bits=4)


def zoo_bfloat16() -> Iterator[Any]:
    return _rounds(dtype="bfloat16")
