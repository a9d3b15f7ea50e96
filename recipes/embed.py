"""Teach an encoder to put each query near its document, and far from the rest of the batch."""

import dataclasses
from typing import Any

import equinox as eqx
from jaxtyping import PRNGKeyArray

import zoo

MESH = "data=1"


@dataclasses.dataclass(frozen=True)
class Config(zoo.TableConfig):
    data: str
    """CSV, JSONL or Parquet: query, document, and any negative."""
    pretrained: str
    """An encoder, such as sentence-transformers/all-MiniLM-L6-v2, or a run."""
    query_column: str = "query"
    document_column: str = "document"
    negative_column: str = "negative"
    query_prompt: str | None = None
    """What precedes each query. [default: the checkpoint's]"""
    document_prompt: str | None = None
    length: int | None = None
    """Longer texts are cut to this many tokens, in an export too. [default: the checkpoint's]"""
    batch_size: int = 32
    """More gives each query more wrong documents. To fit it, add --accumulation-steps."""
    scale: float = 20.0
    """Of the cosines in the loss."""


def build(config: Config) -> zoo.Recipe:
    sizes = eqx.filter_eval_shape(zoo.from_pretrained, config.pretrained).config
    tokenizer = zoo.data.Tokenizer.from_pretrained(
        config.pretrained, read_special_tokens=config.read_special_tokens
    )
    limit = vars(sizes).get("max_length")
    embeddings = zoo.data.EmbeddingFormat.from_pretrained(config.pretrained, limit)
    given = {"query": config.query_prompt, "document": config.document_prompt}
    prompts = dict(embeddings.prompts) | {kind: x for kind, x in given.items() if x is not None}
    length = (
        embeddings.length if config.length is None else min(config.length, limit or config.length)
    )
    embeddings = dataclasses.replace(
        embeddings, prompts=tuple(prompts.items()), length=length, similarity="cosine"
    )
    columns = {
        "query": config.query_column,
        "document": config.document_column,
        "negative": config.negative_column,
    }
    train, held_out = (
        zoo.data.query_pairs(rows, tokenizer, embeddings, **columns)
        for rows in config.tables(config.data, list(columns.values()), by=[config.query_column])
    )

    def loss_fn(model: Any, batch: dict[str, Any], key: PRNGKeyArray) -> zoo.Loss:
        texts, ids = batch["texts"], batch["ids"]
        vectors = embeddings.vectors(model, texts, key=key)
        return zoo.losses.contrastive(
            vectors[:, 0],
            vectors[:, 1:],
            texts.is_there[:, 1:],
            scale=config.scale,
            ids=(ids[:, 0], ids[:, 1:]),
        )

    return zoo.Recipe(
        lambda key, pretrained: config.for_training(pretrained, key),
        loss_fn,
        pretrained=config.pretrained,
        pretrained_kinds=["encoder", "decoder"],
        tokenizer=tokenizer,
        embeddings=embeddings,
        **config.run_options(train, held_out, config.batch_size),
    )
