"""Teach a language model which of two answers is the better, by direct preference optimisation."""

import dataclasses
import functools
from typing import Any

import equinox as eqx
from jaxtyping import PRNGKeyArray

import zoo

MESH = "data=1"


@dataclasses.dataclass(frozen=True)
class Config(zoo.TableConfig):
    data: str
    """JSONL, CSV or Parquet: prompt, chosen and rejected, as texts or as messages."""
    pretrained: str
    """A language model, such as HuggingFaceTB/SmolLM2-135M-Instruct, or a run."""
    prompt_column: str = "prompt"
    chosen_column: str = "chosen"
    rejected_column: str = "rejected"
    skip: tuple[str, ...] = ()
    """Columns, and fields of messages, to leave unread."""
    length: int = 1024
    """The most tokens of a prompt with an answer."""
    batch_size: int = 4
    """In pairs."""
    beta: float = 0.1
    """The higher, the nearer the model stays to what it was."""
    learning_rate: float | None = dataclasses.field(default=None, kw_only=True)
    """[default: 0.000001, or 0.00005 with LoRA]"""


def build(config: Config) -> zoo.Recipe:
    sizes = eqx.filter_eval_shape(zoo.from_pretrained, config.pretrained).config
    tokenizer = zoo.data.Tokenizer.from_pretrained(
        config.pretrained, read_special_tokens=config.read_special_tokens
    )
    if not config.beta > 0:
        raise ValueError(f"--beta must be above 0, but is {config.beta}.")
    columns: dict[str, Any] = {
        "prompt": config.prompt_column,
        "chosen": config.chosen_column,
        "rejected": config.rejected_column,
    }
    length = min(config.length, vars(sizes).get("max_length") or config.length)
    train, held_out = (
        zoo.data.preferences(rows, tokenizer, length, skip=config.skip, **columns)
        for rows in config.tables(config.data, list(columns.values()), by=[config.prompt_column])
    )

    def make_model(key: PRNGKeyArray, pretrained: Any) -> Any:
        return eqx.nn.inference_mode(config.for_training(pretrained, key))  # as the reference is

    return zoo.Recipe(
        make_model,
        functools.partial(zoo.losses.preference, beta=config.beta),
        reference=zoo.losses.preference_reference,
        pretrained=config.pretrained,
        pretrained_kinds=["decoder"],
        tokenizer=tokenizer,
        **config.run_options(
            train, held_out, config.batch_size, 5e-5 if config.lora_rank else 1e-6
        ),
    )
