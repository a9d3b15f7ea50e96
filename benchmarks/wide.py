"""A step of 784-10000-10000-10 with SGD, at batch 128 on four devices."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax

from benchmarks.common import peer_mesh, rounds, use_devices
from benchmarks.mnist import epoch, loss_of, with_weights

SIZES, RATE = [784, 10_000, 10_000, 10], 0.01


def weights() -> list[np.ndarray]:
    random = np.random.default_rng(0)
    shapes = [shape for pair in itertools.pairwise(SIZES) for shape in (pair, pair[1:])]
    return [0.01 * random.standard_normal(shape, np.float32) for shape in shapes]


def batch() -> dict[str, np.ndarray]:
    return {name: field[0] for name, field in epoch().items()}


def zoo_step(auto: bool = False) -> Iterator[Any]:
    import zoo

    def trainer_on(mesh: Any) -> Any:
        return zoo.Trainer(lambda m, b, key: loss_of(zoo.batched(m), b), optax.sgd(RATE), mesh)

    trainer, key = trainer_on(zoo.make_mesh(tensor=2, devices=use_devices(4))), jax.random.key(0)
    model = with_weights(zoo.models.MLP(SIZES, key=key), weights())
    if auto:  # as `zoo train --mesh auto` does
        trainer = trainer_on(zoo.plan(trainer, model, batch(), jax.devices()[:4])[0].mesh)
    note = ",".join(f"{axis}={size}" for axis, size in trainer.mesh.shape.items() if size > 1)
    return rounds(trainer.step, trainer.init(model, key=key), batch(), note=note)


def zoo_auto() -> Iterator[Any]:
    return zoo_step(auto=True)


def jax_row_row() -> Iterator[Any]:
    """Both hidden weights are split by their inputs, on data=2,tensor=2."""
    _, on = peer_mesh(data=2, tensor=2)
    shardings = [on("tensor", None), on(), on("tensor", None), on(), on(), on()]

    def step(params: list[Any], batch: Any) -> Any:
        def forward(p: list[Any], x: Any) -> Any:
            return jax.nn.swish(jax.nn.swish(x @ p[0] + p[1]) @ p[2] + p[3]) @ p[4] + p[5]

        loss, grads = jax.value_and_grad(lambda p: loss_of(lambda x: forward(p, x), batch))(params)
        return [p - RATE * g for p, g in zip(params, grads, strict=True)], loss

    compiled = jax.jit(step, donate_argnums=0, out_shardings=(shardings, on()))
    return rounds(
        compiled, jax.device_put(weights(), shardings), jax.device_put(batch(), on("data"))
    )
