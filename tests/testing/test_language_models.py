"""`assert_language_model` passes every decoder, and finds each kind of fault in a user's layer."""

import equinox as eqx
import jax.numpy as jnp
import pytest

import zoo
from tests.generation.test_own_caches import Model
from tests.helpers import each_family, mesh, random_model, slow
from zoo.testing import Mismatch, assert_language_model

DECODERS = [case for case in each_family(quick=["Llama"]) if case.values[0].kind == "decoder"]


@pytest.mark.parametrize("family", DECODERS)
def test_every_decoder(family):
    model = random_model(family.model, family.example(2))
    found = assert_language_model(model, mesh(data=1), kernels=["cpu"])
    assert len({d.kind for d in found}) == 4


class Mixing(eqx.Module):
    """Adds the token before, within a segment."""

    fault: str = eqx.field(static=True)

    def init_cache(self, capacity):
        return jnp.zeros((1, 8))

    def __call__(self, x, *, mask=None, segment_ids=None, cache=None):
        if mask is not None and self.fault != "padding":
            x = jnp.where(mask[:, None], x, 0)
        before = jnp.concatenate([self.init_cache(0) if cache is None else cache, x[:-1]])
        if segment_ids is not None and self.fault != "packing":
            before = jnp.where((segment_ids == jnp.roll(segment_ids, 1))[:, None], before, 0)
        y = x + before
        if self.fault == "future":
            y = y - x.mean(0, keepdims=True)
        return y if cache is None else (y, x[:1] if self.fault == "cache" else x[-1:])


@pytest.mark.parametrize(
    ("fault", "accusation", "line"),
    [
        ("future", "sees later tokens", "x.mean(0"),
        slow("padding", "is changed by padding", "before = jnp.concatenate"),
        slow("packing", "is changed by packing", "before = jnp.concatenate"),
        slow("cache", "is wrong with its cache", "before"),
    ],
)
def test_a_fault_is_located(fault, accusation, line):
    with pytest.raises(
        Mismatch, match=f"^blocks.0.attention {accusation} on one device"
    ) as failure:
        assert_language_model(random_model(Model, lambda key: Mixing(fault)))
    assert line in str(failure.value).splitlines()[1]


@pytest.mark.slow
def test_the_sound_layer_passes_on_a_mesh():
    model = random_model(Model, lambda key: Mixing(""))
    found = assert_language_model(model, mesh(data=2, tensor=2), kernels=["cpu"])
    assert len({d.kind for d in found if d.mesh == "data=2,tensor=2"}) == 4


def test_what_a_model_does_not_offer_is_left_out():
    table = random_model(zoo.nn.Embedding, 20, 8)
    found = assert_language_model(
        lambda tokens: table.logits(table(tokens).cumsum(0)), mesh(data=2)
    )
    assert {d.kind for d in found} == {"output before later tokens"}
