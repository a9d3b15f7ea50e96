"""Solve Poisson's equation on the unit square with a physics-informed network.

The model is a stock Equinox MLP, split by `zoo.infer_splits`. The points are drawn here.
"""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray

import zoo

MESH = "data=2,tensor=2"


@dataclasses.dataclass(frozen=True)
class Config:
    width: int = 64
    depth: int = 4
    """The number of hidden layers."""
    interior_points: int = 256
    """In a batch. The equation must hold at these."""
    boundary_points: int = 64
    """In a batch. The solution must be zero at these."""
    steps: int = 2000
    learning_rate: float = 3e-3
    seed: int = 0


def solution(point: Float[Array, " 2"]) -> Float[Array, ""]:
    """Its Laplacian is -2 pi^2 times itself, which is the equation's right-hand side."""
    return jnp.sin(jnp.pi * point).prod()


def loss_fn(model: Any, batch: dict[str, Array], key: PRNGKeyArray) -> zoo.Loss:
    def residual(point: Float[Array, " 2"]) -> Float[Array, ""]:
        return jnp.trace(jax.hessian(model)(point)) / (2 * jnp.pi**2) + solution(point)

    equation = (zoo.batched(residual)(batch["interior"]) ** 2).mean()
    boundary = (zoo.batched(model)(batch["boundary"]) ** 2).mean()
    errors = zoo.batched(model)(batch["interior"]) - zoo.batched(solution)(batch["interior"])
    return zoo.Loss(equation + boundary, metrics={"error": abs(errors).mean()})


def draw_points(config: Config, random: np.random.Generator) -> dict[str, np.ndarray]:
    count = config.boundary_points
    boundary = random.random((count, 2), np.float32)
    boundary[np.arange(count), random.integers(0, 2, count)] = random.integers(0, 2, count)
    return {
        "interior": random.random((config.interior_points, 2), np.float32),
        "boundary": boundary,
    }


def build(config: Config) -> zoo.Recipe:
    random = np.random.default_rng(config.seed)
    held_out = [draw_points(config, random) for _ in range(8)]

    def make_model(key: PRNGKeyArray) -> eqx.nn.MLP:
        model = eqx.nn.MLP(2, "scalar", config.width, config.depth, jnp.tanh, key=key)
        return zoo.annotate(model, zoo.infer_splits(model, loss_fn, held_out[0]))

    return zoo.Recipe(
        make_model,
        loss_fn,
        optax.adam(optax.cosine_decay_schedule(config.learning_rate, config.steps)),
        [draw_points(config, random) for _ in range(config.steps)],
        held_out,
        seed=config.seed,
        eval_every=500,
    )
