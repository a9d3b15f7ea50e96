import equinox as eqx
import jax
import numpy as np
import optax
import pytest

import zoo
from tests.helpers import (
    KEY,
    TINY,
    assert_close,
    assert_equal,
    deep,
    forward,
    llama,
    mesh,
    slow,
    start,
    tokens,
)
from zoo import models

IMAGES = {
    "x": np.random.default_rng(0).standard_normal((8, 3, 16, 16), "f4"),
    "y": tokens(8, vocab=3),
}
TEXT = {"tokens": tokens(8, 12), "mask": np.arange(12) < 2 + tokens(8, 1, vocab=11)}


def classify(model, batch, key, state=None):
    if state is None:
        return zoo.losses.classification(zoo.batched(model)(batch["x"], key=key), batch["y"])
    logits, state = zoo.batched(model)(batch["x"], state=state)
    return zoo.losses.classification(logits, batch["y"], state=state)


def resnet(depth=2):
    config = models.ResNetConfig(num_classes=3, stem_size=8, hidden_sizes=(64,), depths=(depth,))
    return zoo.init_sharded(lambda key: models.ResNet(config, key=key), mesh(), key=KEY)


def cnn():
    config = models.CNNConfig(
        num_classes=3, image_size=16, in_channels=3, channels=(8, 16), hidden_size=32
    )
    return models.CNN(config, key=KEY)


def vit():
    sizes = {"hidden_size": 32, "num_layers": 2, "num_heads": 4, "intermediate_size": 48}
    config = models.ViTConfig(num_classes=3, image_size=16, patch_size=4, dropout=0.1, **sizes)
    return zoo.init_sharded(lambda key: models.ViT(config, key=key), mesh(), key=KEY)


LM = zoo.losses.language_modeling, TEXT
CASES = {
    "CNN": (cnn, classify, IMAGES),
    "ResNet": (resnet, classify, IMAGES),
    "ViT": (vit, classify, IMAGES),
    "BERT": (
        lambda: llama("BERT", num_classes=3, dropout=0.1),
        classify,
        {**IMAGES, "x": TEXT["tokens"]},
    ),
    "GPT2": (lambda: llama("GPT2", dropout=0.1), *LM),
    "Llama": (lambda: llama(num_kv_heads=2, remat=True), *LM),
    "Mixtral": (lambda: llama("Mixtral", num_experts=4), *LM),
}


def case(name):
    make, loss, batch = CASES[name]
    model = make()
    return model, loss, batch, eqx.nn.State(model) if name == "ResNet" else None


@pytest.mark.slow
def test_the_cnn_trains_on_a_mesh_that_splits_it():
    model, on = cnn(), mesh(data=2, tensor=2)
    must_split = ["convolutions.*.weight", "hidden.weight", "head.weight"]
    zoo.testing.assert_same_training(model, classify, IMAGES, on, steps=1, must_split=must_split)


@pytest.mark.parametrize("split_bias", [False, True])
@pytest.mark.parametrize("name", ["CNN", "ViT", "BERT", "GPT2", "Llama"])
def test_biases_are_replicated_unless_asked(name, split_bias):
    options = {"qkv_bias": True, "feed_forward_bias": True} if name == "Llama" else {}
    config = getattr(models, f"{name}Config")(**options, split_bias=split_bias)
    splits = zoo.splits_of(eqx.filter_eval_shape(getattr(models, name), config, key=KEY))
    split = {path.split(".")[-2] for path, s in splits.items() if path.endswith("bias") and s.axes}
    column = {"0", "hidden"} if name == "CNN" else {"query", "key", "value", "up"}
    assert split - {"gate"} == (column if split_bias else set())


@pytest.mark.parametrize(
    "name", [n if n == "CNN" else slow(n) if n == "Llama" else deep(n) for n in CASES]
)
def test_learns_from_scratch_in_bf16(name):
    model, loss, batch, model_state = case(name)
    trainer, state = start(
        mesh(), model, optax.adam(1e-2), loss, model_state, compute_dtype="bfloat16"
    )
    losses = []
    for _ in range(40):
        state, metrics = trainer.step(state, batch)
        losses.append(float(metrics["loss"]))
    assert losses[-1] < losses[0] / 3


@pytest.mark.parametrize("name", ["Llama", "ResNet"])
def test_the_program_does_not_grow_with_depth(name):
    def lines(depth):
        make = resnet if name == "ResNet" else lambda depth: llama(num_layers=depth)
        model, (_, loss, batch) = eqx.filter_eval_shape(make, depth), CASES[name]
        arrays, rest = eqx.partition(model, lambda x: isinstance(x, jax.ShapeDtypeStruct))
        gradient = jax.grad(lambda arrays: loss(eqx.combine(arrays, rest), batch, KEY).value)
        return len(str(jax.make_jaxpr(gradient)(arrays)).splitlines())

    assert lines(3) == lines(9)


@pytest.mark.slow
def test_the_same_key_gives_the_same_transformer_anywhere():
    model = llama("GPT2")
    assert_equal(models.GPT2(model.config, key=KEY), model)
    on = mesh(fsdp=2, tensor=4)
    assert_equal(
        zoo.init_sharded(lambda key: models.GPT2(model.config, key=key), on, key=KEY), model
    )


@pytest.mark.slow
def test_cnn_against_stock_equinox():
    model, x = cnn(), IMAGES["x"][0]
    for ours in model.convolutions:
        stock = eqx.nn.Conv2d(ours.weight.shape[1], len(ours.weight), 3, padding=1, key=KEY)
        stock = eqx.tree_at(
            lambda c: (c.weight, c.bias), stock, (ours.weight, ours.bias[:, None, None])
        )
        x = eqx.nn.AvgPool2d(2, 2)(jax.nn.relu(stock(x)))
    hidden = jax.nn.relu(model.hidden.weight @ x.ravel() + model.hidden.bias)
    assert_close(model(IMAGES["x"][0]), model.head.weight @ hidden + model.head.bias)


@pytest.mark.slow
def test_a_cnn_takes_a_large_batch_a_few_images_at_a_time(monkeypatch):
    def gradients():
        function = eqx.filter_value_and_grad(lambda model: classify(model, IMAGES, None).value)
        return eqx.filter_jit(function)(cnn())

    config = models.CNNConfig(image_size=192, in_channels=3, hidden_size=4)
    model = eqx.filter_eval_shape(models.CNN, config, key=KEY)
    batch = {"x": np.zeros((64, 3, 192, 192), "f4"), "y": tokens(64, vocab=3)}
    memory = zoo.explain(zoo.Trainer(classify, optax.sgd(0.1), mesh()), model, batch).memory
    assert memory.temporaries < 64 * 32 * 192 * 192 * 4  # the first layer's output

    expected = gradients()
    monkeypatch.setattr("zoo._kernels.recompute._LARGE", 0)
    monkeypatch.setattr("zoo._kernels.recompute._CACHED", 3 * 8 * 16 * 16)  # groups of 3, 3 and 2
    assert_close(gradients(), expected)


@pytest.mark.slow
def test_training_keeps_a_resnets_stored_statistics_current():
    model = resnet()
    model, model_state = eqx.nn.make_with_state(lambda: model)()
    trainer, state = start(mesh(), model, loss=classify, model_state=model_state)
    state, _ = trainer.step(state, IMAGES)
    assert np.abs(state.model.stages[0].rest.layers.layers[0].norm.mean).min() > 0
    frozen = eqx.nn.inference_mode(state.model)
    assert_close(
        forward(frozen, IMAGES["x"]), forward(frozen, IMAGES["x"], state=state.model_state)[0]
    )


@pytest.mark.parametrize("name", ["gpt2", "mistral"])
@pytest.mark.slow
def test_padding_and_packing_equal_sequences_alone(name):
    model, row = zoo.from_pretrained(TINY / name), tokens(1, 12)
    first, second = forward(model, row.reshape(2, 6))
    mask = np.array([[False] * 6 + [True] * 6, [False] * 12])
    padded = forward(model, row.repeat(2, 0), mask=mask)
    assert_close(padded[0, 6:], second, atol=1e-5)
    assert np.isfinite(padded[1]).all()
    packed = forward(model, row, segment_ids=np.repeat([[3, 1]], 6, 1))
    assert_close(packed[0], np.concatenate([first, second]), atol=1e-5)


def test_mistakes():
    model = zoo.from_pretrained(TINY / "gpt2")
    with pytest.raises(ValueError, match="41 tokens exceed the model's context length, 40"):
        model(tokens(41))
    with pytest.raises(ValueError, match=r"zoo\.batched"):
        model(tokens(2, 4))
    with pytest.raises(ValueError, match="num_kv_heads=3 must divide num_heads=4"):
        llama(num_kv_heads=3)
    with pytest.raises(ValueError, match="channels first"):
        zoo.from_pretrained(TINY / "resnet")(np.ones((16, 16, 3)))


@pytest.mark.parametrize("value", ["n/a", float("nan"), float("inf")])
def test_a_setting_that_is_no_number_is_refused(value):
    with pytest.raises(ValueError, match="attention_dropout must be a finite number"):
        zoo.models.LlamaConfig(attention_dropout=value)


@pytest.mark.parametrize("name", ["roberta", "xlm-roberta", "mpnet", "modernbert"])
def test_an_encoder_ignores_padding_on_the_left_and_other_segments(name):
    model, text = zoo.from_pretrained(TINY / name), tokens(1, 6)
    mask, segments = np.arange(12) >= 3, np.repeat([0, 1], 6)
    rows = np.stack([np.pad(text[0], pad, constant_values=7) for pad in [(3, 3), (6, 0)]])
    inputs = {
        "mask": np.stack([mask & (np.arange(12) < 9), mask]),
        "segment_ids": np.stack([0 * segments, segments]),
    }
    features = eqx.Partial(type(model).features, model)
    found, alone = np.array(forward(features, rows, **inputs)), forward(features, text)[0]
    assert_close([found[0, 3:9], found[1, 6:]], [alone, alone], atol=1e-5)


@pytest.mark.slow
def test_a_cnn_takes_a_stock_convolution():
    model = zoo.models.CNN(zoo.models.CNNConfig(image_size=8), key=KEY)
    model = eqx.tree_at(
        lambda m: m.convolutions[0], model, eqx.nn.Conv2d(1, 32, 3, padding=1, key=KEY)
    )
    assert zoo.batched(model)(np.ones((4, 1, 8, 8), "f4")).shape == (4, 10)
