"""Generating with an encoder-decoder, and training one."""

import numpy as np
import optax
import pytest

import zoo
from tests.helpers import (
    TINY,
    assert_close,
    assert_equal,
    cross_entropy,
    mesh,
    recorded,
    start,
    uses_a_cache,
)

INPUTS, OPTIONS, RECORD = recorded(TINY / "bart/io.npz")
TEXTS = [row[kept].tolist() for row, kept in zip(INPUTS, OPTIONS["mask"], strict=True)]


@pytest.fixture(scope="module")
def model():
    return zoo.from_pretrained(TINY / "bart")


@pytest.mark.parametrize("name", ["bart", "t5"])
@pytest.mark.slow
def test_texts_of_different_lengths_and_a_prompt(name):
    model, expected = zoo.from_pretrained(TINY / name), recorded(TINY / name / "io.npz")[2]
    assert uses_a_cache(model, TEXTS)
    assert_equal(zoo.generate(model, TEXTS, 16), expected["generated"])
    # Prompts of other tokens than the model's own, with and without the start token.
    given, lengths = expected["decoder_tokens"], [12, 5, 2]
    prompts = [given[0, :12].tolist(), given[1, 1:5].tolist(), given[2, :2].tolist()]
    found = np.array(zoo.generate(model, TEXTS, 16, prompt=prompts))[:, 0]
    assert_equal(found, expected["outputs"][range(3), np.array(lengths) - 1].argmax(-1))


@pytest.mark.slow
def test_a_subclass_generates_through_its_own_call(model):
    class WithoutFavourite(zoo.models.BART):
        def __call__(self, *arguments, **keywords):
            return (
                super().__call__(*arguments, **keywords).at[:, RECORD["generated"][0, 0]].set(-99)
            )

    own = object.__new__(WithoutFavourite)
    vars(own).update(vars(model))
    assert not uses_a_cache(own, TEXTS)
    found = np.array(zoo.generate(own, TEXTS, 2))
    assert found[0, 0] == np.argsort(RECORD["outputs"][0, 0])[-2]


@pytest.mark.slow
def test_the_loss_is_that_of_transformers_logits_and_falls(model):
    targets = np.where(
        np.arange(13) < np.array([[13], [4], [9]]), RECORD["decoder_tokens"][:, 1:], -100
    )
    batch = {"inputs": INPUTS, "mask": OPTIONS["mask"], "targets": targets}
    trainer, state = start(mesh(), model, optax.adam(1e-2), zoo.losses.sequence_to_sequence)
    losses = []
    for _ in range(10):
        state, metrics = trainer.step(state, batch)
        losses.append(metrics["loss"])
    assert_close(
        losses[0], cross_entropy(RECORD["outputs"][:, :-1][targets >= 0], targets[targets >= 0])
    )
    assert losses[-1] < losses[0] - 0.5
    assert_equal(state.model.logit_bias, model.logit_bias)


@pytest.mark.parametrize(
    ("name", "inputs", "options", "message"),
    [
        ("bart", [[1] * 41], {}, "41 tokens exceed the model's context length, 40"),
        ("bart", [[1], [2]], {"prompt": [[1]] * 3}, "2 inputs, but 3 prompts"),
        ("bart", [[53]], {}, "from 0 to 52"),
        ("whisper", np.zeros((6, 20)), {}, r"pass \[spectrogram\]"),
        ("whisper", np.zeros((1, 6, 18)), {}, r"of shape \(6, 20\)"),
        ("gpt2", [[1]], {"prompt": [1]}, "prompt is for an encoder-decoder"),
    ],
)
def test_mistakes(name, inputs, options, message):
    with pytest.raises(zoo.UsageError, match=message):
        zoo.generate(zoo.from_pretrained(TINY / name), inputs, 2, **options)
