import equinox as eqx
import jax
import numpy as np
import pytest

import zoo
from tests.helpers import (
    KEY,
    TINY,
    assert_close,
    assert_equal,
    collectives,
    forward,
    held,
    mesh,
    recorded,
)
from zoo._train.flops import count_flops

X = np.random.default_rng(0).standard_normal((4, 12, 16), "f4")


def experts(count=4, **options):
    return zoo.nn.MixtureOfExperts(16, 32, count, key=KEY, **options)


def test_mixtral_still_matches_transformers():
    inputs, options, record = recorded(TINY / "mixtral/io.npz")
    on = mesh(expert=2, context=2, pipeline=2)
    model, kept = zoo.from_pretrained(TINY / "mixtral", on), options["mask"]
    assert held(model.blocks.layers.feed_forward.up) == (1, 2, 16, 24)
    assert_close(
        np.array(forward(model, inputs, on, **options))[kept], record["outputs"][kept], atol=2e-5
    )
    assert_equal(zoo.generate(model, inputs, 16), record["generated"])


@pytest.mark.parametrize(("capacity", "slots"), [(None, 12), (1.0, 6)])
def test_tokens_travel_by_all_to_all_and_no_weight_is_gathered(capacity, slots):
    found = collectives(experts(capacity_factor=capacity), X, mesh(data=2, expert=2, tensor=2))
    assert {c.kind for c in found} == {"all-to-all", "all-reduce"}
    there_and_back = [
        (c.axes, c.bytes) for c in found if c.kind == "all-to-all" and c.phase == "forward"
    ]
    assert there_and_back == [(("expert",), 4 * slots * 16 * 4)] * 2


def test_a_capacity_drops_the_latest_tokens_on_any_mesh():
    layer = zoo.to_host(experts(capacity_factor=0.5))
    expected = np.zeros_like(X)
    for x, y in zip(X, expected, strict=True):
        room = [3] * 4
        for token, out in zip(x, y, strict=True):
            scores = np.exp(layer.router.weight @ token)
            for e in (chosen := np.argsort(-scores)[:2]):
                gate, room[e] = layer.gate[e] @ token, room[e] - 1
                result = layer.down[e] @ (gate / (1 + np.exp(-gate)) * (layer.up[e] @ token))
                out += (room[e] >= 0) * scores[e] / scores[chosen].sum() * result
    for on in (mesh(), mesh(expert=4, context=2)):
        assert_close(forward(zoo.shard(layer, on), X, on), expected)
    assert_close(forward(eqx.nn.inference_mode(layer), X), forward(experts(), X))


def test_with_a_capacity_the_work_follows_top_k():
    few, many = (
        count_flops(jax.make_jaxpr(experts(n, capacity_factor=1.0))(X[0]).jaxpr) for n in (4, 12)
    )
    assert many < 1.1 * few


def test_a_count_that_does_not_divide_warns_with_both_numbers():
    with pytest.warns(zoo.ShardingWarning, match="size 4, which expert=3"):
        zoo.testing.assert_same_outputs(experts(), X, meshes=mesh(expert=3))
