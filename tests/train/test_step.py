import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import zoo
from tests.helpers import (
    KEY,
    arrays,
    assert_close,
    assert_equal,
    cross_entropy,
    examples,
    held,
    loss_fn,
    mesh,
    mlp,
    plain_training,
    start,
)

BATCHES = [examples(seed=seed) for seed in range(4)]


def trained(on, batches=BATCHES, **options):
    trainer, state = start(on, **options)
    for batch in batches:
        state, _ = trainer.step(state, batch)
    return state


def matrices(params):
    return jax.tree.map(lambda x: x.ndim > 1, params)


OPTIMIZERS = {
    "adamw": optax.adamw(1e-2),
    "adafactor": optax.adafactor(1e-2, min_dim_size_to_factor=4),
    "muon": optax.contrib.muon(1e-2),
    "multisteps": optax.MultiSteps(optax.adam(1e-2), 2),
    "mask function": optax.adamw(1e-2, weight_decay=0.5, mask=matrices),
    "mask tree": optax.adamw(
        1e-2, weight_decay=0.5, mask=matrices(eqx.filter(mlp(), eqx.is_array))
    ),
    "plateau": optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau(patience=1)),
    "injected": optax.inject_hyperparams(optax.adam)(optax.linear_schedule(1e-2, 0, 9)),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.slow
def test_optimizers_on_split_weights_equal_plain_optax(name):
    state = trained(mesh(data=2, tensor=4), optimizer=OPTIMIZERS[name])
    assert_close(state.model, plain_training(mlp(), OPTIMIZERS[name], BATCHES), atol=1e-5)
    like_first = [
        x for x in jax.tree.leaves((state.model, state.opt_state)) if np.shape(x) == (24, 12)
    ]
    assert {held(x) for x in like_first} == {(6, 12)}


@pytest.mark.slow
def test_a_line_search_gets_what_it_needs():
    trainer, state = start(mesh(data=2, tensor=2), optimizer=optax.lbfgs())
    losses = []
    for _ in range(6):
        state, metrics = trainer.step(state, BATCHES[0])
        losses.append(float(metrics["loss"]))
    assert losses == sorted(losses, reverse=True) and losses[-1] < losses[0] / 2


@pytest.mark.parametrize(("size", "parts"), [(13, 1), (1, 1), (16, 4), (13, 4), (2, 5)])
@pytest.mark.slow
def test_any_batch_size_with_any_accumulation(size, parts):
    batches = [examples(size), examples(size, seed=1)]
    state = trained(mesh(data=4), batches, accumulation_steps=parts)
    assert_close(state.model, plain_training(mlp(), optax.sgd(0.1), batches))


def masked_loss(model, batch, key):
    errors = (zoo.batched(model)(batch["x"]) ** 2) * batch["mask"]
    return zoo.Loss(errors.sum() / batch["mask"].sum(), weight=batch["mask"].sum())


@pytest.mark.slow
def test_unequal_microbatches_with_an_empty_one_give_the_full_gradient():
    valid = np.repeat([4, 0, 1, 3], 4)
    batch = {"x": examples()["x"], "mask": np.arange(4) < valid[:, None]}
    value, grads = eqx.filter_value_and_grad(lambda m: masked_loss(m, batch, None).value)(mlp())
    trainer, state = start(mesh(data=2, tensor=2), loss=masked_loss, accumulation_steps=4)
    state, metrics = trainer.step(state, batch)
    assert_close(metrics["loss"], value)
    assert_close(state.model, eqx.apply_updates(mlp(), optax.tree.scale(-0.1, grads)))


def test_a_batch_with_no_valid_item_changes_nothing():
    batch = {"x": examples()["x"], "mask": np.zeros((16, 4), bool)}
    assert_equal(trained(mesh(data=2), [batch], loss=masked_loss).model, mlp())


@pytest.mark.parametrize("model", [mlp(), eqx.nn.MLP(12, 4, 24, 1, key=KEY)])
def test_bf16_compute_over_float32_weights(model):
    def loss(model, batch, key):
        logits = zoo.batched(model)(batch["x"])
        assert batch["x"].dtype == jnp.float32
        return cross_entropy(logits, batch["y"])

    state = trained(mesh(data=2), model=model, loss=loss, compute_dtype=jnp.bfloat16)
    assert {x.dtype for x in arrays(state.model)} == {np.dtype("float32")}
    exact = plain_training(model, optax.sgd(0.1), BATCHES)
    assert_close(state.model, exact, atol=2e-3)
    assert not np.allclose(state.model.layers[0].weight, exact.layers[0].weight, 0, 1e-6)


def test_frozen_weights_stay_and_have_no_optimizer_state():
    head = eqx.tree_at(lambda m: m.layers[2].weight, jax.tree.map(lambda _: False, mlp()), True)
    state = trained(mesh(tensor=2), optimizer=optax.adamw(0.1), trainable=head)
    assert_equal(state.model.layers[:2], mlp().layers[:2])
    assert not np.allclose(state.model.layers[2].weight, mlp().layers[2].weight)
    assert [x.shape for x in arrays(state.opt_state)] == [(), (4, 16), (4, 16)]


class Masks(eqx.Module):
    weight: jax.Array = zoo.param(zoo.COLUMN)

    def __call__(self, x, *, key):
        return eqx.nn.Dropout(0.5)(zoo.constrain(self.weight[x], zoo.Split("tensor")), key=key)


@pytest.mark.slow
def test_dropout_masks_are_the_same_on_every_mesh_and_differ_by_example_and_step():
    def masks(on):
        # Example i reads row i, so its mask is where that row's gradient is not zero.
        trainer = zoo.Trainer(
            lambda m, x, key: zoo.batched(m)(x, key=key).sum(), optax.trace(0), on
        )
        state, found = trainer.init(Masks(jnp.ones((12, 48))), key=KEY), []
        for _ in range(2):
            state, _ = trainer.step(state, np.arange(12))
            found.extend(np.array(state.opt_state.trace.weight))
        return np.stack(found)

    expected = masks(mesh())
    assert len(np.unique(expected, axis=0)) == 24
    for sizes in ({"data": 8}, {"data": 2, "tensor": 3}, {"fsdp": 2, "tensor": 4}):
        assert_equal(masks(mesh(**sizes)), expected)


class Normed(eqx.Module):
    linear: zoo.nn.Linear
    norm: eqx.nn.BatchNorm

    def __init__(self):
        self.linear = zoo.nn.Linear(12, 4, split=zoo.COLUMN, key=KEY)
        self.norm = eqx.nn.BatchNorm(4, "batch", mode="batch")

    def __call__(self, x, state):
        return self.norm(self.linear(x), state)


def stateful_loss(model, batch, key, state):
    logits, state = zoo.batched(model)(batch["x"], state)
    return zoo.Loss(cross_entropy(logits, batch["y"]), state=state)


@pytest.mark.parametrize("parts", [1, 2])
def test_model_state_sees_the_global_batch(parts):
    model, model_state = eqx.nn.make_with_state(Normed)()
    options = {"loss": stateful_loss, "model_state": model_state, "accumulation_steps": parts}
    trainer, state = start(mesh(data=4, tensor=2), model, **options)
    state, _ = trainer.step(state, BATCHES[0])
    for x in np.split(BATCHES[0]["x"], parts):
        _, model_state = jax.vmap(model, (0, None), (0, None), axis_name="batch")(x, model_state)
    assert_close(state.model_state, model_state)
    assert np.isfinite(trainer.evaluate(state, BATCHES)["loss"])


@pytest.mark.slow
def test_ten_steps_compile_once_and_a_short_batch_once_more(caplog):
    traces = []

    def loss(model, batch, key):
        traces.append(len(batch["x"]))
        return loss_fn(model, batch, key) * batch["scale"]

    trainer, state = start(mesh(data=2, tensor=2), optimizer=optax.adam(0.1), loss=loss)
    with jax.log_compiles():
        for step, size in enumerate([16] * 10 + [5, 16]):
            state, _ = trainer.step(state, {**examples(size), "scale": 0.1 * step})
    assert traces == [16, 5]
    assert caplog.text.count("Finished XLA compilation") == 2


@pytest.mark.ci
def test_a_bare_loop_of_2000_steps_finishes():
    assert trained(mesh(data=8), BATCHES * 500).step == 2000


def test_donation():
    model, on = mlp(), mesh(data=2)
    batch = zoo.shard_batch(BATCHES[0], on)
    trainer, old = start(on, model)
    trainer.step(old, batch)
    assert old.model.layers[0].weight.is_deleted()
    assert_equal((model, batch, KEY), (mlp(), BATCHES[0], jax.random.key(0)))
    with pytest.raises(ValueError, match="donated"):
        trainer.step(old, batch)
    trainer, old = start(on, donate=False)
    trainer.step(old, batch)
    assert_equal(old.model, model)


def test_one_array_in_two_places_is_not_donated_twice():
    trainer, state = start(mesh(), mlp([12, 4, 4]))
    state = eqx.tree_at(lambda s: s.model.layers[1].bias, state, state.model.layers[0].bias)
    expected = plain_training(zoo.to_host(state.model), optax.sgd(0.1), BATCHES[:1])
    assert_close(trainer.step(state, BATCHES[0])[0].model, expected)


@pytest.mark.parametrize("devices", [jax.devices()[4:], jax.devices()[3::-1]])
def test_arrays_committed_elsewhere_or_in_another_order(devices):
    other, on = zoo.make_mesh(tensor=2, devices=devices), mesh(data=2, tensor=2)
    expected = plain_training(mlp(), optax.sgd(0.1), BATCHES[:1])
    trainer, state = start(on, zoo.shard(mlp(), other))
    batch = zoo.shard_batch(BATCHES[0], other)
    assert_close(trainer.step(state, batch)[0].model, expected)
    assert_close(trainer.fit(start(other)[1], [batch]).model, expected)


def test_an_axis_that_the_model_cannot_use_gives_a_warning():
    with pytest.warns(zoo.ShardingWarning, match="tensor=2"):
        start(mesh(tensor=2), eqx.nn.MLP(12, 4, 8, 1, key=KEY))


@pytest.mark.parametrize(
    ("options", "batch", "message"),
    [
        ({"accumulation_steps": 2}, {"x": np.ones((4, 12)), "y": np.ones(3, int)}, r"\[3, 4\]"),
        ({}, {"x": np.ones((4, 12)), "y": np.ones(3, int)}, "x has 4, y has 3"),
        ({}, examples(0), "no examples"),
        ({"loss": lambda m, b, key: b["x"][:, 0]}, BATCHES[0], r"shape \(16,\). Take its mean"),
        ({"loss": lambda m, b, key: (1.0, {})}, BATCHES[0], "use zoo.Loss"),
        ({"loss": lambda m, b, key: zoo.Loss(1.0, metrics={"loss": 2})}, BATCHES[0], "is taken"),
    ],
)
def test_a_mistake_in_a_step_keeps_the_state(options, batch, message):
    trainer, state = start(mesh(data=2), **options)
    with pytest.raises(ValueError, match=message):
        trainer.step(state, batch)
    assert_equal(state.model, mlp())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": lambda m, b: 0}, "key by name"),
        ({"optimizer": optax.adam}, "not an optimizer"),
        ({"accumulation_steps": 0}, "accumulation_steps"),
        ({"trainable": lambda _: False}, "Nothing to train"),
        ({"trainable": {"a": True}}, "structure of this very model"),
        ({"model_state": {"n": np.zeros(())}}, "must take it"),
    ],
)
def test_mistakes_in_setting_up(options, message):
    with pytest.raises(ValueError, match=message):
        start(mesh(), **options)


def test_a_loss_that_needs_a_state_which_init_did_not_get():
    trainer, state = start(mesh(), loss=lambda model, batch, key, state: 0.0)
    with pytest.raises(ValueError, match="model_state=state"):
        trainer.step(state, examples())
