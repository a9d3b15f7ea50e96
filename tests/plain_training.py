"""Small problems, trained by zoo and by plain JAX and optax."""

import equinox as eqx
import jax
import numpy as np
import optax

import zoo
from tests import helpers
from tests.helpers import KEY

SIZES = dict(
    vocab_size=50, hidden_size=16, num_layers=1, num_heads=2, intermediate_size=32, init_std=0.3
)
TOKENS = np.int32([[3, 9, 27, 31, 43, 29, 37, 11]])
X, Y = np.random.default_rng(0).standard_normal((2, 16, 8), "f4")


def mean(model, x, key):
    return zoo.batched(model)(x).astype("f4").mean()


def mse(model, batch, key):
    return ((zoo.batched(model)(batch[0]).astype("f4") - batch[1]) ** 2).mean()


def plain_mse(model):
    return ((jax.vmap(model)(X) - Y) ** 2).mean()


@eqx.filter_jit
def plain_next_token(model, tokens, labels):
    losses = optax.softmax_cross_entropy_with_integer_labels(
        jax.vmap(model)(tokens)[:, :-1], labels[:, 1:].clip(0)
    )
    return losses.mean(where=labels[:, 1:] >= 0)


def trained(model, loss, optimizer, batches, on=None, **options):
    trainer = zoo.Trainer(loss, optimizer, on or zoo.make_mesh(data=1), **options)
    return trainer, trainer.fit(trainer.init(model, key=KEY), batches)


def plainly_trained(model, loss, optimizer, steps, needs_value=False):
    @eqx.filter_jit
    def step(model, opt_state):
        value, grads = eqx.filter_value_and_grad(loss)(model)
        extra = {"value": value} if needs_value else {}
        updates, opt_state = optimizer.update(
            grads, opt_state, eqx.filter(model, eqx.is_inexact_array), **extra
        )
        return eqx.apply_updates(model, updates), opt_state

    state = model, optimizer.init(eqx.filter(model, eqx.is_inexact_array))
    for _ in range(steps):
        state = step(*state)
    return state


def gradient(model, loss, batch, **options):
    after = trained(model, loss, optax.sgd(1.0), [batch], **options)[1].model
    return jax.tree.map(np.subtract, *zoo.to_host(eqx.filter((model, after), eqx.is_inexact_array)))


def assert_close(found, expected, atol=1e-5):
    helpers.assert_close(found, expected, rtol=1e-4, atol=atol)
