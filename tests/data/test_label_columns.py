"""A column of labels is typed as a whole, and as its data set says."""

import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

import zoo
from tests.files import PIXELS, encoded, json_lines, letters, write

NUMBERS = zoo.data.TextFormat(task="regression")


def labelled(*labels):
    return [{"text": "a", "label": label} for label in labels]


def table(folder, cells, separator):
    lines = [f"text{separator}label", *(f't{i}{separator}"{x}"' for i, x in enumerate(cells))]
    return zoo.data.rows(write(folder / "t.csv", "\n".join(lines)))


@pytest.mark.parametrize(
    ("cells", "separator", "expected"),
    [
        (["950,5", "12.500", "1.250.000,5"], ";", [950.5, 12500, 1250000.5]),
        (["0,5", "2,125"], ";", [0.5, 2.125]),
        (["950.5", "12,500", "1 000"], ",", [950.5, 12500, 1000]),
        (["2.125", "3"], ",", [2.125, 3]),
    ],
)
def test_a_column_has_one_decimal_mark(tmp_path, cells, separator, expected):
    rows = table(tmp_path, cells, separator)
    assert zoo.data.labelled_texts(rows, letters(), NUMBERS).labels.tolist() == expected
    parts = [zoo.data.labelled_texts(part, letters(), NUMBERS).labels for part in rows.split()]
    assert sorted(np.concatenate(parts)) == sorted(expected)


@pytest.mark.parametrize("cells", [["12.500", "3"], ["12,500", "3"], ["12.500", "0,5", "0.5"]])
def test_a_mark_that_the_column_does_not_settle_is_refused(tmp_path, cells):
    with pytest.raises(zoo.UsageError, match=r"line 2.*thousands or decimals"):
        zoo.data.labelled_texts(table(tmp_path, cells, ";"), letters(), NUMBERS)


@pytest.mark.parametrize("odd", ["1.00", "1,0", "1\u200b", 1.0], ids=ascii)
def test_a_whole_number_has_one_name(odd):
    assert zoo.data.TextFormat().classes_in(labelled("0", "1", odd)) == ("0", "1")


@pytest.mark.parametrize("odd", ["NA", "#N/A", "NULL", "nan", "-", "+1", "01", "1e0", "True"])
def test_a_gap_or_a_second_spelling_among_numbers_is_refused(odd):
    with pytest.raises(zoo.UsageError, match=r"Row 3 has the label .*(gap|same number)"):
        zoo.data.TextFormat().classes_in(labelled("0", "1", odd))


def test_words_that_look_like_gaps_or_lists_are_classes_among_words():
    names = ("[18, 25]", "[deleted]", "EU", "NA", "none")
    assert zoo.data.TextFormat().classes_in(labelled(*names)) == names


def test_lists_are_not_single_labels_and_unique_texts_are_no_labels():
    with pytest.raises(zoo.UsageError, match="multi-label"):
        zoo.data.TextFormat().classes_in(labelled('["a"]', "['a', 'b']"))
    with pytest.raises(zoo.UsageError, match="500 labels in 500 rows"):
        zoo.data.TextFormat(task="multi-label").classes_in(labelled(*map(str, range(500))))


def test_a_parquet_file_names_its_classes_and_withholds_labels(tmp_path):
    def rows(labels):
        features = {"label": {"names": ["good", "bad", "rare"], "_type": "ClassLabel"}}
        notes = {"huggingface": json.dumps({"info": {"features": features}})}
        stored = pyarrow.Table.from_pylist(labelled(*labels), metadata=notes)
        pyarrow.parquet.write_table(stored, tmp_path / "t.parquet")
        return zoo.data.rows(tmp_path / "t.parquet")

    texts = zoo.data.TextFormat()
    classes = texts.classes_in(rows([1, -1, 0]))
    assert classes == ("good", "bad", "rare")
    found = zoo.data.labelled_texts(rows([1, -1, 0]), letters(), texts, classes)
    assert found.labels.tolist() == [1, 0] and "1 more have no label" in str(found)
    with pytest.raises(zoo.UsageError, match="withheld"):
        zoo.data.labelled_texts(rows([-1, -1]), letters(), texts, classes)


@pytest.fixture
def pictures(tmp_path):
    rows = []
    for i, image in enumerate(PIXELS[:8]):
        write(tmp_path / (name := f"{('monday', 'tuesday')[i // 4]}/{i}.png"), encoded(image))
        rows.append({"file_name": name, "label": ("sound", "cracked")[i % 2]})
    return rows


def test_a_table_beside_pictures_gives_their_labels(tmp_path, pictures):
    lines = ["file_name,label", *(",".join(row.values()) for row in pictures)]
    write(tmp_path / "metadata.csv", "\n".join(lines))
    source = zoo.data.load(tmp_path)
    assert source.classes == ("cracked", "sound")
    assert [example["label"] for example in source] == [1, 0] * 4
    assert zoo.data.load(tmp_path, layout="classes").classes == ("monday", "tuesday")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: rows[1:], r"0\.png has no row"),
        (lambda rows: [*rows, {"file_name": "gone.png", "label": "a"}], "which is no picture"),
        (lambda rows: [{"file_name": row["file_name"]} for row in rows], "--layout classes"),
    ],
)
def test_a_table_that_does_not_fit_its_pictures_is_refused(tmp_path, pictures, change, message):
    json_lines(tmp_path / "metadata.jsonl", change(pictures))
    with pytest.raises(zoo.UsageError, match=message):
        zoo.data.load(tmp_path)


def test_copies_of_a_picture_stay_on_one_side(tmp_path):
    for i in range(36):
        write(tmp_path / f"{i % 2}/{i}.png", encoded(PIXELS[i % 12]))
    sources = zoo.data.load_splits(tmp_path, 0.25)
    train, held_out = ({example["image"].tobytes() for example in source} for source in sources)
    assert (len(train), len(held_out)) == (9, 3)
