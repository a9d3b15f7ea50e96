"""Classify your own images with a CNN, ResNet or ViT: from scratch, or from a checkpoint."""

import dataclasses
from typing import Any, Literal

import equinox as eqx
import jax
import optax
from jaxtyping import PRNGKeyArray

import zoo
from zoo import models

MESH = "data=1"


@dataclasses.dataclass(frozen=True)
class Config:
    data: str
    """Image folders, TFRecords, IDX, npz, CSV, "mnist" or "tfds:NAME"."""
    model: Literal["cnn", "resnet", "vit"] = "cnn"
    """What to train from scratch: the small CNN, ResNet-18 or a six-layer ViT."""
    pretrained: str | None = None
    """An image model to start from, such as microsoft/resnet-50. New classes get a new head."""
    freeze: bool = False
    """Train only the head."""
    image_size: int | None = None
    """Images are scaled and cropped to this. [default: the checkpoint's, or 64]"""
    num_classes: int | None = None
    """Saves reading every TFRecord once to count them."""
    epochs: int | None = None
    """[default: 3 from a checkpoint, or 15]"""
    batch_size: int = 32
    learning_rate: float | None = None
    """[default: 0.001; from a checkpoint 0.0001, or 0.01 if frozen]"""
    accumulation_steps: int = 1
    remat: bool | Literal["products", "offload"] = False
    """Compute each layer again in the backward pass, to save memory; or all but its products."""
    split_optimizer: bool = False
    """Split the optimizer's state over the axis data."""
    bf16: bool = False
    """Compute in bfloat16, over float32 weights."""
    seed: int = 0
    split_bias: bool = False
    """Split the biases of column layers too, which saves small all-gathers."""
    layout: Literal["classes", "splits"] | None = None
    """What the data's subfolders are, where both could be meant."""
    implementation: Literal["splash", "cudnn"] | None = None
    """A fused attention kernel, for TPUs or NVIDIA GPUs. Attention then has no dropout."""

    def __post_init__(self) -> None:
        if self.learning_rate is not None and not self.learning_rate >= 0:
            raise ValueError(f"--learning-rate must be 0 or more, but is {self.learning_rate}.")
        if self.freeze and self.pretrained is None:
            raise ValueError("--freeze keeps pretrained weights, so it needs --pretrained.")
        if self.pretrained is not None and self.model != Config.model:
            raise ValueError("--pretrained brings its own model. Leave out --model.")
        if self.split_bias and self.model == "resnet":
            raise ValueError("A ResNet's convolutions have no biases. Leave out --split-bias.")
        if self.implementation and self.pretrained is None and self.model != "vit":
            raise ValueError(f"The {self.model} has no attention. Leave out --implementation.")


def from_scratch(config: Config, size: int, classes: tuple[str, ...], key: PRNGKeyArray) -> Any:
    count = len(classes)
    if config.model == "cnn":
        inputs: dict[str, Any] = {"image_size": size, "in_channels": 3}
        cnn = models.CNNConfig(num_classes=count, **inputs, split_bias=config.split_bias)
        return models.CNN(cnn, key=key)
    head: dict[str, Any] = {"num_classes": count, "labels": classes, "remat": config.remat}
    if config.model == "resnet":
        stages: dict[str, Any] = {"hidden_sizes": (64, 128, 256, 512), "depths": (2, 2, 2, 2)}
        return models.ResNet(models.ResNetConfig(**head, **stages, block="basic"), key=key)
    patch = next(n for n in range(max(size // 8, 1), 0, -1) if size % n == 0)
    sizes: dict[str, Any] = {"hidden_size": 192, "num_layers": 6, "intermediate_size": 768}
    sizes |= {"image_size": size, "patch_size": patch, "implementation": config.implementation}
    return models.ViT(models.ViTConfig(**head, **sizes, split_bias=config.split_bias), key=key)


def head_only(model: Any) -> Any:
    return eqx.tree_at(lambda m: m.head, jax.tree.map(lambda _: False, model), True)


def pretrained_options(config: Config) -> dict[str, Any]:
    options: dict[str, Any] = {"remat": config.remat} if config.remat else {}
    if config.split_bias:
        options["split_bias"] = True
    if config.implementation is not None:
        options |= {"implementation": config.implementation, "attention_dropout": 0.0}
    return options


def build(config: Config) -> zoo.Recipe:
    images = zoo.data.ImageFormat(64, 64, 3, mean=(0.5,), std=(0.25,), resize="crop")
    if config.pretrained is not None:
        images = zoo.data.ImageFormat.from_pretrained(config.pretrained)
    size = images.height if config.image_size is None else config.image_size
    images = dataclasses.replace(images, height=size, width=size)
    train, held_out = zoo.data.load_splits(
        config.data, size=images, num_classes=config.num_classes, layout=config.layout
    )
    if not isinstance(train, zoo.data.ImageSource):
        raise ValueError(f"{config.data} holds text. Use the recipe text.")
    epochs = (3 if config.pretrained else 15) if config.epochs is None else config.epochs
    batches = zoo.data.batches(train, config.batch_size, seed=config.seed, epochs=epochs)

    def make_model(key: PRNGKeyArray, pretrained: Any = None) -> Any:
        if pretrained is None:
            model = from_scratch(config, size, train.classes, key)
        else:
            model = models.with_classes(pretrained, train.classes, keep_head=True, key=key)
        if isinstance(model, models.ResNet) and not config.freeze:
            return model, eqx.nn.State(model)
        return eqx.nn.inference_mode(model, config.freeze)

    def loss_fn(
        model: Any, batch: dict[str, Any], key: PRNGKeyArray, state: Any = None
    ) -> zoo.Loss:
        if state is None:
            logits = zoo.batched(model)(images(batch["image"]), key=key)
        else:
            logits, state = zoo.batched(model)(images(batch["image"]), state=state, key=key)
        return zoo.losses.classification(logits, batch["label"], state=state)

    usual = 1e-2 if config.freeze else 1e-4 if config.pretrained else 1e-3
    rate = usual if config.learning_rate is None else config.learning_rate
    schedule = optax.warmup_cosine_decay_schedule(0, rate, len(batches) // 20, len(batches))
    return zoo.Recipe(
        make_model,
        loss_fn,
        optax.adamw(schedule),
        batches,
        zoo.data.batches(held_out, config.batch_size, shuffle=False),
        seed=config.seed,
        accumulation_steps=config.accumulation_steps,
        compute_dtype="bfloat16" if config.bf16 else None,
        trainable=head_only if config.freeze else None,
        split_optimizer=config.split_optimizer,
        pretrained=config.pretrained,
        pretrained_kinds=["image"],
        pretrained_options=pretrained_options(config),
        images=images,
        classes=train.classes,
        learning_rate=schedule,
    )
