import jax
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, Mesh

import zoo
from tests.helpers import KEY, assert_close, examples, held, loss_fn, mesh, mlp, script, start


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, {"data": 8}),
        ({"tensor": 2}, {"data": 4, "tensor": 2}),
        ({"fsdp": -1, "tensor": 2}, {"fsdp": 4, "tensor": 2}),
        ({"data": 2, "tensor": 3}, {"data": 2, "tensor": 3}),
        ({"context": 2, "expert": 2, "pipeline": 2}, {"context": 2, "expert": 2, "pipeline": 2}),
    ],
)
def test_sizes(given, expected):
    made = zoo.make_mesh(**given)
    assert {axis: size for axis, size in made.shape.items() if size > 1} == expected
    assert made.axis_types == (AxisType.Auto,) * 6
    assert list(made.devices.flat) == jax.devices()[: made.size]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"data": 4, "tensor": 4}, r"needs 16 devices, but there are 8.\n.*use_cpu_devices\(16\)"),
        ({"tensor": 3}, "Give data=2"),
        ({"data": -1, "fsdp": -1}, "only one axis"),
        ({"tensor": 0}, "at least 1"),
        ({"tensor": 2.0}, "whole number"),
        ({"devices": []}, "at least one device"),
    ],
)
def test_bad_sizes(given, message):
    with pytest.raises(ValueError, match=message):
        zoo.make_mesh(**given)


@pytest.mark.parametrize(
    "use",
    [
        lambda on: zoo.shard(mlp(), on),
        lambda on: zoo.shard_batch(examples(), on),
        lambda on: zoo.shardings_of(mlp(), on),
        lambda on: zoo.init_sharded(lambda key: mlp(), on, key=KEY),
        lambda on: zoo.Trainer(loss_fn, optax.sgd(1), on),
        lambda on: zoo.testing.assert_same_outputs(mlp(), examples()["x"], meshes=[on]),
    ],
)
def test_foreign_meshes_are_refused_with_the_remedy(use):
    with pytest.raises(ValueError, match=r"Explicit.*\n.*zoo.adopt_mesh\(mesh\)"):
        use(jax.make_mesh((4, 2), ("data", "tensor")))
    with pytest.raises(ValueError, match=r'adopt_mesh\(mesh, data="batch", tensor="features"\)'):
        use(Mesh(np.reshape(jax.devices(), (4, 2)), ("batch", "features")))


def test_an_adopted_mesh_keeps_positions_and_trains():
    theirs = jax.make_mesh((2, 4), ("features", "batch"))
    ours = zoo.adopt_mesh(theirs, data="batch", tensor="features")
    assert list(ours.devices.flat) == list(theirs.devices.flat)
    models = []
    for on in (mesh(), ours):
        trainer, state = start(on)
        models.append(trainer.step(state, examples())[0].model)
    assert held(models[1].layers[0].weight) == (12, 12)
    assert_close(*models)
    with pytest.raises(ValueError, match="needs one role"):
        zoo.adopt_mesh(theirs, data="batch")


def test_use_cpu_devices_after_jax_started():
    jax.devices()
    zoo.use_cpu_devices(8)
    with pytest.raises(ValueError, match="already started with 8"):
        zoo.use_cpu_devices(4)


@pytest.mark.slow
def test_import_is_light_and_starts_nothing():
    source = """
import os, sys, jax
before = dict(jax.config.values), dict(os.environ)
import zoo
assert before[1] == dict(os.environ)
assert all(jax.config.values[name] == value for name, value in before[0].items())
heavy = {"tensorflow", "orbax", "hypothesis", "matplotlib", "grain", "huggingface_hub", "PIL"}
assert not heavy & set(sys.modules), heavy & set(sys.modules)
zoo.use_cpu_devices(3)
print(jax.device_count())
"""
    assert script(source) == "3\n"
