"""Image folders and TFRecords."""

import gzip
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

import zoo
from tests.files import LABELS, assert_clean, coloured_photos, encoded, tfrecords, write
from tests.helpers import assert_equal

GREY = np.uint8(np.arange(24).reshape(4, 6) * 10)
CLEAN = Image.fromarray(GREY).convert("RGB")


def rotated():
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(CLEAN.transpose(Image.Transpose.ROTATE_90), exif=exif)


@pytest.mark.parametrize(
    "contents",
    [
        encoded(GREY),
        encoded(CLEAN.quantize()),
        encoded(CLEAN.convert("RGBA")),
        encoded(CLEAN.convert("LA")),
        encoded(CLEAN.convert("CMYK"), "TIFF"),
        encoded(np.uint16(GREY) * 257),
        rotated(),
    ],
    ids=["grey", "palette", "RGBA", "LA", "CMYK", "16-bit", "EXIF"],
)
def test_every_kind_of_photo_gives_the_clean_one(tmp_path, contents):
    write(tmp_path / "cat/a.JPG", contents)
    for junk in (".DS_Store", "cat/Thumbs.db", "cat/._a.JPG", "__MACOSX/cat/a.jpg", "LICENSE.txt"):
        write(tmp_path / junk, b"junk")
    (example,) = zoo.data.load(tmp_path)
    assert_equal(example["image"], np.asarray(CLEAN))


def test_a_class_missing_from_validation_shifts_no_label(tmp_path):
    coloured_photos(tmp_path / "train")
    coloured_photos(tmp_path / "valid", ["red"], 2)
    train, held_out = zoo.data.load_splits(tmp_path)
    assert train.classes == held_out.classes == ("blue", "green", "red")
    assert [example["label"] for example in held_out] == [2, 2]
    coloured_photos(tmp_path / "valid", ["mauve"], 1)
    with pytest.raises(ValueError, match="mauve is a class that"):
        zoo.data.load(tmp_path, "validation")


def test_mixed_sizes_in_parallel_batches(tmp_path):
    coloured_photos(tmp_path)
    with pytest.raises(ValueError, match="give a size"):
        list(zoo.data.batches(zoo.data.load(tmp_path), 18))
    source = zoo.data.load(tmp_path, size=(8, 10))
    found = list(zoo.data.batches(source, 4, epochs=2, workers=3))
    assert found[0]["image"].shape == (4, 8, 10, 3)
    assert_equal(found, list(zoo.data.batches(source, 4, epochs=2, workers=0)))


@pytest.mark.parametrize("side", [9000, 12000, 100_000])
def test_an_image_past_the_limit_is_refused_by_its_header(tmp_path, side):
    png = encoded(GREY)
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    write(
        tmp_path / "a/big.png", png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]
    )
    with pytest.raises(ValueError, match=r"big\.png is past the limit"):
        zoo.data.load(tmp_path)[0]


def test_bad_folders(tmp_path):
    with pytest.raises(ValueError, match="holds no examples"):
        zoo.data.load(tmp_path)
    photo = coloured_photos(tmp_path) / "red/1.JPG"
    write(photo, photo.read_bytes()[:-60])
    with pytest.raises(ValueError, match=r"red/1\.JPG is not a readable image"):
        list(zoo.data.batches(zoo.data.load(tmp_path, size=8), 4))
    with pytest.raises(ValueError, match="no split 'test', only train"):
        zoo.data.load(tmp_path, "test")


def test_tfrecords_as_kaggle_ships_them(tmp_path):
    write(tmp_path / "train/00-12.tfrec", tfrecords())
    write(tmp_path / "train/01-0.tfrec", b"")
    write(tmp_path / "val/00-2.tfrec", tfrecords([2, 0], "label"))
    write(tmp_path / "test/00-2.tfrec", tfrecords([b"0e1", b"b"], "id"))
    train, held_out = zoo.data.load_splits(tmp_path)
    assert_clean(train)
    assert_clean(held_out, [2, 0])
    assert_clean(zoo.data.load(tmp_path / "val/*.tfrec"), [2, 0])
    assert_clean(zoo.data.load(tmp_path / "*/*.tfrec"))
    assert [example["id"] for example in zoo.data.load(tmp_path, "test")] == ["0e1", "b"]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (tfrecords()[:-3], "record 11, is truncated"),
        (tfrecords()[:-9] + b"\1" + tfrecords()[-8:], "record 11, fails its checksum"),
        (b"\xff" * 8 + tfrecords()[8:], "record 0, has a corrupt header"),
        (gzip.compress(tfrecords()), "is gzipped"),
        (tfrecords(LABELS + 1), "record 2, has the label 3"),
        (b"", "holds no examples"),
    ],
    ids=range(6),
)
def test_bad_tfrecords(tmp_path, contents, message):
    with pytest.raises(ValueError, match=f"a.tfrec.* {message}"):
        list(zoo.data.load(write(tmp_path / "a.tfrec", contents), num_classes=3))


@pytest.mark.parametrize(
    ("folders", "classes"),
    [
        (["train/a", "eval/a"], ("a",)),
        (["seg_train/a", "seg_test/a"], ("a",)),
        (["train", "bus"], ("bus", "train")),
    ],
)
def test_splits_are_told_from_classes(tmp_path, folders, classes):
    for folder in folders:
        write(tmp_path / folder / "a.png", encoded(GREY))
    assert zoo.data.load(tmp_path).classes == classes


def test_a_folder_beside_splits_is_left_out_only_if_asked(tmp_path):
    for folder in ("train/a", "test/a", "more"):
        write(tmp_path / folder / "a.png", encoded(GREY))
    with pytest.raises(zoo.UsageError, match="leaves out more"):
        zoo.data.load(tmp_path)
    with pytest.warns(UserWarning, match="names no split"):
        assert zoo.data.load(tmp_path, layout="splits").classes == ("a",)


def test_no_file_is_dropped_or_merged_silently(tmp_path):
    write(tmp_path / "dev/train00-12.tfrec", tfrecords())
    write(tmp_path / "dev/val00-1.tfrec", tfrecords([1]))
    assert list(map(len, zoo.data.load_splits(tmp_path / "dev"))) == [12, 1]
    write(tmp_path / "dev/extra.tfrec", tfrecords())
    with pytest.raises(ValueError, match=r"extra\.tfrec names no split"):
        zoo.data.load(tmp_path / "dev")
