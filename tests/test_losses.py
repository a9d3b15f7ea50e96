import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file

import zoo
from tests.helpers import (
    KEY,
    arrays,
    assert_close,
    collectives,
    forward,
    held,
    llama,
    mesh,
    random_model,
    slow,
    tokens,
)
from zoo.losses import classification, language_modeling, next_token

LOGITS = np.random.default_rng(0).standard_normal((2, 5, 53), np.float32)


def test_classification():
    labels, mask = LOGITS.argmax(-1), np.arange(10).reshape(2, 5) < 4
    labels[0, 0], labels[1] = labels[0, 0] - 1, -100
    loss = classification(LOGITS, labels, mask)
    expected = optax.softmax_cross_entropy_with_integer_labels(LOGITS[mask], labels[mask]).mean()
    assert_close((loss.value, loss.weight, loss.metrics), (expected, np.array(4), np.array(0.75)))
    with pytest.raises(ValueError, match="integer labels"):
        classification(LOGITS, LOGITS)


def test_next_token_skips_padding_and_the_ends_of_segments():
    text, mask = tokens(2, 5), np.array([[1, 1, 1, 1, 1], [0, 1, 1, 0, 0]])
    loss = next_token(LOGITS, text, mask, np.array([[0, 0, 1, 1, 1], [0] * 5]))
    rows, times = np.array([(0, 0), (0, 2), (0, 3), (1, 1)]).T
    expected = -jax.nn.log_softmax(LOGITS)[rows, times, text[rows, times + 1]].mean()
    assert_close((loss.value, loss.weight), (expected, np.array(4)))
    assert next_token(LOGITS, text, 0 * mask).value == 0


def from_logits(model, batch, key):
    return next_token(zoo.batched(model)(batch["tokens"]), batch["tokens"])


@pytest.mark.slow
def test_vocabulary_50257_on_four_devices(tmp_path):
    model, on = llama("GPT2", vocab_size=50257, num_layers=1), mesh(tensor=4)
    batch, placed = {"tokens": tokens(2, 6, vocab=50257)}, zoo.shard(model, on)
    assert held(placed.embedding.weight) == (12576, 32)
    logits = forward(placed, batch["tokens"], on)
    assert logits.shape == (2, 6, 50257)
    expected = optax.softmax_cross_entropy_with_integer_labels(
        np.array(logits)[:, :-1], batch["tokens"][:, 1:]
    )
    results = []
    for loss in (from_logits, language_modeling):
        function = eqx.filter_value_and_grad(lambda m, b, loss=loss: loss(m, b, None).value)
        with jax.set_mesh(on):
            compiled = eqx.filter_jit(function).lower(placed, batch).compile()
            results.append(compiled(placed, batch))
        shapes = "".join(re.findall(r"= (\S+) ", compiled.compiled.as_text()))
        assert "12576" in shapes and "50257" not in shapes and "50304" not in shapes
        assert_close(results[-1][0], expected.mean())
    assert_close(*results, atol=1e-5)
    assert not np.array(results[1][1].embedding.weight)[50257:].any()
    zoo.save_pretrained(placed, tmp_path)
    assert load_file(tmp_path / "model.safetensors")["transformer.wte.weight"].shape == (50257, 32)


def value_and_grad(loss, model, batch, on):
    with jax.set_mesh(on):
        function = eqx.filter_value_and_grad(lambda model: loss(model, batch, None).value)
        return eqx.filter_jit(function)(zoo.shard(model, on))


@pytest.mark.parametrize(("tied", "sizes"), [(True, {"fsdp": 2, "tensor": 2}), (False, {})])
@pytest.mark.slow
def test_logits_in_chunks_equal_whole_ones(tied, sizes, monkeypatch):
    monkeypatch.setattr(
        "zoo._kernels.label_loss._CPU_LOGITS", 1
    )  # chunks of 32 rows, the last one short
    model, batch = llama(num_layers=1, tie_embeddings=tied), {"tokens": tokens(4, 35)}
    expected = value_and_grad(from_logits, model, batch, mesh())
    assert_close(value_and_grad(language_modeling, model, batch, mesh(**sizes)), expected)
    assert_close(eqx.filter_jit(language_modeling)(model, batch, None).value, expected[0])


@pytest.mark.slow
def test_the_logits_are_never_held_whole():
    model, batch = llama(vocab_size=32_000, num_layers=1), {"tokens": tokens(64, 64)}
    trainer = zoo.Trainer(language_modeling, optax.sgd(0.1), mesh(), compute_dtype="bfloat16")
    assert zoo.explain(trainer, model, batch).memory.temporaries < 64 * 64 * 32_000 * 4 / 4


@pytest.mark.slow
def test_each_gradient_is_reduced_once_and_at_its_own_size(monkeypatch):
    monkeypatch.setattr("zoo._kernels.label_loss._CPU_LOGITS", 1)
    model = llama("GPT2")  # with a tied table, biases and norms
    found = collectives(model, {"tokens": tokens(8, 64)}, mesh(data=2), language_modeling)
    extra = sum(c.bytes for c in found) - sum(x.nbytes for x in arrays(model))
    assert any("embedding" in c.layer.split(", ") for c in found)
    assert 0 < extra <= 4 * (8 + 1)  # each chunk's loss, and the count


@pytest.mark.parametrize("sizes", [{"data": 2, "tensor": 2}, {"context": 2}])
@pytest.mark.slow
def test_scores_of_few_tokens_equal_those_from_whole_logits(sizes, monkeypatch):
    monkeypatch.setattr("zoo._kernels.label_loss._CPU_LOGITS", 1)
    text = tokens(4, 40)
    targets = np.where(tokens(4, 40, seed=1) < 12, text[:, ::-1], -1)
    targets[1] = -1

    def scores(model, batch, key):
        return zoo.Loss((zoo.losses.losses_of_tokens(model, batch, key) * np.tri(4, 40, 20)).mean())

    def whole(model, batch, key):
        each = optax.softmax_cross_entropy_with_integer_labels(
            jax.vmap(model)(text), targets.clip(0)
        )
        return zoo.Loss((each * (targets >= 0) * np.tri(4, 40, 20)).mean())

    model, batch = llama(num_layers=1), {"tokens": text, "targets": targets}
    expected = value_and_grad(whole, model, batch, mesh())
    assert_close(value_and_grad(scores, model, batch, mesh(**sizes)), expected)


class Scaled(zoo.models.Llama):
    def features_and_loss(self, *args, **kwargs):
        hidden, balance = super().features_and_loss(*args, **kwargs)
        return hidden / 8, balance


class Positioned(zoo.nn.Embedding):
    def __call__(self, tokens, *, key=None):
        return super().__call__(tokens) + np.arange(len(tokens))[:, None]


class Capped(zoo.nn.OutputHead):
    def logits(self, x):
        return jax.nn.tanh(super().logits(x))


@pytest.mark.parametrize("part", ["model", "embedding", "head"])
@pytest.mark.slow
def test_language_modeling_follows_a_users_subclass(part):
    model, batch = llama(num_layers=1, tie_embeddings=part != "head"), {"tokens": tokens(2, 5)}
    if part == "model":
        model = Scaled(model.config, key=KEY)
    else:
        new = Capped(32, 53, init_std=1, key=KEY) if part == "head" else Positioned(53, 32, key=KEY)
        model = eqx.tree_at(lambda m: getattr(m, part), model, new)
    losses = (eqx.filter_jit(f)(model, batch, None).value for f in (language_modeling, from_logits))
    assert_close(*losses)


@pytest.mark.slow
def test_regression_and_several_labels():
    x, y = np.float32([[1, -2], [0.5, 3], [9, 9]]), np.float32([[1, 0], [0, 1], [np.nan, 0]])
    mask = np.array([True, True, False])
    loss = zoo.losses.regression(x, y, mask)
    assert (loss.value, loss.weight, loss.metrics["absolute_error"]) == (8.25 / 4, 4, 4.5 / 4)
    assert zoo.losses.regression(x[:2, :1], y[:2, 0]).value == 0.125
    loss = zoo.losses.multi_label(x, y, mask)
    assert loss.value == pytest.approx(np.log1p(np.exp([-1, -2, 0.5, -3])).mean())
    assert (loss.weight, loss.metrics["accuracy"]) == (2, 0.5)
    for function in (zoo.losses.regression, zoo.losses.multi_label):
        assert np.isfinite(jax.grad(lambda x, f=function: f(x, y, mask).value)(x)).all()
        with pytest.raises(zoo.UsageError, match="have shape"):
            function(x, y[:, 0])


class Tempered(zoo.models.Llama):
    temperature: jax.Array

    def __init__(self, config, *, key):
        super().__init__(config, key=key)
        self.temperature = jnp.ones(())

    def read_out(self, features):
        return 3 * jnp.tanh(super().read_out(features) * self.temperature)


def tempered_config(**sizes):
    return zoo.models.LlamaConfig(
        hidden_size=16, num_layers=1, num_heads=2, intermediate_size=16, **sizes
    )


@pytest.mark.parametrize("head", ["tied", slow("stock")])
def test_chunks_go_through_the_models_own_read_out(head, monkeypatch):
    monkeypatch.setattr("zoo._kernels.label_loss._CPU_LOGITS", 1)
    model = random_model(Tempered, tempered_config(vocab_size=53, tie_embeddings=head == "tied"))
    if head == "stock":
        model = eqx.tree_at(lambda m: m.head, model, random_model(eqx.nn.Linear, 16, 53))
    text, on = tokens(4, 20), mesh(data=2, tensor=2)

    def whole(model):
        return zoo.losses.next_token(jax.vmap(model)(text), text).value

    def in_chunks(model):
        return zoo.losses.language_modeling(model, {"tokens": text}, None).value

    expected = eqx.filter_jit(eqx.filter_value_and_grad(whole))(model)
    with jax.set_mesh(on):
        found = eqx.filter_jit(eqx.filter_value_and_grad(in_chunks))(zoo.shard(model, on))
    assert abs(expected[1].temperature) > 1e-3
    assert_close(found, expected, atol=1e-5)


@pytest.mark.slow
def test_a_read_out_of_ones_own_never_holds_all_logits():
    trainer = zoo.Trainer(zoo.losses.language_modeling, optax.sgd(0.1), mesh())
    model = eqx.filter_eval_shape(Tempered, tempered_config(vocab_size=32_000), key=KEY)
    report = zoo.explain(trainer, model, {"tokens": np.zeros((16, 256), np.int32)})
    assert report.memory.temporaries < 16 * 256 * 32_000 * 4 / 4
