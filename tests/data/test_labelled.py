import json

import numpy as np
import pytest

import zoo
from tests.files import MEANINGS
from zoo.data import TextFormat


@pytest.fixture(scope="module")
def tokenizer():
    return zoo.data.Tokenizer.from_pretrained(MEANINGS / "bert")


def labels_of(tokenizer, labels, task="single-label"):
    rows, texts = [{"text": "who", "label": label} for label in labels], TextFormat(task=task)
    classes = texts.classes_in(rows)
    found = zoo.data.labelled_texts(rows, tokenizer, texts, classes)[np.arange(len(rows))]
    return classes, found["label"].tolist()


def test_labels_are_words_or_numbers(tokenizer):
    assert labels_of(tokenizer, ["pay", " bug", "pay"]) == (("bug", "pay"), [1, 0, 1])
    assert labels_of(tokenizer, [10, "9", 10.0, "10.0"]) == (("9", "10"), [1, 0, 1, 1])
    with pytest.warns(UserWarning, match="count as one: Bug and BUG"):
        found = labels_of(tokenizer, ["BUG", "Bug", "Bug", "pay"])
    assert found == (("Bug", "pay"), [0, 0, 0, 1])
    several = labels_of(tokenizer, ["a; b", ["b"], "", "['a']"], "multi-label")
    assert several == (("a", "b"), [[1, 1], [0, 1], [0, 0], [1, 0]])
    assert labels_of(tokenizer, ["1,5", -2, "1e1"], "regression") == (("label",), [1.5, -2, 10])


@pytest.mark.parametrize(
    ("labels", "task", "message"),
    [
        (["a", "b", ""], "single-label", "Row 3 has no label"),
        (["a", ["a", "b"]], "single-label", "Row 2 has several labels"),
        (["a", "a"], "single-label", "has 1 label in 2 rows"),
        ([i / 7 for i in range(30)], "single-label", "--task regression"),
        ([[1, 0, 0], [0, 1, 1]], "multi-label", "Every row has 3 zeros and ones"),
        (["[1. 0.]", "[0. 1.]"], "multi-label", "Every row has 2 zeros and ones"),
        (["a", "['a'\n ... 'b']"], "multi-label", "(?s)Row 2 .* no list in JSON or Python"),
        (["[np.str_('a')]"], "multi-label", "no list in JSON or Python"),
        (["(" * 300 + ")" * 300], "multi-label", "no list in JSON or Python"),
        ([[True, False], "[False, True]"], "multi-label", "Every row has 2 zeros and ones"),
        (["a", {"a": 1, "b": 0}], "multi-label", "Row 2 has a mapping"),
        (["a", "{'a': True, 'b': False}"], "multi-label", "Row 2 has a mapping"),
        ([1, "high"], "regression", "Row 2 has the label 'high'"),
        (["1,250"], "regression", "thousands or decimals"),
    ],
)
def test_a_bad_label_is_named(tokenizer, labels, task, message):
    with pytest.raises(zoo.UsageError, match=message):
        labels_of(tokenizer, labels, task)


def test_a_long_pair_loses_the_end_of_its_longer_text(tokenizer):
    rows = [{"a": "who keeps", "b": "goats " * 9}, {"a": "who", "b": "does"}]
    source = zoo.data.labelled_texts(rows, tokenizer, TextFormat("a", "b", None, length=8))
    batch = source[np.arange(2)]
    assert batch["tokens"].tolist() == [[2, 5, 6, 3, 7, 7, 7, 3], [2, 5, 3, 9, 3, 0, 0, 0]]
    assert batch["token_types"].tolist() == [[0, 0, 0, 0, 1, 1, 1, 1], [0, 0, 0, 1, 1, 0, 0, 0]]
    assert batch["mask"].sum(1).tolist() == [8, 5] and source.cut == 1


def test_batches_have_few_lengths_and_the_same_on_every_host(tokenizer):
    rows = [{"text": "who " * count} for count in range(1, 200)]
    source = zoo.data.labelled_texts(rows, tokenizer, TextFormat(label=None, length=150))
    batches = zoo.data.batches(source, 4, shuffle=False)
    lengths = [batch["tokens"].shape[1] for batch in batches]
    assert set(lengths) == {32, 64, 128, 150}
    on_one_host = batches.from_step(0, lambda size: np.array([0]))
    assert [batch["tokens"].shape[1] for batch in on_one_host] == lengths


@pytest.mark.parametrize(
    "written",
    [json.dumps, repr, tuple, set],
)
@pytest.mark.parametrize("names", [("bill, late", "it's a bug", "é"), (3, 10, 200)])
def test_a_list_of_labels_as_programs_write_it(tokenizer, written, names):
    cells = [str(written(list(labels))) for labels in (names, names[1:2], ())]
    found = labels_of(tokenizer, [*cells, [names[0], None], float("nan")], "multi-label")
    expected = [[1, 1, 1], [0, 1, 0], [0, 0, 0], [1, 0, 0], [0, 0, 0]]
    assert found == (tuple(map(str, names)), expected)


def test_a_missing_or_broken_text_is_named():
    for text, message in ((float("nan"), "has no text"), ("ok \ud83d", "has half a character")):
        with pytest.raises(zoo.UsageError, match=f"Row 1 {message}"):
            TextFormat().texts_in({"text": text})


def test_a_list_as_numpy_prints_it():
    rows = [{"text": "x", "label": label} for label in ("['a'\n 'b']", "['c']")]
    assert zoo.data.TextFormat(task="multi-label").classes_in(rows) == ("a", "b", "c")
