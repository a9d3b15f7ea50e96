"""Teach a T5 or a BART to answer texts, or a Whisper to write down your recordings."""

import dataclasses
import functools
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

import zoo

MESH = "data=1"


@dataclasses.dataclass(frozen=True)
class Config(zoo.TableConfig):
    data: str
    """JSONL, CSV or Parquet: prompt and completion; for a Whisper, file_name and text."""
    pretrained: str
    """Such as google/flan-t5-small or openai/whisper-tiny, or a run."""
    prompt_column: str = "prompt"
    completion_column: str = "completion"
    skip: tuple[str, ...] = ()
    """Columns to leave unread."""
    length: int = 512
    """Longer texts are cut to this many tokens."""
    language: str | None = None
    """Of the recordings, such as en. [default: the checkpoint's, or detected for each]"""
    batch_size: int = 8


def build(config: Config) -> zoo.Recipe:
    sizes = eqx.filter_eval_shape(zoo.from_pretrained, config.pretrained).config
    tokenizer = zoo.data.Tokenizer.from_pretrained(
        config.pretrained, read_special_tokens=config.read_special_tokens
    )
    options: dict[str, Any] = {"loss_fn": zoo.losses.sequence_to_sequence}
    train: Any
    held_out: Any
    if "num_mels" in vars(sizes):
        train = zoo.data.transcripts(config.data, config.pretrained, tokenizer, config.language)
        if config.eval_data is None:
            train, held_out = train.split()
        else:
            held_out = zoo.data.transcripts(
                config.eval_data, config.pretrained, tokenizer, config.language
            )
        options["sound"] = train.sound
        if train.languages:
            options |= {
                "reference": functools.partial(detect, train.languages),
                "loss_fn": in_its_language,
            }
    elif config.language is not None:
        raise ValueError("--language is for a Whisper. Leave it out.")
    else:
        columns: dict[str, Any] = {
            "prompt": config.prompt_column,
            "completion": config.completion_column,
        }
        length = min(config.length, vars(sizes).get("max_length") or config.length)
        train, held_out = (
            zoo.data.text_pairs(rows, tokenizer, length, skip=config.skip, **columns)
            for rows in config.tables(
                config.data, list(columns.values()), by=[config.prompt_column]
            )
        )
    return zoo.Recipe(
        lambda key, pretrained: config.for_training(pretrained, key),
        pretrained=config.pretrained,
        pretrained_kinds=["seq2seq", "speech"],
        tokenizer=tokenizer,
        **options,
        **config.run_options(train, held_out, config.batch_size),
    )


def detect(languages: tuple[int, ...], model: Any, batch: dict[str, Array]) -> dict[str, Array]:
    """The language that the model hears in each recording before it is trained."""
    start, tokens = jnp.full((len(batch["inputs"]), 1), model.config.start_id), jnp.array(languages)
    logits = zoo.batched(model)(batch["inputs"], start)[:, 0]
    return {"language": tokens[logits[:, tokens].argmax(-1)]}


def in_its_language(model: Any, batch: dict[str, Array], key: PRNGKeyArray) -> zoo.Loss:
    targets = jnp.asarray(batch["targets"]).at[:, 0].set(batch["language"])
    return zoo.losses.sequence_to_sequence(
        model, {"inputs": batch["inputs"], "targets": targets}, key
    )
