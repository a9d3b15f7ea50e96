import json

import equinox as eqx
import jax
import numpy as np
import optax
import pytest

import zoo
from tests.helpers import KEY, collectives, command, examples, llama, loss_fn, mesh, mlp, tokens
from zoo import COLUMN, REPLICATED, ROW

SIZES, X = [64, 256, 32], np.ones((16, 64), "f4")
WEIGHTS = 4 * (64 * 256 + 256 * 32)


def total(found, kind):
    return sum(c.bytes for c in found if c.kind == kind)


def explain(model, batch, on, loss=loss_fn, optimizer=None, **options):
    return zoo.explain(zoo.Trainer(loss, optimizer or optax.adam(0.1), on), model, batch, **options)


def test_data_parallel_reduces_every_gradient_and_the_loss_once():
    found = collectives(mlp(SIZES, use_bias=False), X, mesh(data=4))
    assert {(c.kind, c.axes) for c in found} == {("all-reduce", ("data",))}
    assert total(found, "all-reduce") == WEIGHTS + 4


def test_fsdp_gathers_and_reduces_every_weight_once():
    found = collectives(
        eqx.nn.MLP(64, 32, 256, 1, use_bias=False, use_final_bias=False, key=KEY), X, mesh(fsdp=4)
    )
    assert (total(found, "all-gather"), total(found, "all-reduce")) == (WEIGHTS, WEIGHTS + 4)
    gathers = [c for c in found if c.kind == "all-gather"]
    assert {(c.layer, *c.weights) for c in gathers} == {
        (f"layers.{i}", f"layers.{i}.weight") for i in (0, 1)
    }


def test_column_then_row_reduces_one_activation():
    (found,) = collectives(mlp(SIZES, split_bias=True), X, mesh(tensor=4))
    assert (found.kind, found.axes, found.bytes) == ("all-reduce", ("tensor",), 16 * 32 * 4)
    assert (found.layer, found.phase, found.devices) == ("layers.1", "forward", 4)


@pytest.mark.slow
def test_collectives_count_as_often_as_nested_scans_run_them():
    stack = zoo.nn.Stack(lambda key: zoo.nn.FeedForward(64, 32, key=key), 5, key=KEY)
    (found,) = collectives(stack, X, mesh(tensor=2), phase="forward", accumulation_steps=4)
    assert (found.count, found.bytes, found.layer) == (20, 5 * X.nbytes, "layers.down")


def test_memory_flops_and_weights_from_shapes_alone():
    model = eqx.filter_eval_shape(
        mlp, [40_000, 50_000, 6, 7], use_bias=False, splits=[COLUMN, ROW, COLUMN]
    )
    batch = {"x": jax.ShapeDtypeStruct((8, 40_000), "f4"), "y": jax.ShapeDtypeStruct((8,), "i4")}
    report = explain(model, batch, mesh(data=2, tensor=4), memory_limit=2**30)
    assert [w.bytes_per_device for w in report.weights] == [2_000_000_000, 300_000, 168]
    assert [w.reason for w in report.weights] == [
        None,
        None,
        "dimension 0 has size 7, which tensor=4 does not divide",
    ]
    assert (report.memory.weights, report.memory.optimizer) == (2_000_300_168, 4_000_600_340)
    assert report.bytes_per_device > 8e9 and not report.fits and "DOES NOT FIT" in str(report)
    assert report.flops == 8 * (4 * 40_000 * 50_000 + 6 * 50_000 * 6 + 6 * 6 * 7)
    assert report.device_flops == pytest.approx(report.flops / 8, rel=1e-3)
    assert max(x.size for x in jax.live_arrays()) < 1e8


@pytest.mark.slow
def test_advice_for_row_after_row_and_none_for_column_then_row():
    def advice(splits):
        model = mlp([64, 64, 64, 4], splits=[*splits, REPLICATED], use_bias=False)
        return " ".join(explain(model, examples(512, 64), mesh(tensor=2)).advice)

    assert "COLUMN layer followed by a ROW" in advice([ROW, ROW])
    assert "COLUMN layer followed by a ROW" not in advice([COLUMN, ROW])
    assert "cannot use tensor=2" in advice([REPLICATED, REPLICATED])


def test_a_loop_of_unknown_length_is_reported():
    def loss(model, x, key):
        settled = jax.lax.while_loop(lambda x: x.sum() > 1, lambda x: x / 2, x)
        return zoo.batched(model)(settled).sum()

    assert "counted once" in explain(mlp(SIZES), X, mesh(data=2), loss).unread[0]


def test_a_loss_that_needs_the_exact_structure():
    def loss(model, batch, key):
        return jax.tree.leaves(jax.tree.map(lambda a, _: a, model, reference))[0].sum()

    reference = mlp()
    assert "exact classes" in explain(reference, examples(), mesh(data=2), loss).unread[0]


@pytest.mark.slow
def test_a_report_prints_and_serialises():
    report = explain(
        llama(), {"tokens": tokens(4, 8)}, mesh(fsdp=2, tensor=2), zoo.losses.language_modeling
    )
    assert "blocks.layers.feed_forward.down" in repr(report) and "too small for fsdp" in repr(
        report
    )
    assert report._repr_html_().startswith("<pre") and report.hlo.startswith("HloModule")
    assert (
        json.loads(json.dumps(report.to_dict()))["collectives"][0]["bytes"]
        == report.collectives[0].bytes
    )


@pytest.mark.slow
def test_the_command():
    printed = command("explain", "mnist-tp", "--json", "--memory-limit", "1MiB")
    report = json.JSONDecoder().raw_decode(printed)[0]
    assert (report["mesh"], report["fits"]) == ({"data": 2, "tensor": 2}, False)
