import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import zoo
from tests.helpers import (
    KEY,
    TINY,
    arrays,
    assert_close,
    assert_equal,
    collectives,
    forward,
    held,
    mesh,
    random_model,
    slow,
    start,
    tokens,
)
from zoo import nn

X = np.random.default_rng(0).standard_normal((4, 256), np.float32)


def size(model):
    return sum(x.nbytes for x in arrays(model))


def small(kind="Llama", **changes):
    sizes = {"vocab_size": 53, "hidden_size": 64, "num_layers": 2, "num_heads": 4}
    config = getattr(zoo.models, f"{kind}Config")(**sizes | changes, intermediate_size=64)
    return random_model(getattr(zoo.models, kind), config)


@pytest.mark.parametrize("bits, share, error", [(8, 0.26, 0.008), (4, 0.165, 0.08)])
def test_size_and_error(bits, share, error):
    layer = random_model(nn.Linear, 256, 64, False)
    layer.weight[3] = 0
    rounded = zoo.quantize(layer, bits)
    assert size(rounded) < share * size(layer)
    twin = zoo.dequantize(rounded)
    assert jax.tree.structure(twin) == jax.tree.structure(layer)
    assert np.linalg.norm(twin.weight - layer.weight) < error * np.linalg.norm(layer.weight)
    assert not np.any(twin.weight[3])
    x = X * np.where(np.arange(256) == 7, 300, 1).astype("f4")  # as a real model's outliers
    assert_close(forward(rounded, x), np.float64(x) @ np.float64(twin.weight).T, atol=2e-4)


@pytest.mark.parametrize("bits", [8, slow(4)])
def test_stock_layers_and_a_users_own_use_of_a_weight(bits):
    class Tied(eqx.Module):
        table: eqx.nn.Embedding
        mlp: eqx.nn.MLP

        def __call__(self, token):
            x = self.mlp(self.table(token))
            return self.table.weight @ x + x @ self.table.weight.T + jnp.dot(self.table.weight, x)

    model = Tied(random_model(eqx.nn.Embedding, 12, 64), random_model(eqx.nn.MLP, 64, 64, 128, 1))
    model = zoo.annotate(model, {"mlp.layers.0.weight": zoo.COLUMN, "mlp.layers.1.weight": zoo.ROW})
    rounded, on = zoo.quantize(model, bits), mesh(tensor=2)
    assert size(rounded) < 0.3 * size(model)
    expected = forward(zoo.dequantize(rounded), np.arange(12))
    assert_close(forward(rounded, np.arange(12)), expected, atol=1e-5)
    assert_close(forward(zoo.shard(rounded, on), np.arange(12), on), expected, atol=1e-5)


def test_each_device_has_whole_groups_and_nothing_more_is_moved():
    layer, on = random_model(nn.FeedForward, 256, 128), mesh(tensor=8)
    rounded = zoo.quantize(zoo.shard(layer, on), 4)
    down, up = rounded.down.weight, rounded.up.weight
    assert [held(x) for x in (down.integers, down.steps, down.lows)] == [
        (256, 1, 8),
        *[(256, 1)] * 2,
    ]
    assert [held(x) for x in (up.integers, up.steps, up.scales)] == [(16, 16, 8), (16, 16), (16,)]
    moved = [
        [(c.kind, c.bytes) for c in collectives(x, X, on, phase="forward")]
        for x in (layer, rounded)
    ]
    assert moved[0] == moved[1]


@pytest.mark.slow
@pytest.mark.parametrize("kind, bits", [("Llama", 8), ("GPTOSS", 4)])
def test_a_model_equals_its_twin_on_a_mesh(kind, bits):
    changes = {"num_experts": 8, "top_k": 2, "num_layers": 4} if kind == "GPTOSS" else {}
    model = zoo.quantize(small(kind, **changes), bits)
    twin, text = zoo.dequantize(model), tokens(8, 6)
    assert_close(forward(model, text), forward(twin, text), atol=2e-5)
    assert_equal(zoo.generate(model, text[:1], 4), zoo.generate(twin, text[:1], 4))
    on = mesh(tensor=2, pipeline=2, **{"expert" if kind == "GPTOSS" else "fsdp": 2})
    assert_close(forward(zoo.shard(model, on), text, on), forward(twin, text), atol=2e-5)


@pytest.mark.slow
def test_adapters_get_the_twins_gradients_and_no_floats_are_kept():
    adapted = zoo.lora.apply(zoo.quantize(small(), 4), key=KEY)
    adapted = jax.tree.map(lambda x, on: x + 0.1 if on else x, adapted, zoo.lora.trainable(adapted))

    def trained(model):
        trainer, state = start(
            mesh(), model, loss=zoo.losses.language_modeling, trainable=zoo.lora.trainable(model)
        )
        return eqx.filter(
            trainer.step(state, {"tokens": tokens(2, 6)})[0].model, zoo.lora.trainable(model)
        )

    assert_close(trained(adapted), trained(zoo.dequantize(adapted)), atol=1e-5)

    config = zoo.models.LlamaConfig(
        vocab_size=48, hidden_size=512, intermediate_size=2048, num_layers=32
    )
    large = eqx.filter_eval_shape(
        lambda: zoo.lora.apply(zoo.quantize(zoo.models.Llama(config, key=KEY)), rank=1, key=KEY)
    )
    trainer = zoo.Trainer(
        zoo.losses.language_modeling, optax.sgd(1), mesh(), trainable=zoo.lora.trainable(large)
    )
    memory = zoo.explain(trainer, large, {"tokens": tokens(1, 8)}).memory
    weights = 32 * (4 * 512**2 + 3 * 512 * 2048)
    assert memory.temporaries < weights and memory.weights < 1.1 * weights


@pytest.mark.ci
@pytest.mark.parametrize("name, bits", [("qwen2", 4), slow("gpt_oss", 8), slow("gpt2", 4)])
def test_reading_with_bits_is_quantising_and_checkpoints_keep_it(name, bits, tmp_path):
    model = zoo.from_pretrained(TINY / name, mesh(tensor=2), bits=bits)
    assert_equal(model, zoo.quantize(zoo.from_pretrained(TINY / name), bits))
    zoo.save_checkpoint(tmp_path / "saved", model)
    like = eqx.filter_eval_shape(zoo.from_pretrained, TINY / name, bits=bits)
    assert_equal(zoo.load_checkpoint(tmp_path / "saved", like, mesh(data=2)), model)
    zoo.save_pretrained(model, tmp_path / "out")
    assert_equal(zoo.from_pretrained(tmp_path / "out"), zoo.dequantize(model))


def test_mistakes():
    layer = nn.Linear(32, 4, key=KEY)
    with pytest.raises(zoo.UsageError, match="Choose 8 or 4"):
        zoo.quantize(layer, 3)
    with pytest.raises(zoo.UsageError, match="already has 8 bits"):
        zoo.quantize(zoo.quantize(layer), 4)
    with pytest.raises(zoo.UsageError, match="no linear layer"):
        zoo.quantize(nn.RMSNorm(4))
    with pytest.raises(zoo.UsageError, match="bits=8"):
        zoo.from_pretrained(TINY / "gpt2", dtype="float8_e4m3fn")


@pytest.mark.slow
def test_an_adapter_is_read_onto_its_rounded_base(tmp_path):
    model = zoo.lora.apply(zoo.from_pretrained(TINY / "qwen2", bits=4), tokens=[3], key=KEY)
    model = jax.tree.map(lambda x, on: x + 0.1 if on else x, model, zoo.lora.trainable(model))
    with pytest.warns(UserWarning, match="peft puts it on the unrounded weights"):
        zoo.save_pretrained(model, tmp_path, adapter=True)
    text = tokens(2, 6, vocab=20)
    assert_close(forward(zoo.from_pretrained(tmp_path), text), forward(model, text), atol=1e-5)
