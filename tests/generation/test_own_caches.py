"""`generate` carries whatever cache a user's layer or model keeps."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import zoo
from tests.helpers import KEY, assert_equal, mesh, random_model, slow, uses_a_cache
from zoo import nn
from zoo._generation.cached import _read_with_padding
from zoo._generation.decoding import Decoder
from zoo._generation.request import make_request

PROMPTS = [[1, 2, 7, 3], [5], [4, 9]]


@dataclasses.dataclass(frozen=True)
class Config:
    vocab_size: int = 20
    max_length: int = 64


class Model(zoo.models.AbstractLanguageModel):
    def __init__(self, mixer, feed_forward=None, *, key):
        def block(key):
            after = feed_forward or nn.FeedForward(8, 16, key=key)
            return nn.Block(mixer(key), after, nn.RMSNorm(8), nn.RMSNorm(8))

        self.embedding, self.norm = nn.Embedding(20, 8, key=key), nn.RMSNorm(8)
        self.blocks = nn.Stack(block, 2, key=key)
        self.head, self.config = nn.OutputHead(8, 20, key=key), Config()


class RunningSum(eqx.Module):
    """It takes a mask and pays no heed to it, so any padding would change its sum."""

    def init_cache(self, capacity):
        return {"sum": jnp.zeros(8), "count": 0}

    def __call__(self, x, *, mask=None, cache=None):
        before = cache or self.init_cache(0)
        sums, counts = before["sum"][None] + x.cumsum(0), before["count"] + jnp.arange(len(x)) + 1
        y = jnp.sin(sums + counts[:, None])
        return y if cache is None else (y, {"sum": sums[-1], "count": counts[-1]})


class Delay(eqx.Module):
    """Its second array depends on the row only from the second call on."""

    def init_cache(self, capacity):
        return jnp.zeros(8), jnp.zeros(8)

    def __call__(self, x, cache=None):
        newest, older = cache or self.init_cache(0)
        rows = [older, newest, *x]
        y = x + jnp.stack(rows[:-2])
        return y if cache is None else (y, (rows[-1], rows[-2]))


class Scaled(nn.Attention):
    def __call__(self, x, **options):
        return super().__call__(2 * x, **options)


class Shifted(nn.Attention):
    """It inherits a cache that does not hold the token before."""

    def __call__(self, x, **options):
        return super().__call__(x + jnp.pad(x, [(1, 0), (0, 0)])[:-1], **options)


class Whole(eqx.Module):
    table: jax.Array

    def init_cache(self, capacity):
        return jnp.zeros(20)

    def __call__(self, tokens, cache=None):
        sums = self.table[tokens].cumsum(0) + (0 if cache is None else cache[None])
        return jnp.sin(9 * sums) if cache is None else (jnp.sin(9 * sums), sums[-1])


def attention(cls):
    return lambda key: cls(8, 2, causal=True, rotary=nn.Rotary(), key=key)


def hybrid(key):
    return nn.Series([attention(nn.Attention)(key), RunningSum()])


MODELS = {
    "recurrent": lambda key: Model(lambda _: RunningSum(), key=key),
    "hybrid": lambda key: Model(hybrid, key=key),
    "feed-forward": lambda key: Model(attention(nn.Attention), Delay(), key=key),
    "subclass": lambda key: Model(attention(Scaled), key=key),
    "whole model": lambda key: Whole(jnp.zeros((20, 20))),
}


def assert_greedy(model, prompts, found):
    """Each row is what the plain call predicts for its prompt alone."""
    call = eqx.filter_jit(lambda model, text: model(text))
    for prompt, new in zip(prompts, np.array(found), strict=True):
        text = np.int32([*prompt, *new, *[0] * (4 - len(prompt))])
        logits = call(model, text)[len(prompt) - 1 :][: len(new)]
        assert_equal(new, np.argmax(logits, -1))


@pytest.mark.parametrize("name", [x if x == "recurrent" else slow(x) for x in MODELS])
def test_a_cache_of_ones_own_is_used_and_sees_no_padding(name):
    model = random_model(MODELS[name])
    assert uses_a_cache(model, PROMPTS)
    assert_greedy(model, PROMPTS, zoo.generate(model, PROMPTS, 4))
    alike, placed = [[3], [8]], zoo.shard(model, mesh(data=2, tensor=2))
    assert_greedy(model, alike, zoo.generate(placed, alike, 16))


def test_a_subclass_that_outdates_its_inherited_cache_is_called_whole():
    model = random_model(Model, attention(Shifted))
    assert not uses_a_cache(model, PROMPTS)
    assert_greedy(model, PROMPTS[:1], zoo.generate(model, PROMPTS[:1], 4))


class ByPosition(nn.Attention):
    def __call__(self, x, **options):
        return super().__call__(x * jnp.where(jnp.arange(len(x)) > 10, 3, 1)[:, None], **options)


@pytest.mark.slow
def test_a_subclass_that_departs_only_late_in_the_text_is_called_whole():
    model, prompts = random_model(Model, attention(ByPosition)), [list(range(10))]
    assert_greedy(model, prompts, zoo.generate(model, prompts, 6))


class Forgetful(RunningSum):
    def __call__(self, x, *, mask=None, cache=None):
        y = super().__call__(x)
        return y if cache is None else (y, cache)


@pytest.mark.parametrize(
    ("mixer", "after", "reason"),
    [
        (Forgetful(), None, r"On \d+ tokens, it gives other logits"),
        (RunningSum(), eqx.nn.Lambda(jnp.tanh), "Lambda may look at earlier.*tokenwise = True"),
    ],
)
def test_a_cache_that_cannot_be_used_is_named_with_the_reason(mixer, after, reason):
    model = random_model(Model, lambda _: mixer, after)
    with pytest.warns(UserWarning, match=f"cache of {type(mixer).__name__} is not used.*{reason}"):
        assert not uses_a_cache(model, PROMPTS)


def test_all_rows_share_one_count_of_tokens():
    model = eqx.nn.inference_mode(Model(attention(nn.Attention), key=KEY))
    decoder, request = Decoder.of(model, 32), make_request(model, PROMPTS)
    places = eqx.filter_eval_shape(lambda: _read_with_padding(decoder, decoder, request)).places
    assert places.shared.cache.attention.length.shape == (2,)  # the layers
    assert places.own.cache.attention.keys.shape == (3, 2, 32, 2, 4)
