"""What each layer computes. tests/properties has them on drawn meshes."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import zoo
from tests.helpers import (
    KEY,
    assert_close,
    collectives,
    forward,
    forward_collectives,
    held,
    mesh,
)
from zoo import nn

pytestmark = pytest.mark.filterwarnings("ignore::zoo.ShardingWarning")


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def block(key=KEY, **options):
    attention = nn.Attention(48, 12, 4, causal=True, rotary=nn.Rotary(), key=key)
    feed_forward = nn.FeedForward(48, 96, gated=True, key=key)
    return nn.Block(attention, feed_forward, nn.RMSNorm(48), eqx.nn.LayerNorm(48), **options)


SEQUENCE = (12, 48)


def test_a_block_has_two_all_reduces_and_no_gather():
    assert (
        forward_collectives(block(), normal(4, *SEQUENCE), mesh(data=2, tensor=4))
        == ["all-reduce"] * 2
    )


@pytest.mark.parametrize(
    ("heads", "kv_heads", "devices", "query_heads", "key_heads"),
    [(9, 3, 2, 9, 3), (9, 3, 3, 3, 1), (8, 2, 4, 2, 2), (8, 1, 2, 4, 1), (12, 4, 6, 2, 4)],
)
@pytest.mark.slow
def test_no_head_is_cut_in_two(heads, kv_heads, devices, query_heads, key_heads):
    layer, on = nn.Attention(48, heads, kv_heads, 4, key=KEY), mesh(tensor=devices)
    placed, x = zoo.shard(layer, on), normal(2, *SEQUENCE)
    assert (held(placed.query.weight)[0], held(placed.key.weight)[0]) == (
        4 * query_heads,
        4 * key_heads,
    )
    assert_close(forward(placed, x, on), forward(layer, x), atol=1e-5)
    assert forward_collectives(layer, x, on) == ["all-reduce"] * (query_heads < heads)


@pytest.mark.parametrize("causal", [False, True])
def test_a_cache_continues_a_sequence(causal):
    layer, x = nn.Attention(48, 4, 2, causal=causal, rotary=nn.Rotary(), key=KEY), normal(*SEQUENCE)
    call = eqx.filter_jit(lambda x, cache=None: layer(x, cache=cache))
    _, cache = call(x[:9], layer.init_cache(14))
    y, cache = call(x[9:], cache)
    assert_close(y, call(x)[9:], atol=1e-5)
    assert np.isnan(call(x[9:], cache)[0]).all()


def test_batch_norm_spans_devices():
    norm, on = nn.BatchNorm(1, momentum=1), mesh(data=8)
    x = zoo.shard_batch(np.arange(8.0).reshape(8, 1), on)
    y, state = forward(norm, x, on, state=eqx.nn.State(norm))
    for found, expected in zip(state.get(norm.index), (3.5, 5.25), strict=True):
        assert [shard.data.item() for shard in found.addressable_shards] == [expected] * 8
    assert_close(y, (x - 3.5) / np.sqrt(5.25 + 1e-5))
    with pytest.raises(ValueError, match=r"zoo\.batched"):
        norm(jnp.ones(1), eqx.nn.State(norm))


def test_a_token_outside_the_vocabulary_is_not_silent():
    rows = nn.Embedding(53, 2, key=KEY)(np.array([52, 53, -1]))
    assert np.isnan(rows).all(1).tolist() == [False, True, True]


@pytest.mark.slow
def test_the_balancing_loss():
    layer, x = nn.MixtureOfExperts(4, 8, 4, 1, key=KEY), 50 * jnp.eye(4)
    layer = eqx.tree_at(lambda m: m.router.weight, layer, jnp.eye(4))
    assert layer.with_loss(x)[1] == pytest.approx(1)
    assert layer.with_loss(x, mask=np.arange(4) < 1)[1] == pytest.approx(4)


def test_a_stack_is_its_layers_in_turn():
    stack = nn.Stack(lambda key: eqx.nn.Linear(4, 4, key=key), 3, key=KEY)
    assert_close(stack(jnp.ones(4)), stack[-1](stack[1](stack[0](jnp.ones(4)))))
    annotated = zoo.annotate(stack, {"layers.weight": zoo.ROW})
    assert held(zoo.shard(annotated, mesh(tensor=2)).layers.weight) == (3, 4, 2)


@pytest.mark.parametrize("remat", [False, True])
@pytest.mark.slow
def test_fsdp_gathers_one_layer_at_a_time(remat):
    on = mesh(fsdp=8)
    stack = zoo.shard(
        nn.Stack(lambda key: nn.FeedForward(64, 256, key=key), 16, remat=remat, key=KEY), on
    )
    gradient = jax.grad(lambda stack, x: (zoo.batched(stack)(x) ** 2).sum())
    with jax.set_mesh(on):
        compiled = (
            jax.jit(lambda *a: zoo.shard(gradient(*a), on)).lower(stack, normal(8, 64)).compile()
        )
    gathers = [
        c for c in collectives(stack, normal(8, 64), on) if c.kind == "all-gather" and c.weights
    ]
    assert {(c.count, c.bytes // c.count) for c in gathers} == {(16, 256 * 64 * 4)}
    assert compiled.memory_analysis().temp_size_in_bytes < 16 * 2 * 64 * 256 * 4 / 2


@pytest.mark.parametrize(
    ("kernel", "stride", "padding"), [(3, 1, 1), (7, 2, 3), (1, 2, 0), (4, 3, "SAME")]
)
def test_a_convolutions_gradients_equal_those_that_jax_derives(kernel, stride, padding):
    layer = nn.Conv2d(3, 4, kernel, stride, padding, use_bias=False, key=KEY)
    pads = padding if isinstance(padding, str) else [(padding, padding)] * 2

    def plain(layer, x):
        return jax.lax.conv_general_dilated(x, layer.weight, (stride, stride), pads)

    found, expected = (
        jax.jit(jax.grad(lambda *a, f=f: jnp.sin(f(*a)).mean(), (0, 1)))(layer, normal(2, 3, 10, 9))
        for f in (lambda layer, x: zoo.batched(layer)(x), plain)
    )
    assert_close(found, expected)


def test_batch_norm_in_a_stock_sequential():
    model = eqx.nn.Sequential([nn.Stack(lambda key: nn.BatchNorm(4), 2, key=KEY), nn.BatchNorm(4)])
    x = 5 + normal(8, 4)
    y, state = forward(model, x, state=eqx.nn.State(model))
    assert_close(y.mean(0), np.zeros(4), atol=1e-5)
    assert_close(state.get(model[0].layers.index)[0][0], 0.1 * x.mean(0))
    assert_close(forward(model, x), x, rtol=1e-4)


def test_mistakes_that_jax_would_report_obscurely_or_not_at_all():
    with pytest.raises(ValueError, match=r"last dimension of 7, but got the shape \(3, 1\)"):
        nn.RMSNorm(7)(np.ones((3, 1)))
    with pytest.raises(ValueError, match=r"made \(5,\) of \(4,\)"):
        nn.Stack(lambda key: nn.Linear(4, 5, key=key), 2, key=KEY)(np.ones(4))
    with pytest.raises(ValueError, match="activation must be a function"):
        nn.FeedForward(4, 4, "gelu", key=KEY)


def test_a_users_sublayer_sees_real_values():
    layer, x, seen = nn.FeedForward(4, 8, key=KEY), np.ones(4, "f4"), []

    def watch(hidden):
        seen.append(np.array(hidden))
        return layer.down(hidden)

    assert_close(eqx.tree_at(lambda f: f.down, layer, watch)(x), layer(x))
    assert_close(seen, [jax.nn.gelu(layer.up(x))])


@pytest.mark.parametrize("map_over", [jax.vmap, zoo.batched])
def test_numpy_tokens_may_be_constants_of_a_jitted_function(map_over):
    embedding, ids = nn.Embedding(9, 4, key=KEY), np.array([[1, 2], [3, 4]], np.int32)
    found = eqx.filter_jit(lambda embedding: map_over(embedding)(ids))(embedding)
    np.testing.assert_array_equal(found, embedding.weight[ids])
