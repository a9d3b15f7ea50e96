"""What holds for every registered family."""

import dataclasses
import json
import math

import equinox as eqx
import jax
import optax
import pytest

import zoo
from tests.helpers import CHECKPOINTS, KEY, TINY, cli, each_structure, mesh
from zoo import nn
from zoo._runs.description import describe_model, model_from
from zoo._sharding.annotations import parts_of, weights_in
from zoo.models._formats.registry import families
from zoo.models._layering import runs_in
from zoo.testing._family import example_task

EVERY = pytest.mark.parametrize("family", families(), ids=lambda family: family.model.__name__)


def example(family, **changes):
    config = dataclasses.replace(family.example(2), **changes)
    return eqx.filter_eval_shape(family.model, config, key=KEY)


@pytest.mark.ci
@pytest.mark.parametrize("family", each_structure(quick=["GPT2"]))
def test_it_loads_into_shards_trains_exports_and_generates(family):
    on = mesh(data=2, fsdp=2, tensor=2)
    zoo.testing.assert_family_works(family, meshes=on, steps=1, kernels=["accelerator"])


def sums_in_blocks(part, repeats=1):
    """How many all-reduces Megatron's layout has going forward: one for each part of each block."""
    total = 0
    for inner in parts_of(part, nn.Stack | nn.Block | nn.FeedForward).values():
        if isinstance(inner, nn.Stack):
            total += sums_in_blocks(inner.layers, repeats * len(inner))
        elif isinstance(inner, nn.Block):
            # A norm across heads sums over devices too.
            wide_norm = getattr(inner.attention, "qk_norm_across_heads", False)
            further = (inner.cross_attention is not None) + (inner.layer_input is not None)
            total += repeats * (2 + further + wide_norm)
        else:
            total += repeats
    return total


@EVERY
@pytest.mark.slow
def test_a_block_costs_no_more_than_megatrons(family):
    if not (allowed := sums_in_blocks(model := example(family))):
        assert family.model is zoo.models.ResNet  # which has no such blocks
        return
    loss, batch = example_task(family, model.config)
    report = zoo.explain(zoo.Trainer(loss, optax.sgd(0.1), mesh(tensor=2)), model, batch)
    inside = [c for c in report.collectives if "layers" in c.layer]
    forward = [c for c in inside if c.phase == "forward"]
    assert {c.kind for c in forward} == {"all-reduce"}
    assert sum(c.count for c in forward) <= allowed
    # Going backward, only the gradients of replicated vectors are gathered; of experts, one each.
    longest = max(
        math.prod(w.shape[-2:]) if w.path.endswith(("gate_bias", "up_bias")) else w.shape[-1]
        for w in report.weights
        if w.path.endswith(("bias", "norm.weight"))
    )
    assert all(c.bytes // c.count <= 4 * longest for c in inside if c.kind != "all-reduce")


@EVERY
def test_a_run_can_rebuild_it_from_json(family):
    model = eqx.filter_eval_shape(zoo.lora.apply, example(family), "**", 2, key=KEY)
    rebuilt = model_from(json.loads(json.dumps(describe_model(model))), "run.json")
    assert eqx.tree_equal(rebuilt, eqx.nn.inference_mode(model))


@EVERY
def test_a_classifier_takes_a_new_head_that_adapters_train(family):
    if "num_classes" not in vars(family.example(2)):
        with pytest.raises(zoo.UsageError, match="takes no new head"):
            zoo.models.with_classes(example(family), ["a", "b"], key=KEY)
        return

    def adapted(model):
        return zoo.lora.apply(zoo.models.with_classes(model, "ab", key=KEY), "**", 2, key=KEY)

    model = eqx.filter_eval_shape(adapted, example(family, num_classes=None))
    _, inputs = example_task(family, model.config)
    assert eqx.filter_eval_shape(lambda m: zoo.batched(m)(*inputs, key=KEY), model).shape == (8, 2)
    assert zoo.lora.trainable(model).head.base.weight is True


@EVERY
def test_split_bias_alone_splits_biases(family):
    def split_biases(model):
        return [leaf.path for leaf in weights_in(model) if leaf.is_bias and any(leaf.split.axes)]

    model = example(family)
    assert not split_biases(model)
    columns = parts_of(model, nn.Linear).values()
    if any(layer.bias is not None and layer.split.axes[:1] == ("tensor",) for layer in columns):
        assert split_biases(example(family, split_bias=True))


def test_the_command_lists_each_type_with_a_checkpoint():
    rows = [line.split() for line in cli("models").splitlines()[1:]]
    assert len(rows) == 41 and all("/" in row[-1] or row[2].endswith("_text") for row in rows)
    assert ["Whisper", "speech", "whisper", "openai/whisper-tiny"] in rows


@pytest.mark.parametrize("name", ["clip", "whisper", "mpnet"])
@pytest.mark.slow
def test_explain_takes_a_checkpoint_of_any_kind(name):
    assert name in CHECKPOINTS
    assert "all-reduce" in cli("explain", TINY / name, "--mesh", "tensor=2")


@pytest.mark.parametrize(
    ("kinds", "runs"),
    [
        ("aaaa", [("a", 4)]),
        ("lllllg" * 4 + "ll", [("lllllg", 4), ("l", 2)]),
        ("f" + "llg" * 7, [("f", 1), ("llg", 7)]),
        ("ddd" + "e" * 58, [("d", 3), ("e", 58)]),
        ("ab", [("a", 1), ("b", 1)]),
    ],
)
def test_unlike_layers_form_few_stacks(kinds, runs):
    assert [("".join(run.pattern), run.repeats) for run in runs_in(kinds)] == runs


def test_gemmas_capped_logits_reach_the_chunked_loss():
    model = zoo.from_pretrained(TINY / "gemma2")
    _, batch = example_task(next(f for f in families() if f.model is type(model)), model.config)

    @eqx.filter_jit
    def both(model):
        whole = zoo.losses.next_token(jax.vmap(model)(batch["tokens"]), batch["tokens"])
        return zoo.losses.language_modeling(model, batch, None).value, whole.value

    chunked, whole = both(model)
    assert float(chunked) == pytest.approx(float(whole), rel=1e-5)
