import equinox as eqx
import jax
import numpy as np
import optax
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

X = np.random.default_rng(0).standard_normal((4, 12, 16), "f4")


def experts(count=4, **options):
    return zoo.nn.MixtureOfExperts(16, 32, count, key=KEY, **options)


@pytest.mark.slow
def test_mixtral_still_matches_transformers():
    inputs, options, record = recorded(TINY / "mixtral/io.npz")
    on = mesh(expert=2, context=2, pipeline=2)
    model, kept = zoo.from_pretrained(TINY / "mixtral", on), options["mask"]
    assert held(model.blocks.layers.feed_forward.up) == (1, 2, 16, 24)
    assert_close(
        np.array(forward(model, inputs, on, **options))[kept], record["outputs"][kept], atol=2e-5
    )
    assert_equal(zoo.generate(model, inputs, 16), record["generated"])


@pytest.mark.parametrize(("capacity", "slots"), [(None, 12), (0.5, 6)])
def test_tokens_travel_by_all_to_all_and_no_weight_is_gathered(capacity, slots):
    found = collectives(experts(capacity_factor=capacity), X, mesh(data=2, expert=2, tensor=2))
    assert {c.kind for c in found} == {"all-to-all", "all-reduce"}
    sent = [c for c in found if c.kind == "all-to-all" and c.phase == "forward"]
    assert {c.axes for c in sent} == {("expert",)}
    # To each of two devices: the tokens there and back, and their two choices and shares there.
    assert sum(c.bytes for c in sent) == 2 * slots * (16 + 16 + 2 + 2) * 4


@pytest.mark.slow
def test_under_context_a_capacity_moves_only_counts():
    x = np.zeros((4, 64, 16), "f4")
    found = collectives(experts(capacity_factor=1.0), x, mesh(context=2), phase="forward")
    assert 0 < sum(c.bytes for c in found) <= 2 * 4 * 4 * 4 + 4  # of 4 experts in 4 rows


@pytest.mark.slow
def test_the_work_is_near_the_ideal_and_expert_divides_it():
    layer = eqx.filter_eval_shape(zoo.nn.MixtureOfExperts, 256, 512, 64, 4, key=KEY)
    ideal = 7 * 2 * 8 * 256 * 4 * 256 * 512  # three products, and four for the weights' gradients

    def work(mapping, on):
        trainer = zoo.Trainer(lambda m, x, key: (mapping(m)(x) ** 2).sum(), optax.sgd(0.1), on)
        return zoo.explain(trainer, layer, np.zeros((8, 256, 256), "f4")).device_flops

    assert ideal < work(zoo.batched, mesh()) == work(jax.vmap, mesh()) < 1.7 * ideal
    assert work(zoo.batched, mesh(expert=4)) < 1.7 * ideal / 4


@pytest.mark.slow
def test_one_token_reads_only_its_own_experts():
    layer = zoo.to_host(experts(8))
    others = np.argsort(layer.router.weight @ X[0, 0])[:-2]
    spoiled = zoo.to_host(experts(8))
    for weight in (spoiled.gate, spoiled.up, spoiled.down):
        weight[others] = np.nan
    assert_equal(forward(spoiled, X[:1, :1]), forward(layer, X[:1, :1]))


@pytest.mark.slow
def test_inside_a_users_shard_map():
    def gradient(call):
        return eqx.filter_jit(eqx.filter_grad(lambda layer: (call(layer) ** 2).sum()))(experts())

    def in_shards(layer):
        return jax.shard_map(jax.vmap(layer), in_specs=jax.P("data"), out_specs=jax.P("data"))(X)

    with jax.set_mesh(mesh(data=2)):
        found = gradient(in_shards)
    assert_close(found, gradient(lambda layer: jax.vmap(layer)(X)))


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_count_that_does_not_divide_warns_with_both_numbers():
    with pytest.warns(zoo.ShardingWarning, match="size 4, which expert=3"):
        zoo.testing.assert_same_outputs(experts(), X, meshes=mesh(expert=3))


@pytest.mark.slow
def test_the_exchange_does_not_grow_with_the_axis():
    def sent(ways):
        x = np.zeros((ways, 64, 16), "f4")
        found = collectives(experts(8, top_k=1), x, mesh(expert=ways), phase="forward")
        return max(c.bytes / c.count for c in found if c.kind == "all-to-all" and c.count)

    assert sent(8) == sent(4) == sent(2)


@pytest.mark.slow
def test_no_token_is_dropped_when_all_choose_one_expert():
    layer, x = zoo.to_host(experts(8, top_k=1)), np.abs(X)
    layer.router.weight[5] = 1
    assert (np.argmax(x @ layer.router.weight.T, -1) == 5).all()
    gradient = eqx.filter_jit(eqx.filter_value_and_grad(lambda m: (zoo.batched(m)(x) ** 2).sum()))
    with jax.set_mesh(on := mesh(expert=4)):
        found = gradient(zoo.shard(layer, on))
    assert_close(found, gradient(layer))
