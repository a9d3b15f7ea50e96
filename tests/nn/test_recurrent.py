import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import zoo
from tests.helpers import KEY, assert_close, collectives, held, mesh, random_model, slow
from zoo import nn
from zoo._kernels import FORGET, Steps, delta_rule

LAYERS = {
    "delta": lambda: random_model(nn.GatedDeltaNet, 16, 4, 2, 8, 8),
    "conv": lambda: random_model(nn.GatedShortConv, 16, 3, True),
}


def recurrence(q, k, v, rates, log_decays):
    """In float64, from the definition."""
    state, outputs = np.zeros((k.shape[1], k.shape[2], v.shape[2])), []
    for t in range(len(q)):
        for h, memory in enumerate(state):
            memory *= np.exp(np.float64(log_decays[t, h]))
            memory += rates[t, h] * np.outer(k[t, h], v[t, h] - k[t, h] @ memory)
        outputs.append(np.einsum("hk,hkv->hv", q[t], state))
    return np.stack(outputs), state


@pytest.mark.parametrize("repeated", [False, True])
def test_chunks_equal_the_recurrence(repeated):
    """One key again and again, with nothing forgotten, is the worst case for a chunk's inverse."""
    random = np.random.default_rng(0)
    q, k, v = random.standard_normal((3, 150, 2, 8), np.float32)
    k = np.broadcast_to(k[:1], k.shape) if repeated else k
    k = k / np.linalg.norm(k, axis=-1, keepdims=True)
    rates, log_decays = random.random((2, 150, 2), np.float32)
    rates, log_decays = (0 * rates + 1, 0 * log_decays) if repeated else (rates, -log_decays / 5)
    log_decays[[64, 100]] = FORGET
    steps = Steps(q, k, v, rates, log_decays)
    found = jax.jit(delta_rule)(steps, jnp.zeros((2, 8, 8)))
    assert_close(found, recurrence(*steps), atol=2e-5)


@pytest.mark.parametrize("name", LAYERS)
def test_padding_packing_and_the_cache_change_nothing(name):
    layer, call = LAYERS[name](), eqx.filter_jit(lambda layer, x, **options: layer(x, **options))
    x, other = np.random.default_rng(0).standard_normal((2, 70, 16), np.float32)
    alone, both = call(layer, x), np.concatenate([other, x])
    later = np.arange(140) >= 70
    packed = call(layer, both, mask=later | True, segment_ids=1 - later)
    assert_close(packed[70:], alone, atol=1e-5)
    both[:70] = np.nan
    assert_close(call(layer, both, mask=later, segment_ids=0 * later)[70:], alone, atol=1e-5)

    cache = layer.init_cache(1)
    first, cache = call(layer, x[:68], cache=cache)
    second, cache = call(layer, x[68:69], cache=cache)
    third, cache = call(layer, x[69:], cache=cache)
    assert_close(np.concatenate([first, second, third]), alone, atol=1e-5)
    assert jax.tree.map(np.shape, cache) == jax.tree.map(np.shape, layer.init_cache(10_000))


def test_no_gradient_passes_between_packed_texts():
    layer, x = LAYERS["delta"](), np.random.default_rng(0).standard_normal((20, 16), np.float32)
    segments = np.repeat([0, 1], 10)
    gradient = jax.jit(jax.grad(lambda x: layer(x, segment_ids=segments)[10:].sum()))(x)
    assert not np.any(gradient[:10]) and np.all(np.abs(gradient[10:]).sum(1) > 0)


@pytest.mark.slow
def test_the_work_and_the_memory_grow_with_the_length():
    def costs(length):
        x = jax.ShapeDtypeStruct((1, length, 16), "f4")
        loss = lambda model, x, key: zoo.batched(model)(x).sum()  # noqa: E731
        trainer = zoo.Trainer(loss, optax.sgd(0.1), mesh())
        report = zoo.explain(trainer, LAYERS["delta"](), x)
        return np.array([report.memory.temporaries, report.flops])

    assert np.all(costs(16_384) < 8.5 * costs(2048))


@pytest.mark.parametrize("name", [slow("delta"), "conv"])
def test_context_never_gathers_the_sequence(name):
    x, on = np.zeros((2, 256, 16), "f4"), mesh(context=2, tensor=2)
    a_key_head_each = random_model(nn.GatedDeltaNet, 16, 4, 4, 8, 8)
    layer = zoo.shard(a_key_head_each if name == "delta" else LAYERS[name](), on)
    assert held(layer.value.weight)[0] == len(layer.value.weight) // 2
    gathers = [c.bytes for c in collectives(layer, x, on) if c.kind == "all-gather"]
    assert max(gathers, default=0) < x.nbytes / 4


def test_a_mask_of_earlier_tokens_is_refused():
    layer = nn.ShortConv(4, key=KEY)
    with pytest.raises(zoo.UsageError, match=r"mask must have shape \(1,\)"):
        layer(np.ones((1, 4)), mask=np.ones(9, bool), cache=layer.init_cache(9))
