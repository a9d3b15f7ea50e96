"""Where arrays lie and what moves, against what the test works out for itself."""

import equinox as eqx
import jax
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import zoo
from tests.helpers import KEY, assert_equal, collectives, draws, forward, held, random_model
from zoo import nn
from zoo.testing import strategies
from zoo.testing._shards import check_shards

pytestmark = pytest.mark.filterwarnings("ignore::zoo.ShardingWarning")
WEIGHT_MESHES = strategies.meshes(min_devices=2, axes=["tensor", "fsdp", "data"])


@given(WEIGHT_MESHES, strategies.splits(), st.sampled_from([1, 2, 3]), st.booleans(), st.data())
@draws(60)
def test_shard_shapes_follow_the_documented_rule(count, on, split, unit, split_bias, data):
    rows, columns = (data.draw(strategies.sizes(96, mesh=on)) for _ in range(2))
    expected, free, bias = [rows, columns], [0, 1], rows
    if "tensor" in split.axes and on.shape["tensor"] > 1:
        dim = split.axes.index("tensor")
        if expected[dim] % (on.shape["tensor"] * unit) == 0:
            expected[dim] //= on.shape["tensor"]
            free.remove(dim)
            bias = expected[0] if split_bias else rows
    free = [dim for dim in free if expected[dim] % on.shape["fsdp"] == 0]
    if rows * columns >= 1024 and min(rows, columns) > 1 and free:
        expected[max(free, key=expected.__getitem__)] //= on.shape["fsdp"]

    options = {"split": zoo.Split(*split.axes, unit=unit), "split_bias": split_bias}
    layer = zoo.shard(random_model(nn.Linear, columns, rows, **options), on)
    assert (held(layer.weight), held(layer.bias)) == (tuple(expected), (bias,))
    count()


PAIRS = st.sampled_from([nn.FeedForward, nn.Attention]).flatmap(
    lambda cls: strategies.layers(cls, axes=["tensor"], awkward=False)
)


@given(PAIRS.filter(lambda case: case.mesh.shape["fsdp"] == case.mesh.shape["context"] == 1))
@draws(8)
def test_a_column_row_pair_costs_one_all_reduce(count, case):
    model = eqx.nn.inference_mode(case.model)  # it may have dropout, and gets no key
    found = collectives(model, case.batch["x"], case.mesh, phase="forward")
    output = case.batch["x"].nbytes // case.mesh.shape["data"]
    moved = [(c.kind, c.axes, c.bytes) for c in found if c.bytes > 4]  # all but the loss
    assert moved == [("all-reduce", ("tensor",), output)]
    count()


@given(strategies.meshes(min_devices=2, axes=["data", "tensor"]), strategies.splits(), st.data())
@draws(8)
def test_outputs_stay_split(count, on, split, data):
    rows, width = on.shape["data"] * data.draw(st.integers(1, 3)), 2 * on.shape["tensor"]
    layer = zoo.shard(random_model(nn.Linear, width, width, use_bias=False, split=split), on)
    y = forward(layer, np.ones((rows, width), "f4"), on)
    assert held(y) == (rows // on.shape["data"], 2 if split == zoo.COLUMN else width)
    count()


@given(strategies.layers(nn.FeedForward, axes=["fsdp"], awkward=False))
@draws(3)
def test_fsdp_gathers_weights_and_never_the_batch(count, case):
    found = collectives(case.model, case.batch["x"][:, :1], case.mesh, phase="forward")
    over_fsdp = [c for c in found if "fsdp" in c.axes and c.bytes > 4]
    assert {c.kind for c in over_fsdp} == {"all-gather"}
    assert {"up.weight", "down.weight"} <= {path for c in over_fsdp for path in c.weights}
    count()


@given(strategies.models() | strategies.families(), strategies.meshes())
@draws(5)
def test_save_on_one_mesh_and_load_on_another(count, tmp_path_factory, case, other):
    params = eqx.filter(case.model, eqx.is_inexact_array)
    moments = zoo.testing.with_random_weights(jax.eval_shape(optax.trace(0.9).init, params))
    state = zoo.TrainState(case.model, moments, np.int32(7), KEY)
    folder = tmp_path_factory.mktemp("saved")
    zoo.save_checkpoint(folder, zoo.shard(state, case.mesh))
    loaded = zoo.load_checkpoint(folder, eqx.filter_eval_shape(lambda: state), other)
    assert_equal(loaded, state)
    check_shards(loaded.model, other, loaded.opt_state)
    count()
