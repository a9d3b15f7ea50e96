"""A failed check names the layer and the line. benchmarks/faults has the planted faults."""

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import zoo
from benchmarks.faults import layers
from benchmarks.faults.catalogue import CASES, Model, X, points_at, squares, trained
from tests.helpers import KEY, mesh
from zoo._sharding import describe
from zoo.testing import Mismatch

pytestmark = pytest.mark.filterwarnings("ignore::zoo.ShardingWarning")

QUICK = {"gradients summed, a step of one's own"}
IN_CI = {
    "gradient summed twice",
    "a key for each device",
    "no sum, outputs, LayerScale, bfloat16",
    "first device only, outputs",
    "one percent, a frozen bfloat16 table",
    "one percent, bfloat16",
    "one in 100,000, float64",
    "update twice the size, a warm-up from 0",
    "masked mean",
}


def marked(case):
    marks = (
        () if case.name in QUICK else pytest.mark.slow if case.name in IN_CI else pytest.mark.deep
    )
    return pytest.param(case, id=case.name, marks=marks)


@pytest.mark.parametrize("case", list(map(marked, CASES)))
def test_a_planted_fault_is_found(case):
    with pytest.raises(Mismatch) as failure:
        case.check(case.fault)
    assert failure.value.layer == case.layer
    if case.name in QUICK | IN_CI - {"masked mean"}:
        assert points_at(failure.value, case.fault)


@pytest.mark.deep
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_its_repaired_twin_passes(case):
    assert case.check("")


def test_the_message_and_the_smallest_mesh():
    model = Model(layers.FeedForward, "bias in the sum")
    with pytest.raises(Mismatch) as failure:
        zoo.testing.assert_same_outputs(model, X, meshes=mesh(data=2, tensor=4), kernels=["cpu"])
    first, line, reason, symptom = str(failure.value).splitlines()
    assert first.startswith("blocks.2.layer is wrong on tensor=2, in the forward pass: its inputs")
    assert line.split(None, 1)[1].startswith('return lax.psum(partial + bias[None], "tensor")')
    assert reason == "This is the first value that is no copy, slice or term of one device's."
    assert symptom.startswith("On the mesh data=2,tensor=4, the output differs")
    assert (describe(failure.value.mesh), failure.value.direction) == ("tensor=2", "forward")


class Scaled(eqx.Module):
    """Only its weight's gradient is wrong, and only where `wrong` is 1."""

    weight: jax.Array
    wrong: jax.Array

    def __call__(self, x):
        others = jax.sharding.get_abstract_mesh().shape["data"] - 1
        extra = (self.weight - lax.stop_gradient(self.weight)) * (others * self.wrong)
        return jnp.tanh(x * (self.weight + extra)[None])


class OwnScan(eqx.Module):
    blocks: Scaled

    def __call__(self, x):
        return lax.scan(lambda x, block: (block(x), None), x, self.blocks)[0]


@pytest.mark.parametrize("stack", [pytest.param("zoo's", marks=pytest.mark.slow), "own"])
def test_a_stacked_layer_has_its_index(stack):
    blocks = Scaled(jnp.ones((20, layers.DIM)), jnp.arange(20) == 17)
    model = OwnScan(blocks)
    if stack == "zoo's":
        ours = zoo.nn.Stack(lambda _: jax.tree.map(lambda x: x[0], blocks), 20, remat=True, key=KEY)
        model = eqx.nn.Sequential([eqx.tree_at(lambda s: s.layers, ours, blocks)])
    with pytest.raises(Mismatch, match="the gradient of its weight differs by 100%") as failure:
        trained(model, meshes=mesh(data=2))
    assert failure.value.layer == ("blocks.17" if stack == "own" else "layers.0.17")
    assert failure.value.direction == "backward"


@pytest.mark.slow
def test_the_default_meshes_find_an_axis_that_one_device_skips():
    def shifted(x):
        count = jax.sharding.get_abstract_mesh().shape["context"]
        if count == 1:
            return jnp.roll(x, 1, 0)

        def local(x):
            before = lax.ppermute(x[-1:], "context", [(i, (i - 1) % count) for i in range(count)])
            return jnp.concatenate([before, x[:-1]])

        return layers.split(local, P("context"), P("context"), "context")(x)

    with pytest.raises(Mismatch, match="ppermute") as failure:
        zoo.testing.assert_same_outputs(shifted, X[:, :8], kernels=["cpu"])
    assert describe(failure.value.mesh) == "context=4"  # 2 cannot show it, and 3 does not divide


def test_a_search_that_fails_leaves_the_difference(monkeypatch):
    monkeypatch.setattr("zoo.testing._check.locate", lambda *_: 1 / 0)
    with pytest.raises(Mismatch, match=r"the loss differs.*\n.*could not be located: division"):
        trained(
            Scaled(jnp.ones(layers.DIM), jnp.bool_(False)),
            _grows_with_the_mesh,
            meshes=mesh(data=2),
        )


def _grows_with_the_mesh(model, x, key):
    return squares(model, x, key, scale=jax.sharding.get_abstract_mesh().size)


class WithAHelper(layers.Planted):
    """One device never calls the helper, so nothing can be compared at its ends."""

    def __call__(self, x, key):
        is_split = jax.sharding.get_abstract_mesh().shape["tensor"] > 1
        return self.in_parts(x) if is_split else x @ self.up.T @ self.down.T

    def in_parts(self, x):
        def local(up, down, x):
            return lax.pmean(x @ up.T @ down.T, "tensor")  # mean for sum

        specs = layers.ROWS, layers.COLUMNS, P()
        split = jax.shard_map(local, in_specs=specs, out_specs=P(), axis_names={"tensor"})
        return split(self.up, self.down, x)


def test_the_line_is_found_in_a_method_that_only_the_mesh_calls():
    with pytest.raises(Mismatch) as failure:
        zoo.testing.assert_same_outputs(WithAHelper("", KEY), X, meshes=mesh(tensor=2))
    assert failure.value.layer == "model" and points_at(failure.value, "mean for sum")
