"""`fit` saves by the clock, and when its terminal goes."""

import errno
import signal
import time

import jax
import optax
import pytest

import zoo
from tests.helpers import assert_equal
from tests.plain_training import KEY, X, Y, mse
from zoo._checkpoint.folder import steps_in


@pytest.fixture(scope="module")
def fit():
    trainer = zoo.Trainer(mse, optax.sgd(0.1), zoo.make_mesh(data=1))
    # Of two shapes in turn, so that each step is dispatched on its own.
    batches = [(X, Y), (X[:4], Y[:4])] * 10

    def fit(directory, **options):
        state = trainer.init(zoo.nn.Linear(8, 8, key=jax.random.key(0)), key=KEY)
        return trainer.fit(state, batches, checkpoint_dir=directory, **options)

    return fit


def test_it_saves_after_five_minutes_and_not_before(fit, tmp_path, monkeypatch):
    now, seen = time.monotonic, {}

    def a_minute_a_step(step, _):
        monkeypatch.setattr("zoo._train.fit.time", clock_at(now() + 60 * step))
        if step == 12:
            raise RuntimeError("the machine is gone")

    def clock_at(seconds):
        return type("Clock", (), {"monotonic": staticmethod(lambda: seconds)})

    with pytest.raises(RuntimeError):
        fit(tmp_path, on_step=a_minute_a_step)
    [saved] = steps_in(tmp_path)
    assert 5 <= saved <= 10
    monkeypatch.undo()
    assert_equal(fit(tmp_path, on_step=seen.__setitem__), fit(None))
    assert min(seen) == saved + 1


def test_saves_by_the_clock_displace_no_others(fit, tmp_path):
    fit(tmp_path, checkpoint_every=5, checkpoint_seconds=0, on_step=lambda *_: time.sleep(0.03))
    assert steps_in(tmp_path) == [10, 15, 20]


def test_the_last_checkpoint_is_never_one_of_the_clocks(fit, tmp_path):
    fit(tmp_path, steps=4, checkpoint_seconds=0)
    assert steps_in(tmp_path) == [4]
    fit(tmp_path, steps=8, checkpoint_seconds=0)
    assert steps_in(tmp_path) == [4, 8]


@pytest.mark.parametrize("ignored", [False, True], ids=["a closed terminal", "nohup"])
def test_sighup(fit, tmp_path, ignored):
    def hang_up(step, _):
        if step == 3:
            signal.raise_signal(signal.SIGHUP)
        if step >= 3 and not ignored:
            raise OSError(errno.EIO, "printing fails from now on")

    before = signal.signal(signal.SIGHUP, signal.SIG_IGN if ignored else lambda *_: None)
    try:
        if ignored:
            assert fit(tmp_path, on_step=hang_up).step == 20
        else:
            with pytest.raises(SystemExit, match="129") as stop:
                fit(tmp_path, on_step=hang_up)
            assert steps_in(tmp_path) == [stop.value.state.step] and stop.value.state.step < 20
    finally:
        signal.signal(signal.SIGHUP, before)


@pytest.mark.parametrize(("every", "saved"), [(4, 4), (None, 20)])
def test_a_broken_pipe_is_raised_after_a_save(fit, tmp_path, every, saved):
    def show(*_):
        raise BrokenPipeError(errno.EPIPE, "nobody reads this")

    with pytest.raises(BrokenPipeError):
        fit(tmp_path, callbacks=[show], eval_every=every)
    assert steps_in(tmp_path)[0] == saved
