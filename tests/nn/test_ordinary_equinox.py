"""Wherever Equinox's layers work, ours do."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import jet
from jax.sharding import PartitionSpec as P

import zoo
from tests.helpers import KEY, assert_close, each_structure, mesh, random_model, script
from zoo import nn
from zoo.models._formats.inputs import image_side, inputs_of

X = np.random.default_rng(0).standard_normal((4, 8, 8), "f4")
LAYERS = {
    "linear": lambda key: nn.Linear(8, 3, split=zoo.COLUMN, key=key),
    "feed-forward": lambda key: nn.FeedForward(8, 16, gated=True, key=key),
    "convolution": lambda key: nn.Conv1d(8, 2, 3, key=key),
    "layer norm": lambda key: nn.LayerNorm(8),
    "rms norm": lambda key: nn.RMSNorm(8),
    "attention": lambda key: nn.Attention(8, 2, causal=True, rotary=nn.Rotary(), key=key),
}


def on_devices(model):
    return jax.tree.map(lambda x: jnp.asarray(x) if eqx.is_array(x) else x, model)


def gradient(model, *inputs):
    return eqx.filter_grad(lambda model: jnp.sin(jax.vmap(model)(*inputs)).mean())(model)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_jax_s_own_operations_and_takes_taylor_mode(name):
    layer = random_model(LAYERS[name])
    traced = str(jax.make_jaxpr(lambda x: gradient(layer, x))(X))
    assert not any(word in traced for word in ("zoo_", "barrier", "remat", "checkpoint"))

    @jax.jit
    def slopes(x, direction):
        return jet.jet(layer, (x,), ((direction,),))[1][0], jax.jvp(layer, (x,), (direction,))[1]

    assert_close(*slopes(X[0], X[1]), atol=1e-5)


def test_only_a_tuned_step_has_the_forms_for_cpus():
    layer, traces = random_model(LAYERS["linear"]), []

    def loss_fn(model, x, key=None):
        traces.append(str(jax.make_jaxpr(lambda x: jax.vmap(model)(x))(x)))
        return jax.vmap(model)(x).mean()

    loss_fn(layer, X)
    with zoo.tuned_kernels():
        loss_fn(layer, X)
    trainer = zoo.Trainer(loss_fn, optax.sgd(0.1), mesh())
    trainer.step(trainer.init(layer, key=KEY), X)
    assert ["zoo_leading" in traced for traced in traces] == [False, True, True]


def example(family, rows):
    config, random = family.example(2), np.random.default_rng(0)
    inputs = [
        random.integers(0, vocabulary, (rows, *shape), np.int32)
        if vocabulary
        else random.standard_normal((rows, *shape), np.float32)
        for shape, vocabulary in inputs_of(family.kind, config, 8, image_side(config, 16)).values()
    ]
    return on_devices(eqx.nn.inference_mode(random_model(family.model, config))), inputs


@pytest.mark.parametrize("family", each_structure(quick=["DeepSeekV3"]))
def test_a_family_exports_for_any_batch_size_and_for_tpus(family):
    model, inputs = example(family, 3)
    is_wide = family.model is zoo.models.Qwen3Next  # whose random layers magnify rounding
    if is_wide:
        model = jax.tree.map(lambda x: np.float64(x) if eqx.is_inexact_array(x) else x, model)
    (rows,), call = jax.export.symbolic_shape("rows"), jax.jit(lambda *x: zoo.batched(model)(*x))
    shapes = [jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype) for x in inputs]
    with jax.enable_x64(is_wide):
        exported = jax.export.export(call, platforms=["cpu", "tpu"])(*shapes)
        found, expected = exported.call(*inputs), call(*inputs)
    assert "barrier" not in exported.mlir_module()
    tolerance = 1e-10 if is_wide else 1e-5
    assert_close(found, expected, tolerance, tolerance)


@pytest.mark.ci
@pytest.mark.parametrize(
    "family",
    [x for x in each_structure(["DeepSeekV3"]) if x.id in ("DeepSeekV3", "T5", "ConvNeXt")],
)
def test_a_family_has_its_gradient_under_a_default_jax_mesh(family):
    model, inputs = example(family, 4)
    expected = eqx.filter_jit(gradient)(model, *inputs)
    with jax.set_mesh(jax.make_mesh((4, 2), ("data", "model"))), zoo.tuned_kernels():
        found = eqx.filter_jit(gradient)(model, *jax.device_put(inputs, P("data")))
    assert_close(found, expected, atol=1e-5)


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto])
def test_layers_just_compute_under_a_mesh_that_is_not_ours(kind):
    layer, table = random_model(LAYERS["linear"]), random_model(nn.Embedding, 5, 8)
    with jax.set_mesh(jax.make_mesh((4, 2), ("x", "tensor"), (kind,) * 2)):
        found = layer(table(np.arange(3)))
    assert_close(found, table.weight[:3] @ layer.weight.T + layer.bias, atol=1e-5)


@pytest.mark.slow
def test_the_language_loss_under_a_default_jax_mesh(monkeypatch):
    monkeypatch.setattr("zoo._kernels.label_loss._CPU_LOGITS", 1)
    sizes = {"hidden_size": 8, "num_layers": 1, "num_heads": 2, "intermediate_size": 8}
    model = on_devices(
        random_model(zoo.models.Llama, zoo.models.LlamaConfig(vocab_size=9, **sizes))
    )

    @eqx.filter_jit
    @eqx.filter_value_and_grad
    def loss(model, tokens):
        return zoo.losses.language_modeling(model, {"tokens": tokens}, None).value

    text = np.int32(abs(X[:, 0]) * 2)
    with jax.set_mesh(jax.make_mesh((4, 2), ("data", "tensor"))):
        found = loss(model, jax.device_put(text, P("data")))
    assert_close(found, loss(model, text), atol=1e-5)


@pytest.mark.parametrize("axis", ["tensor", "expert"])
def test_experts_have_a_gradient_inside_a_shard_map_over_data(axis):
    layer, on = random_model(nn.MixtureOfExperts, 8, 16, 4), mesh(data=2, **{axis: 2})
    weights, rest = eqx.partition(zoo.shard(layer, on), eqx.is_array)

    @jax.jit
    @jax.shard_map(mesh=on, axis_names={"data"}, in_specs=(P(), P("data")), out_specs=P())
    def split_gradient(weights, x):
        def loss(weights):
            return jax.lax.pmean(jnp.sin(zoo.batched(eqx.combine(weights, rest))(x)).mean(), "data")

        return jax.grad(loss)(weights)

    with jax.set_mesh(on):
        found = split_gradient(weights, X)
    assert_close(found, eqx.filter_jit(gradient)(layer, X), atol=1e-5)


def test_a_stack_cut_to_fewer_layers_knows_its_length():
    stack = random_model(nn.Stack, LAYERS["feed-forward"], 4)
    cut = jax.tree.map(lambda x: x[:2] if eqx.is_array(x) else x, stack)
    assert len(cut) == cut.depth == 2
    assert_close(cut(X[0], key=KEY), stack[1](cut[-2](X[0])), atol=1e-5)
    assert len(nn.Stack(lambda key: eqx.nn.Identity(), 3, key=KEY)) == 3


WITHOUT_TABLES = """
import equinox, jax, optax
from jax.interpreters import ad, batching, mlir
for module in (ad, batching, mlir):
    for name in [name for name in vars(module) if not name.startswith("__")]:
        delattr(module, name)
import zoo
print(zoo.nn.FeedForward(2, 2, key=jax.random.key(0))(jax.numpy.ones(2)).shape)
"""


@pytest.mark.slow
def test_importing_and_plain_layers_need_none_of_jax_s_interpreter_tables():
    assert script(WITHOUT_TABLES) == "(2,)\n"
