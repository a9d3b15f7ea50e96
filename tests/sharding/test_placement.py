import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import zoo
from tests.helpers import (
    KEY,
    assert_close,
    assert_equal,
    examples,
    held,
    mesh,
    mlp,
    script,
)
from zoo import Split


def test_shard_shapes_inside_and_outside_jit():
    on = mesh(data=2, tensor=4)
    inside = eqx.filter_jit(lambda model: zoo.shard(model, on))(mlp())
    for model in (zoo.shard(mlp(), on), inside):
        assert [held(layer.weight) for layer in model.layers] == [(6, 12), (16, 6), (4, 16)]
        assert [held(layer.bias) for layer in model.layers] == [(24,), (16,), (4,)]
        assert_equal(model, mlp())
    assert zoo.shardings_of(mlp(), on).layers[1].weight.spec == P(None, "tensor")


def test_fsdp_takes_the_largest_free_dimension():
    stock = zoo.shard(eqx.nn.MLP(32, 4, 64, 1, key=KEY), mesh(fsdp=4))
    assert [held(layer.weight) for layer in stock.layers] == [(16, 32), (4, 64)]
    ours = zoo.shard(mlp([32, 64, 32]), mesh(fsdp=4, tensor=2))
    assert [held(layer.weight) for layer in ours.layers] == [(32, 8), (8, 32)]


@pytest.mark.parametrize("layer", [zoo.nn.Linear, eqx.nn.Linear])
def test_fsdp_never_splits_a_layer_axis(layer):
    stack = eqx.filter_vmap(lambda key: layer(32, 40, key=key))(jax.random.split(KEY, 64))
    assert held(zoo.shard(stack, mesh(fsdp=8)).weight) == (64, 5, 32)


def test_an_indivisible_dimension_is_left_whole_with_one_warning():
    model = zoo.nn.Linear(4, 12, split=Split("tensor", None, unit=4), key=KEY)
    assert held(zoo.shard(model, mesh(tensor=3)).weight) == (4, 4)
    on = mesh(tensor=2)
    with pytest.warns(
        zoo.ShardingWarning, match="weight.*size 12, or 3 blocks of 4.*tensor=2"
    ) as seen:
        trainer = zoo.Trainer(lambda m, x, key: m(x).sum(), optax.adam(1.0), on)
        state = trainer.init(zoo.init_sharded(lambda _: model, on, key=KEY), key=KEY)
        state, _ = trainer.step(state, np.ones((2, 4)))
    assert len(seen) == 1
    assert held(state.model.weight) == (12, 4)


def test_two_axes_on_one_dimension():
    model = zoo.nn.Linear(4, 16, split=Split(("tensor", "fsdp"), None), key=KEY)
    assert held(zoo.shard(model, mesh(fsdp=2, tensor=4)).weight) == (2, 4)


@pytest.mark.parametrize("sizes", [{}, {"data": 2}, {"tensor": 2}])
def test_shard_copies(sizes):
    model = zoo.shard(mlp(), mesh(**sizes))
    eqx.filter_jit(lambda m: m, donate="all")(zoo.shard(model, mesh(**sizes)))
    assert_equal(model, mlp())


def test_shard_takes_optimizer_state():
    params = eqx.filter(mlp(), eqx.is_array)
    adam = zoo.shard(optax.adam(1.0).init(params), mesh(tensor=2))
    assert held(adam[0].nu.layers[0].weight) == (12, 12)
    factored = optax.adafactor(1.0, min_dim_size_to_factor=4).init(params)
    assert held(zoo.shard(factored, mesh(tensor=2))[0].v_col.layers[0].weight) == (24,)


@pytest.mark.slow
def test_the_same_key_gives_identical_weights_on_every_mesh():
    def make(key):
        return zoo.models.MLP([48, 96, 48, 5], key=key)

    for sizes in ({}, {"tensor": 8}, {"fsdp": 3}, {"data": 2, "fsdp": 2, "tensor": 2}):
        assert_equal(zoo.init_sharded(make, mesh(**sizes), key=KEY), make(KEY))


@pytest.mark.slow
def test_a_large_weight_and_its_moments_never_exist_whole(tmp_path):
    source = """
import jax, optax, zoo
zoo.use_cpu_devices(8)
mesh, key = zoo.make_mesh(tensor=8), jax.random.key(0)
make = lambda key: zoo.nn.Linear(4096, 4096, split=zoo.COLUMN, key=key)
model = zoo.init_sharded(make, mesh, key=key)
state = zoo.Trainer(lambda m, b, key: 0, optax.adam(1.0), mesh).init(model, key=key)
print([x.addressable_shards[0].data.shape for x in jax.tree.leaves(state) if x.ndim == 2])
print(sum(x.shape == (4096, 4096) and x.is_fully_replicated for x in jax.live_arrays()))
"""
    printed = script(source, XLA_FLAGS=f"--xla_dump_to={tmp_path}")
    assert printed == f"{[(512, 4096)] * 3}\n0\n"
    programs = "".join(path.read_text() for path in tmp_path.glob("*after_optimizations.txt"))
    assert "[512,4096]" in programs
    assert "[4096,4096]" not in programs and "[16777216]" not in programs


def test_batches():
    on = mesh(data=2, fsdp=2, tensor=2)
    placed = zoo.shard_batch({**examples(), "scale": 0.5, "id": np.array(["a"] * 16)}, on)
    assert (held(placed["x"]), held(placed["scale"]), placed["id"]) == ((4, 12), (), None)
    assert_equal(zoo.shard_batch(examples(13), on), examples(13))
    unequal = zoo.shard_batch({"x": np.ones(4), "y": np.ones(5)}, mesh(data=2))
    assert (held(unequal["x"]), held(unequal["y"])) == ((2,), (5,))


def test_constrain():
    x, split = jnp.ones((4, 8)), Split(None, "tensor")
    assert zoo.constrain(x, split) is x
    with jax.set_mesh(mesh(tensor=4)):
        assert held(jax.jit(lambda x: zoo.constrain(x, split))(x)) == (4, 2)
        assert held(zoo.constrain(x, split)) == (4, 2)
        assert held(zoo.constrain(zoo.constrain(x, split), zoo.REPLICATED)) == (4, 8)
        assert held(zoo.constrain(x[:, :7], split)) == (4, 7)
    with pytest.raises(ValueError, match="describes 2 dimensions"):
        zoo.constrain(x[0], split)


@pytest.mark.slow
def test_a_sharded_model_runs_eagerly_with_or_without_a_mesh():
    on, x = mesh(data=2, tensor=2), examples(13)["x"]
    model, expected = zoo.shard(mlp(), on), jax.vmap(mlp())(x)
    assert_close(jax.vmap(model)(x), expected)
    with jax.set_mesh(on):
        assert_close(jax.vmap(model)(x), expected)
        assert_close(zoo.batched(model)(x), expected)


def test_to_host():
    host = zoo.to_host((zoo.shard(mlp(), mesh(tensor=2)), KEY))
    assert type(host[0].layers[0].weight) is type(host[1]) is np.ndarray
    assert_equal(host[0], mlp())


def test_show_folds_a_long_path_between_its_names(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    zoo.show(eqx.nn.Sequential([eqx.nn.Sequential([eqx.nn.Linear(2, 2, key=KEY)])]))
    starts = [line.split()[0] for line in capsys.readouterr().out.splitlines() if line.strip()]
    assert starts[2:4] == ["layers.0.layers.0", ".weight"]


def test_show(capsys):
    model = zoo.shard(mlp(), mesh(data=2, tensor=2))
    zoo.show(model)
    row = next(line for line in capsys.readouterr().out.splitlines() if "layers.1.weight" in line)
    assert row.split()[1:] == ["16x24", "-,", "tensor", "16x12", "[0,2][1,3]"]
    zoo.show(model.layers[0].weight)
    assert "24x12 as 12x12" in capsys.readouterr().out


@pytest.mark.slow
def test_two_models_each_split_their_own_moments():
    models = [zoo.models.MLP(sizes, key=KEY) for sizes in ([8, 32, 8], [8, 64, 2])]
    states = [optax.adam(1e-3).init(eqx.filter(m, eqx.is_array)) for m in models]
    *_, second = zoo.shard((*models, *states), zoo.make_mesh(data=1, tensor=4))
    assert second[0].mu.layers[0].weight.addressable_shards[0].data.shape == (16, 8)
