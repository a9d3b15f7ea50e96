"""The Trainer on a mesh, against plain Equinox and optax, which share none of its code."""

import equinox as eqx
import jax
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import zoo
from tests.helpers import KEY, assert_close, draws, examples, forward, random_model
from zoo.testing import strategies

pytestmark = pytest.mark.filterwarnings("ignore::zoo.ShardingWarning")
MESHES = strategies.meshes(min_devices=2, axes=["data", "tensor", "fsdp"])


@given(
    MESHES,
    st.lists(strategies.splits(), min_size=2, max_size=2),
    st.sampled_from([2, 1, 3]),
    st.data(),
)
@draws(6)
def test_steps_on_a_masked_batch_equal_plain_equinox(count, on, splits, parts, data):
    width, size = data.draw(strategies.sizes(mesh=on)), 4 + data.draw(strategies.sizes(16, mesh=on))
    model = random_model(zoo.models.MLP, [24, width, 4], splits=splits)
    batch = examples(size, 24) | {"mask": np.arange(size) < 0.7 * size}
    optimizer = optax.sgd(0.1, momentum=0.9)

    def loss_fn(model, batch, key):
        return zoo.losses.classification(zoo.batched(model)(batch["x"]), batch["y"], batch["mask"])

    @jax.jit
    def plain_step(layers, opt_state):
        def loss(layers):
            hidden = jax.nn.swish(batch["x"] @ layers[0].weight.T + layers[0].bias[None])
            logits = hidden @ layers[1].weight.T + layers[1].bias[None]
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"])
            return losses.mean(where=batch["mask"])

        updates, opt_state = optimizer.update(jax.grad(loss)(layers), opt_state)
        return optax.apply_updates(layers, updates), opt_state

    expected = model.layers, jax.jit(optimizer.init)(model.layers)
    for _ in range(3):
        expected = plain_step(*expected)
    trainer = zoo.Trainer(loss_fn, optimizer, on, accumulation_steps=parts)
    assert_close(
        trainer.fit(trainer.init(model, key=KEY), [batch] * 3).model, expected[0], atol=1e-5
    )
    count()


@given(strategies.meshes(min_devices=2, axes=["data", "fsdp", "pipeline"]), st.integers(2, 9))
@draws(5)
def test_each_example_and_layer_has_its_own_dropout(count, on, size):
    def noise(key):
        return eqx.nn.Sequential([zoo.nn.RMSNorm(256), eqx.nn.Dropout(0.5)])

    stack = zoo.shard(random_model(zoo.nn.Stack, noise, 2), on)
    kept = np.array(forward(stack, np.ones((size, 256), "f4"), on, key=KEY)) != 0
    assert len({row.tobytes() for row in kept}) == size
    assert abs(kept.mean() - 0.25) < 0.1  # with one mask for both layers, 0.5
    count()
