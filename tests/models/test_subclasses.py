"""The loss and generation run a language model's subclass or replaced layer as it is written."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import zoo
from tests.helpers import (
    KEY,
    as_subclass,
    assert_close,
    assert_equal,
    mesh,
    on_random_weights,
    tokens,
    uses_a_cache,
)
from zoo._base import with_fields

CONFIG = zoo.models.LlamaConfig(
    vocab_size=50, hidden_size=16, num_layers=2, num_heads=2, intermediate_size=32
)
TOKENS = np.int32([[3, 9, 27, 31, 43, 29]])


@pytest.mark.slow
def test_generate_runs_a_subclass_that_bans_tokens():
    class OnlyEven(zoo.models.Llama):
        def __call__(self, tokens, *args, **kwargs):
            return jnp.where(jnp.arange(50) % 2, -1e9, super().__call__(tokens, *args, **kwargs))

    assert not (zoo.generate(OnlyEven(CONFIG, key=KEY), TOKENS, 12) % 2).any()


@pytest.mark.slow
def test_the_loss_runs_an_override_made_with_wraps():
    class Sharp(zoo.models.Llama):
        @functools.wraps(zoo.models.Llama.__call__)
        def __call__(self, *args, **kwargs):
            return 30 * zoo.models.Llama.__call__(self, *args, **kwargs)

    model = Sharp(CONFIG, key=KEY)
    expected = zoo.losses.next_token(zoo.batched(model)(TOKENS), TOKENS).value
    np.testing.assert_allclose(
        zoo.losses.language_modeling(model, {"tokens": TOKENS}, None).value, expected, rtol=1e-4
    )


def test_the_loss_takes_any_model_from_tokens_to_logits():
    class Bigram(eqx.Module):
        table: jax.Array

        def __call__(self, tokens):
            return self.table[tokens]

    loss = zoo.losses.language_modeling(Bigram(jnp.zeros((50, 50))), {"tokens": TOKENS}, None)
    np.testing.assert_allclose(loss.value, np.log(50), rtol=1e-5)


def test_a_model_runs_a_subclass_of_block():
    class Skipped(zoo.nn.Block):
        def __call__(self, x, **kwargs):
            return x

    model = zoo.models.Llama(CONFIG, key=KEY)
    b = model.blocks.layers
    model = eqx.tree_at(
        lambda m: m.blocks.layers,
        model,
        Skipped(b.attention, b.feed_forward, b.attention_norm, b.feed_forward_norm),
    )
    np.testing.assert_allclose(
        model.features(TOKENS[0]), model.norm(model.embedding(TOKENS[0])), atol=1e-6
    )


class Shifted(eqx.Module):
    """Mixes each token with the one before, which no cache of keys and values would hold."""

    inner: eqx.Module

    def __call__(self, x):
        return self.inner(x + jnp.pad(x, [(1, 0), (0, 0)])[:-1])


class Twice(zoo.nn.Stack):
    def __call__(self, x, **kwargs):
        return super().__call__(super().__call__(x, **kwargs), **kwargs)


class Negated(zoo.nn.Block):
    def __call__(self, x, **kwargs):
        return -super().__call__(x, **kwargs)


class NegatedHead(zoo.nn.OutputHead):
    def __call__(self, x):
        return -super().__call__(x)


class NoRepeats(zoo.models.Llama):
    """Not causal: every row looks at the whole text."""

    def __call__(self, tokens):
        return super().__call__(tokens).at[:, tokens].add(-100)


class Capped(zoo.models.Llama):
    def read_out(self, features):
        return jnp.sin(3 * super().read_out(features))


def changed(where, change):
    return lambda model: eqx.tree_at(where, model, replace_fn=change)


def stock(cls, *sizes):
    return lambda _: on_random_weights(lambda: cls(*sizes, key=KEY), seed=1)


# Each with whether generation may still use the cache.
CHANGES = {
    "feed-forward": (changed(lambda m: m.blocks.layers.feed_forward, Shifted), False),
    "value": (changed(lambda m: m.blocks.layers.attention.value, Shifted), False),
    "stack": (changed(lambda m: m.blocks, lambda x: as_subclass(x, Twice)), False),
    "block": (changed(lambda m: m.blocks.layers, lambda x: as_subclass(x, Negated)), False),
    "head": (changed(lambda m: m.head, lambda x: as_subclass(x, NegatedHead)), False),
    "not causal": (lambda model: as_subclass(model, NoRepeats), False),
    "read_out": (lambda model: as_subclass(model, Capped), True),
    "stock head": (changed(lambda m: m.head, stock(eqx.nn.Linear, 16, 50)), True),
    "stock embedding": (changed(lambda m: m.embedding, stock(eqx.nn.Embedding, 50, 16)), True),
}


@pytest.mark.parametrize("name", CHANGES)
@pytest.mark.slow
def test_the_loss_and_generation_follow_the_forward_pass(name):
    (change, cached), plain = (
        CHANGES[name],
        on_random_weights(lambda: zoo.models.Llama(CONFIG, key=KEY)),
    )
    model, call = change(plain), eqx.filter_jit(lambda model, x: jax.vmap(model)(x))
    text = np.concatenate([TOKENS[:, :3], zoo.generate(model, TOKENS[:, :3], 3)], axis=1)
    logits = call(model, text)
    assert not np.allclose(logits, call(plain, text), atol=0.01)
    assert uses_a_cache(model, TOKENS) == cached
    if name == "not causal":
        expected = np.stack([call(model, text[:, :n])[:, -1] for n in (3, 4, 5)], axis=1)
    else:
        expected = logits[:, 2:-1]
    assert_equal(text[:, 3:], np.argmax(expected, -1))
    loss = eqx.filter_jit(zoo.losses.language_modeling)(model, {"tokens": text}, None)
    assert_close(loss.value, zoo.losses.next_token(logits, text).value)


class RunningSum(eqx.Module):
    table: jax.Array = zoo.param(zoo.ROW)

    def __call__(self, tokens):
        return jnp.sin(self.table[tokens].cumsum(0) * 9)


@pytest.mark.slow
def test_a_model_that_knows_no_mask_takes_padded_rows():
    model = zoo.shard(
        on_random_weights(lambda: RunningSum(jnp.zeros((54, 54)))), mesh(data=2, tensor=2)
    )
    text, mask = tokens(2, 6), np.arange(6) >= np.array([[0], [3]])
    rows = [text[:1], text[1:, 3:]]
    alone = [zoo.generate(model, row, 5) for row in rows]
    assert_equal(zoo.generate(model, text, 5, mask), np.concatenate(alone))
    eos = int(alone[0][0, 1])
    assert zoo.generate(model, rows[0], 5, eos_id=eos)[0, 1:].tolist() == [eos] * 4

    loss = eqx.filter_jit(zoo.losses.language_modeling)
    first, second = (loss(model, {"tokens": row}, None).value for row in rows)
    assert_close(
        loss(model, {"tokens": text, "mask": mask}, None).value, (5 * first + 2 * second) / 7
    )
    with pytest.raises(zoo.UsageError, match="segment_ids, but RunningSum takes no such"):
        loss(model, {"tokens": text, "segment_ids": text}, None)


def test_what_is_no_language_model_does_not_generate():
    config = zoo.models.BERTConfig(vocab_size=50, hidden_size=8, num_layers=1, num_heads=1)
    with pytest.raises(zoo.UsageError, match="BERT does not predict the next token"):
        zoo.generate(eqx.filter_eval_shape(zoo.models.BERT, config, key=KEY), TOKENS)
    with pytest.raises(zoo.UsageError, match=r"shape \(6, vocab\)"):
        zoo.generate(lambda tokens: tokens * 1.0, TOKENS)


def test_an_export_refuses_a_subclass_that_computes_something_else(tmp_path):
    model = CHANGES["block"][0](on_random_weights(lambda: zoo.models.Llama(CONFIG, key=KEY)))
    with pytest.raises(zoo.UsageError, match=r"code of blocks\.layers is not that of a Llama"):
        zoo.save_pretrained(model, tmp_path)


def test_an_export_refuses_a_setting_that_the_config_does_not_have(tmp_path):
    model = on_random_weights(lambda: zoo.models.Llama(CONFIG, key=KEY))
    other = with_fields(model.blocks.layers.feed_forward, activation=jax.nn.relu)
    edited = eqx.tree_at(lambda m: m.blocks.layers.feed_forward, model, other)
    with pytest.raises(zoo.UsageError, match=r"feed_forward\.activation is not as .* config says"):
        zoo.save_pretrained(edited, tmp_path)
    assert not list(tmp_path.iterdir())
