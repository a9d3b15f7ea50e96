"""Every tuned form equals its reference, in value and in gradient."""

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from tests.helpers import assert_close, draws
from zoo._kernels import cross_entropy, recompute
from zoo._kernels.attention import attend
from zoo._kernels.convolution import convolve, relu_and_pool
from zoo._kernels.dense import project
from zoo._kernels.selector import FORMS, using
from zoo._kernels.visibility import PADDING, Pattern, Segments, Visibility


def assert_forms_agree(kernel, *shapes):
    """The first argument has a batch's dimension, which the kernel is mapped over."""
    random = np.random.default_rng(0)
    arguments = [random.standard_normal(shape, "f4") for shape in shapes]

    @jax.jit
    def in_every_form(*arguments):
        results = []
        for form in FORMS:
            with using(form):
                mapped = jax.vmap(kernel, (0, *[None] * (len(shapes) - 1)))
                out, backward = jax.vjp(mapped, *arguments)
                results.append((out, backward(jnp.cos(jnp.arange(out.size)).reshape(out.shape))))
        return results

    reference, *tuned = in_every_form(*arguments)
    for found in tuned:
        assert_close(found, reference, rtol=1e-4, atol=1e-4)


@given(st.lists(st.sampled_from([1, 3, 40]), min_size=1, max_size=2), st.integers(1, 9))
@draws(6)
def test_dense(count, leading, width):
    assert_forms_agree(project, (*leading, 5), (width, 5))
    count()


@given(
    st.sampled_from([2, 16]),
    st.integers(1, 4),
    st.integers(1, 3),
    st.sampled_from([0, 1, 3, "SAME", "VALID"]),
    st.integers(5, 8),
)
@example(16, 3, 1, 1, 5)
@draws(6)
def test_convolution_and_pooling(count, channels, size, stride, padding, height):
    def kernel(x, weight, bias):
        return convolve(relu_and_pool(x), weight, bias, stride, padding)

    assert_forms_agree(kernel, (2, channels, 2 * height + 1, 12), (3, channels, size, size), (3,))
    count()


@given(
    st.integers(1, 150),
    st.sampled_from([0, 5]),
    st.sampled_from([1, 2]),
    st.builds(Pattern, st.booleans(), st.sampled_from([None, 1, 70])),
    st.booleans(),
)
@example(1100, 5, 1, Pattern(True, 300), True)
@example(150, 0, 2, Pattern(True, None), False)
@draws(5)
def test_attention(count, length, cached, kv_heads, pattern, packed):
    random, keys, segments = np.random.default_rng(0), cached + length, None
    if packed:
        ids = np.sort(random.integers(0, 3, keys, "i4"))
        segments = Segments(ids[cached:], np.where(random.random(keys) < 0.8, ids, PADDING))

    def kernel(q, k, v):
        return attend(q, k, v, Visibility(pattern, segments, cached))

    assert_forms_agree(kernel, (1, length, 2, 4), (keys, kv_heads, 4), (keys, kv_heads, 4))
    count()


@given(st.integers(1, 20), st.integers(1, 2))
@draws(4)
def test_a_sum_in_chunks(count, monkeypatch, rows, groups):
    monkeypatch.setattr(cross_entropy, "_CPU_LOGITS", 1)
    monkeypatch.setattr(cross_entropy, "_ACCELERATOR_LOGITS", 40)
    labels = np.random.default_rng(0).integers(0, 7, (groups, rows))

    def total(weight, x, data):
        losses = cross_entropy.cross_entropy(jnp.einsum("gcd,grd->grc", weight, x), data[0], 7)
        return jnp.where(data[1], losses, 0).sum()

    def kernel(x, weight):
        return cross_entropy.sum_in_chunks(total, weight, x, (labels, labels != 1))

    assert_forms_agree(kernel, (1, groups, rows, 3), (groups, 8, 3))
    count()


@given(st.integers(1, 9), st.integers(1, 4))
@draws(4)
def test_a_batch_in_groups(count, monkeypatch, size, group):
    monkeypatch.setattr(recompute, "_LARGE", 0)
    monkeypatch.setattr(recompute, "_CACHED", 5 * group)

    def kernel(x, weight):
        layer = recompute.saving_only_products(lambda weight, x: jnp.tanh(weight @ jnp.sin(x)))
        return recompute.per_example(layer, weight, x)

    assert_forms_agree(kernel, (size, 3), (5, 3))
    count()
