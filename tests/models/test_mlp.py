import jax.numpy as jnp
import numpy as np
import pytest

import zoo
from tests.helpers import assert_close, mlp
from zoo import COLUMN, REPLICATED, ROW


def test_against_numpy():
    model, x = mlp(), np.linspace(-1, 1, 12)
    hidden = x
    for layer in zoo.to_host(model).layers:
        y = layer.weight @ hidden + layer.bias
        hidden = y / (1 + np.exp(-y))
    assert_close(model(jnp.asarray(x)), y)
    assert_close(model(jnp.asarray(x).reshape(1, 3, 4)), y)


def test_default_splits():
    assert [layer.split for layer in mlp([2] * 4).layers] == [COLUMN, ROW, REPLICATED]
    assert [layer.split for layer in mlp([2] * 5).layers] == [COLUMN, ROW] * 2


def test_mistakes():
    with pytest.raises(ValueError, match="one split for each layer"):
        mlp(splits=[COLUMN])
    with pytest.raises(ValueError, match="takes 12 features"):
        mlp()(jnp.ones(5))
