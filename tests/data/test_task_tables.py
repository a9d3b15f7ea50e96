"""Rows of preferences, of tagged words, and of queries."""

import numpy as np
import pytest

import zoo
from tests.files import in_letters, letters
from zoo.data._text.tags import tags_in

SENTENCES = [
    {"tokens": ["Ann", "#", "Lee"], "tags": ["B-PER", "O", "I-PER"]},
    {"tokens": ["#"], "tags": ["O"]},
]


@pytest.mark.parametrize(
    "name, text",
    [
        ("a.conll", "-DOCSTART- X O\n\nAnn X B-PER\n# X O\nLee X I-PER\n\n\n# X O"),
        ("a.txt", "\ufeff# sent_id = 1\r\nAnn B-PER \r\n# O\r\nLee  I-PER\r\n \r\n# O\r\n"),
        ("a.tsv", "Ann\tB-PER\n#\tO\nLee\tI-PER\n\n#\tO\n"),
        ("a.tsv", "Word\tTag\nAnn\tB-PER\n#\tO\nLee\tI-PER\n\n#\tO\n"),
    ],
)
def test_conll_as_people_save_it(name, text, tmp_path):
    (tmp_path / name).write_bytes(text.encode())
    assert list(zoo.data.rows(tmp_path / name, conll=True)) == SENTENCES


def test_a_line_without_its_tag_is_refused(tmp_path):
    (tmp_path / "a.conll").write_text("Ann X B-PER\nLee X\n")
    with pytest.raises(zoo.UsageError, match="line 2, has 2 columns, but needs 3"):
        zoo.data.rows(tmp_path / "a.conll", conll=True)


@pytest.mark.parametrize(
    "text, message",
    [
        ("tokens\ttags\nAnn\tB-PER\nLee\tI-PER\n\nwon\tO\n", "Each row has one word"),
        ("tokens\ttags\n['Ann',\xa0'won']\tB-PER O\n", "line 2, must have a list"),
    ],
)
def test_what_would_be_read_as_other_sentences_is_refused(text, message, tmp_path):
    (tmp_path / "a.tsv").write_text(text)
    rows = zoo.data.rows(tmp_path / "a.tsv", conll=True)
    with pytest.raises(zoo.UsageError, match=message):
        zoo.data.tagged_words(rows, letters(), tags_in(rows), 16)


def test_numbered_tags_need_names():
    rows = [{"tokens": ["a", "b"], "ner_tags": [0, 1]}]
    with pytest.raises(zoo.UsageError, match="--labels"):
        tags_in(rows)
    assert tags_in(rows, known=["O", "B-X"]) == ["O", "B-X"]


def test_a_long_sentence_is_cut_between_spans_and_loses_nothing():
    row = {"tokens": list("abcde"), "tags": ["O", "O", "B-X", "I-X", "O"]}
    examples = zoo.data.tagged_words([row], letters(), ["O", "B-X", "I-X"], 6)
    tags = [
        x["labels"][x["words"][x["words"] >= 0]].tolist()
        for x in map(examples.__getitem__, range(len(examples)))
    ]
    assert tags == [[0, 0], [1, 2, 0]]


@pytest.mark.parametrize(
    "right, found, counts",
    [
        ("B-X I-X O B-Y", "B-X I-X O I-Y", [2, 2, 2]),
        ("B-X I-X O B-Y", "B-X B-X O B-X", [0, 3, 2]),
        ("S-X B-X E-X I-X", "S-X B-X I-X I-X", [1, 2, 3]),
    ],
)
def test_spans_that_match(right, found, counts):
    classes = sorted({*right.split(), *found.split()})
    labels, chosen = (np.array([[*map(classes.index, x.split()), 0]]) for x in (right, found))
    loss = zoo.losses.tagging(
        np.eye(len(classes), dtype="f4")[chosen], labels, np.array([[0, 1, 2, 3, -1]]), classes
    )
    assert loss.matches.tolist() == counts


def test_a_pair_may_be_texts_messages_or_whole_conversations():
    asked, *answers = (
        {"role": role, "content": x}
        for role, x in zip(["user", "assistant", "assistant"], ["hi", "yes", "no"], strict=True)
    )
    rows = [
        {"prompt": "hi", "chosen": "yes", "rejected": "no"},
        {"prompt": [asked], "chosen": answers[:1], "rejected": answers[1:]},
        {"chosen": [asked, answers[0]], "rejected": [asked, answers[1]]},
        {"prompt": "hi", "chosen": [asked, answers[0]], "rejected": [asked, answers[1]]},
    ]
    batch = zoo.data.preferences(rows, letters(), 64)[np.arange(4)]
    assert all((x == x[:1]).all() for x in batch.values())
    chosen, rejected = (in_letters(x[x >= 0]) for x in batch["targets"][0])
    assert chosen.startswith("yes") and rejected.startswith("no")
    with pytest.raises(zoo.UsageError, match="--prompt-column"):
        zoo.data.preferences([{"question": "hi", "chosen": "yes", "rejected": "no"}], letters(), 64)


def test_every_negative_is_read():
    rows = [
        {"anchor": "a", "positive": "b", "negative_1": "c", "negative_2": "d"},
        {"query": "e", "document": "f", "negative": ""},
    ]
    batch = zoo.data.query_pairs(rows, letters(), zoo.data.EmbeddingFormat())[np.arange(2)]
    assert batch["texts"].is_there[:, 1:].tolist() == [[True] * 3, [True, False, False]]


@pytest.mark.parametrize("column, value", [("label", 0), ("label", "no"), ("score", 0.2)])
def test_pairs_that_are_graded_are_refused(column, value):
    rows = [{"query": "a", "document": "b", column: x} for x in (1, value)]
    assert len(zoo.data.query_pairs(rows[:1], letters(), zoo.data.EmbeddingFormat())) == 1
    with pytest.raises(zoo.UsageError, match=f"has the {column} {value!r}"):
        zoo.data.query_pairs(rows, letters(), zoo.data.EmbeddingFormat())


def test_a_label_may_be_the_document():
    rows = [{"query": "a", "label": "b"}]
    pairs = zoo.data.query_pairs(rows, letters(), zoo.data.EmbeddingFormat(), document="label")
    assert len(pairs) == 1


def test_a_pair_of_equal_answers_is_left_out():
    rows = [{"prompt": "hi", "chosen": "yes", "rejected": other} for other in ("yes", "no")]
    with pytest.warns(UserWarning, match="1 pair had answers alike"):
        assert len(zoo.data.preferences(rows, letters(), 64)) == 1


@pytest.fixture
def wordpiece(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n.\nu\nn")
    return zoo.data.Tokenizer.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    "tags, expected",
    [
        ("B-X I-X B-Y", "B-X I-X I-X I-X I-X I-X B-Y"),
        ("S-X S-X S-Y", "B-X I-X E-X B-X I-X E-X S-Y"),
        ("B-X L-X U-Y", "B-X I-X I-X I-X I-X L-X U-Y"),
    ],
)
def test_the_pieces_of_a_word_make_its_span(tags, expected, wordpiece):
    rows = [{"tokens": ["U.N", "N.U", "\u200b"], "tags": tags.split()}]  # the last has no token
    classes = tags_in(rows)
    labels = zoo.data.tagged_words(rows, wordpiece, classes, 16)[0]["labels"]
    assert [classes[i] for i in labels if i >= 0] == expected.split()


def test_completions_that_the_model_cannot_write_are_counted(wordpiece):
    rows = [{"prompt": "{", "completion": text} for text in ("u n", "u {")]
    with pytest.warns(UserWarning, match="In 1 completion"):
        zoo.data.text_pairs(rows, wordpiece, 16)
