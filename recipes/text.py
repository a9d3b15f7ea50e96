"""Model a text file: with a GPT-2 over its characters, or by fine-tuning a checkpoint."""

import dataclasses
from typing import Any, Literal

from jaxtyping import PRNGKeyArray

import zoo

MESH = "data=1"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(zoo.TuningConfig):
    data: str
    """Text files, or tables with a column text. The last tenth is held out."""
    pretrained: str | None = None
    """A language model to fine-tune, such as HuggingFaceTB/SmolLM2-135M."""
    layers: int = 4
    """Like --heads, --width and --dropout, only for a model from scratch."""
    heads: int = 4
    width: int = 128
    dropout: float = 0.0
    context: int = 64
    """Tokens in an example."""
    batch_size: int = 12
    steps: int = 2000
    eval_every: int = 500
    learning_rate: float | None = None
    """[default: 0.003; from a checkpoint 0.00005, or 0.001 with LoRA]"""
    weight_decay: float = 0.1
    """Of matrices, as in AdamW."""
    lora_tokens: bool = True
    """With LoRA and --read-special-tokens, also train the rows of those tokens."""
    split_bias: bool = False
    """Split the biases of column layers too, which saves small all-gathers."""
    implementation: Literal["splash", "cudnn", "portable"] | None = None
    """Insist on a kernel. Attention then has no dropout. [default: the best that works]"""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lora_rank and self.pretrained is None:
            raise ValueError("--lora-rank adapts pretrained weights, so it needs --pretrained.")
        for name in ("layers", "heads", "width", "dropout"):
            if self.pretrained is not None and getattr(self, name) != getattr(Config, name):
                raise ValueError(f"--pretrained brings its own {name}. Leave out --{name}.")
        if self.steps < 1:
            raise ValueError(f"--steps must be at least 1, but is {self.steps}.")


def pretrained_options(config: Config) -> dict[str, Any]:
    options: dict[str, Any] = {"remat": config.remat} if config.remat else {}
    if config.split_bias:
        options["split_bias"] = True
    if config.implementation is not None:
        options |= {"implementation": config.implementation, "attention_dropout": 0.0}
    return options


def build(config: Config) -> zoo.Recipe:
    train, held_out = zoo.data.load_splits(config.data)
    if not isinstance(train, zoo.data.TextSource):
        raise ValueError(f"{config.data} holds images. Use the recipe images.")
    if config.pretrained is None:
        tokenizer = zoo.data.Tokenizer.of_characters(train.characters | held_out.characters)
    else:
        tokenizer = zoo.data.Tokenizer.from_pretrained(
            config.pretrained, read_special_tokens=config.read_special_tokens
        )

    def make_model(key: PRNGKeyArray, pretrained: Any = None) -> Any:
        if pretrained is None:
            sizes = zoo.models.GPT2Config(
                vocab_size=tokenizer.vocab_size,
                hidden_size=config.width,
                num_layers=config.layers,
                num_heads=config.heads,
                max_length=config.context,
                dropout=config.dropout,
                remat=config.remat,
                split_bias=config.split_bias,
                implementation=config.implementation,
            )
            return zoo.models.GPT2(sizes, key=key)
        spells_tokens = config.lora_tokens and config.read_special_tokens
        return config.for_training(pretrained, key, windows.added_tokens if spells_tokens else ())

    schedule = config.schedule(config.steps, rate=None if config.pretrained else 3e-3)
    # Overlapping windows, so that a later pass cuts the text at other places.
    windows = zoo.data.token_windows(train, tokenizer, config.context, config.context // 2 + 1)
    eval_windows = zoo.data.token_windows(held_out, tokenizer, config.context)
    return zoo.Recipe(
        make_model,
        zoo.losses.language_modeling,
        config.optimizer(schedule, b2=0.99),
        zoo.data.batches(windows, config.batch_size, seed=config.seed, epochs=None),
        zoo.data.batches(eval_windows, config.batch_size, shuffle=False),
        steps=config.steps,
        eval_every=config.eval_every,
        pretrained=config.pretrained,
        pretrained_kinds=["decoder"],
        pretrained_options=pretrained_options(config),
        tokenizer=tokenizer,
        learning_rate=schedule,
        **config.recipe_options(),
    )
