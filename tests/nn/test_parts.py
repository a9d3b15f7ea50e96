"""A layer calls its parts as they are written, whoever wrote them, or refuses them."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import zoo
from tests.helpers import (
    KEY,
    assert_close,
    on_random_weights,
)


@pytest.mark.slow
def test_a_stock_sequential_in_a_block_does_not_mix_tokens():
    feed_forward = eqx.nn.Sequential([eqx.nn.Linear(8, 8, key=KEY), eqx.nn.Lambda(jax.nn.gelu)])
    block = zoo.nn.Block(
        zoo.nn.Attention(8, 2, causal=True, key=KEY),
        feed_forward,
        zoo.nn.RMSNorm(8),
        zoo.nn.RMSNorm(8),
    )
    x = jax.random.normal(KEY, (8, 8))  # as many tokens as features
    np.testing.assert_allclose(block(x)[0], block(x.at[-1].add(1))[0], atol=1e-6)


def test_a_stack_does_not_truncate_to_an_integer_input():
    stack = zoo.nn.Stack(lambda key: eqx.nn.Linear(4, 4, key=key), 2, key=KEY)
    np.testing.assert_allclose(stack(jnp.ones(4, int)), stack(jnp.ones(4)), atol=1e-6)


class Shifted(eqx.Module):
    """Mixes each token with the one before, which no cache of keys and values would hold."""

    inner: eqx.Module

    def __call__(self, x):
        return self.inner(x + jnp.pad(x, [(1, 0), (0, 0)])[:-1])


def test_a_subclass_of_the_experts_is_called_and_keeps_its_loss():
    class Silent(zoo.nn.MixtureOfExperts):
        def __call__(self, x, **kwargs):
            return 0 * x

    x, norm = jax.random.normal(KEY, (6, 8)), zoo.nn.RMSNorm(8)
    experts = on_random_weights(lambda: Silent(8, 8, 4, key=KEY))
    y, loss = eqx.filter_jit(zoo.nn.Block(jnp.zeros_like, experts, norm, norm).with_loss)(x)
    assert_close((y, loss), (x, eqx.filter_jit(experts.with_loss)(norm(x))[1]))
    assert isinstance(experts, zoo.nn.HasAuxiliaryLoss)


def test_stock_layers_inside_ours_do_not_mix_tokens():
    x, linear = jax.random.normal(KEY, (8, 8)), eqx.nn.Linear(8, 8, key=KEY)
    layer = eqx.tree_at(lambda f: f.up, zoo.nn.FeedForward(8, 8, key=KEY), linear)
    for model in (layer, zoo.lora.apply(layer, "up", key=KEY)):
        assert_close(eqx.filter_jit(model)(x), jax.vmap(layer)(x), atol=1e-5)


def test_a_block_refuses_what_it_would_misuse():
    linear, norm, x = eqx.nn.Linear(8, 8, key=KEY), zoo.nn.RMSNorm(8), jnp.ones((8, 8))
    with pytest.raises(zoo.UsageError, match="takes one vector"):
        zoo.nn.Block(norm, lambda vector: linear(vector), norm, norm)(x)
    with pytest.raises(zoo.UsageError, match="Shifted takes no `mask`"):
        zoo.nn.Block(Shifted(norm), norm, norm, norm)(x, mask=np.ones(8, bool))


def test_a_stack_does_not_round_to_a_narrower_input():
    stack = zoo.nn.Stack(lambda key: eqx.nn.Linear(4, 4, key=key), 2, key=KEY)
    x = jnp.ones(4, jnp.bfloat16)
    assert_close(stack(x), stack[1](stack[0](x)))
