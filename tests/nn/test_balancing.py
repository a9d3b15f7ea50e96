"""The Trainer moves the experts' selection bias as DeepSeek-V3's paper does."""

import equinox as eqx
import jax
import numpy as np
import optax
import pytest

import zoo
from tests.helpers import KEY, mesh, slow
from tests.plain_training import mean, trained

X = np.random.default_rng(0).standard_normal((4, 6, 8), "f4")


def experts(rate=0.01):
    routing = zoo.nn.Routing(scoring="sigmoid", selection_bias=True, bias_rate=rate)
    return zoo.nn.Stack(
        lambda key: zoo.nn.MixtureOfExperts(8, 8, 4, routing=routing, key=key), 2, key=KEY
    )


@pytest.mark.parametrize(
    ("sizes", "parts"),
    [({}, 1), slow({"data": 2, "expert": 2}, 2), slow({"pipeline": 2}, 1)],
    ids=str,
)
def test_a_bias_moves_against_its_load(sizes, parts):
    model, x, expected = experts(), X, []
    for layer in (model[0], model[1]):
        best = np.argsort(-x @ np.asarray(layer.router.weight).T)[..., :2]
        loads = np.bincount(best.ravel(), minlength=4)
        expected.append(0.01 * np.sign(loads.mean() - loads))
        x = np.asarray(eqx.filter_jit(lambda layer, x: jax.vmap(layer)(x))(layer, x))
    state = trained(model, mean, optax.sgd(0.1), [X], mesh(**sizes), accumulation_steps=parts)[1]
    np.testing.assert_allclose(state.model.layers.selection_bias, expected)
    assert np.any(expected)


@pytest.mark.slow
def test_a_bias_stays_without_a_rate_or_beside_a_frozen_router():
    frozen = eqx.tree_at(lambda m: m.layers.up, jax.tree.map(lambda _: False, experts()), True)
    for model, options in ((experts(0.0), {}), (experts(), {"trainable": frozen})):
        state = trained(model, mean, optax.sgd(0.1), [X], **options)[1]
        assert not state.model.layers.selection_bias.any()
