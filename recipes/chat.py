"""Teach a chat model your own conversations. Only the assistant's answers are learned."""

import dataclasses
from typing import Any

import equinox as eqx
import optax
from jaxtyping import PRNGKeyArray

import zoo

MESH = "data=1"


@dataclasses.dataclass(frozen=True)
class Config:
    data: str
    """JSONL, CSV or Parquet, with a column messages, or with prompt and completion."""
    pretrained: str
    """A model with a chat template, such as HuggingFaceTB/SmolLM2-135M-Instruct, or a run."""
    eval_data: str | None = None
    """[default: a tenth of --data is held out]"""
    messages_column: str = "messages"
    prompt_column: str = "prompt"
    completion_column: str = "completion"
    lora_rank: int = 0
    """If not 0, train only adapters of this rank on the attention."""
    length: int = 256
    """Tokens in an example, which holds as many conversations as fit. Longer ones are cut."""
    batch_size: int = 2
    steps: int | None = None
    """[default: as many as --epochs make]"""
    epochs: int | None = None
    """[default: 3]"""
    eval_every: int | None = None
    """In steps. [default: each epoch]"""
    learning_rate: float | None = None
    """[default: 0.00005, or 0.001 with LoRA]"""
    accumulation_steps: int = 1
    remat: bool = False
    """Compute each layer again in the backward pass, to save memory."""
    bf16: bool = False
    """Compute in bfloat16, over float32 weights."""
    seed: int = 0
    read_special_tokens: bool = False
    """Read a special token that the data spells, such as <|im_end|>, as that token."""

    def __post_init__(self) -> None:
        if self.steps is not None and self.epochs is not None:
            raise ValueError("Give --steps or --epochs, not both.")
        if any(count is not None and count < 1 for count in (self.steps, self.epochs)):
            raise ValueError("--steps and --epochs must be at least 1.")


def build(config: Config) -> zoo.Recipe:
    columns = {
        "messages": config.messages_column,
        "prompt": config.prompt_column,
        "completion": config.completion_column,
    }
    rows = zoo.data.rows(config.data, list(columns.values()))
    if config.eval_data is None:
        rows, eval_rows = rows.split()
    else:
        eval_rows = zoo.data.rows(config.eval_data, list(columns.values()))
    tokenizer = zoo.data.Tokenizer.from_pretrained(
        config.pretrained, read_special_tokens=config.read_special_tokens
    )
    train = zoo.data.conversations(rows, tokenizer, config.length, **columns)
    held_out = zoo.data.conversations(eval_rows, tokenizer, config.length, **columns)
    batches = zoo.data.batches(train, config.batch_size, seed=config.seed, epochs=None)
    steps = config.steps or (config.epochs or 3) * batches.steps_per_epoch

    def make_model(key: PRNGKeyArray, pretrained: Any) -> Any:
        if not isinstance(pretrained, zoo.models.AbstractLanguageModel):
            raise ValueError("--pretrained must be a decoder. `zoo models` lists them.")
        model = eqx.nn.inference_mode(pretrained, False)
        if config.lora_rank:
            return zoo.lora.apply(model, "**.attention.*", config.lora_rank, key=key)
        return model

    rate = config.learning_rate or (1e-3 if config.lora_rank else 5e-5)
    schedule = optax.warmup_cosine_decay_schedule(0, rate, steps // 20, steps, rate / 10)
    return zoo.Recipe(
        make_model,
        zoo.losses.language_modeling,
        optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule, b2=0.99)),
        batches,
        zoo.data.batches(held_out, config.batch_size, shuffle=False),
        seed=config.seed,
        steps=steps,
        eval_every=config.eval_every,
        accumulation_steps=config.accumulation_steps,
        compute_dtype="bfloat16" if config.bf16 else None,
        trainable=zoo.lora.trainable if config.lora_rank else None,
        pretrained=config.pretrained,
        pretrained_options={"remat": True} if config.remat else {},
        tokenizer=tokenizer,
        learning_rate=schedule,
    )
