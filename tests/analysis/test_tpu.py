"""Compiled by the real libtpu, and never run."""

import importlib.util
import json

import equinox as eqx
import jax
import optax
import pytest

import zoo
from tests.helpers import TINY, command, examples, llama, loss_fn, mlp, tokens
from tests.models.test_families import CASES, case
from zoo import COLUMN, REPLICATED, ROW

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


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_every_family(name):
    model, loss, batch, model_state = eqx.filter_eval_shape(case, name)
    report = explain("v5e:2x2", {"tensor": 2}, model, batch, loss, model_state=model_state)
    assert not report.unread and {c.axes for c in report.collectives} >= {("data",), ("tensor",)}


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
    # Two microbatches through two stages take three ticks, each with an exchange there and back.
    assert (
        sum(c.count for c in report.collectives if c.kind == "all-to-all" and c.phase == "forward")
        == 6
    )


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
