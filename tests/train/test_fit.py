import jax
import numpy as np
import optax
import pytest

import zoo
from tests.helpers import (
    KEY,
    assert_close,
    assert_equal,
    cross_entropy,
    examples,
    loss_fn,
    mesh,
    mlp,
    plain_training,
    start,
)
from zoo._train.program import Program

ON = mesh(data=2, tensor=2)


@pytest.mark.parametrize("room", [None, 1], ids=["several steps a dispatch", "one"])
def test_fit_equals_a_loop_of_steps(room, monkeypatch):
    if room:
        monkeypatch.setattr(Program, "capacity", lambda *_: room)
    monkeypatch.setattr("zoo._train.pace._SECONDS", 1e6)
    batches = zoo.data.batches(examples(8 * 70 + 5), 8, epochs=2)
    options = {"model": mlp(dropout=0.2), "optimizer": optax.sgd(0.05, momentum=0.5)}
    (trainer, looped), losses, reports, seen = start(ON, **options), [], [], []
    for batch in batches:
        looped, metrics = trainer.step(looped, batch)
        losses.append(float(metrics["loss"]))
    fitted = trainer.fit(
        start(ON, **options)[1],
        batches,
        callbacks=[lambda _, report: reports.append(report)],
        progress=lambda step, loss: seen.append(step),
    )
    assert_close(fitted, looped)
    assert [report["step"] for report in reports] == [71, 142]
    expected = np.average(losses[71:], weights=[8] * 70 + [5])
    assert reports[1]["train_loss"] == pytest.approx(expected, rel=1e-5)
    assert seen == (list(range(1, 143)) if room else [1, 2, 66, 70, 71, 135, 141, 142])


def test_steps_takes_no_more_batches_than_it_needs():
    trainer, state = start(ON)
    batches = iter([examples()] * 10)
    state = trainer.fit(trainer.fit(state, batches, 3), batches, 4)
    assert (state.step, len(list(batches))) == (7, 3)
    with pytest.raises(zoo.UsageError, match="ran out after 0 steps"):
        trainer.fit(state, batches)


def test_a_loader_may_reuse_its_buffer():
    batches = [examples(seed=seed) for seed in range(5)]

    def reusing():
        buffer = examples()
        for batch in batches:
            buffer["x"][:], buffer["y"][:] = batch["x"], batch["y"]
            yield buffer

    trainer, state = start(ON)
    assert_close(
        trainer.fit(state, reusing()).model, plain_training(mlp(), optax.sgd(0.1), batches)
    )


def test_callbacks_see_evaluations_and_can_stop():
    (trainer, state), reports = start(ON), []
    callbacks = [lambda _, report: reports.append(report), lambda state, _: int(state.step) == 4]
    held_out = [examples(seed=1)]
    state = trainer.fit(
        state, [examples()] * 9, None, iter(held_out), callbacks=callbacks, eval_every=2
    )
    assert [report["step"] for report in reports] == [2, 4]
    assert reports[-1]["eval_loss"] == trainer.evaluate(state, held_out)["loss"]


def test_a_non_finite_loss_names_its_step():
    batches = [examples() for _ in range(200)]
    batches[69]["x"][3] = np.nan
    trainer, state = start(ON)
    with pytest.raises(FloatingPointError, match="nan at step 70"):
        trainer.fit(state, batches)


def test_a_bad_batch_loses_no_training():
    trainer, state = start(ON)
    with pytest.raises(ValueError, match="x has 2, y has 3") as raised:
        trainer.fit(state, [examples()] * 3 + [{"x": np.ones((2, 12)), "y": np.ones(3, int)}])
    assert_close(raised.value.state.model, plain_training(mlp(), optax.sgd(0.1), [examples()] * 3))


@pytest.mark.parametrize("parts", [1, 3])
@pytest.mark.slow
def test_evaluation_counts_every_example_once_without_dropout(parts):
    def loss(model, batch, key):
        return zoo.Loss(loss_fn(model, batch, key), metrics={"n": batch["n"].mean()})

    data = {**examples(45), "n": np.arange(45.0) ** 2}
    trainer, state = start(mesh(data=4), mlp(dropout=0.5), loss=loss, accumulation_steps=parts)
    expected = {
        "loss": float(cross_entropy(jax.vmap(mlp())(data["x"]), data["y"])),
        "n": data["n"].mean(),
    }
    assert trainer.evaluate(state, zoo.data.batches(data, 13)) == pytest.approx(expected, rel=1e-6)
    with pytest.raises(ValueError, match="nothing to evaluate"):
        trainer.evaluate(state, [])
    with pytest.raises(ValueError, match=r"pass \[batch\]"):
        trainer.evaluate(state, data)


def test_slow_steps_go_one_to_a_dispatch_with_the_same_result(monkeypatch):
    found = {}
    for seconds, expected in ((1e-9, list(range(1, 9))), (1e6, [1, 2, 8])):
        monkeypatch.setattr("zoo._train.pace._SECONDS", seconds)
        (trainer, state), seen = start(ON), []
        batches = [examples(seed=seed) for seed in range(8)]
        found[seconds] = trainer.fit(state, batches, progress=lambda n, _, s=seen: s.append(n))
        assert seen == expected
    assert_equal(*found.values())


def test_a_callback_stops_with_a_numpy_bool():
    trainer = zoo.Trainer(
        lambda m, x, key: zoo.batched(m)(x).mean(), optax.sgd(0.1), zoo.make_mesh(data=1)
    )
    state, batches = (
        trainer.init(zoo.models.MLP([2, 2], key=KEY), key=KEY),
        [np.ones((2, 2), "f4")] * 20,
    )
    assert (
        trainer.fit(state, batches, eval_every=5, callbacks=[lambda state, report: np.True_]).step
        == 5
    )
