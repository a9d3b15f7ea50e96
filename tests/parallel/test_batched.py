import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import zoo
from tests.helpers import KEY, examples, forward_collectives, held, mesh, mlp


def test_arrays_are_mapped_and_the_rest_is_shared():
    def model(x, *, offset, scale, mode, key):
        return {"y": x * scale + offset, "noise": jax.random.uniform(key), "mode": mode}

    out = zoo.batched(model)(jnp.arange(3.0), offset=jnp.ones(3), scale=2, mode="a", key=KEY)
    assert (out["y"].tolist(), out["mode"]) == ([1, 3, 5], "a")
    assert len(set(out["noise"].tolist())) == 3


def test_a_model_need_not_take_a_key():
    assert zoo.batched(lambda x: x + 1)(np.zeros(2), key=KEY).tolist() == [1, 1]


def test_outputs_stay_split():
    on = mesh(data=2, fsdp=2, tensor=2)
    model = zoo.shard(mlp([12, 24]), on)
    with jax.set_mesh(on):
        assert held(eqx.filter_jit(lambda m, x: zoo.batched(m)(x))(model, examples()["x"])) == (
            4,
            24,
        )


def test_a_column_row_pair_has_one_all_reduce_and_no_gather():
    found = forward_collectives(mlp([12, 32, 12]), examples()["x"], mesh(data=2, tensor=4))
    assert found == ["all-reduce"]


def test_fsdp_gathers_weights_and_not_a_small_batch():
    model = eqx.nn.MLP(256, 256, 256, 1, key=KEY)
    assert forward_collectives(model, np.ones((4, 256), "f4"), mesh(fsdp=4)) == ["all-gather"] * 2


def test_a_batch_that_shares_only_a_factor_with_the_devices_can_be_returned():
    with jax.set_mesh(mesh(data=8)):
        for rows in (4, 5, 12):
            found = jax.jit(zoo.batched(lambda x: 2 * x))(np.ones((rows, 3), "f4"))
            assert found.tolist() == [[2, 2, 2]] * rows
