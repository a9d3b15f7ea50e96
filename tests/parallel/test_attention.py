"""Blockwise and ring attention, against a formula that holds all the scores."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import zoo
from tests.helpers import assert_close, collectives, draws, llama, mesh, random_model, tokens
from zoo._kernels.attention.forms import attend
from zoo._kernels.attention.visibility import PADDING, Pattern, Segments, Visibility
from zoo._parallel.ring import attend_in_ring, holders
from zoo.losses import language_modeling


def dense(q, k, v, pattern, segments):
    k, v = (jnp.repeat(x, q.shape[1] // x.shape[1], 1) for x in (k, v))
    rows, columns = np.indices((len(q), len(q)))
    seen = (segments[0][:, None] == segments[1][None]) & (
        abs(rows - columns) < (pattern.window or len(q))
    )
    seen = (seen & ((columns <= rows) | (not pattern.causal)))[None]
    scores = jnp.where(seen, jnp.einsum("qhd,khd->hqk", q, k) / np.sqrt(q.shape[-1]), -1e9)
    return jnp.einsum("hqk,khd->qhd", jax.nn.softmax(scores) * seen, v)


@given(
    st.integers(2, 8),
    st.integers(1, 70),
    st.booleans(),
    st.sampled_from([None, 1, 9]),
    st.sampled_from([1, 2]),
)
@example(1, 1100, True, 300, 1)
@example(2, 600, True, None, 2)
@example(3, 17, False, 9, 2)
@draws(2)
def test_outputs_and_gradients(devices, length, causal, window, kv_heads):
    random, pattern = np.random.default_rng(0), Pattern(causal, window)
    q, k, v = (random.standard_normal((length, n, 4), "f4") for n in (2, kv_heads, kv_heads))
    ids = np.sort(random.integers(0, 3, length, "i4"))
    segments = ids, np.where(random.random(length) < 0.8, ids, PADDING)

    def results(function):
        out, back = jax.vjp(lambda *x: function(*x, pattern, segments), q, k, v)
        return out, back(q)

    def ours(q, k, v, pattern, segments):
        visibility = Visibility(pattern, Segments(*segments))
        if devices == 1:
            return attend(q, k, v, visibility)
        return attend_in_ring(q, k, v, visibility, devices)

    with jax.set_mesh(mesh(context=devices)):
        found = jax.jit(lambda: results(ours))()
    assert_close(found, jax.jit(lambda: results(dense))(), atol=2e-5)


@pytest.mark.parametrize("devices", [2, 3, 8])
def test_causal_work_is_balanced(devices):
    pairs = np.bincount(holders(devices, causal=True), np.arange(1, 2 * devices + 1))
    assert pairs.tolist() == [2 * devices + 1] * devices


def test_keys_travel_by_permutes_and_nothing_is_gathered():
    on = mesh(data=2, context=2, tensor=2)
    found = collectives(llama(), {"tokens": tokens(4, 64)}, on, language_modeling)
    large = {
        (c.kind, *c.axes) for c in found if c.bytes / c.count > 4 * 64 * 4
    }  # more than the tokens
    assert {kind for kind in large if kind[0] != "all-reduce"} == {
        ("collective-permute", "context")
    }


@pytest.mark.slow
def test_memory_grows_linearly_and_is_shared():
    def report(length, **sizes):
        trainer = zoo.Trainer(language_modeling, optax.sgd(0.1), mesh(**sizes))
        return zoo.explain(trainer, eqx.filter_eval_shape(llama), {"tokens": tokens(1, length)})

    short, long, shared = report(4096), report(8192), report(8192, context=4)
    assert long.memory.temporaries < 2.1 * short.memory.temporaries
    assert shared.memory.temporaries < 0.4 * long.memory.temporaries
    assert " conditional(" not in long.hlo + shared.hlo  # on a GPU, each waits for the host


@pytest.mark.slow
def test_sequence_parallelism_changes_only_the_layout():
    model, batch, on = (
        llama("GPT2", sequence_parallel=True, dropout=0.1),
        {"tokens": tokens(2, 14)},
        mesh(tensor=4),
    )
    zoo.testing.assert_same_training(model, language_modeling, batch, on, steps=1)
    gathers = [
        c
        for c in collectives(model, batch, on, language_modeling, "forward")
        if c.kind == "all-gather"
    ]
    assert sum(c.count for c in gathers) >= 4 and not any(c.weights for c in gathers)


def test_the_ring_hides_its_padding_without_a_mask():
    """JAX 0.10 gave the keys' segments the padding of the queries', which was the same array."""
    layer = random_model(zoo.nn.Attention, 4, 2)
    x = np.random.default_rng(0).standard_normal((1, 13, 4), "f4")
    zoo.testing.assert_same_outputs(layer, x, meshes=mesh(context=2), kernels=["cpu"])


def test_the_ring_keeps_double_precision():
    q, k, v = np.random.default_rng(0).standard_normal((3, 8, 2, 4))
    pattern, ids = Pattern(True, None), np.zeros(8, "i4")
    visibility = Visibility(pattern, Segments(ids, ids))

    def results(function):
        return jax.jit(jax.value_and_grad(lambda *x: (function(*x) ** 2).sum(), (0, 1, 2)))(q, k, v)

    with jax.enable_x64(True):
        expected = results(lambda *x: dense(*x, pattern, (ids, ids)))
        with jax.set_mesh(mesh(context=2)):
            found = results(lambda *x: attend_in_ring(*x, visibility, 2))
        assert_close(found, expected, rtol=1e-12, atol=1e-12)
