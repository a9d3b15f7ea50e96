"""Compiling for GPUs that are not there. `make test-gpu-compile` runs these."""

import os

import equinox as eqx
import jax
import optax
import pytest

import zoo
from tests.helpers import KEY
from zoo import models
from zoo._analysis.explanation import abstract_state, trace
from zoo._sharding import AXES, sizes_of

pytestmark = pytest.mark.skipif("ZOO_GPU_COMPILE" not in os.environ, reason="needs the CUDA plugin")

SIZES = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 256, "num_layers": 2}
SIZES |= {"num_heads": 4, "num_kv_heads": 2}


def shapes(kind, **changes):
    config = getattr(models, f"{kind}Config")(**SIZES | changes)
    return eqx.filter_eval_shape(getattr(models, kind), config, key=KEY)


def texts(length, rows=8):
    return dict.fromkeys(("tokens", "segment_ids"), jax.ShapeDtypeStruct((rows, length), "int32"))


def trainer(topology="h100:1x4", loss=zoo.losses.language_modeling, dtype="bfloat16", **sizes):
    on = zoo.make_mesh(**{"data": -1, **sizes}, devices=zoo.gpu_devices(topology))
    return zoo.Trainer(loss, optax.adamw(1e-3), on, compute_dtype=dtype)


@pytest.mark.parametrize("axis", AXES)
def test_packed_texts_with_experts_on_every_axis(axis):
    """cuDNN is lowered. It compiles only on a real GPU, so the rest is compiled without it."""
    chosen = trainer(**{axis: -1 if axis == "data" else 2})
    model, batch = shapes("Mixtral", num_experts=4, remat=True), texts(254)
    report = zoo.explain(chosen, model, batch)
    assert "cuDNN, estimated and not compiled" in report.kernels.values()
    assert any(axis in c.axes for c in report.collectives) and not report.unread
    assert report.device_flops >= 0.99 * report.flops / 4
    traced = trace(chosen._step, abstract_state(chosen._step, model, None), batch, True)
    with jax.set_mesh(report.mesh):
        assert "__cudnn$fmha" in traced.lower().as_text()


@pytest.mark.parametrize("axis", ["fsdp", "context", "pipeline"])
def test_portable_attention_has_no_conditional(axis):
    report = zoo.explain(trainer(dtype="float32", **{axis: 2}), shapes("Llama"), texts(4096))
    assert " conditional(" not in report.hlo and not report.unread


@pytest.mark.parametrize("axis", ["data", "fsdp", "tensor"])
def test_convolutions_are_counted(axis):
    def loss(model, x, key):
        return (zoo.batched(model)(x) ** 2).mean()

    layer = zoo.nn.Conv2d(8, 32, 3, key=KEY)
    chosen = trainer(loss=loss, **{axis: -1 if axis == "data" else 2})
    report = zoo.explain(chosen, layer, jax.ShapeDtypeStruct((8, 8, 32, 32), "float32"))
    assert report.flops / 4 <= report.device_flops <= report.flops


@pytest.mark.parametrize("card", ["a100", "h200", "b200", "l4"])
def test_every_card_compiles_with_offloading(card):
    report = zoo.explain(trainer(f"{card}:2"), shapes("Llama", remat="offload"), texts(128))
    assert report.seconds > 0 and "S(5)" in report.hlo  # the host's memory


def test_a_plan_keeps_tensor_inside_a_host():
    model = shapes("Llama", hidden_size=4096, intermediate_size=8192, num_heads=8, num_kv_heads=8)
    (best,) = zoo.plan(trainer(), model, texts(1024), zoo.gpu_devices("h100:2x4"), top=1)
    assert sizes_of(best.mesh).get("tensor", 1) > 1
    assert {c.hosts for c in best.collectives if c.axes == ("tensor",)} == {1}
