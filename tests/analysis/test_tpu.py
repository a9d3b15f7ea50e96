"""Compiled by the real libtpu, and never run."""

import importlib.util
import json

import equinox as eqx
import jax
import optax
import pytest

import zoo
from tests.helpers import TINY, command, each_family, examples, llama, loss_fn, mlp, tokens
from tests.kernels.test_lowering import fused_example
from zoo import COLUMN, REPLICATED, ROW
from zoo.testing._family import example_task

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("libtpu"),
    reason="needs libtpu, which `make test` could not install here",
)


def explain(topology, sizes, model, batch, loss=loss_fn, **options):
    on = zoo.make_mesh(**sizes, devices=zoo.tpu_devices(topology))
    return zoo.explain(zoo.Trainer(loss, optax.sgd(0.1), on), model, batch, **options)


def wide(splits, sizes):
    model = eqx.filter_eval_shape(
        mlp, [784, 10_000, 10_000, 10], splits=[*splits, REPLICATED], use_bias=False
    )
    return explain("v5e:2x4", sizes, model, examples(256, 784))


def test_the_known_answer():
    paired = wide([COLUMN, ROW], {"tensor": 4})
    assert [(c.kind, c.axes) for c in paired.collectives] == [
        ("all-reduce", ("tensor",)),
        ("all-reduce", ("data",)),
    ]
    assert paired.collectives[0].bytes in (128 * 10_000 * 2, 128 * 10_000 * 4)
    assert round(paired.memory.weights / 2**20) == 103 and paired.fits and not paired.unread
    assert paired.device_flops == pytest.approx(paired.flops / 8, rel=0.02)


@pytest.mark.slow
def test_the_known_answers_worse_layouts():
    rows = wide([ROW, ROW], {"tensor": 4})
    assert len(rows.collectives) > 2 and any("COLUMN" in line for line in rows.advice)
    assert round(wide([COLUMN, ROW], {}).memory.weights / 2**20) == 412


@pytest.mark.parametrize(("topology", "chips"), [("v4:2x2x1", 4), ("v5p:2x2x1", 4), ("v6e:2x4", 8)])
def test_each_generation(topology, chips):
    report = explain(topology, {"fsdp": -1}, mlp([128, 1024, 128]), examples(8, 128))
    assert report.mesh.size == chips and not report.unread and report.memory.limit > 30e9
    assert {path for c in report.collectives for path in c.weights} == {
        f"layers.{i}.weight" for i in (0, 1)
    }


@pytest.mark.parametrize("family", each_family(quick=[]))
def test_every_family(family):
    """With splash where it takes that. Some libtpu refuse the kernel, which the report says."""
    model = fused_example(family)
    loss, batch = example_task(family, model.config)
    state = (
        eqx.filter_eval_shape(eqx.nn.State, model) if family.model is zoo.models.ResNet else None
    )
    report = explain("v5e:2x2", {"tensor": 2}, model, batch, loss, model_state=state)
    assert not report.unread and {c.axes for c in report.collectives} >= {("data",), ("tensor",)}
    if vars(model.config).get("implementation") and "splash" not in report.kernels.values():
        assert "The splash kernel was refused" in report.advice[0]


@pytest.mark.slow
def test_context_expert_and_pipeline():
    model = eqx.filter_eval_shape(llama, "Mixtral", num_experts=2)
    sizes = {"pipeline": 2, "expert": 2, "context": 2}
    report = explain(
        "v5e:2x4", sizes, model, {"tokens": tokens(4, 32)}, zoo.losses.language_modeling
    )
    found = {(c.kind, *c.axes) for c in report.collectives}
    assert found >= {
        ("collective-permute", "pipeline"),
        ("collective-permute", "context"),
        ("all-to-all", "expert"),
    }
    assert not report.unread
    # Two microbatches through two stages take three ticks. In each, tokens go there and back, and
    # their choices and shares there, unless the compiler merges some of those.
    forward = [c for c in report.collectives if c.kind == "all-to-all" and c.phase == "forward"]
    assert 3 * 2 <= sum(c.count for c in forward) <= 3 * 4


@pytest.mark.slow
def test_a_step_that_does_not_fit_is_reported():
    batch = {"x": jax.ShapeDtypeStruct((2**17, 8), "f4"), "y": jax.ShapeDtypeStruct((2**17,), "i4")}
    report = explain(
        "v5e:2x2", {"data": 1}, eqx.filter_eval_shape(mlp, [8, 2**16, 2**10, 4]), batch
    )
    assert not report.fits and report.memory.temporaries > 16e9


@pytest.mark.slow
def test_the_command_needs_only_a_config_and_prints_no_host_warnings(tmp_path):
    (tmp_path / "config.json").write_bytes((TINY / "qwen2/config.json").read_bytes())
    flags = ["--lora-rank", 2, "--remat", "--topology", "v5e:2x2", "--top", 1, "--json"]
    printed = command("plan", tmp_path, *flags)
    assert json.JSONDecoder().raw_decode(printed)[0][0]["device"] == "TPU v5 lite"
    assert "WARNING" not in printed


def test_bad_topologies():
    with pytest.raises(ValueError, match="Write it as v5e:4x4"):
        zoo.tpu_devices("v5e-16")
    with pytest.raises(ValueError, match="no slice v5e:3x7"):
        zoo.tpu_devices("v5e:3x7")
