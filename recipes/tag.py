"""Find names, or any other spans, by fine-tuning an encoder to tag each word."""

import dataclasses
import itertools
from typing import Any

import equinox as eqx
from jaxtyping import Array, PRNGKeyArray

import zoo

MESH = "data=1"


@dataclasses.dataclass(frozen=True)
class Config(zoo.TableConfig):
    data: str
    """JSONL, CSV or Parquet with lists of tokens and tags; or CoNLL, with a word on each line."""
    pretrained: str
    """An encoder, such as google-bert/bert-base-cased, or a run. New tags get a new head."""
    tokens_column: str = "tokens"
    tags_column: str = "tags"
    labels: tuple[str, ...] = ()
    """The tags in order, for data that has their numbers."""
    length: int | None = None
    """Tokens in an example. A longer sentence makes several. [default: the model's limit]"""
    batch_size: int = 16


def build(config: Config) -> zoo.Recipe:
    sizes = eqx.filter_eval_shape(zoo.from_pretrained, config.pretrained).config
    tokenizer = zoo.data.Tokenizer.from_pretrained(
        config.pretrained, read_special_tokens=config.read_special_tokens
    )
    if "classify" not in vars(sizes):
        raise ValueError("--pretrained must be a text encoder. `zoo models` lists them.")
    length = min(config.length or sizes.max_length, sizes.max_length)
    columns = {"tokens": config.tokens_column, "tags": config.tags_column}
    tables = config.tables(
        config.data, list(columns.values()), by=[config.tokens_column], conll=True
    )
    classes = zoo.data.tags_in(itertools.chain(*tables), config.tags_column, config.labels)
    if sizes.classify == "tokens" and set(classes) <= set(sizes.labels or ()):
        classes = list(sizes.labels)  # so that the head goes on from its weights
    train, held_out = (
        zoo.data.tagged_words(rows, tokenizer, classes, length, numbered=config.labels, **columns)
        for rows in tables
    )

    def make_model(key: PRNGKeyArray, pretrained: Any) -> Any:
        model = zoo.models.with_classes(
            pretrained, classes, keep_head=True, classify="tokens", key=key
        )
        return config.for_training(model, key)

    def loss_fn(model: Any, batch: dict[str, Array], key: PRNGKeyArray) -> zoo.Loss:
        logits = zoo.batched(model)(batch["tokens"], mask=batch["mask"], key=key)
        return zoo.losses.tagging(logits, batch["labels"], batch["words"], classes)

    return zoo.Recipe(
        make_model,
        loss_fn,
        pretrained=config.pretrained,
        classes=classes,
        tokenizer=tokenizer,
        **config.run_options(train, held_out, config.batch_size),
    )
