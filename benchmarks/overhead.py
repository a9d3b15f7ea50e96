"""200 steps with Adam on a model of 300 tiny leaves: the cost of a call, not of its arithmetic."""

from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import numpy as np
import optax

from benchmarks.common import equinox_rounds, rounds

BATCH, STEPS = np.ones((2, 4), "f4"), 200


def model() -> Any:
    return [eqx.nn.Linear(4, 4, key=key) for key in jax.random.split(jax.random.key(0), 150)]


def loss(layers: Any, batch: Any, key: Any = None) -> Any:
    return sum(((jax.vmap(layer)(batch) - 9) ** 2).mean() for layer in layers)


def zoo_step() -> Iterator[Any]:
    import zoo

    trainer = zoo.Trainer(loss, optax.adam(1e-4), zoo.make_mesh(data=1))
    return rounds(trainer.step, trainer.init(model(), key=jax.random.key(0)), BATCH, STEPS)


def equinox() -> Iterator[Any]:
    return equinox_rounds(loss, model(), optax.adam(1e-4), BATCH, STEPS)
