"""A step of the CNN with Adam, on 64 images of 192x192 in 104 classes."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks import common

RATE, _RANDOM = 1e-5, np.random.default_rng(0)
BATCH = {"x": _RANDOM.random((64, 3, 192, 192), "f4"), "y": _RANDOM.integers(0, 104, 64, "i4")}
SHAPES = [(32, 3, 3, 3), (64, 32, 3, 3), (256, 64 * 48 * 48), (104, 256)]


def weights() -> list[np.ndarray]:
    """Each followed by its bias."""
    random = np.random.default_rng(1)
    drawn = (random.standard_normal(shape, "f4") / math.prod(shape[1:]) ** 0.5 for shape in SHAPES)
    return [x for weight in drawn for x in (weight, np.zeros(len(weight), "f4"))]


def _with_weights(model: Any) -> Any:
    import equinox as eqx
    import jax

    arrays, rest = eqx.partition(model, eqx.is_array)
    pairs = zip(weights(), jax.tree.leaves(arrays), strict=True)
    new = [jax.numpy.array(x.reshape(old.shape)) for x, old in pairs]
    return eqx.combine(jax.tree.unflatten(jax.tree.structure(arrays), new), rest)


def zoo_step() -> Iterator[Any]:
    import jax
    import optax

    import zoo

    def loss(model: Any, batch: Any, key: Any) -> Any:
        return zoo.losses.classification(zoo.batched(model)(batch["x"]), batch["y"])

    mesh, key = zoo.make_mesh(data=1), jax.random.key(0)
    model = zoo.models.CNN(
        zoo.models.CNNConfig(num_classes=104, image_size=192, in_channels=3), key=key
    )
    trainer = zoo.Trainer(loss, optax.adam(RATE), mesh)
    return common.rounds(
        trainer.step, trainer.init(_with_weights(model), key=key), zoo.shard_batch(BATCH, mesh)
    )


def equinox() -> Iterator[Any]:
    import jax
    import optax
    from equinox import nn

    def loss(model: Any, batch: Any) -> Any:
        logits = jax.vmap(model)(batch["x"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]).mean()

    key, relu, pool = jax.random.key(0), nn.Lambda(jax.nn.relu), nn.AvgPool2d(2, 2)
    first, second = (nn.Conv2d(shape[1], shape[0], 3, padding=1, key=key) for shape in SHAPES[:2])
    hidden, head = (nn.Linear(*shape[::-1], key=key) for shape in SHAPES[2:])
    model = nn.Sequential(
        [first, relu, pool, second, relu, pool, nn.Lambda(jax.numpy.ravel), hidden, relu, head]
    )
    return common.equinox_rounds(loss, _with_weights(model), optax.adam(RATE), BATCH)


def torch_cnn() -> Iterator[Any]:
    import torch
    from torch import nn

    first, second = (nn.Conv2d(shape[1], shape[0], 3, padding=1) for shape in SHAPES[:2])
    hidden, head = (nn.Linear(*shape[::-1]) for shape in SHAPES[2:])
    relu, pool, device = nn.ReLU(inplace=True), nn.AvgPool2d(2), common.torch_device()
    model = nn.Sequential(first, relu, pool, second, relu, pool, nn.Flatten(), hidden, relu, head)
    for parameter, x in zip(model.parameters(), weights(), strict=True):
        parameter.data = torch.tensor(x)
    model = model.to(device, memory_format=torch.channels_last)  # as its tuning guide recommends
    x = torch.tensor(BATCH["x"]).to(device, memory_format=torch.channels_last)
    y = torch.tensor(BATCH["y"], dtype=torch.long, device=device)
    optimizer = torch.optim.Adam(model.parameters(), RATE, fused=True)
    return common.torch_rounds(lambda: nn.functional.cross_entropy(model(x), y), optimizer)
