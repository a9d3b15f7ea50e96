"""On any model, inferred splits are valid, really split it, and change no result."""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import zoo
from tests.helpers import draws, held, mesh, random_model
from zoo.testing import strategies

pytestmark = pytest.mark.filterwarnings("ignore::zoo.ShardingWarning")

# What may stand between two stock layers. Each keeps the shape (tokens, features).
BETWEEN = {
    "tanh": jnp.tanh,
    "softmax": jax.nn.softmax,
    "cumsum": lambda x: jnp.cumsum(x, -1) / x.shape[-1],
    "roll": lambda x: x + jnp.roll(x, 1, -1),
    "fft": lambda x: jnp.fft.fft2(x, norm="ortho").real,
    "groups": lambda x: jax.nn.standardize(x.reshape(len(x), 2, -1)).reshape(x.shape),
    "attention": lambda x: jax.nn.softmax(x @ x.T / x.shape[-1]) @ x,
    "scan": lambda x: jax.lax.scan(lambda h, y: (jnp.tanh(h + y),) * 2, x[0], x)[1],
    "cond": lambda x: jax.lax.cond(True, jnp.sin, jnp.cos, x),
    "gather": lambda x: x[:, np.arange(x.shape[-1]) // 2],
    "scatter": lambda x: x.at[1, ::2].add(x[0, 1::2]),
    "solve": lambda x: jnp.linalg.solve(jnp.eye(len(x)) + x @ x.T / x.shape[-1], x),
    "derivative": jax.grad(lambda x: jnp.sin(x).sum()),
    "checkpoint": jax.checkpoint(jax.nn.gelu),
}


class Stock(eqx.Module):
    layers: list[eqx.nn.Linear]
    between: tuple[str, ...] = eqx.field(static=True)

    def __init__(self, widths, between, key):
        sizes = zip([6, *widths[:-1]], widths, strict=True)
        self.layers, self.between = [eqx.nn.Linear(*s, key=key) for s in sizes], tuple(between)

    def __call__(self, x, key=None):
        for layer, name in zip(self.layers, self.between, strict=True):
            y = BETWEEN[name](jax.vmap(layer)(x))
            x = x + y if x.shape == y.shape else y
        return x


def assert_really_split(model, splits, tensor):
    placed = zoo.shard(zoo.annotate(model, splits), mesh(tensor=tensor))
    arrays = jax.tree.leaves(eqx.filter(placed, eqx.is_array))
    for path, array in zip(zoo.splits_of(placed), arrays, strict=True):
        assert np.prod(held(array)) * (tensor if path in splits else 1) == array.size
    assert not any(path.endswith("bias") for path in splits)


@pytest.mark.ci
@given(
    st.lists(
        st.tuples(st.sampled_from([24, 32, 64]), st.sampled_from(list(BETWEEN))),
        min_size=2,
        max_size=4,
    ),
    st.sampled_from([2, 4]),
)
@draws(8)
def test_a_random_stock_model(layers, tensor):
    model = random_model(Stock, *zip(*layers, strict=True))
    batch = {"x": np.random.default_rng(0).standard_normal((4, 5, 6), "f4")}
    splits = zoo.infer_splits(model, strategies.loss_fn, batch, tensor=tensor)
    assert_really_split(model, splits, tensor)
    zoo.testing.assert_same_training(
        zoo.annotate(model, splits), strategies.loss_fn, batch, [mesh(data=2, tensor=tensor)]
    )
    # Residuals tie a run of equal widths together, and four devices cannot share two groups.
    runs = [[name for _, name in run] for _, run in itertools.groupby(layers, lambda x: x[0])]
    assert splits or (tensor == 4 and all("groups" in run for run in runs))


def test_groups_are_split_only_where_the_devices_divide_them():
    model, batch = random_model(Stock, (24, 24), ("tanh", "groups")), {"x": np.ones((4, 5, 6))}
    assert zoo.infer_splits(model, strategies.loss_fn, batch, tensor=2)
    assert zoo.infer_splits(model, strategies.loss_fn, batch, tensor=4) == {}


@given(strategies.models())
@draws(8)
def test_a_random_model_of_ours_stripped_of_its_annotations(case):
    model = zoo.annotate(case.model, {"**": zoo.REPLICATED})
    assert_really_split(model, zoo.infer_splits(model, strategies.loss_fn, case.batch), 2)
