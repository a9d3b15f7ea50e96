import jax.numpy as jnp
import optax
import pytest
from hypothesis import example, find, given, settings
from hypothesis import strategies as st

import zoo
from tests.helpers import assert_close, examples, held, loss_fn, mesh, mlp, plain_training, start
from zoo.testing import strategies as zs

pytestmark = pytest.mark.filterwarnings("ignore::zoo.ShardingWarning")
LAYERS = st.lists(st.tuples(zs.sizes(), zs.splits()), min_size=1, max_size=3)
PAIR = [(48, zoo.COLUMN), (7, zoo.ROW)]


def build(layers, **options):
    sizes, splits = zip(*layers, strict=True)
    return mlp([24, *sizes], splits=splits, **options)


@pytest.mark.parametrize("count", range(1, 9))
def test_meshes_of_every_size_are_drawn(count):
    search = settings(max_examples=500)
    assert find(zs.meshes(), lambda on: on.size == count, settings=search).size == count


@given(zs.meshes(), LAYERS, zs.sizes(), zs.dtypes(), st.booleans())
@pytest.mark.once
def test_outputs(on, layers, size, dtype, split_bias):
    model = build(layers, dtype=dtype, split_bias=split_bias, dropout=0.1)
    zoo.testing.assert_same_outputs(model, examples(size, 24)["x"], meshes=on)


@pytest.mark.once
@given(zs.meshes(), LAYERS, zs.sizes(), zs.dtypes(), zs.optimizers(), st.integers(1, 3))
@example(mesh(tensor=3), PAIR, 13, jnp.float32, optax.adam(1e-2), 1)
@example(mesh(fsdp=3, tensor=2), PAIR, 5, jnp.bfloat16, optax.adam(1e-2), 2)
def test_training(on, layers, size, dtype, optimizer, parts):
    model, batch = build(layers, dropout=0.1), examples(size, 24, layers[-1][0])
    zoo.testing.assert_same_training(
        model, loss_fn, batch, on, optimizer, compute_dtype=dtype, accumulation_steps=parts
    )


@given(zs.meshes(min_devices=2), LAYERS, zs.sizes())
@pytest.mark.once
def test_training_equals_plain_equinox(on, layers, size):
    batches = [examples(size, 24, layers[-1][0], seed) for seed in range(3)]
    trainer, state = start(on, build(layers))
    assert_close(
        trainer.fit(state, batches).model, plain_training(build(layers), optax.sgd(0.1), batches)
    )


@pytest.mark.once
@given(zs.meshes(axes=["data", "fsdp", "tensor"]), zs.sizes(96), zs.sizes(96), zs.splits())
@settings(max_examples=40)
def test_shard_shapes_follow_the_documented_rule(on, rows, columns, split):
    expected, free = [rows, columns], [0, 1]
    if "tensor" in split.axes and on.shape["tensor"] > 1:
        dim = split.axes.index("tensor")
        if expected[dim] % on.shape["tensor"] == 0:
            expected[dim] //= on.shape["tensor"]
            free.remove(dim)
    free = [dim for dim in free if expected[dim] % on.shape["fsdp"] == 0]
    if rows * columns >= 1024 and free:
        expected[max(free, key=expected.__getitem__)] //= on.shape["fsdp"]
    layer = zoo.shard(mlp([columns, rows], splits=[split]), on).layers[0]
    assert held(layer.weight) == tuple(expected)
