"""IDX, npz and CSV."""

import gzip
import io
import tracemalloc
import zipfile

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import zoo
from tests.files import LABELS, PIXELS, assert_clean, csv, framed, idx, tfrecords, write
from tests.helpers import draws
from zoo._base.errors import UsageError


def npz(**arrays):
    np.savez_compressed(file := io.BytesIO(), **arrays)
    return file.getvalue()


@pytest.mark.parametrize("dot", "-.")
@pytest.mark.parametrize(("pack", "suffix"), [(bytes, ""), (gzip.compress, ".gz"), (bytes, ".gz")])
def test_idx(tmp_path, dot, pack, suffix):
    for split, count in (("train", 12), ("t10k", 4)):
        path = write(tmp_path / f"{split}-images{dot}idx3-ubyte{suffix}", pack(idx(PIXELS[:count])))
        write(tmp_path / f"{split}-labels{dot}idx1-ubyte{suffix}", pack(idx(LABELS[:count])))
    assert_clean(zoo.data.load(tmp_path))
    assert_clean(zoo.data.load(tmp_path, "test"), LABELS[:4])
    assert_clean(zoo.data.load(path), LABELS[:4])


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (PIXELS, LABELS),
        (PIXELS[..., None], LABELS[:, None]),
        (PIXELS[:, None].repeat(3, 1), np.eye(3)[LABELS]),
        (np.asfortranarray(PIXELS.reshape(12, -1), "f4"), np.int8(LABELS)),
    ],
)
def test_npz(tmp_path, x, y):
    path = write(tmp_path / "a.npz", npz(x_train=x, y_train=y, x_test=x[:4], y_test=y[:4]))
    train, test = zoo.data.load_splits(path)
    assert_clean(train)
    assert_clean(test, LABELS[:4])


CSVS = {
    "plain": csv(),
    "no header": csv(header=False),
    "label last": csv(label_last=True),
    "no header, label last": csv(header=False, label_last=True),
    "columns reversed": "\n".join(",".join(row.split(",")[::-1]) for row in csv().split()),
    "semicolons": csv(";"),
    "tabs in UTF-16": csv("\t").encode("utf-16"),
    "BOM, CRLF, no header": "\ufeff" + csv(header=False).replace("\n", "\r\n"),
    "blank lines": "\n" + csv().replace("\n", "\n\n,,,\n"),
    "title": "Digits, scanned in 2024\n\n" + csv(";"),
    "padded title, no header": "Digits" + "," * 36 + "\n" + csv(header=False),
    "quoted": '"' + csv('","').replace("\n", '"\n"')[:-1],
    "decimal commas": csv(",0;", header=False),
    "gzipped": gzip.compress(csv().encode()),
}


@pytest.mark.parametrize("name", CSVS)
def test_csv(tmp_path, name):
    assert_clean(zoo.data.load(write(tmp_path / "a.csv", CSVS[name])))


def test_kaggles_csvs_hold_out_part_of_train(tmp_path):
    write(tmp_path / "train.csv", csv())
    write(tmp_path / "test.csv", "".join(line.partition(",")[2] for line in csv().splitlines(True)))
    write(tmp_path / "sample_submission.csv", "ImageId,Label\n1,0\n")
    assert zoo.data.load(tmp_path, "test")[3].keys() == {"image", "id"}
    train, held_out = zoo.data.load_splits(tmp_path, 0.25)
    images = [example["image"].tobytes() for example in [*train, *held_out]]
    assert (len(held_out), sorted(images)) == (3, sorted(image.tobytes() for image in PIXELS))


def test_large_arrays_are_read_from_a_file(tmp_path, monkeypatch):
    monkeypatch.setattr("zoo.data._spool.IN_MEMORY", 100)
    write(tmp_path / "labels-idx1-ubyte", idx(LABELS))
    for name, contents in (("images-idx3-ubyte", idx(PIXELS)), ("a.csv", csv())):
        source = zoo.data.load(write(tmp_path / name, contents))
        assert isinstance(source.records.images.base.base, np.memmap)
        assert_clean(source)


def lying_npz():
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "u1", "fortran_order": True, "shape": (10**9, 6, 6)}
    )
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    return file.getvalue()


HUGE = bytes([0, 0, 8, 3]) + np.array([2**31, 28, 28], ">u4").tobytes()
IDX = "images-idx3-ubyte"
BAD = [
    (IDX, HUGE, "header claims"),
    (IDX, gzip.compress(HUGE), "header claims"),
    (IDX, idx(PIXELS)[:-40], "ends by record 10"),
    (IDX, gzip.compress(idx(PIXELS))[:-20], "truncated"),
    (IDX, b"", "empty"),
    ("a.npz", lying_npz(), "header claims"),
    ("a.npz", npz(x=PIXELS, y=LABELS)[:-30], "truncated"),
    ("a.npz", npz(x=PIXELS, y=LABELS - 1), "record 0, has the label -1"),
    ("a.npz", npz(x=PIXELS, y=LABELS[:5]), "12 images, but 5 labels"),
    ("a.npz", npz(x=PIXELS / 255, y=LABELS), "whole numbers from 0 to 255"),
    ("a.npz", npz(x=np.array([{}]), y=LABELS), "Pickles"),
    ("a.csv", csv()[:-20], "line 13, has 3. values"),
    ("a.csv", csv().replace("\n2,0,", "\n2,x,", 1), "line 4, has the pixel 'x'"),
    ("a.csv", csv().replace("\n1,0,", "\n999999,0,", 1), "line 3, has the label '999999'"),
    ("a.csv", "1,9,9,9,2\n2,9,9,9,0\n0,9,9,9,1\n", "first column or the last"),
    ("a.csv", csv().splitlines()[0], "no examples"),
]


@pytest.mark.parametrize(("name", "contents", "message"), BAD, ids=range(len(BAD)))
def test_a_bad_file_is_named_without_allocating_it(tmp_path, name, contents, message):
    path = write(tmp_path / name, contents)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=f"{name}.*{message}"):
            zoo.data.load(path)
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()


def test_an_evaluation_label_that_training_lacks(tmp_path):
    path = write(tmp_path / "a.npz", npz(x=PIXELS, y=LABELS, x_val=PIXELS, y_val=LABELS + 1))
    with pytest.raises(
        ValueError, match="record 2, has the label 3, but labels must be from 0 to 2"
    ):
        zoo.data.load_splits(path)


SAMPLES = {
    IDX: idx(PIXELS),
    f"{IDX}.gz": gzip.compress(idx(PIXELS), mtime=0),
    "a.npz": npz(x=PIXELS, y=LABELS),
    "a.csv": csv().encode(),
    "a.tsv": csv("\t", header=False).encode(),
    "a.tfrec": tfrecords(),
    "a.txt": "Größe\r\n".encode() * 9,
}
EDITS = st.lists(st.tuples(st.floats(0, 1), st.integers(0, 9), st.binary(max_size=4)), max_size=4)


def edited(data, edits):
    for where, removed, added in edits:
        at = int(where**2 * len(data))  # mostly near the start, where headers are
        data = data[:at] + added + data[at + removed :]
    return data


@pytest.mark.parametrize("name", SAMPLES)
@given(EDITS)
@example([])
@draws(160)
def test_a_damaged_file_gives_examples_or_our_message(tmp_path, name, edits):
    contents = edited(SAMPLES[name], edits)
    try:
        assert list(zoo.data.load(write(tmp_path / name, contents)))
    except UsageError as error:
        assert name in str(error) and contents != SAMPLES[name]


@given(EDITS)
@example([])
@draws(160)
def test_a_damaged_example_inside_a_valid_record(tmp_path, edits):
    intact = tfrecords([1])[12:-4]
    record = edited(intact, edits)
    try:
        image = zoo.data.load(write(tmp_path / "a.tfrec", framed([record])))[0]["image"]
    except UsageError as error:
        assert "a.tfrec" in str(error) and record != intact
    else:
        assert image.ndim == 3
        assert record != intact or np.array_equal(image[..., 0], PIXELS[0])


def test_a_headerless_csv_sorted_by_class_on_white(tmp_path):
    path = write(tmp_path / "a.csv", "0,255,9,9,255\n" * 1500 + "1,255,9,9,255\n" * 1500)
    assert zoo.data.load(path).classes == ("0", "1")


def test_flat_colour_images_have_two_readings(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.zeros((2, 12), "u1"), y=[0, 1])
    with pytest.raises(zoo.UsageError, match="one whole channel after another"):
        zoo.data.load(tmp_path / "a.npz")


def test_a_csv_with_one_colour_after_another(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (3, 4, 4, 3))
    header = ["label", *(f"{colour}{i}" for colour in "rgb" for i in range(16))]
    rows = [[label, *image.transpose(2, 0, 1).ravel()] for label, image in enumerate(images)]
    (tmp_path / "pixels.csv").write_text(
        "".join(",".join(map(str, row)) + "\n" for row in [header, *rows])
    )
    np.testing.assert_array_equal(zoo.data.load(tmp_path / "pixels.csv")[0]["image"], images[0])


def test_a_csv_of_sentences_is_not_told_to_add_the_header_it_has(tmp_path):
    rows = [
        "subject,label",
        *["The printer is jammed,hardware", "I cannot log in,account", "Please refund me,billing"]
        * 10,
    ]
    (tmp_path / "tickets.csv").write_text("\n".join(rows))
    with pytest.raises(zoo.UsageError, match=r"holds text, such as .* recipes classify and chat"):
        zoo.data.load(tmp_path / "tickets.csv")
