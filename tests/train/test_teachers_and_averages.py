"""A loss that holds a teacher or needs the whole batch; averaged weights; patterns to train."""

import equinox as eqx
import jax
import numpy as np
import optax
import pytest
import scipy.spatial
import scipy.special

import zoo
from tests.helpers import (
    KEY,
    arrays,
    assert_close,
    examples,
    mesh,
    mlp,
    random_model,
    start,
)


def distilling(model, batch, key, teacher):
    return zoo.losses.distillation(
        *(zoo.batched(x)(batch["x"]) for x in (model, teacher)), temperature=2
    )


def test_a_teacher_is_an_argument_and_is_not_saved(tmp_path):
    teacher, batch = random_model(zoo.models.MLP, (12, 512, 512, 4)), examples()
    trainer, state = start(mesh(tensor=2), loss=eqx.Partial(distilling, teacher=teacher))
    own, taught = (scipy.special.softmax(jax.vmap(x)(batch["x"]) / 2, -1) for x in (mlp(), teacher))
    expected = 4 * scipy.special.rel_entr(taught, own).sum(-1).mean()
    assert trainer.evaluate(state, [batch])["loss"] == pytest.approx(expected, rel=1e-4)
    assert "f32[512,256]" in zoo.explain(trainer, mlp(), batch).hlo.partition("\n")[0]
    state = trainer.fit(state, [batch] * 5, checkpoint_dir=tmp_path)
    assert trainer.evaluate(state, [batch])["loss"] < expected
    assert sum(x.stat().st_size for x in tmp_path.rglob("*")) < 512 * 512


def contrasting(model, batch, key):
    queries, documents = (zoo.batched(model)(x, key=key) for x in (batch["x"], batch["x"] ** 2))
    return zoo.losses.contrastive(queries, documents)


def test_negatives_come_from_the_whole_batch_under_accumulation():
    batch, found = examples(10), []
    for on, parts in [(mesh(), 1), (mesh(data=2), 4)]:
        trainer, state = start(on, mlp(dropout=0.2), loss=contrasting, accumulation_steps=parts)
        found.append(trainer.step(state, batch))
    assert_close(found[1][0].model, found[0][0].model, atol=1e-5)
    assert_close(found[1][1], found[0][1])


@pytest.mark.slow
def test_accumulation_still_saves_memory_with_such_a_loss():
    model = eqx.filter_eval_shape(zoo.models.MLP, (12, *[1024] * 9, 4), key=KEY)

    def temporaries(parts):
        trainer = zoo.Trainer(contrasting, optax.sgd(1), mesh(), parts, trainable="layers.0")
        return zoo.explain(trainer, model, examples(1024)).memory.temporaries

    assert temporaries(16) < temporaries(1) / 2


def test_contrastive_against_its_definition():
    queries, *documents = np.random.default_rng(0).standard_normal((3, 4, 5), np.float32)
    mask = np.array([[True, True]] * 3 + [[True, False]])
    listed = np.concatenate(documents)[:7]
    cosines = 1 - scipy.spatial.distance.cdist(queries, listed, "cosine")
    expected = -np.diag(scipy.special.log_softmax(20 * cosines, 1)).mean()
    for given in [(listed,), (np.stack(documents, 1), mask)]:
        assert jax.jit(zoo.losses.contrastive)(queries, *given).value == pytest.approx(
            expected, rel=1e-5
        )


def test_no_right_document_counts_against_a_query_and_none_counts_twice():
    queries, documents = np.random.default_rng(0).standard_normal((2, 3, 5), np.float32)
    ids = np.array([0, 1, 2, 2]), np.array([0, 0, 1, 2])  # one shared, and two for one query
    scores = 20 * (1 - scipy.spatial.distance.cdist(queries, documents, "cosine"))
    choices = [(0, [0, 1, 2]), (1, [0, 1, 2]), (2, [1, 0]), (2, [2, 0])]
    expected = np.mean([-scipy.special.log_softmax(scores[i, among])[0] for i, among in choices])
    found = jax.jit(zoo.losses.contrastive)(queries[ids[0]], documents[ids[1]], ids=ids)
    assert found.value == pytest.approx(expected, rel=1e-5)


def test_the_average_is_of_the_weights_after_each_step(tmp_path):
    trainer, state = start(mesh(data=2), ema=0.5)
    history = []
    for _ in range(3):
        state, _ = trainer.step(state, examples())
        history.append(arrays(state.model))
    expected = [(a + 2 * b + 4 * c) / 7 for a, b, c in zip(*history, strict=True)]
    assert_close(state.evaluation_model(), expected)
    zoo.save_checkpoint(tmp_path, state)
    assert_close(zoo.load_checkpoint(tmp_path, state).evaluation_model(), expected)


def test_patterns_choose_what_is_trained():
    trainer, state = start(mesh(), trainable=["layers.2", "layers.0.bias"])
    state, _ = trainer.step(state, examples())
    moved = [bool(np.any(a != b)) for a, b in zip(arrays(state.model), arrays(mlp()), strict=True)]
    assert moved == [False, True, False, False, True, True]
    with pytest.raises(zoo.UsageError, match="matches no weight"):
        start(mesh(), trainable="head")


def test_a_norm_without_weights():
    x, norm = examples()["x"], zoo.nn.LayerNorm(12, use_weight=False, use_bias=False)
    assert not arrays(norm)
    assert_close(norm(x), (x - x.mean(1, keepdims=True)) / (x.var(1, keepdims=True) + 1e-5) ** 0.5)
