"""A model in float64 computes in float64, whichever kernels it gets."""

import re

import equinox as eqx
import jax
import numpy as np
import optax
import pytest

import zoo
from tests.helpers import KEY, each_structure, examples, loss_fn, mesh, mlp
from zoo._analysis.explanation import abstract_state, trace
from zoo._kernels.selector import using
from zoo._sharding.annotations import parts_of
from zoo._sharding.layouts import arrays_in
from zoo.testing._family import example_task

NARROWING = r"stablehlo\.convert .*[<x]f64>\) -> tensor<.*f32>"


def in_float64(tree):
    def widen(x):
        is_float32 = getattr(x, "dtype", None) == np.float32
        return jax.ShapeDtypeStruct(x.shape, np.float64) if is_float32 else x

    return jax.tree.map(widen, tree)


@pytest.mark.parametrize("form", ["cpu", "accelerator"])
@pytest.mark.parametrize("family", each_structure(quick=["DeepSeekV3"]))
def test_no_step_rounds_to_float32(family, form):
    model = in_float64(eqx.filter_eval_shape(family.model, family.example(2), key=KEY))
    loss, batch = example_task(family, model.config)
    with jax.enable_x64(True), using(form):
        model_state = None
        if parts_of(model, eqx.nn.StateIndex):
            model_state = eqx.filter_eval_shape(eqx.nn.State, model)
        step = zoo.Trainer(loss, optax.sgd(0.1), mesh())._step
        traced = trace(step, abstract_state(step, model, model_state), in_float64(batch))
        with jax.set_mesh(mesh()):
            text = traced.lower().as_text()
    assert "xf64>" in text
    assert re.findall(NARROWING, text) == []


@pytest.mark.parametrize("compute_dtype", [None, "float16", "float64"])
def test_float32_weights_accumulate_where_float64_is_enabled(compute_dtype):
    model, batch = mlp(), examples()

    def fitted(accumulation_steps, compute_dtype):
        trainer = zoo.Trainer(
            loss_fn, optax.sgd(0.1), mesh(data=2), accumulation_steps, compute_dtype=compute_dtype
        )
        return trainer.fit(trainer.init(model, key=KEY), [batch] * 2, eval_batches=[batch]).model

    expected = fitted(1, None)
    with jax.enable_x64(True):
        found = fitted(2, compute_dtype)
    tolerance = 2**-10 if compute_dtype == "float16" else 1e-6
    for x, y in zip(arrays_in(found), arrays_in(expected), strict=True):
        np.testing.assert_allclose(x, y, 0, tolerance, strict=True)
