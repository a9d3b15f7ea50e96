"""Every order of transformations works through the layers' default kernels."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import zoo
from tests.helpers import KEY, TINY, assert_close, forward, llama, mesh, recorded, tokens
from zoo import nn
from zoo._kernels.convolution import convolve
from zoo._kernels.dense import project
from zoo._kernels.experts.grouped import Plan, grouped_product
from zoo._kernels.selector import FORMS, current_form, using


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, "f4")


def total(f):
    return lambda x, w: jnp.sin(f(x, w)).sum()


def in_groups(ragged):
    return lambda x, w: grouped_product(x, w, jnp.array([5, 0, 2]), Plan(ragged, tile=2, rows=7))


def each_by_its_own(x, w):
    return jnp.concatenate([x[:5] @ w[0].T, x[5:] @ w[2].T])


ORDERS = {
    "grad of vmap": lambda f, x, w: jax.grad(total(jax.vmap(f, (0, None))), (0, 1))(x, w),
    "vmap of grad": lambda f, x, w: jax.vmap(jax.grad(total(f), (0, 1)), (0, None))(x, w),
    "jacfwd": lambda f, x, w: jax.jacfwd(f, (0, 1))(x[0], w),
    "hessian": lambda f, x, w: jax.hessian(total(f), (0, 1))(x[0], w),
    "grad of grad": lambda f, x, w: jax.grad(total(jax.grad(total(f))), (0, 1))(x[0], w),
    "mapped weights": lambda f, x, w: jax.vmap(jax.grad(total(f), 1), (None, 0))(x[0], w[None]),
    "transposed": lambda f, x, w: jax.linear_transpose(lambda x: f(x, w), x[0])(f(x[0], w)),
}
KERNELS = {
    "few rows": (project, lambda x, w: x @ w.T, normal(2, 3, 4), normal(5, 4)),
    "many rows": (project, lambda x, w: x @ w.T, normal(2, 70, 2), normal(3, 2)),
    "groups in tiles": (in_groups(False), each_by_its_own, normal(2, 7, 2), normal(3, 4, 2)),
    "ragged groups": (in_groups(True), each_by_its_own, normal(2, 7, 2), normal(3, 4, 2)),
    "convolution": (
        lambda x, w: convolve(x, w, None, 2, 1),
        lambda x, w: jax.lax.conv_general_dilated(x[None], w, (2, 2), [(1, 1)] * 2)[0],
        normal(2, 2, 5, 4),
        normal(3, 2, 3, 3) / 4,
    ),
}


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.slow
@zoo.tuned_kernels()
def test_a_kernel_under_any_order_of_transformations(kernel):
    ours, plain, x, w = KERNELS[kernel]
    found, expected = (
        jax.jit(lambda x, w, f=f: {name: order(f, x, w) for name, order in ORDERS.items()})(x, w)
        for f in (ours, plain)
    )
    assert_close(found, expected, rtol=1e-4, atol=1e-4)


def block(key):
    attention = nn.Attention(8, 2, causal=True, key=key)
    return nn.Block(attention, nn.FeedForward(8, 8, key=key), nn.LayerNorm(8), nn.RMSNorm(8))


def cnn():
    return zoo.models.CNN(zoo.models.CNNConfig(image_size=4, channels=(2,), hidden_size=4), key=KEY)


LAYERS = {
    "cnn": (cnn, (1, 4, 4), {}),
    "experts": (lambda: nn.MixtureOfExperts(8, 8, 4, key=KEY), (6, 8), {"expert": 2}),
    "blockwise attention": (lambda: nn.Attention(4, 1, causal=True, key=KEY), (1030, 4), {}),
    "ring attention": (lambda: nn.Attention(4, 2, causal=True, key=KEY), (9, 4), {"context": 2}),
    "pipelined blocks": (lambda: nn.Stack(block, 2, key=KEY), (6, 8), {"pipeline": 2}),
}


def derivatives(loss, model, x):
    """Along the weights themselves: the slope, and the gradient's."""
    arrays, rest = eqx.partition(model, eqx.is_inexact_array)

    def of_arrays(arrays):
        return loss(eqx.combine(arrays, rest), x)

    return jax.jvp(jax.value_and_grad(of_arrays), (arrays,), (arrays,))[1], jax.jvp(
        of_arrays, (arrays,), (arrays,)
    )


def assert_same_derivatives(loss, make, x, sizes):
    model = zoo.testing.with_random_weights(eqx.filter_eval_shape(make))
    with jax.set_mesh(mesh(**sizes)), zoo.tuned_kernels():
        found = eqx.filter_jit(derivatives)(loss, model, x)
    with using("reference"):
        assert_close(found, eqx.filter_jit(derivatives)(loss, model, x), rtol=1e-3, atol=1e-4)


@pytest.mark.ci
@pytest.mark.parametrize("name", LAYERS)
def test_forward_mode_and_second_derivatives(name):
    make, shape, sizes = LAYERS[name]

    def loss(model, x):
        return jnp.sin(zoo.batched(model)(x)).mean()

    assert_same_derivatives(loss, make, normal(2, *shape), sizes)


@pytest.mark.slow
def test_forward_mode_and_second_derivatives_of_the_chunked_loss(monkeypatch):
    monkeypatch.setattr("zoo._kernels.label_loss._CPU_LOGITS", 1)

    def loss(model, x):
        return zoo.losses.language_modeling(model, {"tokens": x}, None).value

    assert_same_derivatives(loss, lambda: llama(num_layers=1), tokens(2, 20), {})


def test_a_compiled_function_follows_the_selector():
    traced = jax.jit(lambda: FORMS.index(current_form()))
    for form in FORMS:
        with using(form):
            assert FORMS[traced()] == form
    assert FORMS[traced()] == "plain"
    with zoo.tuned_kernels():
        assert FORMS[traced()] == "cpu"


@pytest.mark.parametrize("form", ["reference", "plain", "accelerator"])
@pytest.mark.parametrize("name", ["mistral", "vit"])
def test_the_other_forms_match_transformers(name, form):
    inputs, options, record = recorded(TINY / name / "io.npz")
    with using(form):
        found = forward(zoo.from_pretrained(TINY / name), inputs, **options)
    kept = options.get("mask", ...)
    assert_close(np.array(found)[kept], record["outputs"][kept], atol=2e-5)


@pytest.mark.slow
def test_second_derivatives_and_forward_mode_of_a_convolution():
    conv, x = zoo.nn.Conv2d(2, 2, 3, key=KEY), jnp.ones((2, 4, 4))
    assert jax.jacfwd(conv)(x).shape == (2, 2, 2, 2, 4, 4)
    assert jax.hessian(lambda x: (conv(x) ** 2).sum())(x).shape == (2, 4, 4) * 2
