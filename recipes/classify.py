"""Label your own texts, or pairs of texts, by fine-tuning an encoder."""

import dataclasses
from typing import Any, Literal

import equinox as eqx
from jaxtyping import PRNGKeyArray

import zoo

MESH = "data=1"
PROBLEM_TYPES = {
    "single-label": "single_label_classification",
    "multi-label": "multi_label_classification",
    "regression": "regression",
}


@dataclasses.dataclass(frozen=True)
class Config(zoo.TuningConfig):
    data: str
    """CSV, JSONL or Parquet, with a column of texts and one of labels."""
    pretrained: str
    """An encoder, such as FacebookAI/roberta-base, or a run. New labels get a new head."""
    eval_data: str | None = None
    """[default: a tenth of --data is held out]"""
    text_column: str = "text"
    pair_column: str | None = None
    """For pairs: the column with the second text."""
    label_column: str = "label"
    task: Literal["single-label", "multi-label", "regression"] = "single-label"
    """Several labels are a list, or are separated by , ; or |."""
    length: int | None = None
    """Longer texts are cut to this many tokens. [default: the model's limit]"""
    epochs: int = 3
    batch_size: int = 16


def build(config: Config) -> zoo.Recipe:
    sizes = eqx.filter_eval_shape(zoo.from_pretrained, config.pretrained).config
    if "classify" not in vars(sizes):
        raise ValueError("--pretrained must be a text encoder. `zoo models` lists them.")
    length = sizes.max_length if config.length is None else min(config.length, sizes.max_length)
    texts = zoo.data.TextFormat(
        config.text_column, config.pair_column, config.label_column, config.task, length
    )
    rows = zoo.data.rows(config.data, texts.columns)
    classes = texts.classes_in(rows)
    if config.eval_data is None:
        rows, eval_rows = rows.split(by=[name for name in texts.columns if name != texts.label])
    else:
        eval_rows = zoo.data.rows(config.eval_data, texts.columns)
    tokenizer = zoo.data.Tokenizer.from_pretrained(
        config.pretrained, read_special_tokens=config.read_special_tokens
    )
    train = zoo.data.labelled_texts(rows, tokenizer, texts, classes)
    held_out = zoo.data.labelled_texts(eval_rows, tokenizer, texts, classes)
    batches = zoo.data.batches(train, config.batch_size, seed=config.seed, epochs=config.epochs)

    def make_model(key: PRNGKeyArray, pretrained: Any) -> Any:
        problem = PROBLEM_TYPES[config.task]
        mean = train.labels.mean() if config.task == "regression" else None  # type: ignore[union-attr]
        model = zoo.models.with_classes(
            pretrained, classes, problem_type=problem, keep_head=True, bias=mean, key=key
        )
        return config.for_training(model, key)

    def loss_fn(model: Any, batch: dict[str, Any], key: PRNGKeyArray) -> zoo.Loss:
        types = batch["token_types"] if vars(sizes).get("num_token_types", 0) > 1 else None
        logits = zoo.batched(model)(batch["tokens"], mask=batch["mask"], token_types=types, key=key)
        if config.task == "regression":
            return zoo.losses.regression(logits, batch["label"])
        if config.task == "multi-label":
            return zoo.losses.multi_label(logits, batch["label"])
        return zoo.losses.classification(logits, batch["label"], confusion=True)

    schedule = config.schedule(len(batches), warmup=10, end=0)
    return zoo.Recipe(
        make_model,
        loss_fn,
        config.optimizer(schedule),
        batches,
        zoo.data.batches(held_out, config.batch_size, shuffle=False),
        pretrained=config.pretrained,
        pretrained_options={"remat": config.remat} if config.remat else {},
        classes=classes,
        tokenizer=tokenizer,
        texts=texts,
        learning_rate=schedule,
        score=lambda report: report.get("eval_macro_f1", -report["eval_loss"]),
        **config.recipe_options(),
    )
