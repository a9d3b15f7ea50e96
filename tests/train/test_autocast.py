"""`compute_dtype` rounds the operands of products, in anyone's layers, and nothing else."""

import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import zoo
from tests.helpers import KEY, llama, mesh, tokens
from tests.plain_training import gradient, mean, trained

BF16 = {"compute_dtype": jnp.bfloat16}


def evaluated(loss, model, batch, **options):
    trainer = zoo.Trainer(lambda m, b, key: loss(m, b), optax.sgd(0.0), mesh(), **options)
    return trainer.evaluate(trainer.init(model, key=KEY), [batch])["loss"]


class Timed(eqx.Module):
    """Stored tables, times and positions, beside a layer of zoo's."""

    layer: zoo.nn.Linear
    signal_left: jax.Array
    frequencies: jax.Array
    table: zoo.nn.Embedding

    def __call__(self, step, time):
        angles = jnp.einsum("i,j->ij", time[None], self.frequencies)[0]
        noise = jnp.sqrt(1 - self.signal_left[step])
        return jnp.stack([noise, jnp.sin(time), jnp.cos(angles).sum(), self.table(step)[0]])


def test_tables_and_times_keep_float32():
    left = jnp.array(np.cumprod(1 - np.linspace(1e-4, 0.02, 1000)))
    table = zoo.nn.Embedding(4, 2, init_std=1.0, key=KEY)
    model = Timed(zoo.nn.Linear(4, 4, key=KEY), left, 10_000.0 ** -(jnp.arange(16) / 16), table)
    batch = np.arange(4), np.float32([937.5, 4001, 4002, 4003])
    expected = jax.vmap(model)(*batch)

    def error(model, batch):
        return jnp.abs(zoo.batched(model)(*batch) - expected).max()

    assert evaluated(error, model, batch, **BF16) < 2e-3


class Own(eqx.Module):
    weight: jax.Array

    def __call__(self, x):
        step = jax.checkpoint(lambda x, _: (jax.nn.relu(self.weight @ x), None))
        return jax.lax.scan(step, x, length=1)[0]


ALMOST_ONE = 1 + 2**-10


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (eqx.nn.Linear(4, 4, False, key=KEY), (4,)),
        (eqx.nn.Conv1d(4, 4, 1, use_bias=False, key=KEY), (4, 3)),
        (zoo.nn.Linear(4, 4, False, key=KEY), (4,)),
        (Own(jnp.ones((4, 4))), (4,)),
    ],
    ids=["stock", "convolution", "ours", "own"],
)
def test_every_product_is_rounded_and_gives_float32(layer, shape, monkeypatch):
    # On a CPU with JAX 0.10, the rounded operands would be widened again.
    monkeypatch.setattr("zoo._kernels.precision.products._lacks_mixed_products", lambda: False)
    layer = jax.tree.map(lambda x: jnp.full_like(x, ALMOST_ONE), layer)
    x = np.full((2, *shape), ALMOST_ONE, "f4")

    def loss(model, x, key=None):
        y = zoo.batched(model)(x)
        assert y.dtype == jnp.float32
        return y.mean()

    assert evaluated(loss, layer, x, **BF16) == 4
    report = zoo.Trainer(loss, optax.sgd(0.1), mesh(), **BF16)
    program, arrays = report._prepare(report.init(layer, key=KEY))
    text = program.trace(arrays, x).lower().as_text()
    operands = re.findall(r"stablehlo\.(?:dot_general|convolution).*: \((.*)\) ->", text)
    assert len(operands) >= 2 and all(x.count("bf16") == 2 for x in operands)


def test_a_product_that_names_its_precision_is_left_alone():
    def loss(weight, x):
        return jnp.matmul(x, weight, precision="highest").mean()

    found = evaluated(loss, jnp.ones((4, 4)), np.full((2, 4), ALMOST_ONE, "f4"), **BF16)
    assert found == 4 * ALMOST_ONE


def test_stock_layers_sum_their_gradients_in_float32():
    found = gradient(eqx.nn.Embedding(4, 4, key=KEY), mean, np.zeros(4096, np.int32), **BF16)
    np.testing.assert_allclose(found.weight[0], 0.25, rtol=1e-3)
    layer = eqx.filter_vmap(eqx.nn.Linear(2, 4, key=KEY))
    found = gradient(layer, mean, np.zeros((64, 64, 2)), **BF16)
    np.testing.assert_allclose(jax.tree.leaves(found)[1], 0.25, rtol=1e-3)


def test_a_layer_that_a_loop_reuses_sums_its_gradient_in_float32():
    def loss(layer, x, key):
        def step(total, _):
            return total + zoo.batched(layer)(x), None

        return jax.lax.scan(step, jnp.zeros_like(x), length=1024)[0].mean()

    found = gradient(zoo.nn.Linear(4, 4, key=KEY), loss, np.ones((2, 4), "f4"), **BF16)
    np.testing.assert_allclose(found.weight, 256, rtol=0.01)


def test_an_annotated_stock_batch_norm_trains():
    norm = eqx.nn.BatchNorm(4, "batch", mode="batch")
    model = eqx.nn.Sequential([zoo.nn.Linear(4, 4, split=zoo.COLUMN, key=KEY), norm])
    model = zoo.annotate(model, {"layers.1.weight": zoo.Split("tensor")})

    def loss(model, x, key, state):
        y, state = zoo.batched(model)(x, state)
        return zoo.Loss(jnp.square(y).mean(), state=state)

    trainer = zoo.Trainer(loss, optax.sgd(0.1), mesh(tensor=2), **BF16)
    state = trainer.init(model, key=KEY, model_state=eqx.nn.State(model))
    _, metrics = trainer.step(state, np.random.default_rng(0).normal(size=(8, 4)))
    assert metrics["loss"] == pytest.approx(1, abs=0.05)


def test_a_family_gathers_and_stores_half_precision():
    model, batch = llama(hidden_size=128, intermediate_size=256), {"tokens": tokens(4, 16)}
    trainer = zoo.Trainer(zoo.losses.language_modeling, optax.sgd(0.1), mesh(fsdp=2), **BF16)
    program, arrays = trainer._prepare(trainer.init(model, key=KEY))
    text = program.trace(arrays, batch).lower().as_text()
    inside = re.findall(r"sharding_constraint .* : tensor<(256x128)x(\w+)>", text)
    assert inside and {dtype for _, dtype in inside} == {"bf16"}
    assert "tensor<2x4x16x256xbf16>" in text and "tensor<2x4x16x256xf32>" not in text


def test_a_model_held_in_half_precision_gets_its_inputs_as_they_are():
    model = eqx.nn.Sequential(
        [eqx.nn.Lambda(jnp.sin), eqx.nn.Conv1d(1, 1, 1, use_bias=False, dtype="bfloat16", key=KEY)]
    )
    found = zoo.batched(model)(np.full((1, 1, 1), 937.5, "f4")) / model[1].weight
    assert found.item() == pytest.approx(np.sin(937.5), abs=0.01)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_weights_in_half_precision_are_trained_as_float32_copies(dtype, tmp_path):
    model = eqx.nn.Sequential(
        [zoo.nn.Linear(4, 4, dtype=dtype, key=KEY), zoo.nn.RMSNorm(4, 1e-6, dtype)]
    )
    trainer = zoo.Trainer(mean, optax.adam(1e-4), mesh())
    batches = [np.ones((2, 4), "f4")] * 20
    state = trainer.fit(trainer.init(model, key=KEY), batches, checkpoint_dir=tmp_path)
    assert state.held_in == dtype
    np.testing.assert_allclose(abs(state.model[1].weight - 1), 20e-4, rtol=0.1)
    assert eqx.tree_equal(zoo.load_checkpoint(tmp_path, model), state.model)
    with pytest.raises(zoo.UsageError, match="half precision"):
        trainer.step(eqx.tree_at(lambda s: s.model, state, model), batches[0])


def test_frozen_weights_stay_in_half_precision():
    model = zoo.lora.apply(zoo.models.MLP([4, 4], dtype=jnp.bfloat16, key=KEY), key=KEY)
    options = {"trainable": zoo.lora.trainable(model)}
    state = trained(model, mean, optax.sgd(0.1), [np.ones((2, 4))], **options)[1]
    assert state.model.layers[0].base.weight.dtype == jnp.bfloat16
