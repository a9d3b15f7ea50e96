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
    slow,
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


def test_adapters_leave_a_half_precision_model_in_half_precision():
    model, x = (
        eqx.nn.MLP(12, 4, 8, 1, dtype="bfloat16", key=KEY),
        examples()["x"].astype(jax.numpy.bfloat16),
    )
    found = zoo.batched(zoo.lora.apply(model, "layers.*", 2, key=KEY))(x)
    assert found.dtype == "bfloat16"
    assert_equal(found, zoo.batched(model)(x))


def test_merging_refuses_a_layer_that_does_not_use_its_weight_plainly():
    class Masked(eqx.nn.Linear):
        def __call__(self, x, *, key=None):
            return jax.numpy.tril(self.weight) @ x

    adapted = zoo.lora.apply({"masked": Masked(4, 4, key=KEY)}, "masked", 2, key=KEY)
    adapted = eqx.tree_at(lambda m: m["masked"].b, adapted, replace_fn=lambda b: b + 1)
    with pytest.raises(zoo.UsageError, match="masked"):
        zoo.lora.merge(adapted)


def test_a_weight_that_another_module_sets_gets_no_adapter():
    layers = [eqx.nn.Linear(4, 4, key=key) for key in jax.random.split(KEY)]
    tied = eqx.nn.Shared(layers, lambda both: both[1].weight, lambda both: both[0].weight)
    for model, path in ((tied, "pytree.1"), (eqx.nn.WeightNorm(layers[0]), "layer")):
        with pytest.raises(zoo.UsageError, match=f"{path} cannot have an adapter"):
            zoo.lora.apply(model, "**", 2, key=KEY)


def test_loading_refuses_another_alpha(tmp_path):
    saved = zoo.lora.apply(stock(), "layers.*", 2, alpha=16, key=KEY)
    zoo.save_checkpoint(tmp_path, saved)
    assert_equal(zoo.load_checkpoint(tmp_path, like=saved), saved)
    with pytest.raises(zoo.UsageError, match=r"trained with alpha=16, but \S+layers.0 .* has 2"):
        zoo.load_checkpoint(tmp_path, zoo.lora.apply(stock(), "layers.*", 2, key=KEY))


def test_by_default_every_linear_layer_but_the_router_is_adapted():
    model = eqx.filter_eval_shape(zoo.lora.apply, llama("Mixtral", num_experts=2), key=KEY)
    names = {path.split(".")[-2] for path in zoo.splits_of(model) if path.endswith(".a")}
    assert names == {"query", "key", "value", "output"}
    model = eqx.filter_eval_shape(zoo.lora.apply, llama(), key=KEY)
    assert sum(path.endswith(".a") for path in zoo.splits_of(model)) == 7


@pytest.mark.ci
@pytest.mark.parametrize("tied", [False, slow(True)])
def test_a_token_with_an_untrained_row_is_learned(tied):
    """It shares its row with two spare tokens, from which no adapter could tell it."""
    model = llama(num_layers=1, tie_embeddings=tied)
    where = (lambda m: m.embedding.weight) if tied else (lambda m: m.head.weight)
    model = eqx.tree_at(where, model, replace_fn=lambda x: x.at[50:53].set(x[50]))
    model, text = zoo.lora.apply(model, rank=2, tokens=[51], key=KEY), np.array([[4, 5, 51]] * 2)
    options = {"trainable": zoo.lora.trainable(model)}
    on, loss = mesh(data=2, tensor=2), zoo.losses.language_modeling
    trainer, state = start(on, model, optax.adam(0.05), loss, **options)
    model = trainer.fit(state, [{"tokens": text}] * 20).model
    assert held(where(zoo.lora.merge(model))) == (48, 32)
    assert_close(forward(zoo.lora.merge(model), text, on), forward(model, text, on), atol=1e-4)
    assert jax.nn.softmax(forward(model, text, on)[0, 1])[51] > 0.9
