import equinox as eqx
import jax
import numpy as np
import optax
import pytest

import zoo
from tests.helpers import (
    KEY,
    assert_close,
    collectives,
    forward,
    held,
    mesh,
    mlp,
    random_model,
    start,
)

X = np.random.default_rng(0).standard_normal((16, 8), "f4")


def stack(depth=4, dropout=0.0):
    return zoo.nn.Stack(
        lambda key: zoo.models.MLP([8, 16, 8], dropout=dropout, key=key), depth, key=KEY
    )


def loss(model, x, key):
    return (zoo.batched(model)(x, key=key) ** 2).mean()


@pytest.mark.parametrize("size", [16, 13])
@pytest.mark.slow
def test_dropout_gives_one_devices_result(size):
    zoo.testing.assert_same_training(
        stack(dropout=0.5), loss, X[:size], mesh(pipeline=2, data=2, tensor=2)
    )


def test_a_stage_holds_only_its_layers_and_their_optimizer_state():
    _, state = start(mesh(pipeline=4), stack(), optax.adam(0.1), loss)
    assert {held(x)[0] for x in jax.tree.leaves(eqx.filter(state, eqx.is_array)) if x.ndim} == {1}


def test_microbatches_flow_by_permutes_and_no_weight_moves():
    found = collectives(stack(), X, mesh(pipeline=4))
    assert {c.kind for c in found} == {"collective-permute", "all-reduce"}
    assert not any(c.weights for c in found)
    (forth,) = [c for c in found if c.kind == "collective-permute" and c.phase == "forward"]
    assert (forth.count, forth.bytes) == (16 + 3, (16 + 3) * 8 * 4)


def test_gradients_are_reduced_over_data_once_and_not_in_every_tick():
    model = stack()
    found = collectives(model, X, mesh(pipeline=2, data=2))
    a_stages_bytes = sum(x.nbytes for x in jax.tree.leaves(eqx.filter(model, eqx.is_array))) / 2
    assert sum(c.bytes for c in found if "data" in c.axes) == pytest.approx(a_stages_bytes, abs=4)


@pytest.mark.slow
def test_plain_vmap_nested_stacks_and_inner_vmaps_stay_correct():
    on, nested = mesh(pipeline=2), zoo.nn.Stack(lambda key: stack(2), 2, key=KEY)
    model, expected = zoo.shard(nested, on), forward(nested, X)
    assert_close(forward(model, X, on), expected)
    assert_close(forward(eqx.filter_vmap(model), X.reshape(4, 4, 8), on).reshape(16, 8), expected)
    with jax.set_mesh(on):
        assert_close(eqx.filter_jit(eqx.filter_vmap(model))(X), expected)


def test_a_depth_that_does_not_divide_warns_with_both_numbers():
    with pytest.warns(zoo.ShardingWarning, match="pipeline=2 does not divide its 3 layers"):
        zoo.testing.assert_same_outputs(stack(3), X, meshes=mesh(pipeline=2))


@pytest.mark.parametrize("axis", ["context", "expert", "pipeline"])
def test_an_axis_that_the_model_cannot_use(axis):
    with pytest.warns(zoo.ShardingWarning, match=f"cannot use {axis}=2"):
        start(mesh(**{axis: 2}), mlp())


@pytest.mark.slow
def test_a_deep_and_narrow_pipeline_differs_only_by_rounding():
    """Such a model can exceed float32's tolerance. In float64, a fault would stay as large."""

    def block(key):
        attention = zoo.nn.Attention(5, 1, causal=True, key=key)
        norms = zoo.nn.LayerNorm(5), zoo.nn.LayerNorm(5)
        return zoo.nn.Block(attention, zoo.nn.FeedForward(5, 5, key=key), *norms)

    def adapted(key):
        return zoo.lora.apply(zoo.nn.Stack(block, 16, key=key), "**", 2, key=key)

    model = jax.tree.map(lambda a: np.float64(a) if eqx.is_array(a) else a, random_model(adapted))
    x = np.random.default_rng(0).standard_normal((4, 6, 5))
    with jax.enable_x64(True):
        zoo.testing.assert_same_training(
            model, loss, x, mesh(pipeline=8), steps=1, rtol=1e-9, atol=1e-12
        )


def test_a_scan_may_close_over_its_example():
    def gated_loss(model, x, key):
        def one(x):
            keep = x > 0
            gate = lambda layer, y, key: (jax.numpy.where(keep, layer(y), -1), None)  # noqa: E731
            return model.scan(gate, x)[0]

        return (zoo.batched(one)(x) ** 2).mean()

    on = mesh(pipeline=2, data=2)
    zoo.testing.assert_same_training(stack(), gated_loss, X[:4], on, steps=1, kernels=["cpu"])


@pytest.mark.ci
def test_generation_on_replicas_of_a_pipeline():
    config = zoo.models.GPT2Config(vocab_size=53, hidden_size=8, num_layers=2, num_heads=2)
    model = eqx.nn.inference_mode(random_model(zoo.models.GPT2, config))
    prompts = [[1, 2, 3], [4], [5, 6], [7]]
    found = zoo.generate(zoo.shard(model, mesh(pipeline=2, data=2)), prompts, 4)
    np.testing.assert_array_equal(found, zoo.generate(model, prompts, 4))
