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
from zoo.models import _registry
from zoo.testing import strategies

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

    mine = dataclasses.replace(_registry.family_for("llama"), model=Mine, model_types=("mine",))
    monkeypatch.setattr(_registry, "_by_type", {})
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
