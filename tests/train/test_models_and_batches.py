"""Models and losses that work in plain Equinox work in the Trainer, with the same results."""

import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import zoo

KEY = jax.random.key(0)
X, Y = np.random.default_rng(0).standard_normal((2, 16, 8), "f4")


def trained(model, loss, optimizer, batches, mesh):
    trainer = zoo.Trainer(loss, optimizer, mesh)
    return trainer.fit(trainer.init(model, key=KEY), batches).model


def plainly_trained(model, loss, optimizer, batches):
    opt_state = optimizer.init(eqx.filter(model, eqx.is_inexact_array))
    gradient = eqx.filter_jit(eqx.filter_grad(loss))
    for step, batch in enumerate(batches):
        updates, opt_state = optimizer.update(
            gradient(model, batch, jax.random.fold_in(KEY, step)), opt_state
        )
        model = eqx.apply_updates(model, updates)
    return model


def assert_close(found, expected, atol=1e-5):
    for x, y in zip(
        *(jax.tree.leaves(eqx.filter(t, eqx.is_array)) for t in (found, expected)), strict=True
    ):
        np.testing.assert_allclose(x, y, rtol=1e-4, atol=atol, equal_nan=False)


def test_complex_weights_descend():
    model, x = eqx.nn.Linear(8, 1, use_bias=False, dtype=jnp.complex64, key=KEY), X + 1j * Y
    solution = np.complex64(np.linspace(-1, 1, 8) + 0.5j)[None]

    def loss(model, batch, key):
        return (abs(zoo.batched(model)(batch[0]) - batch[1]) ** 2).mean()

    found = trained(
        model, loss, optax.adam(0.05), [(x, x @ solution.T)] * 300, zoo.make_mesh(data=2)
    )
    assert_close(found.weight, solution, atol=1e-3)


@pytest.mark.slow
def test_stock_rotary_positions_train_on_one_mesh_after_another():
    # Equinox keeps one table for each size, made on first use. No other test may use this size.
    model = eqx.nn.Sequential([zoo.nn.Linear(8, 14, key=KEY), eqx.nn.RotaryPositionalEmbedding(14)])

    def loss(model, x, key):
        return ((jax.vmap(model)(x) - 1) ** 2).mean()

    batches = [X.reshape(4, 4, 8)] * 2
    found = [trained(model, loss, optax.sgd(0.1), batches, zoo.make_mesh(data=n)) for n in (2, 4)]
    assert_close(found, [plainly_trained(model, loss, optax.sgd(0.1), batches)] * 2)


def test_an_ensemble_splits_along_its_members():
    members = eqx.filter_vmap(lambda key: eqx.nn.MLP(8, 8, 16, 1, key=key))(
        jax.random.split(KEY, 4)
    )

    def loss_with(over_batch):
        return lambda members, batch, key: eqx.filter_vmap(
            lambda m: (over_batch(m)(batch[0]) - batch[1]) ** 2
        )(members).mean()

    split = zoo.annotate(members, {"**.weight": zoo.Split("tensor", None, None)})
    found = trained(
        split, loss_with(zoo.batched), optax.sgd(0.1), [(X, Y)] * 2, zoo.make_mesh(data=2, tensor=4)
    )
    assert_close(found, plainly_trained(members, loss_with(jax.vmap), optax.sgd(0.1), [(X, Y)] * 2))
    assert found.layers[0].weight.addressable_shards[0].data.shape == (1, 16, 8)


@pytest.mark.slow
def test_the_fields_of_a_batch_may_differ_in_length():
    def loss(model, batch, key):
        slope = jax.vmap(jax.grad(model))(batch["interior"])
        return ((slope - 1) ** 2).mean() + (jax.vmap(model)(batch["boundary"]) ** 2).mean()

    model, batches = (
        eqx.nn.MLP(8, "scalar", 16, 1, jnp.tanh, key=KEY),
        [{"interior": X, "boundary": Y[:4]}] * 3,
    )
    found = trained(model, loss, optax.sgd(0.1), batches, zoo.make_mesh(data=8))
    assert_close(found, plainly_trained(model, loss, optax.sgd(0.1), batches))


def test_a_loss_that_draws_its_own_points_needs_no_batch():
    def loss(model, batch, key):
        x = jax.random.normal(key, (16, 8))
        return ((jax.vmap(model)(x) - jnp.sin(x)) ** 2).mean()

    model, trainer = (
        eqx.nn.Linear(8, 8, key=KEY),
        zoo.Trainer(loss, optax.sgd(0.1), zoo.make_mesh(data=2)),
    )
    state, _ = trainer.step(trainer.init(model, key=KEY), None)
    assert_close(
        trainer.fit(state, [None] * 3).model,
        plainly_trained(model, loss, optax.sgd(0.1), [None] * 4),
    )


def test_a_loss_that_asks_for_the_step_is_given_it():
    def loss(model, batch, key, step):  # state.step, which counts from 0 as optax's schedules do
        return model.bias.sum() * step

    model, trainer = (
        eqx.nn.Linear(8, 8, key=KEY),
        zoo.Trainer(loss, optax.sgd(1.0), zoo.make_mesh(data=2)),
    )
    state, _ = trainer.step(trainer.init(model, key=KEY), X)
    state = trainer.fit(state, [X] * 4)
    assert_close(state.model.bias, model.bias - (0 + 1 + 2 + 3 + 4))
    assert trainer.evaluate(state, [X])["loss"] == pytest.approx(
        5 * float(state.model.bias.sum()), rel=1e-5
    )


@pytest.mark.parametrize("axis", ["expert", "pipeline"])
@pytest.mark.slow
def test_each_example_can_take_its_own_gradient(axis):
    if axis == "expert":
        model = zoo.nn.MixtureOfExperts(8, 16, 4, key=KEY)
    else:
        model = zoo.nn.Stack(lambda key: zoo.nn.FeedForward(8, 16, key=key), 2, key=KEY)

    def slope(model):
        return jax.grad(lambda x: (model(x) ** 2).sum())

    x, mesh = X.reshape(4, 4, 8), zoo.make_mesh(data=1, **{axis: 2})
    expected, placed = (
        eqx.filter_jit(lambda model: jax.vmap(slope(model))(x))(model),
        zoo.shard(model, mesh),
    )
    with jax.set_mesh(mesh):
        found = eqx.filter_jit(lambda model, x: zoo.batched(slope(model))(x))(placed, x)
    assert_close(found, expected)


def test_a_block_takes_stock_attention_or_says_what_to_do():
    attention, feed_forward = (
        eqx.nn.MultiheadAttention(2, 8, key=KEY),
        zoo.nn.FeedForward(8, 16, key=KEY),
    )
    norm = zoo.nn.RMSNorm(8)
    middle = X + attention(norm(X), norm(X), norm(X))
    try:
        found = zoo.nn.Block(attention, feed_forward, norm, norm)(X)
    except ValueError as error:
        assert re.search(r"zoo\.nn\.Attention|[Ww]rap", str(error))
    else:
        assert_close(found, middle + feed_forward(norm(middle)))


def two_means(model, batch, key):
    return sum((jax.vmap(model)(x) ** 2).mean() for x in batch.values())


@pytest.mark.parametrize("accumulation_steps", [1, 2])
def test_fields_of_two_lengths_keep_their_own_means(accumulation_steps):
    model, batch = eqx.nn.Linear(8, 8, key=KEY), {"long": X, "short": Y[:6]}
    trainer = zoo.Trainer(
        two_means, optax.sgd(0.1), zoo.make_mesh(data=4), accumulation_steps=accumulation_steps
    )
    state = trainer.init(model, key=KEY)
    other = {"long": Y[:8], "short": X[:4]}
    expected = (16 * two_means(model, batch, None) + 8 * two_means(model, other, None)) / 24
    assert trainer.evaluate(state, [batch, other])["loss"] == pytest.approx(
        float(expected), rel=1e-5
    )
    found = trainer.fit(state, [batch] * 2).model
    assert_close(found, plainly_trained(model, two_means, optax.sgd(0.1), [batch] * 2))


@pytest.mark.slow
def test_with_no_batch_each_microbatch_is_another_draw():
    def loss(model, batch, key):
        return (model(jax.random.normal(key, (8,))) ** 2).mean()

    def of_three(model, batch, key):
        return sum(loss(model, None, own) for own in jax.random.split(key, 3)) / 3

    model = eqx.nn.Linear(8, 8, key=KEY)
    trainer = zoo.Trainer(loss, optax.sgd(0.1), zoo.make_mesh(data=2), accumulation_steps=3)
    state = trainer.fit(trainer.init(model, key=KEY), [None] * 2)
    assert_close(state.model, plainly_trained(model, of_three, optax.sgd(0.1), [None] * 2))
    expected = of_three(state.model, None, KEY)
    assert trainer.evaluate(state, [None])["loss"] == pytest.approx(float(expected), rel=1e-5)
    assert zoo.explain(trainer, model, None).flops > 0


def test_each_batch_of_an_evaluation_draws_its_own_noise():
    def loss(model, x, key):
        return jax.random.uniform(key, (len(x),)).mean()

    trainer = zoo.Trainer(loss, optax.sgd(0.1), zoo.make_mesh(data=1))
    for key in (KEY, jax.random.PRNGKey(0)):
        state = trainer.init(eqx.nn.Linear(8, 8, key=KEY), key=key)
        found = trainer.evaluate(state, [X[:2]] * 200)
        assert found["loss"] == pytest.approx(0.5, abs=0.05)  # the first two draws average 0.96
        assert trainer.evaluate(state, [X[:2]] * 200) == found


@pytest.mark.parametrize("accumulation_steps", [1, 2])
def test_a_microbatch_of_padding_leaves_a_running_mean_alone(accumulation_steps):
    def loss(model, batch, key, state):
        x, real = batch
        value = zoo.batched(model)(x)[:, 0].mean(where=real)
        return zoo.Loss(value, real.sum(), state=0.5 * state + 0.5 * x[:, 0].mean(where=real))

    trainer = zoo.Trainer(loss, optax.sgd(0.1), zoo.make_mesh(data=2), accumulation_steps)
    state = trainer.init(eqx.nn.Linear(8, 8, key=KEY), key=KEY, model_state=jnp.zeros(()))
    state, _ = trainer.step(state, (X, np.arange(16) < 8))
    assert float(state.model_state) == pytest.approx(0.5 * X[:8, 0].mean())


def test_weights_that_a_finite_loss_made_nan_are_not_saved(tmp_path):
    def loss(model, x, key):
        return jnp.linalg.norm(zoo.batched(model)(x), axis=-1).mean()

    trainer = zoo.Trainer(loss, optax.sgd(0.1), zoo.make_mesh(data=2))
    model = eqx.nn.Linear(8, 8, use_bias=False, key=KEY)
    state = trainer.init(model, key=KEY)
    with pytest.raises(FloatingPointError, match="weights are NaN after step 2"):
        trainer.fit(state, [X, 0 * X], checkpoint_dir=tmp_path, checkpoint_every=1)
    assert np.isfinite(zoo.load_checkpoint(tmp_path, like=model).weight).all()


class Dropped(eqx.Module):
    dropout: eqx.nn.Dropout

    def __call__(self, x, key):
        return self.dropout(x, key=key)


def test_batched_takes_a_key_in_the_ways_that_vmap_does():
    model, keys = Dropped(eqx.nn.Dropout(0.5)), jax.random.split(KEY, len(X))
    expected = jax.vmap(model)(X, keys)
    for call in (
        zoo.batched(model),
        zoo.batched(model.__call__),
        zoo.batched(lambda x, key: model(x, key)),
    ):
        for key in (KEY, keys):
            np.testing.assert_array_equal(call(X, key), expected)
            np.testing.assert_array_equal(call(X, key=key), expected)
    np.testing.assert_array_equal(zoo.batched(model)(X, key=jax.random.key_data(keys)), expected)
    np.testing.assert_array_equal(zoo.batched(eqx.nn.inference_mode(model))(X, key=None), X)


def test_an_inference_switch_that_cannot_be_set_is_named():
    class Fixed(eqx.nn.Linear):
        def inference(self, x):
            return self(x).argmax()

    trainer = zoo.Trainer(lambda model, x, key: x.mean(), optax.sgd(0.1), zoo.make_mesh(data=1))
    with pytest.raises(zoo.UsageError, match="rename any such method"):
        trainer.evaluate(trainer.init(Fixed(8, 8, key=KEY), key=KEY), [X])
