"""The faster forms for CPUs, against the plain ones that accelerators get."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import zoo
from tests.helpers import KEY, TINY, assert_close, forward, recorded
from zoo._parallel.attention import attend
from zoo._parallel.blockwise import Pattern
from zoo._parallel.cpu import project

X, W = (np.random.default_rng(0).standard_normal(shape, "f4") for shape in [(2, 3, 4), (5, 4)])


def total(f):
    return lambda x, w: jnp.sin(f(x, w)).sum()


ORDERS = {
    "grad of vmap": lambda f: jax.grad(total(jax.vmap(f, (1, None))), (0, 1))(X, W),
    "vmap of grad": lambda f: jax.vmap(jax.grad(total(f), (0, 1)), (0, None))(X, W),
    "hessian": lambda f: jax.hessian(total(f))(X[0, 0], W),
    "mapped weights": lambda f: jax.vmap(f, (None, 0))(X, jnp.stack([W, -W])),
    "transposed": lambda f: jax.linear_transpose(lambda x: f(x, W), X)(X @ W.T),
}


@pytest.mark.parametrize("few", [0, 64])
@pytest.mark.parametrize("name", ORDERS)
def test_a_product_under_any_order_of_transformations(name, few, monkeypatch):
    monkeypatch.setattr("zoo._parallel.cpu._FEW_ROWS", few)
    jax.clear_caches()
    found, expected = (
        jax.jit(ORDERS[name], static_argnums=0)(f) for f in (project, lambda x, w: x @ w.T)
    )
    assert_close(found, expected, atol=1e-5)


def test_a_gradient_for_each_example_through_a_convolution():
    layer, images = (
        zoo.nn.Conv2d(16, 2, 3, padding=1, key=KEY),
        np.stack([np.resize(x, (16, 5, 4)) for x in X]),
    )

    def gradients(f):
        return jax.jit(zoo.batched(lambda x: jax.grad(total(f), (0, 1))(x, layer)))(images)

    def plain(x, layer):
        return jax.lax.conv(x[None], layer.weight, (1, 1), "SAME")[0] + layer.bias[:, None, None]

    assert_close(gradients(lambda x, layer: layer(x)), gradients(plain), atol=1e-5)


@pytest.mark.parametrize("window", [None, 70])
def test_bands_equal_dot_product_attention(window):
    q, k, v = (np.random.default_rng(n).standard_normal((150, n, 4), "f4") for n in (4, 2, 2))
    found, expected = (
        jax.jit(lambda i=i: attend(q, k, -v, Pattern(True, window), None, None, i))()
        for i in (None, "xla")
    )
    assert_close(found, expected, atol=1e-5)


@pytest.mark.parametrize("name", ["mistral", "vit"])
def test_the_accelerators_forms_match_transformers(name, monkeypatch):
    for module in ("_parallel.cpu", "_parallel.attention", "nn._convolve"):
        monkeypatch.setattr(f"zoo.{module}.on_cpu", lambda: False)
    inputs, options, record = recorded(TINY / name / "io.npz")
    found, kept = (
        forward(zoo.from_pretrained(TINY / name), inputs, **options),
        options.get("mask", ...),
    )
    assert_close(np.array(found)[kept], record["outputs"][kept], atol=2e-5)
