"""64 greedy tokens from SmolLM2-135M, in float32 at batch 1."""

import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks.common import torch_device

NAME, PROMPT, COUNT = "HuggingFaceTB/SmolLM2-135M", [504, 3575, 282, 4649, 314], 64
WEIGHTS = 134_515_008


def _rounds(generate: Callable[[], Any]) -> Iterator[Any]:
    yield
    while True:
        yield {"check": zlib.crc32(np.asarray(generate(), np.int32).tobytes())}


def zoo_generate() -> Iterator[Any]:
    import zoo

    model = zoo.from_pretrained(NAME)
    return _rounds(lambda: zoo.generate(model, [PROMPT], COUNT, eos_id=[]))


def zoo_highest() -> Iterator[Any]:
    import jax

    jax.config.update("jax_default_matmul_precision", "float32")
    return zoo_generate()


def zoo_reading() -> Iterator[Any]:
    """The limit: as many bytes for each token as the weights have, in one matrix-vector product."""
    import jax
    import jax.numpy as jnp

    matrix, vector, product = jnp.ones((WEIGHTS // 1024, 1024)), jnp.ones(1024), jax.jit(jnp.matmul)
    return _rounds(lambda: [product(matrix, vector).block_until_ready()[0] for _ in range(COUNT)])


def eqx_zoo() -> Iterator[Any]:
    import jax.numpy as jnp
    from eqx_zoo import CausalLM, generate

    model = CausalLM.from_pretrained(NAME)
    return _rounds(lambda: generate(model, jnp.array(PROMPT), max_new_tokens=COUNT))


def torch_transformers() -> Iterator[Any]:
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).to(torch_device())
    prompt = torch.tensor([PROMPT], device=model.device)
    options = {"max_new_tokens": COUNT, "do_sample": False, "eos_token_id": None}
    return _rounds(lambda: model.generate(prompt, **options)[0, len(PROMPT) :].cpu())
