"""Saving into a folder that holds a checkpoint, or anyone's other files."""

import json
import os
import resource
import shutil
import sys

import jax
import pytest

import zoo
from tests.files import contents_of, write
from tests.helpers import KEY, TINY, assert_equal
from zoo._base import lock
from zoo._checkpoint.lock import locked
from zoo._pretrained import load


@pytest.fixture(scope="module")
def old():
    return zoo.from_pretrained(TINY / "llama")


@pytest.fixture(scope="module")
def new(old):
    return jax.tree.map(lambda x: -x if isinstance(x, jax.Array) else x, old)


_watchers = []
sys.addaudithook(
    lambda event, _: (
        _watchers and event in ("os.rename", "os.remove", "os.rmdir") and _watchers[0]()
    )
)


def moments_of(action, folder):
    """Copies of the folder as a kill would leave it, before each rename and each deletion."""
    copies = []

    def copy():
        copies.append(shutil.copytree(folder, f"{folder}-{len(copies)}"))

    _watchers.append(copy)
    try:
        action()
    finally:
        _watchers.clear()
    return list(map(type(folder), copies))


@pytest.mark.filterwarnings("ignore:Moved the former")
@pytest.mark.parametrize("sizes", [(20_000, 20_000), (10**9, 20_000), (20_000, 10**9)], ids=str)
def test_a_kill_at_any_moment_leaves_the_old_model_or_the_new(old, new, tmp_path, sizes):
    zoo.save_pretrained(old, folder := tmp_path / "model", max_file_bytes=sizes[0])
    write(folder / "pytorch_model.bin", "the old model")
    before, is_new = contents_of(folder), []
    moments = moments_of(lambda: zoo.save_pretrained(new, folder, max_file_bytes=sizes[1]), folder)
    after = contents_of(folder)
    for moment in moments:
        loaded = zoo.from_pretrained(moment)
        is_new.append(bool((loaded.norm.weight == new.norm.weight).all()))
        assert_equal(loaded, new if is_new[-1] else old)
        shown = {name: x for name, x in contents_of(moment).items() if not name.startswith(".")}
        assert shown in (before, after) or "config.json" not in shown  # for other readers
    assert is_new == sorted(is_new) and not is_new[0] and is_new[-1]
    for moment in moments[::3]:
        zoo.save_pretrained(new, moment, max_file_bytes=sizes[1])
        assert contents_of(moment) == after


def test_ctrl_c_among_the_renames_still_finishes_them(old, new, tmp_path):
    def interrupt():
        if not (tmp_path / "config.json").exists():
            _watchers.clear()
            raise KeyboardInterrupt

    zoo.save_pretrained(old, tmp_path, max_file_bytes=20_000)
    _watchers.append(interrupt)
    with pytest.raises(KeyboardInterrupt):
        zoo.save_pretrained(new, tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["config.json", "model.safetensors"]
    assert_equal(zoo.from_pretrained(tmp_path), new)


def test_a_full_disk_leaves_the_old_model(old, new, tmp_path):
    zoo.save_pretrained(old, tmp_path)
    before, (soft, hard) = contents_of(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match="Make room"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (15_000, hard))
        try:
            zoo.save_pretrained(new, tmp_path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))
    assert contents_of(tmp_path) == before


def test_only_leftovers_of_ours_are_removed(old, tmp_path):
    mine = ["README.md", "model-best-of-run.safetensors", "1/a", ".partial-film_2026/a.mkv"]
    mine += [".partial-download/model.safetensors", ".partial-film2026/a.mkv"]
    for name in [*mine, ".partial-abcd1234/model.safetensors", ".partial-zoo/0"]:
        write(tmp_path / name, "text")
    for _ in range(2):
        zoo.save_pretrained(old, tmp_path)
    assert contents_of(tmp_path).keys() == {*mine, "config.json", "model.safetensors"}


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "generation_config.json"])
def test_a_file_that_is_no_checkpoints_is_not_overwritten(old, tmp_path, name):
    write(tmp_path / name, '{"model_type": "mine"}')
    with pytest.raises(zoo.UsageError, match=f"holds no checkpoint, but has {name}"):
        zoo.save_pretrained(old, tmp_path)
    assert contents_of(tmp_path) == {name: b'{"model_type": "mine"}'}


def test_a_former_models_files_are_set_aside_and_the_same_models_tokenizer_stays(old, tmp_path):
    write(tmp_path / "tokenizer.json", "saved first")
    zoo.save_pretrained(old, tmp_path)
    write(tmp_path / "pytorch_model.bin", "old weights")
    write(tmp_path / "model-00001-of-00009.safetensors", "in no index")
    config = (tmp_path / "config.json").read_bytes()
    with pytest.warns(UserWarning, match=r"former model's pytorch_model\.bin, .* to \S+former-1"):
        zoo.save_pretrained(old, tmp_path)
    with pytest.warns(UserWarning, match=r"former model's tokenizer\.json to \S+former-2"):
        zoo.save_pretrained(zoo.from_pretrained(TINY / "gpt2"), tmp_path)
    aside = {name: x for name, x in contents_of(tmp_path).items() if "/" in name}
    assert aside == {
        "former-1/pytorch_model.bin": b"old weights",
        "former-1/config.json": config,
        "former-1/model-00001-of-00009.safetensors": b"in no index",
        "former-2/tokenizer.json": b"saved first",
    }


def test_a_tokenizer_with_another_vocabulary_of_the_same_size_is_set_aside(old, tmp_path):
    for name in "ab":
        zoo.save_pretrained(old, tmp_path / name)
        write(tmp_path / name / "tokenizer.json", json.dumps({"model": {"vocab": {name: 0}}}))
    with pytest.warns(UserWarning, match=r"tokenizer\.json"):
        zoo.save_pretrained(zoo.from_pretrained(tmp_path / "a"), tmp_path / "b")


def test_two_saves_at_once_are_refused(old, tmp_path):
    with lock.only_writer(tmp_path, "model"), pytest.raises(zoo.UsageError, match="in use"):
        zoo.save_pretrained(old, tmp_path)


def test_a_model_that_is_replaced_while_it_is_read_is_refused(old, new, tmp_path, monkeypatch):
    def between_two_tensors(*arguments):
        monkeypatch.undo()
        array = load.read_weight(*arguments)
        zoo.save_pretrained(new, tmp_path)
        return array

    zoo.save_pretrained(old, tmp_path)
    monkeypatch.setattr(load, "read_weight", between_two_tensors)
    with pytest.raises(zoo.UsageError, match="was replaced while it was being read"):
        zoo.from_pretrained(tmp_path)


def test_a_downloaded_plan_deletes_no_file_of_the_users(old, tmp_path):
    plan = {"key": "config.json", "deleted": ["../mine"], "aside": "former-1"}
    write(tmp_path / "model/.partial-zoo/.plan.json", json.dumps(plan))
    mine = write(tmp_path / "mine", "text")
    with pytest.raises(zoo.UsageError, match="outside its folder"):
        zoo.save_pretrained(old, tmp_path / "model")
    assert mine.exists()
    plan |= {"new": ["config.json"], "deleted": ["notes.txt"]}
    write(tmp_path / "model/.partial-zoo/.plan.json", json.dumps(plan))
    write(tmp_path / "model/notes.txt", "mine")
    zoo.save_pretrained(old, tmp_path / "model")
    assert (tmp_path / "model/former-1/notes.txt").read_text() == "mine"


def test_a_model_can_be_saved_beside_a_live_runs_checkpoints(old, tmp_path):
    with locked(tmp_path):
        zoo.save_pretrained(old, tmp_path)
    assert_equal(zoo.from_pretrained(tmp_path), old)


def test_an_adapter_is_replaced_whole_too(old, tmp_path):
    first, second = (zoo.lora.apply(old, "**.query", rank, key=KEY) for rank in (1, 2))
    zoo.save_pretrained(first, folder := tmp_path / "adapter", adapter=True)
    moments = moments_of(lambda: zoo.save_pretrained(second, folder, adapter=True), folder)
    ranks = [zoo.from_pretrained(x).blocks.layers.attention.query.a.shape[1] for x in moments]
    assert ranks == sorted(ranks) and set(ranks) == {1, 2}
