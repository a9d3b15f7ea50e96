import equinox as eqx
import jax
import numpy as np
import optax
import pytest

import zoo
from tests.helpers import (
    KEY,
    arrays,
    assert_close,
    assert_equal,
    examples,
    forward,
    held,
    llama,
    loss_fn,
    mesh,
    mlp,
    start,
    tokens,
)


def stock():
    return zoo.annotate(
        eqx.nn.MLP(12, 4, 8, 1, key=KEY), {"*.0.weight": zoo.COLUMN, "*.1.weight": zoo.ROW}
    )


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.slow
def test_only_adapters_train_and_merging_keeps_the_outputs(stacked):
    on = mesh(data=2, tensor=2)
    if stacked:
        model, patterns, loss = (
            llama(),
            ["**.query", "**.down.weight"],
            zoo.losses.language_modeling,
        )
        batch = {"tokens": (x := tokens(4, 8))}
    else:
        model, patterns, loss, batch, x = stock(), "layers.*", loss_fn, examples(), examples()["x"]
    adapted = zoo.lora.apply(model, patterns, rank=3, alpha=6, key=KEY)
    before = forward(model, x)
    assert_close(forward(adapted, x), before)
    trainer, state = start(
        on, adapted, optax.adamw(0.05), loss, trainable=zoo.lora.trainable(adapted)
    )
    for _ in range(2):
        state, _ = trainer.step(state, batch)
    assert [3 in moment.shape for moment in arrays(state.opt_state[0].mu)] == [True] * 4
    frozen = eqx.filter(state.model, zoo.lora.trainable(adapted), inverse=True)
    assert_equal(frozen, model)
    after, merged = forward(state.model, x, on), zoo.lora.merge(state.model)
    assert not np.allclose(after, before, atol=1e-2)
    assert jax.tree.structure(merged) == jax.tree.structure(model)
    assert_close(forward(merged, x, on), after, atol=2e-5)


def test_adapters_inherit_the_split():
    first, second = zoo.shard(zoo.lora.apply(stock(), "**", 3, key=KEY), mesh(tensor=2)).layers
    assert [held(x) for x in (first.a, first.b, second.a, second.b)] == [
        (3, 12),
        (4, 3),
        (3, 4),
        (4, 3),
    ]


def test_mistakes():
    with pytest.raises(ValueError, match="matches no linear layer"):
        zoo.lora.apply(mlp(), "**.query", key=KEY)
    with pytest.raises(ValueError, match="already has an adapter"):
        zoo.lora.apply(zoo.lora.apply(mlp(), "**", key=KEY), "**", key=KEY)
    with pytest.raises(ValueError, match="no adapter"):
        zoo.lora.trainable(mlp())


@pytest.mark.slow
def test_our_mlp():
    x = examples()["x"]
    assert_close(forward(zoo.lora.apply(mlp(), "**", key=KEY), x), forward(mlp(), x))


@pytest.mark.slow
def test_a_new_head_keeps_adapters():
    model = zoo.lora.apply(llama("BERT"), "**.query", key=KEY)
    assert_equal(zoo.models.with_classes(model, "ab", key=KEY).blocks, model.blocks)
