"""MNIST, data parallel: every device holds the whole MLP and takes a part of each batch."""

import dataclasses
import math
from typing import Any, Literal

import equinox as eqx
import jax
import optax
from jaxtyping import PRNGKeyArray

import zoo

MESH = "data=4"


@dataclasses.dataclass(frozen=True)
class Config:
    data: str = "mnist"
    """Or any other labelled images. Photographs are scaled to 28x28."""
    hidden: tuple[int, ...] = (512,)
    """The widths of the hidden layers."""
    epochs: int = 5
    batch_size: int = 128
    optimizer: Literal["adamw", "sgd"] = "adamw"
    learning_rate: float = 6e-3
    schedule: Literal["cosine", "exponential"] = "cosine"
    """Down to zero along a cosine, or times 0.95^(epoch/5)."""
    init_std: float | None = None
    """Draw weights and biases from a normal distribution with this deviation."""
    bf16: bool = False
    """Compute in bfloat16, over float32 weights."""
    seed: int = 0
    split_bias: bool = False
    """Split the biases of column layers too, which saves small all-gathers."""
    layout: Literal["classes", "splits"] | None = None
    """What the data's subfolders are, where both could be meant."""


def build(config: Config) -> zoo.Recipe:
    train, test = zoo.data.load_splits(config.data, layout=config.layout)
    if not isinstance(train, zoo.data.ImageSource):
        raise ValueError(f"{config.data} holds text. Use the recipe text.")
    if train.shape is None:
        train, test = zoo.data.load_splits(config.data, size=28, layout=config.layout)
    images = zoo.data.ImageFormat(*train.shape)
    batches = zoo.data.batches(train, config.batch_size, seed=config.seed, epochs=config.epochs)

    def loss_fn(model: zoo.models.MLP, batch: dict[str, Any], key: PRNGKeyArray) -> zoo.Loss:
        # The pixels reach the device as bytes, and become floats there.
        logits = zoo.batched(model)(images(batch["image"]), key=key)
        return zoo.losses.classification(logits, batch["label"])

    def make_model(key: PRNGKeyArray) -> zoo.models.MLP:
        sizes = [math.prod(train.shape), *config.hidden, len(train.classes)]
        model = zoo.models.MLP(sizes, split_bias=config.split_bias, key=key)
        if config.init_std is None:
            return model
        weights, rest = eqx.partition(model, eqx.is_array)
        noise = optax.tree.random_like(key, weights, jax.random.normal)
        return eqx.combine(optax.tree.scale(config.init_std, noise), rest)

    if config.schedule == "cosine":
        schedule = optax.cosine_decay_schedule(config.learning_rate, len(batches))
    else:
        schedule = optax.exponential_decay(
            config.learning_rate, batches.steps_per_epoch, 0.95 ** (1 / 5), staircase=True
        )
    return zoo.Recipe(
        make_model,
        loss_fn,
        optax.adamw(schedule) if config.optimizer == "adamw" else optax.sgd(schedule),
        batches,
        zoo.data.batches(test, 1000, shuffle=False),
        seed=config.seed,
        compute_dtype="bfloat16" if config.bf16 else None,
        images=images,
        classes=train.classes,
        learning_rate=schedule,
    )
