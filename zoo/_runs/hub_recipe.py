"""A Hugging Face model with AdamW and a batch of blanks: only its config.json is read."""

import dataclasses
from typing import Any, Literal

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import optax

from zoo import lora, losses
from zoo._base import Loss, UsageError, check_count
from zoo._parallel import batched
from zoo._pretrained import from_pretrained
from zoo._runs.recipe import Recipe
from zoo._sharding import parts_of
from zoo.models import family_of, image_side, inputs_of

MESH = "fsdp=-1"


@dataclasses.dataclass(frozen=True)
class Config:
    batch_size: int = 8
    length: int | None = None
    """Tokens in a sequence, or the side of an image. [default: the model's, up to 2048]"""
    lora_rank: int = 0
    """If not 0, train only adapters of this rank."""
    bits: int | None = None
    """Hold the frozen weights in 8 or 4 bits. It needs --lora-rank."""
    remat: bool | Literal["products", "offload"] = False
    """Compute each layer again in the backward pass, to save memory; or all but its products."""
    split_optimizer: bool = False
    """Split the optimizer's state over the axis data."""
    accumulation_steps: int = 1
    bf16: bool = False
    """Compute in bfloat16, over float32 weights."""
    implementation: Literal["splash", "cudnn", "portable"] | None = None
    """Insist on a kernel. Attention then has no dropout. [default: the best that works]"""


def _mean_output(model: Any, batch: Any, key: Any, state: Any = None) -> Loss:
    """A loss for any model, which costs next to nothing itself."""
    if state is None:
        out = batched(model)(*batch, key=key)
    else:
        out, state = batched(model)(*batch, state=state, key=key)
    return Loss(jnp.square(out.astype(jnp.float32)).mean(), state=state)


def build_for(name: str, config: Config) -> Recipe:
    check_count("--batch-size", config.batch_size)
    check_count("--length", 1 if config.length is None else config.length)
    if config.bits and not config.lora_rank:
        raise UsageError("Quantised weights cannot be trained. With --bits, add --lora-rank.")
    shapes = eqx.filter_eval_shape(from_pretrained, name)
    family: Any = family_of(shapes)
    length = config.length or min(vars(shapes.config).get("max_length") or 512, 2048)
    side = (
        config.length
        if family.kind == "image" and config.length
        else image_side(shapes.config, 224)
    )
    batch = {
        name: np.zeros((config.batch_size, *shape), np.int32 if vocabulary else np.float32)
        for name, (shape, vocabulary) in inputs_of(family.kind, shapes.config, length, side).items()
    }

    def make_model(key: Any, model: Any) -> Any:
        model = eqx.nn.inference_mode(model, False)
        if config.lora_rank:
            model = lora.apply(model, rank=config.lora_rank, key=key)
        return (model, eqx.nn.State(model)) if parts_of(model, eqx.nn.StateIndex) else model

    options: dict[str, Any] = {"remat": config.remat} if config.remat else {}
    if config.implementation is not None:
        options |= {"implementation": config.implementation, "attention_dropout": 0.0}
    return Recipe(
        make_model,
        losses.language_modeling if family.kind == "decoder" else _mean_output,
        optax.adamw(1e-4),
        [batch if family.kind == "decoder" else tuple(batch.values())],
        accumulation_steps=config.accumulation_steps,
        compute_dtype="bfloat16" if config.bf16 else None,
        trainable=lora.trainable if config.lora_rank else None,
        split_optimizer=config.split_optimizer,
        pretrained=name,
        bits=config.bits,
        pretrained_options=options,
    )
