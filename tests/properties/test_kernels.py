"""Every tuned form equals its reference, in value and in gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.helpers import assert_close, draws, mesh
from zoo._kernels import label_loss, recompute
from zoo._kernels.attention.forms import attend, attend_densely
from zoo._kernels.attention.visibility import PADDING, Pattern, Segments, Visibility
from zoo._kernels.convolution import convolve, relu_and_pool
from zoo._kernels.dense import project
from zoo._kernels.experts.mixing import Experts, Gating, Routed
from zoo._kernels.selector import FORMS, using
from zoo._parallel.experts import mix_experts
from zoo._parallel.ring import attend_in_ring


def assert_forms_agree(kernel, *shapes, forms=FORMS):
    """The first argument has a batch's dimension, which the kernel is mapped over."""
    random = np.random.default_rng(0)
    arguments = [random.standard_normal(shape, "f4") for shape in shapes]

    @jax.jit
    def in_every_form(*arguments):
        results = []
        for form in forms:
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


def packed_and_padded(keys, cached=0):
    random = np.random.default_rng(0)
    ids = np.sort(random.integers(0, 3, keys, "i4"))
    return Segments(ids[cached:], np.where(random.random(keys) < 0.8, ids, PADDING))


PATTERNS = st.builds(Pattern, st.booleans(), st.sampled_from([None, 1, 70]))
SOFT_CAPS = st.sampled_from([None, 2.0])


@pytest.mark.ci
@given(
    st.integers(1, 150),
    st.sampled_from([0, 5]),
    st.sampled_from([1, 2]),
    PATTERNS,
    st.booleans(),
    SOFT_CAPS,
)
@example(1100, 5, 1, Pattern(True, 300), True, 2.0)
@example(150, 0, 2, Pattern(True, 70), False, None)
@draws(4)
def test_attention(count, length, cached, kv_heads, pattern, packed, soft_cap):
    keys = cached + length
    segments = packed_and_padded(keys, cached) if packed else None

    def kernel(q, k, v):
        return attend(q, k, v, Visibility(pattern, segments, cached), soft_cap=soft_cap)

    assert_forms_agree(kernel, (1, length, 2, 4), (keys, kv_heads, 4), (keys, kv_heads, 4))
    count()


@given(st.integers(1, 40), st.integers(2, 4), PATTERNS, st.booleans())
@example(7, 2, Pattern(False, None), False)  # only the ring itself can hide the keys that it adds
@draws(2)
def test_the_ring_at_any_length(count, length, devices, pattern, packed):
    q, k, v = np.random.default_rng(0).standard_normal((3, length, 2, 4), "f4")
    visibility = Visibility(pattern, packed_and_padded(length) if packed else None)
    with jax.set_mesh(mesh(context=devices)):
        found = jax.jit(lambda *qkv: attend_in_ring(*qkv, visibility, devices))(q, k, v)
    assert_close(found, attend_densely(q, k, v, visibility), rtol=1e-4, atol=1e-4)
    count()


@pytest.mark.ci
@given(st.integers(1, 400), st.sampled_from([1, 2]), PATTERNS, st.booleans(), SOFT_CAPS)
@example(300, 1, Pattern(True, 70), True, 2.0)
@example(130, 2, Pattern(False, 70), False, None)
@example(20, 2, Pattern(False, 1), True, None)  # some queries see nothing
@draws(2)
def test_splash(count, length, kv_heads, pattern, packed, soft_cap):
    visibility = Visibility(pattern, packed_and_padded(length) if packed else None)

    def kernel(q, k, v):
        return attend(q, k, v, visibility, "splash", soft_cap)

    keys = (length, kv_heads, 4)
    assert_forms_agree(kernel, (2, length, 2, 4), keys, keys, forms=["reference", "accelerator"])
    count()


@pytest.mark.ci
@given(st.integers(1, 40), st.integers(1, 6), st.integers(1, 3), st.booleans())
@example(40, 4, 2, True)
@draws(4)
def test_experts(count, length, experts, top_k, lopsided):
    random, top_k = np.random.default_rng(0), min(top_k, experts)
    # With -1 among them, for a choice that was dropped.
    chosen = np.argsort(random.random((length, experts + 1)))[:, :top_k] - 1
    if lopsided:  # all tokens choose the same
        chosen[:] = np.arange(top_k)

    def kernel(x, shares, *weights):
        tokens = Routed(x, chosen, shares)
        return mix_experts(tokens, Experts(*weights), Gating(jax.nn.silu), [(), (), ()], None)

    wide, narrow = (experts, 5, 3), (experts, 3, 5)
    assert_forms_agree(kernel, (2, length, 3), (length, top_k), wide, wide, narrow)
    count()


@given(st.integers(1, 20), st.integers(1, 2))
@draws(4)
def test_a_sum_in_chunks(count, monkeypatch, rows, groups):
    monkeypatch.setattr(label_loss, "_CPU_LOGITS", 1)
    monkeypatch.setattr(label_loss, "_ACCELERATOR_LOGITS", 40)
    labels = np.random.default_rng(0).integers(0, 7, (groups, rows))

    def total(weight, x, data):
        losses = label_loss.cross_entropy(jnp.einsum("gcd,grd->grc", weight, x), data[0], 7)
        return jnp.where(data[1], losses, 0).sum()

    def kernel(x, weight):
        return label_loss.sum_in_chunks(total, weight, x, (labels, labels != 1), weight.shape[1])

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
