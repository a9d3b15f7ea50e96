"""Reading the batches of the losses of text, in our spelling or in that of transformers."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from zoo._base import UsageError, takes
from zoo.losses._means import counted_by, not_a_mask

Tokens = Int[Array, "batch time"]
Marks = Bool[Array, "batch time"]

_OF_A_DECODER = {
    "tokens": ("input_ids",),
    "mask": ("attention_mask",),
    "positions": ("position_ids",),
    "segment_ids": ("seq_idx",),
    "targets": ("shift_labels",),
    "labels": (),
    **dict.fromkeys(("loss_mask", "completion_mask", "assistant_masks", "token_type_ids"), ()),
}
_OF_AN_ENCODER_DECODER = {
    "inputs": ("input_ids", "input_features"),
    "mask": ("attention_mask",),
    "targets": ("labels",),
    **dict.fromkeys(("decoder_input_ids", "decoder_attention_mask"), ()),
}
# They only tell examples apart, or repeat what the tokens say.
_OF_EACH_EXAMPLE = r"(\w+_)?(id|ids|idx|index|length|len)|row|source|num_items_in_batch"
_OF_EACH_TOKEN = ("special_tokens_mask", "offset_mapping")
_OF_PACKING = r"(cu_seq_lens|max_length)_[qk]"


class Texts(NamedTuple):
    tokens: Tokens
    inputs: dict[str, Array]  # the model's other arguments
    targets: Tokens
    counted: Marks
    refusals: dict[str, Any]


class Pairs(NamedTuple):
    inputs: Array
    mask: Marks | None
    earlier: Tokens  # what the decoder reads
    targets: Tokens
    counted: Marks


def shifted(tokens: Tokens, mask: Any, segment_ids: Any) -> tuple[Tokens, Marks]:
    """Each position's next token, and whether it counts. Rolled, so the length is unchanged."""
    time, real = tokens.shape[-1], counted_by(mask, tokens.shape)
    counted = jnp.broadcast_to(jnp.arange(time) < time - 1, tokens.shape)
    if mask is not None:
        counted &= real & jnp.roll(real, -1, -1)
    if segment_ids is not None:
        counted &= segment_ids == jnp.roll(segment_ids, -1, -1)
    return jnp.roll(tokens, -1, -1), counted


def texts_in(batch: Any, model: Any) -> Texts:
    if not isinstance(batch, Mapping) or not {"tokens", "input_ids"} & batch.keys():
        raise UsageError('language_modeling needs batches like {"tokens": (batch, time) integers}.')
    fields = _with_our_names(batch, _OF_A_DECODER, "language_modeling")
    tokens, refusals = fields["tokens"], not_a_mask(fields.get("mask"))
    for name, field in fields.items():
        if field.shape != tokens.shape and name not in ("mask", "positions", "segment_ids"):
            raise UsageError(
                f"The batch's {name} has shape {field.shape}, but its tokens {tokens.shape}. Give "
                "it an entry for each token, or leave it out."
            )
    inputs: dict[str, Array] = {
        name: fields[name] for name in ("positions", "segment_ids") if name in fields
    }
    if "mask" in fields:
        inputs["mask"] = counted_by(fields["mask"], tokens.shape)
    if "segment_ids" not in fields and (begins := _beginnings(fields)) is not None:
        if takes(model, "segment_ids"):
            inputs["segment_ids"] = jnp.cumsum(begins, -1)
        else:
            message = "it packs several texts into a row, but the model takes no segment_ids."
            refusals[message] = begins.any()
    if "token_type_ids" in fields:
        message = "it has token_type_ids other than 0, which no decoder of zoo reads."
        refusals[message] = fields["token_type_ids"].any()

    if "targets" in fields and "labels" in fields:
        raise UsageError("The batch has both targets and labels. Give one of them.")
    if "targets" in fields:
        targets = fields["targets"]
        counted = (targets >= 0) & counted_by(inputs.get("mask"), tokens.shape)
    else:
        texts = fields.get("labels", tokens)
        targets, counted = shifted(texts, inputs.get("mask"), inputs.get("segment_ids"))
        counted &= (targets >= 0) if "labels" in fields else True
    for name in fields.keys() & {"loss_mask", "completion_mask", "assistant_masks"}:
        learned = fields[name].astype(bool)
        counted &= learned if "targets" in fields else jnp.roll(learned, -1, -1)
        refusals |= not_a_mask(fields[name], name)
    return Texts(tokens, inputs, targets, counted, refusals)


def _beginnings(fields: dict[str, Array]) -> Marks | None:
    """Where a further text begins: its positions restart, or its mask has another number."""
    shape, mask = fields["tokens"].shape, fields.get("mask")
    is_numbered = mask is not None and jnp.issubdtype(mask.dtype, jnp.integer)
    if not is_numbered and "positions" not in fields:
        return None
    real = counted_by(mask, shape)
    places = jnp.where(real, jnp.broadcast_to(jnp.arange(shape[-1]), shape), -1)
    previous = jax.lax.cummax(jnp.roll(places, 1, -1).at[..., 0].set(-1), len(shape) - 1)

    def with_the_one_before(field: Any) -> tuple[Array, Array]:
        field = jnp.broadcast_to(field, shape)
        return field, jnp.take_along_axis(field, jnp.maximum(previous, 0), -1)

    begins = jnp.zeros(shape, bool)
    if is_numbered and mask is not None and mask.shape == shape:
        begins |= jnp.not_equal(*with_the_one_before(mask))
    if "positions" in fields:
        position, before = with_the_one_before(fields["positions"])
        begins |= (position < before) | (position == 0)
    return begins & real & (previous >= 0)


def pairs_in(batch: Any, config: Any) -> Pairs:
    needed = 'sequence_to_sequence needs batches of "inputs" and "targets", and takes a "mask".'
    if not isinstance(batch, Mapping):
        raise UsageError(needed)
    fields = _with_our_names(batch, _OF_AN_ENCODER_DECODER, "sequence_to_sequence")
    if not {"inputs", "targets"} <= fields.keys():
        raise UsageError(needed)
    targets, start = fields["targets"], config.start_id
    targets = jnp.where(
        counted_by(fields.get("decoder_attention_mask"), targets.shape), targets, -1
    )
    if "decoder_input_ids" in fields:
        earlier = fields["decoder_input_ids"]
    else:
        if _is_only_a_start(config):  # Whisper's tokenizer writes it, and it must not come twice
            later = jnp.roll(targets, -1, -1).at[:, -1].set(-1)
            targets = jnp.where(targets[:, :1] == start, later, targets)
        earlier = jnp.roll(targets, 1, -1).at[:, 0].set(start)
        earlier = jnp.where(earlier < 0, start, earlier)
    return Pairs(fields["inputs"], fields.get("mask"), earlier, targets, targets >= 0)


def _is_only_a_start(config: Any) -> bool:
    """T5 starts with its padding, and BART with its end token. A target may be either."""
    settings = vars(config)
    others = jax.tree.leaves((settings.get("pad_id", 0), settings.get("eos_id")))
    return config.start_id not in others


def _with_our_names(
    batch: Mapping[str, Any], names: Mapping[str, tuple[str, ...]], loss: str
) -> dict[str, Array]:
    """The fields that `names` has, by any spelling. Another one must be plainly harmless."""
    ours = {theirs: name for name, others in names.items() for theirs in (name, *others)}
    fields: dict[str, Array] = {}
    for given, field in batch.items():
        if not jax.tree.leaves(field):  # text
            continue
        if (name := ours.get(given)) in fields:
            raise UsageError(f"The batch has {name} under two names, one of them {given}.")
        if name is not None:
            fields[name] = jnp.asarray(field)
        elif not _is_harmless(given, field, batch):
            raise UsageError(
                f"{loss} cannot use the batch's {given}. It reads {', '.join(names)}. Remove that "
                "field, or write a loss that uses it."
            )
    return fields


def _is_harmless(name: str, field: Any, batch: Mapping[str, Any]) -> bool:
    if re.fullmatch(_OF_PACKING, name):
        return not batch.keys().isdisjoint({"position_ids", "seq_idx"})
    is_of_each_example = all(jnp.ndim(x) <= 1 for x in jax.tree.leaves(field))
    return name in _OF_EACH_TOKEN or bool(
        is_of_each_example and re.fullmatch(_OF_EACH_EXAMPLE, name)
    )
