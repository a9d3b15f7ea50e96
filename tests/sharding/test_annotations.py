import copy
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import zoo
from tests.helpers import KEY, assert_equal, held, mesh, mlp, start
from zoo import COLUMN, REPLICATED, ROW, Split
from zoo._base import plain_class
from zoo.nn import is_new, mark_as_new


class Gated(eqx.Module):
    up: jax.Array = zoo.param(COLUMN)
    down: jax.Array = zoo.param(lambda self: self.down_split)
    scale: jax.Array
    down_split: Split


def gated():
    return Gated(jnp.ones((8, 4)), jnp.ones((4, 8)), jnp.ones(4), ROW)


def stock():
    return eqx.nn.MLP(4, 4, 8, 2, jnp.tanh, key=KEY)


def annotated():
    return zoo.annotate(stock(), {"layers.0.weight": COLUMN, "layers.1.weight": ROW})


def test_declared_splits():
    assert zoo.splits_of(gated()) == {"up": COLUMN, "down": ROW, "scale": REPLICATED}
    assert (Split("tensor", None), Split(None, "tensor")) == (COLUMN, ROW)


@pytest.mark.parametrize("make", [gated, annotated, lambda: mlp(activation=jnp.tanh)])
def test_annotations_survive(make):
    model = make()
    splits = zoo.splits_of(model)
    assert {COLUMN, ROW} <= set(splits.values())
    params = eqx.filter(model, eqx.is_array)
    for survivor in (
        eqx.tree_at(lambda m: jax.tree.leaves(m)[0], model, replace_fn=lambda x: x + 1),
        eqx.filter_vmap(lambda _: make())(jnp.arange(3)),
        optax.adam(1.0).init(params)[0].mu,
        pickle.loads(pickle.dumps(params)),
        copy.deepcopy(model),
    ):
        assert zoo.splits_of(survivor) == splits
    assert jax.tree.structure(pickle.loads(pickle.dumps(params))) == jax.tree.structure(params)


def test_annotate_keeps_paths_classes_and_values():
    model = annotated()
    assert isinstance(model, eqx.nn.MLP) and isinstance(model.layers[0], eqx.nn.Linear)
    assert zoo.splits_of(model.layers[1]) == {"weight": ROW, "bias": REPLICATED}
    assert set(zoo.splits_of(stock()).values()) == {REPLICATED}
    assert_equal(model(jnp.ones(4)), stock()(jnp.ones(4)))


def test_patterns_and_the_last_match():
    model = zoo.annotate(stock(), {"**.weight": COLUMN, "*.2.*": REPLICATED, "**.1.w*": ROW})
    model = zoo.annotate(model, {"layers.0.bias": Split("tensor")})
    expected = [COLUMN, Split("tensor"), ROW, REPLICATED, REPLICATED, REPLICATED]
    assert list(zoo.splits_of(model).values()) == expected


def test_annotate_overrides_our_own_layers():
    model = zoo.annotate(mlp(split_bias=True), {"layers.0.weight": ROW})
    layer = zoo.shard(model, mesh(tensor=2)).layers[0]
    assert (held(layer.weight), held(layer.bias)) == ((24, 6), (24,))


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: zoo.annotate(stock(), {"*.weight": COLUMN}), "matches no weight.*layers.0.weight"),
        (lambda: zoo.annotate(stock(), {"**.bias": COLUMN}), r"layers.0.bias has shape \(8,\)"),
        (lambda: zoo.annotate(stock(), {"**": "tensor"}), "must be a zoo.Split"),
        (lambda: zoo.annotate({"w": jnp.ones((2, 2))}, {"w": ROW}), "not inside an eqx.Module"),
        (
            lambda: zoo.annotate(eqx.nn.Conv2d(8, 16, 3, key=KEY), {"weight": COLUMN}),
            r'COLUMN describes 2 dimensions.\n.*Split\("tensor", None, None, None\)',
        ),
        (lambda: zoo.splits_of(Gated(jnp.ones(3), None, None, ROW)), "up has shape"),
        (lambda: Split("model"), "not a mesh axis"),
        (lambda: Split("tensor", "tensor"), "twice"),
        (lambda: Split("tensor", unit=0), "unit"),
    ],
)
def test_mistakes(act, message):
    with pytest.raises(ValueError, match=message):
        act()


def test_marks_give_one_structure_in_any_order_and_none_if_they_say_nothing():
    stock, ours = eqx.nn.Linear(4, 4, key=KEY), zoo.nn.Linear(4, 4, key=KEY)
    split = {"weight": zoo.COLUMN}
    assert eqx.tree_equal(zoo.annotate(zoo.annotate(stock, split), {"*": zoo.REPLICATED}), stock)
    first, second = mark_as_new(zoo.annotate(ours, split)), zoo.annotate(mark_as_new(ours), split)
    assert (
        eqx.tree_equal(first, second)
        and is_new(first)
        and zoo.splits_of(first)["weight"] == zoo.COLUMN
    )
    assert plain_class(pickle.loads(pickle.dumps(first))) is zoo.nn.Linear


def test_an_annotated_batch_norm_is_still_one_in_bfloat16():
    norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(8, "batch", mode="ema")
    norm = zoo.annotate(norm, {"weight": zoo.Split("tensor")})

    def loss_fn(model, batch, key, state):
        assert zoo.splits_of(model)["weight"] == zoo.Split("tensor")
        y, state = zoo.batched(model)(batch, state)
        return zoo.Loss((y.astype("f4") ** 2).mean(), state=state)

    trainer, state = start(mesh(tensor=2), norm, None, loss_fn, state, compute_dtype="bfloat16")
    _, metrics = trainer.step(state, np.random.default_rng(0).normal(size=(8, 8)))
    assert float(metrics["loss"]) == pytest.approx(1, abs=0.05)
