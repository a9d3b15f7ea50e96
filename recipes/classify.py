"""Label your own texts, or pairs of texts, by fine-tuning an encoder."""

import dataclasses
from typing import Any, Literal

import equinox as eqx
import optax
from jaxtyping import PRNGKeyArray

import zoo

MESH = "data=1"
PROBLEM_TYPES = {
    "single-label": "single_label_classification",
    "multi-label": "multi_label_classification",
    "regression": "regression",
}


@dataclasses.dataclass(frozen=True)
class Config:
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
    lora_rank: int = 0
    """If not 0, train only the head, and adapters of this rank on the attention."""
    length: int = 256
    """Longer texts are cut to this many tokens, or to the model's limit."""
    epochs: int = 3
    batch_size: int = 16
    learning_rate: float | None = None
    """[default: 0.00005, or 0.001 with LoRA]"""
    accumulation_steps: int = 1
    remat: bool = False
    """Compute each layer again in the backward pass, to save memory."""
    bf16: bool = False
    """Compute in bfloat16, over float32 weights."""
    seed: int = 0
    read_special_tokens: bool = False
    """Read a special token that the data spells, such as [SEP], as that token."""


def build(config: Config) -> zoo.Recipe:
    sizes = eqx.filter_eval_shape(zoo.from_pretrained, config.pretrained).config
    if "classify" not in vars(sizes):
        raise ValueError("--pretrained must be a text encoder. `zoo models` lists them.")
    length = min(config.length, sizes.max_length)
    texts = zoo.data.TextFormat(
        config.text_column, config.pair_column, config.label_column, config.task, length
    )
    rows = zoo.data.rows(config.data, texts.columns)
    classes = texts.classes_in(rows)
    if config.eval_data is None:
        rows, eval_rows = rows.split()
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
        model = zoo.models.with_classes(
            pretrained, classes, problem_type=problem, keep_head=True, key=key
        )
        if config.lora_rank:
            return zoo.lora.apply(model, "**.attention.*", config.lora_rank, key=key)
        return model

    def loss_fn(model: Any, batch: dict[str, Any], key: PRNGKeyArray) -> zoo.Loss:
        types = batch["token_types"] if vars(sizes).get("num_token_types", 0) > 1 else None
        logits = zoo.batched(model)(batch["tokens"], mask=batch["mask"], token_types=types, key=key)
        if config.task == "regression":
            return zoo.losses.regression(logits, batch["label"])
        if config.task == "multi-label":
            return zoo.losses.multi_label(logits, batch["label"])
        return zoo.losses.classification(logits, batch["label"], confusion=True)

    rate = config.learning_rate or (1e-3 if config.lora_rank else 5e-5)
    schedule = optax.warmup_cosine_decay_schedule(0, rate, len(batches) // 10, len(batches))
    return zoo.Recipe(
        make_model,
        loss_fn,
        optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule)),
        batches,
        zoo.data.batches(held_out, config.batch_size, shuffle=False),
        seed=config.seed,
        accumulation_steps=config.accumulation_steps,
        compute_dtype="bfloat16" if config.bf16 else None,
        trainable=zoo.lora.trainable if config.lora_rank else None,
        pretrained=config.pretrained,
        pretrained_options={"remat": True} if config.remat else {},
        classes=classes,
        tokenizer=tokenizer,
        texts=texts,
        learning_rate=schedule,
        score=lambda report: report.get("eval_macro_f1", -report["eval_loss"]),
    )
