"""What fit and evaluate say beyond the loss, and the checkpoint that is kept for it."""

import equinox as eqx
import jax
import numpy as np
import optax
import pytest

import zoo
from tests.helpers import cross_entropy, examples, mesh, mlp, start


@pytest.mark.slow
def test_the_confusion_matrix_counts_each_example_once():
    def loss(model, batch, key):
        logits = batch["x"][:, :4] + 0 * zoo.batched(model)(batch["x"])
        return zoo.losses.classification(logits, batch["y"], batch["y"] < 3, confusion=True)

    data = examples(40)
    trainer, state = start(mesh(data=2), loss=loss, accumulation_steps=2)
    report = trainer.evaluate(state, zoo.data.batches(data, 24))
    right, chosen = (x[data["y"] < 3] for x in (data["y"], data["x"][:, :4].argmax(1)))
    counts = np.zeros((4, 4), int)
    np.add.at(counts, (right, chosen), 1)
    assert report["confusion"] == counts.tolist()
    precision = np.array([np.mean(right[chosen == k] == k) for k in range(3)])
    recall = np.array([np.mean(chosen[right == k] == k) for k in range(3)])
    f1 = 2 * precision * recall / (precision + recall)
    assert report["macro_f1"] == pytest.approx(f1.sum() / 4)  # the fourth was chosen, and wrongly


@pytest.mark.slow
def test_each_step_is_seen_and_the_best_checkpoint_is_kept(tmp_path):
    batches, seen = [examples(seed=i) for i in range(7)], {}
    trainer, state = start(mesh(tensor=2), gradient_norm=True)
    options = {"eval_every": 1, "on_step": seen.__setitem__, "score": lambda r: -abs(r["step"] - 2)}
    state = trainer.fit(state, batches, checkpoint_dir=tmp_path, **options)

    def loss(model):
        return cross_entropy(jax.vmap(model)(batches[0]["x"]), batches[0]["y"])

    value, grads = eqx.filter_jit(eqx.filter_value_and_grad(loss))(mlp())
    expected = {"loss": float(value), "gradient norm": float(optax.tree.norm(grads))}
    assert seen[1] == pytest.approx(expected, 1e-5)
    assert list(seen) == [1, 2, 3, 4, 5, 6, 7]
    assert sorted(path.name for path in tmp_path.glob("[0-9]")) == ["2", "5", "6", "7"]
    assert zoo.load_checkpoint(tmp_path, state, step="best").step == 2
