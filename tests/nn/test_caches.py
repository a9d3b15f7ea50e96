"""A layer that continues from its cache gives what the whole sequence gives."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import zoo
from tests.helpers import KEY, assert_close, random_model
from zoo import nn

X = np.random.default_rng(0).standard_normal((14, 16), "f4")
MASK = np.array([0, 0, 0, 1, 1, 0, 1, 1, 1, 1, 1, 1, 1, 1], bool)
SEGMENTS = np.array([0] * 6 + [1] * 2 + [2] * 3 + [0] * 3, np.int32)
BIAS = np.random.default_rng(1).standard_normal((4, 14, 14), "f4")
PIECES = [(0, 2), (2, 7), (7, 8), (8, 9), (9, 14)]


def attention(key, **options):
    return nn.Attention(16, 4, 2, causal=True, rotary=nn.Rotary(), **options, key=key)


def latent(key, **sizes):
    sizes = {"kv_rank": 5, "content_size": 3, "rotary_size": 2, "value_size": 4} | sizes
    return nn.LatentAttention(16, 4, **sizes, key=key)


def pattern(key):
    def block(window):
        experts = nn.MixtureOfExperts(16, 8, 4, key=key)
        return nn.Block(attention(key, window=window), experts, nn.RMSNorm(16), nn.RMSNorm(16))

    return nn.Stack(lambda _: nn.Series([block(3), block(None)]), 2, key=key)


LAYERS = {
    "full": attention,
    "window": lambda key: attention(key, window=4),
    "latent": latent,
    "adapted latent": lambda key: zoo.lora.apply(latent(key), "key_value", 2, key=key),
    "stack": pattern,
}


@eqx.filter_jit
def in_pieces(layer, options, whole_text=()):
    cache, outputs = layer.init_cache(len(X)), []
    for start, end in PIECES:
        own = {
            name: x[:, start:end]
            if name == "score_bias"
            else x
            if name in whole_text
            else x[start:end]
            for name, x in options.items()
        }
        y, cache = layer(jnp.asarray(X[start:end]), cache=cache, **own)
        outputs.append(y)
    return jnp.concatenate(outputs), layer(jnp.asarray(X), **options)


@pytest.mark.ci
@pytest.mark.parametrize("name", LAYERS)
def test_a_cache_remembers_masks_segments_and_positions(name):
    assert_close(
        *in_pieces(random_model(LAYERS[name]), {"mask": MASK, "segment_ids": SEGMENTS}), atol=1e-5
    )


@pytest.mark.parametrize("name", ["full", "window"])
def test_a_mask_and_a_bias_may_cover_the_capacity(name):
    options = {"mask": MASK, "segment_ids": SEGMENTS, "score_bias": BIAS}
    layer = random_model(LAYERS[name])
    assert_close(*in_pieces(layer, options, ("mask", "segment_ids")), atol=1e-5)


def test_a_mask_of_the_capacity_can_hide_a_token_that_is_cached_already():
    layer, mask = random_model(attention), np.arange(14) != 4

    @eqx.filter_jit
    def both(x):
        cache = layer(x[:9], cache=layer.init_cache(14))[1]
        return layer(x[9:], cache=cache, mask=mask)[0], layer(x, mask=mask)[9:]

    assert_close(*both(X), atol=1e-5)
    with pytest.raises(zoo.UsageError, match="the 5 tokens, or the cache's capacity of 14"):
        jax.eval_shape(lambda: layer(X[9:], cache=layer.init_cache(14), mask=mask[:9]))


def floats_in(cache):
    return sum(x.size for x in jax.tree.leaves(cache) if x.dtype == jnp.float32)


def test_a_cache_holds_only_what_the_mathematics_needs():
    def cache_of(make, **options):
        return eqx.filter_eval_shape(lambda: make(KEY, **options).init_cache(32_768))

    assert floats_in(cache_of(attention, window=512)) == 512 * 2 * 8
    assert floats_in(cache_of(attention)) == 32_768 * 2 * 8
    sizes = {"kv_rank": 512, "content_size": 128, "rotary_size": 64, "value_size": 128}
    assert floats_in(cache_of(latent, **sizes)) == 32_768 * (512 + 64)


def test_a_block_does_not_read_inside_a_cache():
    class Mixer(eqx.Module):
        def __call__(self, x, *, mask=None, cache=None):
            return x, cache + 1

    block = nn.Block(Mixer(), random_model(nn.MixtureOfExperts, 16, 8, 4), None, None)
    assert eqx.filter_jit(block)(X, cache=np.zeros(2), mask=MASK)[1].tolist() == [1, 1]
    with pytest.raises(zoo.UsageError, match=r"Mixer may look at earlier tokens.*tokenwise"):
        block.init_cache(8)
