"""Optimizers with needs of their own train as they do in plain optax."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import zoo
from tests.helpers import held, mesh, slow
from tests.plain_training import (
    KEY,
    X,
    Y,
    assert_close,
    mse,
    plain_mse,
    plainly_trained,
    trained,
)
from zoo._checkpoint import Manifest
from zoo._train.layerwise import _needed_form
from zoo._train.optimizers import for_trainer


def test_lookahead_trains_as_in_optax():
    model, optimizer = zoo.nn.Linear(8, 8, key=KEY), optax.lookahead(optax.sgd(0.1), 2, 0.5)
    params = optax.LookaheadParams.init_synced(model)
    opt_state = optimizer.init(params)
    for _ in range(4):  # ends where the fast and the slow weights meet
        updates, opt_state = optimizer.update(jax.grad(plain_mse)(params.fast), opt_state, params)
        params = optax.apply_updates(params, updates)
    assert_close(trained(model, mse, optimizer, [(X, Y)] * 4)[1].model, params.slow)


def test_schedule_free_is_evaluated_at_its_averaged_weights():
    model, optimizer = zoo.nn.Linear(8, 8, key=KEY), optax.contrib.schedule_free_sgd(0.5, b1=0.5)
    iterate, opt_state = plainly_trained(model, plain_mse, optimizer, 6)
    trainer, state = trained(model, mse, optimizer, [(X, Y)] * 6)
    expected = plain_mse(optax.contrib.schedule_free_eval_params(opt_state, iterate))
    np.testing.assert_allclose(trainer.evaluate(state, [(X, Y)])["loss"], expected, rtol=1e-4)


def test_an_optimizer_inside_multisteps_gets_the_loss():
    plateau = optax.contrib.reduce_on_plateau(factor=0.5, patience=1, rtol=0.5)
    model, optimizer = (
        zoo.nn.Linear(8, 8, key=KEY),
        optax.MultiSteps(optax.chain(optax.sgd(0.1), plateau), 2),
    )
    expected = plainly_trained(model, plain_mse, optimizer, 8, needs_value=True)[0]
    assert_close(trained(model, mse, optimizer, [(X, Y)] * 8)[1].model, expected)


def by_rank(params):
    return jax.tree.map(lambda x: x.ndim > 1, params)


def by_name(params):
    return jax.tree.map_with_path(lambda path, _: path[-1].name == "weight", params)


def unlike_layers():
    stack = zoo.nn.Stack(lambda key: zoo.nn.Linear(8, 8, split=zoo.COLUMN, key=key), 2, key=KEY)
    stack = jax.tree.map(lambda x: jnp.stack([0.1 * x[0], 3 * x[1]]), stack)
    return eqx.nn.Sequential([stack, zoo.nn.Linear(8, 8, key=KEY)])


def as_a_list(model):
    return eqx.nn.Sequential([model[0][0], model[0][1], model[1]])


BY_LAYER = {
    "lamb": optax.lamb(0.02),
    "lars": optax.lars(1.0),
    "adafactor": optax.adafactor(0.02, min_dim_size_to_factor=4),
    "muon": optax.contrib.muon(0.02),
    "decay by rank": optax.adamw(0.02, weight_decay=1.0, mask=by_rank),
    "lamb by name": optax.lamb(0.02, weight_decay=1.0, mask=by_name),
    "clipping by block": optax.chain(optax.clip_by_block_rms(0.01), optax.sgd(1.0)),
    "per_layer in a chain": optax.chain(optax.clip(1.0), zoo.per_layer(optax.lamb(0.02))),
}


@pytest.mark.parametrize(
    "name", [x if x in ("lamb", "decay by rank") else slow(x) for x in BY_LAYER]
)
def test_a_stack_trains_as_a_list_of_its_layers(name):
    model, on = unlike_layers(), mesh(pipeline=2, tensor=2) if name == "lamb" else mesh()
    expected = plainly_trained(as_a_list(model), plain_mse, BY_LAYER[name], 3)[0]
    state = trained(model, mse, BY_LAYER[name], [(X, Y)] * 3, on)[1]
    assert_close(as_a_list(state.model), expected, atol=1e-4)
    if name == "lamb":
        assert held(state.opt_state[0].mu[0].layers.weight) == (1, 4, 8)


def test_a_mask_that_is_a_tree_like_the_model_still_fits():
    model = unlike_layers()
    mask, listed = by_name(model), by_name(as_a_list(model))
    optimizers = [optax.lamb(0.02, weight_decay=1.0, mask=lambda _, m=m: m) for m in (mask, listed)]
    expected = plainly_trained(as_a_list(model), plain_mse, optimizers[1], 2)[0]
    assert_close(as_a_list(trained(model, mse, optimizers[0], [(X, Y)] * 2)[1].model), expected)


def test_stacks_are_taken_apart_only_where_it_matters():
    schedule = optax.warmup_cosine_decay_schedule(0, 1.0, 2, 10)
    elementwise = [
        optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, mask=by_name)),
        optax.MultiSteps(optax.sgd(0.1, 0.9), 2),
        optax.lion(0.1),
    ]
    params = eqx.filter(unlike_layers(), eqx.is_array)
    assert not any(_needed_form(for_trainer(x), params) for x in elementwise)
    assert all(_needed_form(for_trainer(x), params) for x in BY_LAYER.values())


def test_per_layer_numbers_the_layers():
    def first(params):
        return jax.tree.map_with_path(
            lambda path, _: "layers[0]." in jax.tree_util.keystr(path[2:]), params
        )

    optimizer = optax.chain(zoo.per_layer(optax.masked(optax.set_to_zero(), first)), optax.sgd(0.1))
    model = unlike_layers()
    after = trained(model, mse, optimizer, [(X, Y)])[1].model
    assert [bool(eqx.tree_equal(after[0][i], model[0][i])) for i in range(2)] == [True, False]


@pytest.mark.slow
def test_optimizer_state_of_format_2_resumes(tmp_path, monkeypatch):
    """There, Muon took a Stack's vectors for a matrix, and left its matrices to Adam."""
    model, batches = unlike_layers(), [(X, Y)] * 4
    with monkeypatch.context() as released:
        released.setattr("zoo._train.trainer.as_for_a_list", lambda optimizer: optimizer)
        released.setattr(Manifest, "__init__", functools.partialmethod(Manifest.__init__, format=2))
        trainer = zoo.Trainer(mse, BY_LAYER["muon"], mesh())
        state = trainer.fit(trainer.init(model, key=KEY), batches, 2)
        zoo.save_checkpoint(tmp_path, state)
    like = zoo.Trainer(mse, BY_LAYER["muon"], mesh()).init(model, key=KEY)
    with pytest.warns(UserWarning, match="start anew"):
        loaded = zoo.load_checkpoint(tmp_path, like)
    assert eqx.tree_equal(loaded.model, state.model) and loaded.step == 2


@pytest.mark.slow
def test_lookahead_is_evaluated_at_its_slow_weights_and_checked_on_a_mesh():
    model, optimizer = (
        zoo.nn.Linear(8, 8, split=zoo.COLUMN, key=KEY),
        optax.lookahead(optax.sgd(0.1), 3, 0.5),
    )
    trainer, state = trained(model, mse, optimizer, [(X, Y)] * 2)
    assert trainer.evaluate(state, [(X, Y)])["loss"] == pytest.approx(float(plain_mse(model)))
    assert plain_mse(state.model) < 0.99 * plain_mse(model)
    zoo.testing.assert_same_training(model, mse, (X, Y), mesh(tensor=2), optimizer, kernels=["cpu"])
