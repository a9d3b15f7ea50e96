"""Optimizers with needs of their own train as they do in plain optax."""

import equinox as eqx
import jax
import numpy as np
import optax
import pytest

import zoo
from tests.helpers import held, mesh, random_model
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


@pytest.mark.parametrize(
    "optimizer", [optax.contrib.muon(0.02), optax.lamb(0.02)], ids=["muon", "lamb"]
)
@pytest.mark.slow
def test_per_layer_updates_a_stack_as_a_list_of_its_layers(optimizer):
    stack = zoo.nn.Stack(lambda key: zoo.nn.FeedForward(8, 16, key=key), 2, key=KEY)
    head, on = zoo.nn.Linear(8, 8, key=KEY), zoo.make_mesh(data=1, pipeline=2, tensor=2)
    expected = plainly_trained(
        eqx.nn.Sequential([stack[0], stack[1], head]), plain_mse, optimizer, 3
    )[0]
    state = trained(
        eqx.nn.Sequential([stack, head]), mse, zoo.per_layer(optimizer), [(X, Y)] * 3, on
    )[1]
    stack, head = state.model.layers
    assert_close([stack[0], stack[1], head], expected)
    assert stack.layers.up.weight.addressable_shards[0].data.shape == (1, 8, 8)


def test_muon_on_a_stack_points_to_per_layer_whose_state_is_split():
    stack = random_model(zoo.nn.Stack, lambda key: zoo.nn.FeedForward(8, 16, key=key), 2)
    with pytest.warns(UserWarning, match=r"leaves layers\.up\.weight.* zoo\.per_layer"):
        zoo.Trainer(mse, optax.contrib.muon(0.02), mesh()).init(stack, key=KEY)
    trainer = zoo.Trainer(mse, zoo.per_layer(optax.adam(0.1)), mesh(pipeline=2, tensor=2))
    assert held(trainer.init(stack, key=KEY).opt_state[0].mu.layers.up.weight) == (1, 8, 8)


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
