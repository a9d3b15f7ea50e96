"""Training in bfloat16 and float16 keeps the gradients that float32 has."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import zoo
from tests.helpers import deep, random_model
from tests.plain_training import (
    KEY,
    SIZES,
    X,
    Y,
    gradient,
    mean,
    mse,
    plain_next_token,
    plainly_trained,
    trained,
)
from zoo.models._formats.registry import families
from zoo.testing._family import example_task


def test_bfloat16_counts_every_use_of_a_token():
    tokens = np.random.default_rng(0).integers(0, 4, (32, 512))
    found = gradient(
        zoo.nn.Embedding(4, 2, key=KEY), mean, tokens, compute_dtype=jnp.bfloat16
    ).weight
    np.testing.assert_allclose(
        found[:4].sum(1), np.bincount(tokens.ravel()) / tokens.size, rtol=0.02
    )


@pytest.mark.slow
def test_bfloat16_keeps_a_language_models_embedding_gradient():
    model = random_model(zoo.models.Llama, zoo.models.LlamaConfig(**SIZES))
    tokens = (
        np.random.default_rng(0).zipf(1.5, (256, 64)) % 50
    )  # a few tokens are common, as in text
    found = gradient(
        model, zoo.losses.language_modeling, {"tokens": tokens}, compute_dtype=jnp.bfloat16
    ).embedding.weight
    expected = eqx.filter_jit(eqx.filter_grad(plain_next_token))(
        model, tokens, tokens
    ).embedding.weight
    assert np.linalg.norm(found - expected) / np.linalg.norm(expected) < 0.05


def test_bfloat16_sums_a_bias_gradient_over_every_token():
    found = gradient(
        zoo.nn.Linear(4, 4, key=KEY), mean, np.ones((32, 32, 4), "f4"), compute_dtype=jnp.bfloat16
    )
    np.testing.assert_allclose(found.bias, 0.25, rtol=0.02)


def test_float16_keeps_small_gradients():
    model = jax.tree.map(jnp.zeros_like, zoo.nn.Linear(8, 256, key=KEY))
    batch = np.ones((16, 8), "f4"), np.full((16, 256), 1e-5, "f4")
    found = gradient(model, mse, batch, compute_dtype=jnp.float16)
    np.testing.assert_allclose(found.weight, -2e-5 / 256, rtol=0.02)


def test_adapters_on_a_bfloat16_base_learn_as_in_float32():
    model = zoo.lora.apply(
        zoo.models.MLP([8, 8], use_bias=False, dtype=jnp.bfloat16, key=KEY), "layers.0", key=KEY
    )
    weight, a, b = (
        x.astype("f4") for x in (model.layers[0].base.weight, model.layers[0].a, model.layers[0].b)
    )

    def loss(ab):
        return ((X @ (weight + ab[1] @ ab[0]).T - Y) ** 2).mean()

    expected = loss(plainly_trained((a, b), loss, optax.adam(2e-4), 2000)[0])
    trainer, state = trained(
        model, mse, optax.adam(2e-4), [(X, Y)] * 2000, trainable=zoo.lora.trainable(model)
    )
    np.testing.assert_allclose(trainer.evaluate(state, [(X, Y)])["loss"], expected, rtol=0.05)


# Between them, these have every kind of weight that many positions share.
SHARING = ["GPT2", "Gemma3", "Mixtral", "BERT", "T5", "ResNet", "DINOv2", "ConvNeXt", "CLIP"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [x if x in ("GPT2", "Mixtral", "ResNet") else deep(x) for x in SHARING]
)
def test_bfloat16_sums_every_weights_gradient_over_a_large_batch(name):
    """With 1,024 copies of one example, a sum in bfloat16 would be 75% short."""
    family = next(family for family in families() if family.model.__name__ == name)
    ways = 4 if name == "ConvNeXt" else 2  # its norm over 4 channels magnifies any rounding
    model = eqx.nn.inference_mode(random_model(family.model, family.example(ways)))
    inputs = jax.tree.leaves(example_task(family, model.config)[1])

    def loss(model, inputs, key):
        return jnp.sin(zoo.batched(model)(*inputs).astype("f4") / 4).mean()

    once, often = (
        gradient(model, loss, [x[:1].repeat(n, 0) for x in inputs], compute_dtype=jnp.bfloat16)
        for n in (1, 1024)
    )
    scale = max(np.linalg.norm(x) for x in jax.tree.leaves(once))
    for (path, a), b in zip(jax.tree.leaves_with_path(often), jax.tree.leaves(once), strict=True):
        assert np.linalg.norm(a - b) < 0.05 * np.linalg.norm(b) + 1e-3 * scale, path


def test_float16_backs_off_where_the_scaled_gradient_overflows():
    model = jax.tree.map(jnp.zeros_like, zoo.nn.Linear(8, 1, key=KEY))
    batch = np.full((1, 8), 30, "f4"), np.full((1, 1), 100, "f4")
    found = gradient(model, mse, batch, compute_dtype=jnp.float16)
    np.testing.assert_allclose(found.weight, -2 * 100 * 30, rtol=0.01)


@pytest.mark.parametrize("mode", ["ema", "batch"])
def test_stock_batch_norm_trains_and_evaluates_in_bfloat16(mode):
    norm = eqx.nn.BatchNorm(4, "batch", mode=mode)
    model = eqx.nn.Sequential(
        [eqx.nn.Conv1d(2, 4, 3, key=KEY), norm, eqx.nn.Conv1d(4, 2, 1, key=KEY)]
    )
    x = X.reshape(-1, 2, 4)

    def loss(model, x, key, state):
        y, state = zoo.batched(model)(x, state)
        return zoo.Loss((y.astype("f4") ** 2).mean(), state=state)

    def evaluated(dtype):
        trainer = zoo.Trainer(loss, optax.sgd(0.1), zoo.make_mesh(data=2), compute_dtype=dtype)
        state = trainer.init(model, key=KEY, model_state=eqx.nn.State(model))
        state, _ = trainer.step(state, x)
        return trainer.evaluate(state, [x])["loss"]

    assert evaluated(jnp.bfloat16) == pytest.approx(evaluated(None), rel=2**-6)
