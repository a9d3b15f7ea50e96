import gc
import json
import shutil
import signal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import zoo
from tests.helpers import KEY, TINY, assert_equal, examples, held, mesh, mlp, start
from zoo._checkpoint.checksums import checksum
from zoo._checkpoint.save import Writer


def trained(on, steps=2):
    trainer, state = start(on, mlp(dropout=0.1), optax.adam(1e-2))
    for _ in range(steps):
        state, _ = trainer.step(state, examples())
    return state


@pytest.fixture(autouse=True)
def _collect_abandoned_tasks():
    """While the filters that a failed read installs are in place: pytest resets them."""
    yield
    gc.collect()


def steps_in(directory):
    return sorted(int(path.name) for path in directory.iterdir() if path.name.isdecimal())


def test_a_state_restores_bit_for_bit_on_any_mesh_or_as_a_model(tmp_path):
    state = trained(mesh(data=2, tensor=4))
    zoo.save_checkpoint(tmp_path, state)
    for on in (mesh(), mesh(data=3, tensor=2)):
        loaded = zoo.load_checkpoint(tmp_path, like=eqx.filter_eval_shape(lambda: state), mesh=on)
        assert_equal(loaded, state)
    assert held(loaded.opt_state[0].mu.layers[0].weight) == (12, 12)
    assert loaded.key.dtype == KEY.dtype
    assert_equal(zoo.load_checkpoint(tmp_path, mlp()), state.model)
    assert held(zoo.load_checkpoint(tmp_path, state.model).layers[0].weight) == (6, 12)


@pytest.mark.slow
def test_unusual_leaves(tmp_path):
    model, model_state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(3, "batch", mode="ema")
    tree = {
        "norm": (model, jax.tree.map(lambda x: x + 1, model_state)),
        "annotated": zoo.annotate(eqx.nn.MLP(2, 2, 4, 1, key=KEY), {"*.0.weight": zoo.COLUMN}),
        "others": [
            jnp.zeros((0, 2)),
            jnp.full(3, 1.5, "bfloat16"),
            np.arange(3),
            jax.random.PRNGKey(1),
        ],
    }
    zoo.save_checkpoint(tmp_path, tree, wait=False)()
    blank = jax.tree.map(lambda x: jnp.zeros_like(x) if eqx.is_array(x) else x, tree)
    loaded = zoo.load_checkpoint(tmp_path, blank, mesh(tensor=2))
    assert_equal(loaded, tree)
    assert held(loaded["annotated"].layers[0].weight) == (2, 2)


@pytest.mark.parametrize(
    ("like", "message"),
    [
        (mlp([12, 24, 16, 5]), r"layers.2.weight has shape \(4, 16\)"),
        (mlp(dtype="bfloat16"), "layers.0.weight has dtype float32"),
        (mlp([12, 24, 16]), "has model.layers.2.weight, which"),
        (mlp([12, 24, 16, 4, 4]), "has no model.layers.3.weight"),
    ],
)
@pytest.mark.slow
def test_a_mismatch_names_the_weight(tmp_path, like, message):
    zoo.save_checkpoint(tmp_path, mlp())
    with pytest.raises(ValueError, match=message):
        zoo.load_checkpoint(tmp_path, like)


@pytest.mark.slow
def test_the_newest_are_kept_and_none_is_overwritten(tmp_path):
    state = trained(mesh(), 0)
    for step in range(1, 6):
        zoo.save_checkpoint(tmp_path, eqx.tree_at(lambda s: s.step, state, jnp.int32(step)))
    assert steps_in(tmp_path) == [3, 4, 5]
    with pytest.raises(ValueError, match="already has a checkpoint of step 5"):
        zoo.save_checkpoint(tmp_path, trained(mesh(), 5))
    assert zoo.load_checkpoint(tmp_path, state, step=4).step == 4
    with pytest.raises(ValueError, match="has no checkpoint"):
        zoo.load_checkpoint(tmp_path / "absent", state)


def test_the_checksum_sees_every_bit_and_no_mesh():
    x = np.float32(np.arange(24).reshape(4, 6))
    sums = {checksum(x), checksum(x[::-1])}
    for bit in range(32):
        flipped = x.copy()
        flipped.view("u4")[1, 2] ^= np.uint32(1 << bit)
        sums.add(checksum(flipped))
    assert len(sums) == 34
    assert checksum(zoo.shard_batch(x, mesh(data=4))) == checksum(x)


def flip(path, where=0.5):
    data = bytearray(path.read_bytes())
    data[int(len(data) * where)] ^= 4
    path.write_bytes(data)


def test_no_flipped_bit_loads_silently(tmp_path):
    model = mlp([64, 64])
    zoo.save_checkpoint(tmp_path / "clean", model)
    files = [p for p in (tmp_path / "clean/0").rglob("*") if p.is_file() and p.stat().st_size]
    caught = []
    for i, path in enumerate(files):
        copy = shutil.copytree(tmp_path / "clean", tmp_path / str(i))
        flip(copy / path.relative_to(tmp_path / "clean"))
        try:
            assert_equal(zoo.load_checkpoint(copy, model), model)
        except ValueError as error:
            caught.append(str(error))
    assert all("is corrupt" in message for message in caught)
    assert any("layers.0.weight fails its checksum" in message for message in caught)


BATCHES = zoo.data.batches(examples(44), 8, epochs=4)


def fit(directory, on=None, batches=BATCHES, **options):
    (trainer, state), reports = start(on or mesh(data=2), mlp(dropout=0.1), optax.adam(1e-2)), []
    callbacks = [lambda _, report: reports.append(report)]
    state = trainer.fit(state, batches, checkpoint_dir=directory, callbacks=callbacks, **options)
    return state, reports


@pytest.fixture(scope="module")
def whole():
    return fit(None)


@pytest.mark.parametrize("batches", [BATCHES, list(BATCHES)], ids=["ours", "a list"])
@pytest.mark.slow
def test_fit_resumes_in_the_middle_of_an_epoch(tmp_path, whole, batches):
    fit(tmp_path, batches=batches, steps=8)
    assert_equal(fit(tmp_path, batches=batches)[0], whole[0])
    state, reports = fit(tmp_path, mesh(tensor=2), batches)  # finished: nothing more to do
    assert_equal(state, whole[0])
    assert not reports


@pytest.mark.slow
def test_a_loaded_state_goes_on_where_it_stopped(tmp_path, whole):
    state = zoo.load_checkpoint(tmp_path, fit(tmp_path, steps=8)[0])
    trainer, _ = start(mesh(data=2), optimizer=optax.adam(1e-2))
    state = trainer.fit(state, BATCHES, checkpoint_dir=tmp_path)
    assert_equal(state, whole[0])
    assert trainer.fit(state, BATCHES, checkpoint_dir=tmp_path).step == 48  # a second pass
    with pytest.raises(ValueError, match="from a later call of fit"):
        fit(tmp_path)


@pytest.mark.slow
def test_ctrl_c_saves_and_the_reports_go_on_unchanged(tmp_path, whole):
    def interrupt(step, loss):
        if step == 4:
            signal.raise_signal(signal.SIGINT)

    before = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        fit(tmp_path, checkpoint_every=4, progress=interrupt)
    assert steps_in(tmp_path) == [4]
    state, reports = fit(tmp_path)
    assert_equal(state, whole[0])
    assert reports == whole[1]
    assert signal.getsignal(signal.SIGINT) is before


@pytest.mark.slow
def test_resuming_falls_back_loudly_from_a_corrupt_checkpoint(tmp_path, whole):
    fit(tmp_path, steps=12)
    flip(
        max(
            filter(lambda p: p.is_file(), (tmp_path / "12/arrays").rglob("d/*")),
            key=lambda p: p.stat().st_size,
        )
    )
    with pytest.warns(UserWarning, match="12 is corrupt.*Falling back to step 6"):
        state, reports = fit(tmp_path)
    assert_equal(state, whole[0])
    assert reports == whole[1][1:]
    assert (tmp_path / "corrupt-12-0").is_dir()


@pytest.mark.slow
def test_other_batches_are_refused(tmp_path):
    fit(tmp_path, steps=2)
    with pytest.raises(ValueError, match="batch_size was 8 and is 4"):
        fit(tmp_path, batches=zoo.data.batches(examples(44), 4))


@pytest.mark.slow
def test_nothing_is_saved_after_a_non_finite_loss(tmp_path):
    batches = [examples()] * 3 + [{**examples(), "x": examples()["x"] * np.nan}]
    with pytest.raises(FloatingPointError):
        fit(tmp_path, batches=batches, checkpoint_every=2)
    assert steps_in(tmp_path) == [2]


@pytest.mark.slow
def test_format_1_still_opens():
    """Never write this fixture again: a new format gets a new one beside it."""
    run = TINY.parent / "run-format-1"
    like = start(mesh(), mlp([36, 8, 3]), optax.adamw(optax.constant_schedule(1.0)))[1]
    state = zoo.load_checkpoint(run, like, mesh(tensor=2))
    assert_equal(state, list(np.load(run.with_suffix(".npz")).values()))
    assert state.step == json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])["step"]


def test_other_folders_and_urls_are_refused(tmp_path):
    (tmp_path / "1/notes").mkdir(parents=True)
    with pytest.raises(ValueError, match="1 is not a checkpoint"):
        zoo.save_checkpoint(tmp_path, mlp())
    with pytest.raises(ValueError, match="is a URL"):
        zoo.save_checkpoint("file://" + str(tmp_path), mlp())


@pytest.mark.parametrize(
    ("reason", "hosts", "remedy"),
    [("No space left on device", 2, "Make room"), ("barrier timed out", 2, "host may have died")],
)
def test_a_failed_write_names_the_remedy_for_its_cause(
    tmp_path, monkeypatch, reason, hosts, remedy
):
    def fail(*_):
        raise RuntimeError(reason)

    writer = Writer(tmp_path, None, {})
    writer._finishing = writer._thread.submit(fail)
    monkeypatch.setattr(jax, "process_count", lambda: hosts)
    with pytest.raises(OSError, match=f"(?s){reason}.*{remedy}"):
        writer.close()
