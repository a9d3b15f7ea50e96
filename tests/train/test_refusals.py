"""A batch gives the right numbers, or is refused before any weight is lost."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import zoo
from tests.helpers import KEY, assert_equal, llama, mesh, slow
from zoo.losses import classification, language_modeling, multi_label, sequence_to_sequence

PACKED, NUMBERS = np.array([[3, 9, 4, 7, 21, 5, 30, 11]]), np.array([[1, 1, 1, 2, 2, 2, 2, 2]])
LABELS = np.where([[0, 1, 1, 0, 1, 1, 1, 1]], PACKED, -100)


@pytest.fixture(scope="module")
def model():
    return llama(num_layers=1)


def text_loss(model, **batch):
    return float(eqx.filter_jit(language_modeling)(model, batch, None).value)


def evaluated(loss, model, batch, **options):
    trainer = zoo.Trainer(loss, optax.sgd(0.0), mesh(), **options)
    return trainer.evaluate(trainer.init(model, key=KEY), [batch])["loss"]


@pytest.mark.parametrize(
    "spelling",
    [
        {
            "position_ids": np.array([[0, 1, 2, 0, 1, 2, 3, 4]]),
            "cu_seq_lens_q": np.array([0, 3, 8]),
        },
        {"attention_mask": NUMBERS, "example_id": np.array([7])},
        slow({"seq_idx": NUMBERS, "special_tokens_mask": NUMBERS * 0}),
    ],
)
def test_packed_texts_do_not_see_each_other(model, spelling):
    alone = [text_loss(model, tokens=x) * (x.size - 1) for x in (PACKED[:, :3], PACKED[:, 3:])]
    found = text_loss(model, input_ids=PACKED, labels=LABELS, **spelling)
    assert found == pytest.approx(sum(alone) / 6, rel=1e-5)


def test_the_positions_of_padding_separate_nothing(model):
    mask, positions = np.array([[0, 0, 1, 1, 1, 1, 1, 0]]), np.array([[1, 1, 0, 1, 2, 3, 4, 1]])
    found = text_loss(model, input_ids=PACKED, attention_mask=mask, position_ids=positions)
    assert found == pytest.approx(text_loss(model, tokens=PACKED[:, 2:7]), rel=1e-5)


def test_a_loss_mask_is_used_and_another_field_is_refused(model):
    expected = text_loss(model, tokens=PACKED, labels=LABELS)
    assert text_loss(model, tokens=PACKED, loss_mask=LABELS >= 0) == pytest.approx(expected)
    for name, field in {"weights": PACKED / 2, "reward": np.ones(1), "labels": np.ones(1)}.items():
        with pytest.raises(zoo.UsageError, match=name):
            text_loss(model, tokens=PACKED, **{name: field})
    assert any(
        language_modeling(model, {"tokens": PACKED, "mask": PACKED / 9}, None).refusals.values()
    )


@pytest.mark.parametrize("bad", [53, slow(-1)])
def test_a_token_out_of_range_is_refused_and_costs_no_weight(model, bad):
    trainer = zoo.Trainer(language_modeling, optax.adamw(0.1), mesh())
    batch = {"tokens": np.array([[1, 2, bad, 4]])}
    with pytest.raises(zoo.UsageError, match=r"step 1.* token outside 0 to 52") as caught:
        trainer.fit(trainer.init(model, key=KEY), [batch])
    assert_equal(caught.value.state.model, model)
    state = caught.value.state
    with pytest.raises(zoo.UsageError, match="token outside"):
        for _ in range(10):
            state, metrics = trainer.step(state, batch)
    assert_equal(state.model, model)
    assert metrics.keys() == {"loss"} and np.isnan(metrics["loss"])


def test_masks_and_labels_of_classes():
    logits, labels = jnp.zeros((2, 4, 3)), jnp.zeros((2, 4), int)
    for mask in (np.array([[True], [False]]), np.array([True, False])):
        loss = classification(logits, labels, mask)
        assert (loss.value, loss.metrics["accuracy"], loss.weight) == pytest.approx(
            (np.log(3), 1, 4)
        )
    loss = classification(logits, labels.at[:, 1:].set(-100))
    assert (loss.value, loss.weight) == pytest.approx((np.log(3), 2))
    with pytest.raises(zoo.UsageError, match="mask has shape"):
        classification(logits, labels, np.ones(4, bool))
    loss = multi_label(jnp.ones((2, 2)), np.array([[1, -100], [-100, -100]]))
    assert (loss.value, loss.weight) == pytest.approx((np.log1p(np.exp(-1)), 1))
    with pytest.raises(zoo.UsageError, match="label outside 0 to 2"):
        evaluated(lambda m, x, key: classification(m, x), jnp.ones((1, 3)), np.array([3]))


@pytest.mark.slow
def test_whispers_start_token_is_not_doubled():
    config = zoo.models.family_named("Whisper").example(2)
    model = eqx.nn.inference_mode(
        zoo.models.Whisper(dataclasses.replace(config, start_id=3), key=KEY)
    )
    sound = np.random.default_rng(0).normal(size=(1, config.num_mels, config.num_frames))
    loss = eqx.filter_jit(sequence_to_sequence)
    expected = loss(model, {"inputs": sound, "targets": np.array([[5, 6, 2]])}, None)
    found = loss(model, {"input_features": sound, "labels": np.array([[3, 5, 6, 2]])}, None)
    assert (float(found.value), int(found.weight)) == pytest.approx(
        (float(expected.value), 3), rel=1e-5
    )


def test_an_integer_that_would_wrap_is_refused():
    late = np.full(2, 20_000 * 86_400_000)
    with pytest.raises(zoo.UsageError, match="batch's time holds 1728000000000"):
        evaluated(lambda m, batch, key: m.sum(), jnp.ones(1), {"time": late})
    with pytest.raises(zoo.UsageError, match="1728000000000"):
        zoo.batched(jnp.sin)(late)


LOOK_UPS = {
    "by label": lambda batch, key: batch["table"][batch["label"]],
    "mapped": lambda batch, key: jax.vmap(lambda i: jnp.sqrt(batch["table"])[i])(batch["label"]),
    "at random": lambda batch, key: jnp.take(batch["table"], jax.random.randint(key, (4,), 0, 4)),
}


@pytest.mark.parametrize("length", [4, 8])
@pytest.mark.parametrize("name", LOOK_UPS)
def test_accumulation_refuses_to_cut_a_table(name, length):
    def loss(model, batch, key):
        return (LOOK_UPS[name](batch, key) * model[0]).mean()

    batch = {"label": np.arange(8) % 4, "table": np.arange(length, dtype="f4")}
    with pytest.raises(zoo.UsageError, match="looks rows up in the batch's table"):
        evaluated(loss, jnp.ones(1), batch, accumulation_steps=2)


def test_accumulation_allows_rows_in_another_order():
    def loss(model, x, key):
        return (x[jax.random.permutation(key, len(x))] * model[0]).mean()

    assert evaluated(loss, jnp.ones(1), np.arange(8.0), accumulation_steps=2) == 3.5


def test_train_loss_is_weighted_as_the_evaluation_is():
    def loss(model, batch, key):
        counted = batch["y"] > 0
        return zoo.Loss((model[0] * batch["y"]).sum() / counted.sum(), counted.sum())

    batches, reports = [{"y": np.ones(8)}, {"y": np.array([10.0])}, {"y": np.zeros(1)}], []
    trainer = zoo.Trainer(loss, optax.sgd(0.0), mesh())
    state = trainer.init(jnp.ones(1), key=KEY)
    trainer.fit(state, batches, eval_batches=batches, callbacks=[lambda _, r: reports.append(r)])
    assert reports == [{"step": 3, "train_loss": 2.0, "eval_loss": 2.0}]
