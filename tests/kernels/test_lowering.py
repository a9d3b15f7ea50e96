"""Each family's step, lowered for a TPU. That needs no libtpu; analysis/test_tpu.py compiles."""

import dataclasses

import equinox as eqx
import jax
import optax
import pytest

import zoo
from tests.helpers import KEY, each_structure, mesh
from zoo._analysis.explanation import abstract_state, trace
from zoo._kernels.selector import using
from zoo._sharding.annotations import parts_of
from zoo.testing._family import example_task


def fused_example(family):
    """As shapes, with splash if the family takes it."""
    config = family.example(2)
    model = eqx.filter_eval_shape(family.model, config, key=KEY)
    has_sinks = any(x.sinks is not None for x in parts_of(model, zoo.nn.Attention).values())
    if "implementation" not in vars(config) or has_sinks or parts_of(model, zoo.nn.RelativeBias):
        return model
    config = dataclasses.replace(config, implementation="splash")
    return eqx.filter_eval_shape(family.model, config, key=KEY)


@pytest.mark.ci
@pytest.mark.parametrize("family", each_structure(quick=["DeepSeekV3"]))
def test_a_step_lowers_with_the_kernels_of_a_tpu(family):
    model, on = fused_example(family), mesh(data=2, fsdp=2, tensor=2)
    loss, batch = example_task(family, model.config)
    model_state = (
        eqx.filter_eval_shape(eqx.nn.State, model) if parts_of(model, eqx.nn.StateIndex) else None
    )
    step = zoo.Trainer(loss, optax.adamw(1e-3), on, compute_dtype="bfloat16")._step
    with using("accelerator"):
        traced = trace(step, abstract_state(step, model, model_state), batch)
    with jax.set_mesh(on):
        text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert "sdy.sharding" in text
    assert ("tpu_custom_call" in text) == (vars(model.config).get("implementation") == "splash")
    assert ("ragged_dot" in text) == bool(parts_of(model, zoo.nn.MixtureOfExperts))
