"""Folders and tables of texts, and the windows that are cut from them."""

import numpy as np
import pytest

import zoo
from tests.files import in_letters, json_lines, letters, write


def text_of(source):
    return "".join(source[i]["text"] for i in range(len(source)))


def folder_of(path, names):
    for number, name in enumerate(names):
        write(path / name, f"file {number}")
    return path


@pytest.mark.parametrize(
    "names",
    [
        ["Blood test/a.txt", "Diary/b.txt", "Marathon training/c.txt", "Recipes/d.txt"],
        ["a.txt", "b.txt", "training/c.txt"],
        ["README.md", "a.rst", "b.markdown", "c.tex", "d"],
    ],
)
def test_every_file_of_a_folder_is_read_and_begins_a_line(tmp_path, names):
    lines = text_of(zoo.data.load(folder_of(tmp_path, names))).splitlines()
    assert lines == [f"file {i}" for i in range(len(names))]


def test_beside_splits_a_file_is_refused_or_named(tmp_path):
    folder_of(tmp_path, ["train/2024/a.txt", "test/b.rst", "README.md"])
    with pytest.warns(UserWarning, match="Not read as data.*README"):
        assert list(map(text_of, zoo.data.load_splits(tmp_path))) == ["file 0", "file 1"]
    (tmp_path / "README.md").rename(tmp_path / "notes.md")
    with pytest.raises(zoo.UsageError, match=r"notes\.md names no split"):
        zoo.data.load(tmp_path)


def test_a_file_that_is_no_text_is_refused(tmp_path):
    write(folder_of(tmp_path, ["a.txt"]) / "b.docx", b"PK\0\0")
    with pytest.raises(zoo.UsageError, match=r"b\.docx.*not UTF-8"):
        zoo.data.load(tmp_path)


def test_each_row_of_a_table_is_a_document(tmp_path):
    lines = json_lines(tmp_path / "a.jsonl", [{"text": "a", "id": 1}, {"text": "b"}])
    for path in (lines, write(tmp_path / "a.csv", "id,text\n1,a\n2,b\n")):
        assert text_of(zoo.data.load(path)) == "a\nb"


@pytest.mark.parametrize("length", [1, 2, 3, 4, 5, 30])
def test_windows_begin_as_prompts_do_and_documents_end(tmp_path, length):
    source = zoo.data.load(json_lines(tmp_path / "a.jsonl", [{"text": "by car"}, {"text": "pets"}]))
    tokenizer = letters(start=True, settings={"eos_token": "<|end|>"})
    windows = zoo.data.token_windows(source, tokenizer, length)
    found = windows[np.arange(len(windows))]
    assert (found["tokens"][:, 0] == 0).all()
    assert in_letters(found["targets"].ravel()).replace("<|start|>", "") == "by car<|end|>pets"
    follows = found["targets"][:, 1:] >= 0
    assert (found["tokens"][:, 1:] == found["targets"][:, :-1])[follows].all()
    assert not (found["targets"][:, 0] == 0).any()


def test_copies_of_a_document_stay_on_one_side(tmp_path):
    rows = [{"text": f"story {i:02}"} for i in range(20)] * 3
    sources = zoo.data.load_splits(json_lines(tmp_path / "a.jsonl", rows))
    train, held_out = (text_of(source).splitlines() for source in sources)
    assert not set(train) & set(held_out) and (len(train), len(held_out)) == (54, 6)
