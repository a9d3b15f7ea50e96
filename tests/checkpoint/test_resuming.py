"""A checkpoint keeps what it was given, and is not taken for another or for a corrupt one."""

import contextlib
import os
import pathlib
import tempfile

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest

import zoo
from tests.helpers import assert_equal, examples, loss_fn, mesh, mlp
from tests.plain_training import (
    KEY,
    X,
    Y,
    mse,
)
from zoo._checkpoint.folder import steps_in


def fit_in(directory, steps, seed=0, rate=0.1):
    trainer = zoo.Trainer(mse, optax.sgd(rate), zoo.make_mesh(data=1))
    state = trainer.init(zoo.nn.Linear(8, 8, key=jax.random.key(seed)), key=KEY)
    return trainer.fit(state, [(X, Y)] * 12, steps, checkpoint_dir=directory, checkpoint_every=4)


def fit_from(directory, model, steps=4, step=0):
    trainer = zoo.Trainer(mse, optax.sgd(0.1), zoo.make_mesh(data=1))
    state = eqx.tree_at(lambda s: s.step, trainer.init(model, key=KEY), jnp.int32(step))
    return trainer.fit(state, [(X, Y)] * 12, steps, checkpoint_dir=directory, checkpoint_every=2)


def test_fit_refuses_a_directory_that_holds_another_run(tmp_path):
    model = zoo.nn.Linear(8, 8, key=KEY)
    fit_from(tmp_path, model)
    tuned = eqx.tree_at(lambda m: m.weight, model, model.weight.at[3, 5].add(0.01))
    for other in (zoo.nn.Linear(8, 8, key=jax.random.key(1)), tuned):
        with pytest.raises(zoo.UsageError, match="began from other initial weights"):
            fit_from(tmp_path, other, 6)
    with pytest.raises(zoo.UsageError, match="began at step 0 and has gone further"):
        fit_from(tmp_path, tuned, step=2)
    with pytest.raises(zoo.UsageError, match="of step 4 with other weights"):
        fit_from(tmp_path, tuned, step=4)
    rounded_otherwise = jax.tree.map(lambda x: x * (1 + 2e-7), model)
    assert fit_from(tmp_path, rounded_otherwise, 6).step == 6


@pytest.mark.filterwarnings("ignore:The trained weights")
def test_it_tells_a_light_tuning_apart_in_bfloat16_too(tmp_path):
    model = jax.tree.map(lambda x: x.astype("bfloat16"), zoo.nn.Linear(8, 8, key=KEY))
    fit_from(tmp_path, model)
    with pytest.raises(zoo.UsageError, match="began from other initial weights"):
        fit_from(tmp_path, jax.tree.map(lambda x: x + 0.003, model), 6)


def test_fit_keeps_the_checkpoints_that_it_cannot_tell_are_its_own(tmp_path):
    fit_from(tmp_path, zoo.nn.Linear(8, 8, key=KEY))
    for steps in (4, 8):  # and after resuming too
        fit_from(tmp_path, zoo.nn.Linear(8, 8, key=jax.random.key(1)), steps, step=10)
    assert steps_in(tmp_path) == [2, 4, 14, 16, 18]


def test_fit_goes_on_from_a_state_saved_by_hand_only_in_its_own_run(tmp_path):
    model = zoo.nn.Linear(8, 8, key=KEY)
    later = fit_from(None, model, 6)
    zoo.save_checkpoint(tmp_path / "other", later)
    with pytest.raises(zoo.UsageError, match="are from save_checkpoint"):
        fit_from(tmp_path / "other", model, 8)
    fit_from(tmp_path / "own", model)
    zoo.save_checkpoint(tmp_path / "own", later)
    assert_equal(fit_from(tmp_path / "own", model, 8), fit_from(None, model, 8))


def test_no_older_model_stands_in_for_a_corrupt_one(tmp_path):
    state = fit_in(tmp_path, 8)
    (tmp_path / "8/manifest/metadata").unlink()
    with pytest.raises(zoo.UsageError, match=r"8 is corrupt.* name \S+/4"):
        zoo.load_checkpoint(tmp_path, state.model)
    with pytest.warns(UserWarning, match="Falling back to step 4"):
        assert zoo.load_checkpoint(tmp_path, state).step == 4


def test_scores_on_other_data_are_not_compared(tmp_path):
    def fit(steps, held_out):
        trainer = zoo.Trainer(mse, optax.sgd(0.1), zoo.make_mesh(data=1))
        state = trainer.init(zoo.nn.Linear(8, 8, key=KEY), key=KEY)
        options = {"checkpoint_dir": tmp_path, "score": lambda report: -report["eval_loss"]}
        return trainer.fit(state, [(X, Y)] * 12, steps, [held_out], **options)

    fit(2, (X, Y))
    fit(4, (X, Y))
    with pytest.raises(zoo.UsageError, match=r"evaluation data has changed.*delete scores\.json"):
        fit(6, (X, 2 * Y))
    (tmp_path / "scores.json").unlink()
    assert fit(6, (X, 2 * Y)).step == 6


def test_a_checkpoint_keeps_python_numbers(tmp_path):
    model = zoo.nn.Linear(8, 8, key=KEY)
    zoo.save_checkpoint(tmp_path, {"model": model, "step": 500, "best": 0.25})
    found = zoo.load_checkpoint(tmp_path, like={"model": model, "step": 0, "best": 9.0})
    assert (found["step"], found["best"]) == (500, 0.25)


@contextlib.contextmanager
def as_an_ordinary_user(folder):
    """Permissions do not bind root, who therefore gives the folder away and acts as its owner."""
    user = os.geteuid()
    if user == 0:
        for path in (folder, *folder.rglob("*")):
            os.chown(path, 65534, -1)
        os.seteuid(65534)
    try:
        yield
    finally:
        os.seteuid(user)


def test_an_unreadable_checkpoint_is_not_taken_for_corrupt():
    with tempfile.TemporaryDirectory() as name:  # only its owner can reach pytest's tmp_path
        folder = pathlib.Path(name)
        assert zoo.load_checkpoint(folder, like=fit_in(folder, 8)).step == 8
        for file in (folder / "8" / "arrays").glob("**/d/*"):
            file.chmod(0)
        with (
            as_an_ordinary_user(folder),
            pytest.raises((OSError, ValueError), match=r"(?i)permission") as refusal,
        ):
            fit_in(folder, 12)
        assert "is corrupt" not in str(refusal.value)
        assert sorted(path.name for path in folder.iterdir() if path.is_dir()) == ["4", "8"]


@pytest.mark.slow
def test_resuming_notices_changed_data(tmp_path):
    def fit(seed, steps):
        trainer = zoo.Trainer(loss_fn, optax.sgd(0.1), mesh())
        batches = zoo.data.batches(examples(seed=seed), 4)
        return trainer.fit(trainer.init(mlp(), key=KEY), batches, steps, checkpoint_dir=tmp_path)

    fit(0, 2)
    with pytest.raises(zoo.UsageError, match="The data has changed"):
        fit(1, 4)
    assert fit(0, 4).step == 4


def test_a_checkpoint_keeps_a_modules_numbers_but_not_how_it_is_run(tmp_path):
    class Progress(eqx.Module):
        model: eqx.Module
        epoch: int

    zoo.save_checkpoint(tmp_path, Progress(mlp(dropout=0.5), 3))
    found = zoo.load_checkpoint(tmp_path, eqx.nn.inference_mode(Progress(mlp(dropout=0.1), 0)))
    assert (found.epoch, found.model.dropout.p, found.model.dropout.inference) == (3, 0.1, True)
