"""Model a text file: with a GPT-2 over its characters, or by fine-tuning a checkpoint."""

import dataclasses
from typing import Any, Literal

import equinox as eqx
import jax
import optax
from jaxtyping import PRNGKeyArray

import zoo

MESH = "data=1"


@dataclasses.dataclass(frozen=True)
class Config:
    data: str
    """UTF-8 text. Its last tenth is held out."""
    pretrained: str | None = None
    """A language model to fine-tune, such as HuggingFaceTB/SmolLM2-135M."""
    lora_rank: int = 0
    """If not 0, train only adapters of this rank on the attention of a pretrained model."""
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
    accumulation_steps: int = 1
    remat: bool = False
    """Compute each layer again in the backward pass, to save memory."""
    bf16: bool = False
    """Compute in bfloat16, over float32 weights."""
    seed: int = 0
    split_bias: bool = False
    """Split the biases of column layers too, which saves small all-gathers."""
    implementation: Literal["splash", "cudnn"] | None = None
    """A fused attention kernel, for TPUs or NVIDIA GPUs. Attention then has no dropout."""
    read_special_tokens: bool = False
    """Read a special token that the data spells, such as <|endoftext|>, as that token."""

    def __post_init__(self) -> None:
        if self.lora_rank and self.pretrained is None:
            raise ValueError("--lora-rank adapts pretrained weights, so it needs --pretrained.")
        for name in ("layers", "heads", "width", "dropout"):
            if self.pretrained is not None and getattr(self, name) != getattr(Config, name):
                raise ValueError(f"--pretrained brings its own {name}. Leave out --{name}.")
        if self.steps < 1:
            raise ValueError(f"--steps must be at least 1, but is {self.steps}.")


def matrices(params: Any) -> Any:
    """True at the weights to decay: not biases and norms, which a Stack gives two dimensions."""

    def mark(node: Any) -> Any:
        if isinstance(node, zoo.nn.Stack):
            return jax.tree.map(lambda x: x.ndim > 2, node)
        return node.ndim > 1

    return jax.tree.map(mark, params, is_leaf=lambda node: isinstance(node, zoo.nn.Stack))


def pretrained_options(config: Config) -> dict[str, Any]:
    options: dict[str, Any] = {"remat": True} if config.remat else {}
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
        model = eqx.nn.inference_mode(pretrained, False)
        if config.lora_rank:
            return zoo.lora.apply(model, "**.attention.*", config.lora_rank, key=key)
        return model

    rate = 1e-3 if config.lora_rank else 5e-5 if config.pretrained else 3e-3
    rate = config.learning_rate or rate
    schedule = optax.warmup_cosine_decay_schedule(
        0, rate, config.steps // 20, config.steps, rate / 10
    )

    adamw = optax.adamw(schedule, b2=0.99, weight_decay=0.1, mask=matrices)
    # Overlapping windows, so that a later pass cuts the text at other places.
    windows = zoo.data.token_windows(train, tokenizer, config.context, config.context // 2 + 1)
    eval_windows = zoo.data.token_windows(held_out, tokenizer, config.context)
    return zoo.Recipe(
        make_model,
        zoo.losses.language_modeling,
        optax.chain(optax.clip_by_global_norm(1.0), adamw),
        zoo.data.batches(windows, config.batch_size, seed=config.seed, epochs=None),
        zoo.data.batches(eval_windows, config.batch_size, shuffle=False),
        seed=config.seed,
        steps=config.steps,
        eval_every=config.eval_every,
        accumulation_steps=config.accumulation_steps,
        compute_dtype="bfloat16" if config.bf16 else None,
        trainable=zoo.lora.trainable if config.lora_rank else None,
        pretrained=config.pretrained,
        pretrained_options=pretrained_options(config),
        tokenizer=tokenizer,
        learning_rate=schedule,
    )
