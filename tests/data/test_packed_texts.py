"""Texts that share a row get the vectors that they would get alone."""

import equinox as eqx
import jax
import numpy as np
import optax
import pytest

import zoo
from tests.files import letters
from tests.helpers import KEY, TINY, assert_close, llama, mesh, slow
from zoo.data import packed_in_batches

POOLINGS = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
EVERY_WAY = zoo.data.EmbeddingFormat(pooling=POOLINGS)
OTHERS = [
    *("distilbert", "roberta", "mpnet", "modernbert", "gpt2", "gpt_neox", "llama", "ministral3"),
    *("gemma2", "gemma3", "gemma4_text", "olmo3", "phi3-long", "smollm3"),
    *("mixtral", "deepseek_v3", "gpt_oss", "lfm2", "qwen3_5_text", "qwen3_next"),
]

vectors = eqx.filter_jit(EVERY_WAY.vectors)


def pooled(hidden, unpooled):
    """All six poolings of one text, in NumPy."""
    kept, weights = hidden[unpooled:], np.arange(1, len(hidden) + 1)[unpooled:]
    total, weighted = kept.sum(0), weights @ kept / weights.sum()
    parts = kept[0], kept.max(0), kept.mean(0), total / len(kept) ** 0.5, weighted, kept[-1]
    return np.concatenate(parts)


def alone(model, texts, unpooled=0):
    """Each text in a call of its own. They have few lengths, since each compiles."""
    features = eqx.filter_jit(lambda model, tokens: model.features(tokens))
    return np.array([pooled(np.array(features(model, text)), unpooled) for text in texts])


def texts_of(*lengths):
    random = np.random.default_rng(0)
    return [random.integers(3, 20, length, np.int32) for length in lengths]


@pytest.mark.parametrize("name", ["bert", *map(slow, OTHERS)])
def test_shared_rows_give_each_text_its_own_vector(name):
    model, texts = zoo.from_pretrained(TINY / name), texts_of(3, 19, 3, 19, 3, 3, 3)
    ((numbers, batch),) = packed_in_batches(texts, 1, 24, 8)
    assert batch.row_count == 3
    assert_close(vectors(model, batch), alone(model, texts, 1)[numbers], 1e-4, 1e-4)


class WithoutSegments(eqx.Module):
    table: jax.Array

    def features(self, tokens, mask=None, *, key=None):
        x = self.table[tokens] if mask is None else self.table[tokens] * mask[:, None]
        return x + x.sum(0, keepdims=True)


def test_a_model_that_cannot_keep_texts_apart_gets_a_row_for_each():
    model, texts = WithoutSegments(jax.random.normal(KEY, (20, 4))), texts_of(2, 5, 2)
    ((numbers, batch),) = packed_in_batches(texts, 0, 16, 8)
    assert_close(vectors(model, batch), alone(model, texts)[numbers], atol=1e-5)


def test_every_text_is_in_one_batch_and_a_width_has_one_shape():
    lengths = np.random.default_rng(0).geometric(0.03, 500).clip(0, 128)
    batches = list(packed_in_batches(texts_of(0, *lengths), 0, 128, 4))
    assert sorted(i for numbers, _ in batches for i in numbers) == list(range(501))
    assert len({(batch.tokens.shape, batch.row_count) for _, batch in batches}) == 2
    room = sum(batch.row_count * batch.tokens.shape[1] for _, batch in batches)
    assert room < 1.1 * lengths.sum()


def pairs(count):
    random = np.random.default_rng(0)
    words = ["".join(random.choice(list("abcdef"), n)) for n in random.integers(1, 30, 3 * count)]
    rows = [
        {"query": words[i][:5], "document": words[i + count], "negative": words[-i] * (i % 2)}
        for i in range(count)
    ]
    return zoo.data.query_pairs(rows, letters(), EVERY_WAY)


def encoder():
    return llama(vocab_size=letters().vocab_size, num_layers=1)


def test_the_batches_of_an_epoch_have_one_shape():
    shapes = {
        (batch["texts"].tokens.shape, batch["texts"].row_count)
        for batch in zoo.data.batches(pairs(320), 16)
    }
    ((_, rows),) = shapes
    assert rows < 16 * 3 / 2


@pytest.mark.slow
def test_a_part_of_a_batch_is_a_batch_and_two_that_collide_give_nan():
    model, source = encoder(), pairs(8)
    first, second = (source[np.arange(at, at + 4)]["texts"] for at in (0, 4))
    part = jax.tree.map(lambda x: x[2:], first)
    assert_close(vectors(model, part), vectors(model, first)[2:], atol=1e-5)
    joined = jax.tree.map(lambda *parts: np.concatenate(parts), first, first)
    assert np.isnan(vectors(model, joined)).any()
    assert np.isfinite(vectors(model, second)).all()


def contrastive(model, batch, key):
    found, is_there = EVERY_WAY.vectors(model, batch["texts"], key=key), batch["texts"].is_there
    ids = batch["ids"][:, 0], batch["ids"][:, 1:]
    return zoo.losses.contrastive(found[:, 0], found[:, 1:], is_there[:, 1:], ids=ids)


@pytest.mark.slow
def test_the_gradient_is_the_same_on_a_mesh_and_under_accumulation():
    on = [mesh(data=2, tensor=2), mesh(fsdp=2, context=2)]
    model = llama("BERT", vocab_size=letters().vocab_size, num_layers=1)  # with dropout
    zoo.testing.assert_same_training(
        model, contrastive, pairs(7)[np.arange(7)], meshes=on, accumulation_steps=3
    )


@pytest.mark.slow
def test_devices_share_the_rows_and_pool_their_own():
    model, batch = encoder(), pairs(64)[np.arange(64)]
    assert batch["texts"].row_count % 4
    one, four = (
        zoo.explain(zoo.Trainer(contrastive, optax.sgd(0.1), mesh(data=n)), model, batch)
        for n in (1, 4)
    )
    assert four.device_flops < 0.3 * one.device_flops
    hidden_states = 4 * batch["texts"].row_count * batch["texts"].tokens.shape[-1] * 32
    assert max(c.bytes / c.count for c in four.collectives) < hidden_states
