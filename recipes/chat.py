"""Teach a chat model your own conversations. Only the assistant's answers are learned."""

import dataclasses
from typing import Any

from jaxtyping import PRNGKeyArray

import zoo

MESH = "data=1"


@dataclasses.dataclass(frozen=True)
class Config(zoo.TuningConfig):
    data: str
    """JSONL, CSV or Parquet: messages, prompt and completion, ShareGPT or Alpaca."""
    pretrained: str
    """A language model, such as HuggingFaceTB/SmolLM2-135M-Instruct, or a run."""
    eval_data: str | None = None
    """[default: a tenth of --data is held out]"""
    messages_column: str = "messages"
    prompt_column: str = "prompt"
    completion_column: str = "completion"
    skip: tuple[str, ...] = ()
    """Columns, and fields of messages, to leave unread."""
    length: int | None = None
    """Tokens in an example. Longer conversations are cut. [default: the longest one's]"""
    batch_size: int = 2
    steps: int | None = None
    """[default: as many as --epochs make]"""
    epochs: int | None = None
    """[default: 3]"""
    eval_every: int | None = None
    """In steps. [default: each epoch]"""
    lora_tokens: bool = True
    """With LoRA, also train the rows of the template's tokens, which a base may not know."""

    def __post_init__(self) -> None:
        super().__post_init__()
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
    names = [*columns.values(), "conversations", "instruction", "input", "output"]
    rows = zoo.data.rows(config.data, names)
    if config.eval_data is None:
        rows, eval_rows = rows.split(by=names)
    else:
        eval_rows = zoo.data.rows(config.eval_data, names)
    tokenizer = zoo.data.Tokenizer.from_pretrained(
        config.pretrained, read_special_tokens=config.read_special_tokens
    )
    train = zoo.data.conversations(rows, tokenizer, config.length, skip=config.skip, **columns)
    held_out = zoo.data.conversations(
        eval_rows, tokenizer, config.length, skip=config.skip, **columns
    )
    batches = zoo.data.batches(train, config.batch_size, seed=config.seed, epochs=None)
    steps = config.steps or (config.epochs or 3) * batches.steps_per_epoch

    def make_model(key: PRNGKeyArray, pretrained: Any) -> Any:
        limit = vars(pretrained.config).get("max_length")
        if config.length is None and limit and max(train.length, held_out.length) > max(limit, 256):
            raise ValueError(
                f"A conversation is too long for the model. To cut it: --length {limit}"
            )
        tokens = train.added_tokens if config.lora_tokens else ()
        return config.for_training(pretrained, key, tokens)

    schedule = config.schedule(steps)
    return zoo.Recipe(
        make_model,
        zoo.losses.language_modeling,
        config.optimizer(schedule, b2=0.99),
        batches,
        zoo.data.batches(held_out, config.batch_size, shuffle=False),
        steps=steps,
        eval_every=config.eval_every,
        pretrained=config.pretrained,
        pretrained_kinds=["decoder"],
        pretrained_options={"remat": config.remat} if config.remat else {},
        tokenizer=tokenizer,
        learning_rate=schedule,
        **config.recipe_options(),
    )
