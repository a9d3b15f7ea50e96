"""zoo deletes only what it wrote, and only once the checkpoint that replaces it is whole."""

import contextlib
import os
import shutil

import numpy as np
import pytest

import zoo
from tests.files import contents_of, write
from tests.helpers import assert_equal
from zoo._checkpoint import save
from zoo._checkpoint.backend import orbax
from zoo._checkpoint.folder import steps_in

MODEL = {"w": np.arange(4000, dtype="f")}


def test_files_beside_the_checkpoints_stay(tmp_path):
    for name in (
        "data/a.csv",
        "007/a",
        "1e3/a",
        "٣/a",
        "a.orbax-checkpoint-tmp/a",
        ".lock",
        "0.txt",
    ):
        write(tmp_path / name, "mine")
    before = contents_of(tmp_path)
    for _ in range(2):
        zoo.save_checkpoint(tmp_path, MODEL, keep=1)
    assert steps_in(tmp_path) == [1]
    assert {k: x for k, x in contents_of(tmp_path).items() if not k.startswith("1/")} == before


@pytest.mark.parametrize(
    "name",
    ["2024/a.csv", "5/arrays/a.npy", "5/manifest", "5", "5.orbax-checkpoint-tmp/a", "scores.json"],
)
def test_other_files_under_names_of_ours_are_refused_and_stay(tmp_path, name):
    write(tmp_path / name, '{"1": 0.5}')
    with pytest.raises(zoo.UsageError, match="Move it"):
        zoo.save_checkpoint(tmp_path, MODEL)
    assert contents_of(tmp_path) == {name: b'{"1": 0.5}'}


def test_someone_elses_orbax_checkpoint_is_not_taken_for_ours(tmp_path):
    ocp = orbax()
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(0, args=ocp.args.Composite(arrays=ocp.args.PyTreeSave(MODEL)))
    before = contents_of(tmp_path)
    with pytest.raises(zoo.UsageError, match="0 is not a checkpoint that zoo saved"):
        zoo.save_checkpoint(tmp_path, MODEL, keep=1)
    assert contents_of(tmp_path) == before


def test_a_checkpoint_that_a_user_has_added_to_or_linked_stays(tmp_path):
    saved = tmp_path / "saved"
    for _ in range(3):
        zoo.save_checkpoint(saved, MODEL)
    write(saved / "2/arrays/d/notes.txt", "another")
    write(saved / "0/notes.txt", "the good one")
    (saved / "1").symlink_to((saved / "1").rename(tmp_path / "archive"))
    for _ in range(2):
        zoo.save_checkpoint(saved, MODEL, keep=1)
    assert steps_in(saved) == [0, 1, 2, 4]
    assert_equal(zoo.load_checkpoint(tmp_path / "archive", MODEL), MODEL)


def test_a_copy_under_a_later_number_is_not_the_newest(tmp_path):
    for sign in (-1, 1):
        zoo.save_checkpoint(tmp_path, {"w": sign * MODEL["w"]})
    shutil.copytree(tmp_path / "0", tmp_path / "20260101")
    assert_equal(zoo.load_checkpoint(tmp_path, MODEL), MODEL)
    with pytest.raises(zoo.UsageError, match="20260101 is not a checkpoint that zoo saved under"):
        zoo.save_checkpoint(tmp_path, MODEL)
    (tmp_path / "20260101/commit_success.txt").unlink()
    with pytest.raises(zoo.UsageError, match="is a copy of the checkpoint of step 0"):
        zoo.load_checkpoint(tmp_path, MODEL)


def test_a_cleaner_of_temporary_files_takes_no_checkpoint(tmp_path, monkeypatch):
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(temporary))
    with save.writing(tmp_path / "lr[0.01]") as writer:
        for _ in range(2):
            writer.save(MODEL, {})
            writer.wait()
            assert not os.listdir(temporary)  # so there is nothing to lose between saves
    assert steps_in(tmp_path / "lr[0.01]") == [0, 1]


def test_what_a_killed_save_left_goes_with_the_next(tmp_path):
    zoo.save_checkpoint(tmp_path, MODEL)
    (tmp_path / "0").rename(tmp_path / "7.orbax-checkpoint-tmp")
    write(tmp_path / "scores.json", '{"7": 1.0}')
    zoo.save_checkpoint(tmp_path, MODEL)
    assert os.listdir(tmp_path) == ["0"]


def test_someone_elses_scores_beside_a_killed_save_stay(tmp_path):
    zoo.save_checkpoint(tmp_path, MODEL)
    (tmp_path / "0").rename(tmp_path / "7.orbax-checkpoint-tmp")
    write(tmp_path / "scores.json", '{"accuracy": 0.9}')
    before = contents_of(tmp_path)
    with pytest.raises(zoo.UsageError, match="is not zoo's"):
        zoo.save_checkpoint(tmp_path, MODEL)
    assert contents_of(tmp_path) == before


@pytest.fixture
def as_released(monkeypatch):
    """Gives Orbax a path as it is."""
    monkeypatch.setattr(save, "plainly_named", contextlib.nullcontext)


@pytest.mark.parametrize("name", ["lr[0.01]", "[2024] project/run", "a\\b", "a*?#%20 é"])
def test_any_path_works(tmp_path, name):
    for _ in range(2):
        zoo.save_checkpoint(tmp_path / name, MODEL, keep=1)
    assert_equal(zoo.load_checkpoint(tmp_path / name, MODEL), MODEL)
    assert all(path.startswith(f"{name}/1/") for path in contents_of(tmp_path))


def test_a_checkpoint_that_cannot_be_read_neither_counts_nor_replaces_one(tmp_path, request):
    zoo.save_checkpoint(folder := tmp_path / "run[1]", MODEL)
    request.getfixturevalue("as_released")
    with pytest.raises(OSError, match="Could not write a checkpoint"):
        zoo.save_checkpoint(folder, {"w": -MODEL["w"]}, keep=1)
    assert steps_in(folder) == [0]
    assert_equal(zoo.load_checkpoint(folder, MODEL), MODEL)


def test_one_that_lacks_a_hosts_pieces_does_not_count(tmp_path, monkeypatch):
    import tensorstore

    check = save.check_stored

    def after_a_loss(folder, shapes):
        store = tensorstore.KvStore.open({"driver": "ocdbt", "base": f"file://{folder}/"}).result()
        del store["0/1"]
        check(folder, shapes)

    monkeypatch.setattr(save, "check_stored", after_a_loss)
    with pytest.raises(OSError, match="a part of an array is not there"):
        zoo.save_checkpoint(tmp_path, zoo.shard_batch(MODEL, zoo.make_mesh(data=2)))
    assert steps_in(tmp_path) == []


@pytest.mark.parametrize("name", ["lr[0.01]", "a\\b"])
def test_what_releases_wrote_under_such_paths_opens(tmp_path, monkeypatch, as_released, name):
    monkeypatch.setattr(save, "check_stored", lambda *_: None)
    zoo.save_checkpoint(tmp_path / name, MODEL)
    assert not (tmp_path / name / "0/arrays/manifest.ocdbt").exists()
    before = contents_of(tmp_path)
    assert_equal(zoo.load_checkpoint(tmp_path / name, MODEL), MODEL)
    assert contents_of(tmp_path) == before
    assert_equal(zoo.load_checkpoint((tmp_path / name).rename(tmp_path / "plain"), MODEL), MODEL)
