"""What a folder holds: its classes, its splits and its kind of data."""

import json

import numpy as np
import pytest
from PIL import Image

import zoo


def test_class_names_that_contain_train_and_test(tmp_path):
    names = ["bullet_train", "cat", "dog", "test_tube"]
    for name in names:
        (tmp_path / name).mkdir()
        for i in range(3):
            Image.fromarray(np.full((8, 8, 3), 40 * i, "u1")).save(tmp_path / name / f"{i}.png")
    source = zoo.data.load(str(tmp_path), size=8)
    assert (len(source), list(source.classes)) == (12, names)


def write_photos(root, folders):
    for folder in folders:
        (root / folder).mkdir(parents=True)
        for i in range(3):
            Image.fromarray(np.full((8, 8, 3), 40 * i, "u1")).save(root / folder / f"{i}.png")


@pytest.mark.parametrize(
    "folders",
    [
        ["flowers/daisy", "flowers/rose"],
        ["archive/flowers/train/daisy", "archive/flowers/train/rose", "archive/flowers/val/rose"],
        ["train/flowers/daisy", "train/flowers/rose", "val/flowers/rose"],
        ["seg_train/seg_train/daisy", "seg_train/seg_train/rose", "seg_test/seg_test/rose"],
    ],
)
def test_photos_named_from_a_level_too_high_are_not_one_class(tmp_path, folders):
    write_photos(tmp_path, folders)
    assert zoo.data.load_splits(tmp_path, size=8)[0].classes == ("daisy", "rose")


@pytest.mark.parametrize(
    "folders",
    [
        [f"{kind}/{year}" for kind in ("bus", "car", "train") for year in (2023, 2024)],
        ["bus", "test", "train"],
    ],
)
def test_a_class_called_train_has_two_readings(tmp_path, folders):
    write_photos(tmp_path, folders)
    with pytest.raises(zoo.UsageError, match=r"two readings.*leaves out bus.*--layout"):
        zoo.data.load(tmp_path)
    source = zoo.data.load(tmp_path, layout="classes")
    assert (len(source), source.classes[::2]) == (3 * len(folders), ("bus", "train"))
    with pytest.warns(UserWarning, match="names no split, and is not read"):
        source = zoo.data.load(tmp_path, layout="splits")
    assert len(source) == 3 * sum(name.startswith("train") for name in folders)


@pytest.mark.parametrize(
    "names", [("train", "val"), ("wiki.train", "wiki.test"), ("book", "book test"), ("book", "val")]
)
def test_names_that_do_make_a_split(tmp_path, names):
    for name, text in zip(names, "ab", strict=True):
        (tmp_path / f"{name}.txt").write_text(text)
    assert [source[0]["text"] for source in zoo.data.load_splits(tmp_path)] == ["a", "b"]


def test_a_word_in_a_title_does_not_make_a_split(tmp_path):
    books = {
        "A Quiet Harbour.txt": "boats ",
        "The Acid Test.txt": "litmus ",
        "Winter Roads.txt": "snow ",
    }
    for title, word in books.items():
        (tmp_path / title).write_text(word * 20)
    source = zoo.data.load(tmp_path)
    assert set("".join(source[i]["text"] for i in range(len(source))).split()) == {
        "boats",
        "litmus",
        "snow",
    }


def test_a_name_that_may_be_a_split_is_refused(tmp_path):
    for name in ("story.txt", "acid_test.txt"):
        (tmp_path / name).write_text("words")
    with pytest.raises(zoo.UsageError, match=r"acid_test\.txt has two readings"):
        zoo.data.load(tmp_path)


def test_conversations_are_not_trained_on_as_raw_characters(tmp_path):
    messages = [
        {"role": "user", "content": "What is two and two?"},
        {"role": "assistant", "content": "Four."},
    ]
    (tmp_path / "talks.jsonl").write_text((json.dumps({"messages": messages}) + "\n") * 20)
    for name in (tmp_path, tmp_path / "talks.jsonl"):
        with pytest.raises(zoo.UsageError, match=r"is a record of messages.*recipe chat"):
            zoo.data.load(name)
