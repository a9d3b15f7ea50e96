"""`explain` on a step that the user wrote."""

import equinox as eqx
import jax
import optax
import pytest

import zoo
from tests.helpers import examples, loss_fn, mesh, mlp

MESH, OPTIMIZER = mesh(data=2, tensor=2), optax.sgd(0.1, momentum=0.9)


def step(batch, model, opt_state):
    grads = eqx.filter_grad(loss_fn)(model, zoo.shard_batch(batch, MESH), None)
    updates, opt_state = OPTIMIZER.update(zoo.shard(grads, MESH), opt_state)
    return zoo.shard((eqx.apply_updates(model, updates), opt_state), MESH)


def with_optimizer(model):
    return model, OPTIMIZER.init(eqx.filter(model, eqx.is_array))


def test_it_agrees_with_the_trainers_report():
    placed = zoo.shard(with_optimizer(mlp()), MESH)
    found = zoo.explain(eqx.filter_jit(step), examples(), *placed)
    expected = zoo.explain(zoo.Trainer(loss_fn, OPTIMIZER, MESH), mlp(), examples())
    assert (found.flops, found.device_flops) == (expected.flops, expected.device_flops)
    assert [w.shard_shape for w in found.weights] == [w.shard_shape for w in expected.weights]
    assert found.memory.optimizer == found.memory.weights == expected.memory.weights
    assert {c.axes for c in found.collectives} == {("data",), ("tensor",)}
    assert "compiled and not run" in repr(found)


def test_shapes_and_a_mesh_are_enough_and_donation_counts():
    shapes = eqx.filter_eval_shape(lambda: with_optimizer(mlp([12, 512, 512, 4])))
    kept, donated = (
        zoo.explain(eqx.filter_jit(step, donate=donate), examples(), *shapes, mesh=MESH)
        for donate in ("none", "all-except-first")
    )
    assert kept.memory.other - donated.memory.other == kept.memory.weights + kept.memory.optimizer


def test_plain_arrays_under_plain_jit():
    weight = jax.device_put(jax.numpy.ones((8, 16)), jax.NamedSharding(MESH, jax.P(None, "tensor")))
    report = zoo.explain(jax.jit(lambda w: w @ w.T), weight)
    assert (report.flops, report.device_flops) == (2 * 8 * 8 * 16, 8 * 8 * 16)
    assert [(c.kind, c.bytes) for c in report.collectives] == [("all-reduce", 8 * 8 * 4)]


def test_mistakes():
    with pytest.raises(ValueError, match="pass mesh="):
        zoo.explain(step, examples(), *with_optimizer(mlp()))
    with pytest.raises(ValueError, match="need a Trainer"):
        zoo.explain(step, examples(), infer=True)
    with pytest.raises(ValueError, match="It has its mesh"):
        zoo.explain(zoo.Trainer(loss_fn, OPTIMIZER, MESH), mlp())
