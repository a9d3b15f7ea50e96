"""What the strategies draw, and what a failure prints."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from hypothesis import Phase, find, given, settings

import zoo
from tests import mutants, split_coverage
from tests.helpers import draws
from zoo.models._formats import registry
from zoo.testing import strategies
from zoo.testing.strategies._case import Case, Code

SEARCH = settings(max_examples=500, phases=[Phase.generate, Phase.shrink])


@pytest.mark.parametrize("count", range(1, 9))
def test_meshes_of_every_size_are_drawn(count):
    assert find(strategies.meshes(), lambda on: on.size == count, settings=SEARCH).size == count


@pytest.mark.filterwarnings("ignore::zoo.ShardingWarning")
def test_most_sizes_divide_and_some_do_not():
    found = []

    @given(strategies.layers(zoo.nn.Linear, axes=["tensor"]))
    @draws(60)
    def draw(case):
        found.append(split_coverage.what_splits(case)[0])

    draw()
    assert 0.7 < sum(found) / len(found) < 1


def test_a_model_shrinks_to_one_layer_on_two_devices():
    case = find(strategies.models(), lambda case: True, settings=SEARCH)
    assert (case.mesh.size, case.mesh.shape["tensor"], case.model[0].weight.shape) == (2, 2, (4, 4))


class NormalisedPerShard(eqx.Module):
    weight: jax.Array = zoo.param(zoo.COLUMN)

    def __init__(self, dim, *, key):
        self.weight = jax.random.normal(key, (dim, dim))

    def __call__(self, x):
        spec = jax.P(None, "tensor")
        return jax.shard_map(jax.nn.softmax, in_specs=spec, out_specs=spec)(
            jnp.dot(x, self.weight.T)
        )


def test_a_fault_in_a_users_layer_comes_with_code_that_reproduces_it():
    @given(strategies.layers(NormalisedPerShard))
    @settings(phases=[Phase.generate])
    def test_my_layer(case):
        case.assert_same_outputs()

    with pytest.raises(AssertionError, match="the output differs") as failure:
        test_my_layer()
    (code,) = (note for note in failure.value.__notes__ if note.startswith("To reproduce"))
    with pytest.raises(AssertionError) as again:
        exec(code.partition("\n")[2], {})
    assert str(again.value) == str(failure.value)


@pytest.mark.slow
def test_a_users_family_is_drawn(monkeypatch):
    class Mine(zoo.models.Llama):
        pass

    mine = dataclasses.replace(registry.family_for("llama"), model=Mine, model_types=("mine",))
    monkeypatch.setattr(registry, "_by_type", {})
    zoo.models.register_family(mine)
    assert isinstance(find(strategies.families(), lambda case: True).model, Mine)


def test_too_little_splitting_is_a_shortfall(monkeypatch):
    full = {
        f"{cls.__name__} {axis}": 3 for cls, axes in split_coverage.USES.items() for axis in axes
    }
    monkeypatch.setattr(split_coverage, "counts", full | {"annotated": 100})
    assert split_coverage.shortfalls() == []
    monkeypatch.setattr(split_coverage, "counts", full | {"annotated": 99, "Stack expert": 2})
    assert split_coverage.shortfalls() == ["Stack expert: 2", "examples split by an annotation: 99"]


def test_every_mutant_still_fits_the_source():
    assert mutants.stale() == [] and len(mutants.MUTANTS) >= 15


def magnifying_loss(error):
    """Its gradient, 1000 cos(1000 w), magnifies an error of `error(w)` on a mesh."""

    def loss(model, batch, key):
        weight = model.weight
        if jax.sharding.get_abstract_mesh().size > 1:
            weight = weight + jax.lax.stop_gradient(error(weight))
        value = jnp.sin(1000 * weight).sum()
        return value - jax.lax.stop_gradient(value)

    return loss


def test_a_case_that_magnifies_rounding_is_decided_in_float64():
    case = Case(
        _sizes={"data": 2},
        _model=Code("nn.Linear(2, 8, key=key)"),
        _batch={"x": Code("np.ones((2, 2))")},
    )
    options = {"steps": 1, "kernels": ["cpu"]}
    rounding = magnifying_loss(lambda w: (w + 16) - 16 - w)
    dataclasses.replace(case, _loss=rounding).assert_same_training(**options)
    fault = magnifying_loss(lambda w: 2e-4 * w)
    with pytest.raises(zoo.testing.Mismatch, match="The loss is wrong"):
        dataclasses.replace(case, _loss=fault).assert_same_training(**options)


@pytest.mark.slow
def test_a_deep_and_narrow_stack_differs_only_by_rounding():
    """With unoptimised compilation, its float32 gradients differ by 1.05 times the tolerance."""
    options = "causal=True, rotary=nn.Rotary(), qk_norm_eps=1e-6, soft_cap=2.0, split_bias=True"
    block = (
        f"nn.Block(nn.Attention(9, 8, 2, 4, {options}, dropout=0.25, key=key), "
        "nn.FeedForward(9, 5, gated=True, use_bias=False, key=key), "
        "nn.RMSNorm(9), eqx.nn.LayerNorm(9), dropout=0.25)"
    )
    stack = f"nn.Stack(lambda key: {block}, 5, key=key)"
    layers = f"[nn.Embedding(53, 9, key=key), {stack}, nn.OutputHead(9, 53, key=key)]"
    case = Case(
        _sizes={"tensor": 4, "pipeline": 2},
        _model=Code(f"strategies.Chain({layers})"),
        _batch={"x": Code("random.integers(0, 53, (2, 9))")},
    )
    case.assert_same_training(accumulation_steps=2, kernels=["cpu"])
