"""No correct model is accused, however badly it rounds."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import zoo
from benchmarks.faults import layers
from benchmarks.faults.catalogue import Model, X, accumulated, squares, trained
from tests.helpers import KEY, deep, mesh, random_model, slow
from zoo import nn
from zoo.testing import Mismatch, assert_same_outputs, assert_same_results

ROWS = X[:, 0]


def feed_forward():
    return random_model(nn.FeedForward, layers.DIM, layers.WIDE)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [deep(None), "bfloat16"])
def test_64_layers_with_huge_logits_and_a_key_bias_under_adam(dtype):
    def block(key):
        attention = nn.Attention(layers.DIM, 2, use_bias=True, key=key)
        return nn.Block(
            attention, nn.FeedForward(layers.DIM, 8, key=key), nn.LayerNorm(layers.DIM), None
        )

    def loss(model, x, key):
        return -jax.nn.log_softmax(300 * zoo.batched(model)(x).astype("float32"))[..., 0].mean()

    assert trained(random_model(nn.Stack, block, 64), loss, compute_dtype=dtype)


@pytest.mark.slow
def test_casts_of_its_own_to_bfloat16():
    class Mixed(nn.FeedForward):
        def __call__(self, x):
            up, down = (layer.weight.astype("bfloat16") for layer in (self.up, self.down))
            return (jnp.tanh(x.astype("bfloat16") @ up.T) @ down.T).astype("float32")

    found = trained(random_model(Mixed, layers.DIM, layers.WIDE))
    assert max(d.error for d in found) < 1e-12  # as decided in float64


def test_a_sum_in_bfloat16_and_a_constant_that_only_the_mesh_rounds():
    def mean(x):
        def local(x):
            return lax.psum(x.mean(0) * (1 / lax.axis_size("tensor")), "tensor")

        return layers.split(local, P("tensor"), P())(x)

    assert assert_same_outputs(mean, X.astype(jnp.bfloat16), meshes=mesh(tensor=3))


def test_a_tie_that_falls_the_other_way():
    def is_positive(x):
        halves = layers.split(lambda x: lax.psum(x.sum(), "data"), P("data"), P(), "data")
        return halves(x) > 0

    x = np.array([1e8, 0.3, -1e8, 0.3], "float32")
    assert assert_same_results(is_positive, x, meshes=mesh(data=2))


class Positive(eqx.Module):
    share: jax.Array
    table: jax.Array

    def __call__(self, x):
        """A mesh works the table out, which is right as long as nobody moves it."""
        is_one = jax.sharding.get_abstract_mesh().size == 1
        table = lax.stop_gradient(self.table) if is_one else jnp.arange(layers.DIM) / 32
        return x * (jnp.log(self.share * (1 - self.share)) + table)[None]


@pytest.mark.slow
def test_perturbing_leaves_tables_alone_and_the_model_finite():
    model = Positive(jnp.full(layers.DIM, 0.9), jnp.arange(layers.DIM) / 32)
    found = trained(model, meshes=mesh(data=2), optimizer=optax.sgd(1e-3), steps=1)
    assert sum(d.kind == "loss" for d in found) == 2


@pytest.mark.slow
def test_dropout_and_a_weighted_mean_under_accumulation():
    assert accumulated("")


@pytest.mark.slow
def test_batch_statistics_under_accumulation():
    model = nn.BatchNorm(layers.TIME)

    def loss(model, x, key, state):
        y, state = zoo.batched(model)(x, state=state)
        return zoo.Loss((y**3).mean(), state=state)

    assert trained(
        model, loss, model_state=eqx.nn.State(model), accumulation_steps=2, meshes=mesh(data=2)
    )


@pytest.mark.parametrize("held_by", ["closure", slow("partial")])
def test_a_teacher_that_is_placed_on_another_mesh(held_by):
    teacher = zoo.shard(feed_forward(), mesh(data=2, tensor=4))

    def distilled(teacher, model, x, key):
        return ((zoo.batched(model)(x) - 2 * zoo.batched(teacher)(x)) ** 2).mean()

    def closure(model, x, key):
        return distilled(teacher, model, x, key)

    loss = closure if held_by == "closure" else functools.partial(distilled, teacher)
    assert trained(feed_forward(), loss, steps=1)
    assert teacher.up.weight.sharding.mesh.size == 8


def test_a_shard_map_that_is_bound_to_a_mesh_is_refused():
    bound = jax.shard_map(jnp.tanh, mesh=mesh(data=2), in_specs=P(), out_specs=P())
    with pytest.raises(zoo.UsageError, match="Leave out its mesh="):
        assert_same_results(lambda x: bound(x), ROWS)


def test_splits_are_inferred_beside_a_shard_map():
    def loss(model, x, key):
        return squares(lambda x, key: model[1](model[0](x, key)[0]), x, key)

    model = layers.FeedForward("", KEY), eqx.nn.MLP(layers.DIM, 8, 512, 1, key=KEY)
    splits = zoo.infer_splits(model, loss, X)
    assert (splits["1.layers.0.weight"], splits["1.layers.1.weight"]) == (zoo.COLUMN, zoo.ROW)


@pytest.mark.slow
def test_a_step_of_ones_own_with_donation():
    optimizer = optax.adamw(1e-3)

    @eqx.filter_jit(donate="all")
    def step(model, opt_state, x):
        loss, grads = eqx.filter_value_and_grad(squares)(model, x, KEY)
        updates, opt_state = optimizer.update(grads, opt_state, eqx.filter(model, eqx.is_array))
        return eqx.apply_updates(model, updates), opt_state, loss

    def arguments(fault):
        model = Model(layers.FeedForward, fault)
        return model, optimizer.init(eqx.filter(model, eqx.is_array)), jnp.asarray(X)

    sound = arguments("")
    assert assert_same_results(step, *sound, meshes=mesh(data=2, tensor=2))
    assert not any(x.is_deleted() for x in jax.tree.leaves(sound))
    with pytest.raises(Mismatch, match=r"^blocks\.2\.layer is wrong on tensor=2"):
        assert_same_results(step, *arguments("mean for sum"), meshes=mesh(tensor=2))


def test_a_step_can_shard_on_the_mesh_that_is_set():
    def step(model, x):
        on = jax.sharding.get_abstract_mesh()
        return zoo.shard(eqx.filter_grad(squares)(model, zoo.shard_batch(x, on), KEY), on)

    assert assert_same_results(step, feed_forward(), X, meshes=mesh(data=2, tensor=2))
    with pytest.raises(zoo.UsageError, match="Expected a mesh"):
        zoo.shard(feed_forward(), mesh(data=2).abstract_mesh)


def test_modules_are_placed_by_their_annotations_and_arrays_as_a_batch():
    held = {}

    def note(model, x):
        for name, array in {"weight": model.up.weight, "x": x}.items():
            jax.debug.inspect_array_sharding(
                array,
                callback=lambda s, n=name, a=array: held.setdefault(n, set()).add(
                    s.shard_shape(a.shape)
                ),
            )
        return zoo.batched(model)(x)

    assert_same_results(note, feed_forward(), ROWS, meshes=mesh(data=2, tensor=4))
    assert (12, 24) in held["weight"] and (4, 24) in held["x"]


def test_given_tolerances():
    def off(x):
        return x * (1 + 1e-3 * (jax.sharding.get_abstract_mesh().size - 1))

    assert assert_same_outputs(off, ROWS, meshes=mesh(data=2), rtol=2e-3)
    assert assert_same_outputs(off, ROWS, meshes=mesh(data=2), rtol=0, atol=1e-2)
    with pytest.raises(Mismatch):
        assert_same_outputs(off, ROWS, meshes=mesh(data=2), rtol=5e-4)


@pytest.mark.parametrize("check_vma", [True, False])
def test_a_sum_over_an_axis_of_size_1_beside_a_larger_one(check_vma):
    def total(x):
        def local(x):
            return lax.psum(lax.all_gather(x, "tensor").sum(), "tensor") / lax.axis_size("tensor")

        return jax.shard_map(
            local, in_specs=P("tensor"), out_specs=P(), axis_names={"tensor"}, check_vma=check_vma
        )(x)

    with pytest.warns(zoo.ShardingWarning, match="sums over an axis of size 1"):
        assert assert_same_outputs(total, ROWS, meshes=mesh(data=2))


@pytest.mark.slow
def test_a_fused_kernel_that_stays_in_bfloat16():
    """With a window of one token, the queries' gradient is exactly zero on one device."""
    options = {"causal": True, "window": 1, "implementation": "splash"}
    model = random_model(nn.Attention, layers.DIM, 2, **options)
    assert trained(model, compute_dtype="bfloat16", steps=1)
