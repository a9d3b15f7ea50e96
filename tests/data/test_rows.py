import csv
import gzip
import json
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest

import zoo
from tests.files import json_lines, write

ROWS = [
    {"text": 'It says "no", twice', "label": "bug"},
    {"text": "Zwei\nZeilen; ein | Ärger", "label": "bill"},
    {"text": "#7 007", "label": "bug"},
]
CLEAN = 'text,label\n"It says ""no"", twice",bug\n"Zwei\nZeilen; ein | Ärger",bill\n#7 007,bug\n'


def separated(by):
    return CLEAN.replace(",label", f"{by}label").replace(",b", f"{by}b")


SAVED = {
    "clean": CLEAN.encode(),
    "semicolons": separated(";").encode(),
    "tabs": separated("\t").encode(),
    "bars": separated("|").encode(),
    "spaces": separated(", ").encode(),
    "capitals": CLEAN.replace("text,label", " Text,LABEL ").encode(),
    "windows": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": CLEAN.replace("\n", "\r").encode(),
    "utf-16": separated("\t").encode("utf-16"),
    "empty rows": ("\n,\n" + CLEAN.replace("bug\n", "bug\n\n,\n")).encode(),
    "title": ("Tickets, March\nText\n\n" + CLEAN).encode(),
    "excel's hint": ("sep=;\n" + separated(";")).encode(),
    "empty columns": CLEAN.replace("label\n", "label,,\n").replace("bug\n", "bug,,\n").encode(),
    "joined": CLEAN.replace("#7", "text,label\n#7").encode(),
    "gzip": gzip.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_csv_file_as_people_save_it(tmp_path, name):
    (tmp_path / "t.CSV").write_bytes(SAVED[name])
    assert list(zoo.data.rows(tmp_path / "t.CSV")) == ROWS


def test_every_format_gives_the_same_rows(tmp_path):
    json_lines(tmp_path / "t.jsonl", ROWS)
    lines = [json.dumps({"Text": row["text"], "label": row["label"]}) for row in ROWS]
    (tmp_path / "saved.jsonl").write_bytes("\r\n\r\n".join(lines).encode("utf-8-sig"))
    (tmp_path / "t.json").write_text(json.dumps(ROWS, indent=2))
    for i, part in enumerate((ROWS[:2], ROWS[2:])):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(part), tmp_path / f"{i}.parquet")
    for name in ("t.jsonl", "saved.jsonl", "t.json", "*.parquet"):
        rows = zoo.data.rows(tmp_path / name)
        assert list(rows) == ROWS and rows[-1]["TEXT"] == "#7 007"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Export;;\nFrage;Art;Wer\na, b, c;d;e\n", {"frage": "a, b, c", "art": "d", "wer": "e"}),
        ("body\nplain\n", {"body": "plain"}),
        (",text\n0,a\n", {"text": "a"}),
    ],
)
def test_other_headers_are_found(tmp_path, text, expected):
    (tmp_path / "t.csv").write_text(text)
    assert list(zoo.data.rows(tmp_path / "t.csv")) == [expected]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Tickets\ntext\nyes, no\nso, so\n", [{"text": "yes, no"}, {"text": "so, so"}]),
        ("Tickets, March\ntext,label\na,b\n", [{"text": "a", "label": "b"}]),
        ("text;label\na, b;c, d\n", [{"text": "a, b", "label": "c, d"}]),
        ("text,label\na,\nb,\n", [{"text": "a", "label": ""}, {"text": "b", "label": ""}]),
        ("text,kind\na,label\n", [{"text": "a", "kind": "label"}]),
        ('label,text\na,"So:\ntext,label"\n', [{"label": "a", "text": "So:\ntext,label"}]),
    ],
)
def test_the_header_has_the_columns_asked_for(tmp_path, text, expected):
    (tmp_path / "t.csv").write_text(text)
    assert list(zoo.data.rows(tmp_path / "t.csv", ["text", "label"])) == expected


@pytest.mark.parametrize("cell", ["id", "text"])
def test_a_cell_never_becomes_the_header(tmp_path, cell):
    (tmp_path / "t.csv").write_text(f"sentence,kind\nGood morning,en\nSelamat pagi,{cell}\nHi,fr\n")
    for asked in ([], ["sentence"], ["kind", cell]):
        assert [row["kind"] for row in zoo.data.rows(tmp_path / "t.csv", asked)] == [
            "en",
            cell,
            "fr",
        ]
    with pytest.raises(zoo.UsageError, match=r"two readings.*line 1.*line 3"):
        zoo.data.rows(tmp_path / "t.csv", [cell])


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("t.csv", CLEAN + "a, b,bug\n", "t.csv, line 6, has more values"),
        ("t.csv", CLEAN + '"open,bug\nnext,bug\n', "t.csv, line 6, is not CSV"),
        ("t.csv", "text,Text\na,b\n", "line 2, has two columns named 'text'"),
        ("t.csv", "text,label\n", "has no rows"),
        ("t.csv", "", "is empty"),
        ("t.jsonl", '{"a": 1}\n\n{"a": 2\n', "t.jsonl, line 3, is not JSON"),
        ("t.jsonl", '{"a": 1}\n[2]\n', "line 2, is not an object"),
        ("t.parquet", "text", "not a whole Parquet file"),
        ("t.xlsx", "PK", "Save it as one"),
    ],
)
def test_a_bad_row_is_named(tmp_path, name, contents, message):
    (tmp_path / name).write_text(contents)
    with pytest.raises(zoo.UsageError, match=message):
        zoo.data.rows(tmp_path / name)


def test_a_quoted_text_is_kept_whole(tmp_path):
    texts, limit = (
        ["  indented", "if x:\n    y\n", "long " * 40_000 + "end"],
        csv.field_size_limit(),
    )
    (tmp_path / "t.csv").write_text("id,text\n" + "".join(f'1 ,"{text}"\n' for text in texts))
    assert list(zoo.data.rows(tmp_path / "t.csv")) == [{"id": "1", "text": x} for x in texts]
    assert csv.field_size_limit() == limit
    (tmp_path / "t.csv").write_text(f"body,kind\n{texts[-1]},a\n")  # no name that is expected
    assert list(zoo.data.rows(tmp_path / "t.csv")) == [{"body": texts[-1], "kind": "a"}]


def test_a_quote_that_may_take_in_rows_is_refused(tmp_path):
    (tmp_path / "t.tsv").write_text('text\tlabel\n"Oh\ta\nno\tb\nof 12"\tc\nshort\n')
    with pytest.raises(zoo.UsageError, match=r"two readings\. Line 2 opens a quote"):
        zoo.data.rows(tmp_path / "t.tsv")


def test_a_single_column_keeps_a_text_that_is_its_name(tmp_path):
    (tmp_path / "t.csv").write_text("Words\n\ntext\nword\nText\n")
    assert [row["text"] for row in zoo.data.rows(tmp_path / "t.csv", ["text"])] == ["word", "Text"]


@pytest.mark.parametrize(
    ("text", "asked"),
    [
        ("sentence\nhello\nworld\ntext\nbye\n", ["text"]),
        ("Label,Sentiment v2\n\ntext,label\na,pos\n", ["text", "label"]),
        ("text\nhello, world\nfoo\nbar, baz\n", []),
        ("text,label\na, b,pos\nc, d,neg\ne, f,pos\n", []),
        ("sentence\nhello\nbye\nc; d\ne; f\ng; h\n", []),
    ],
)
def test_rows_are_never_lost_as_a_title(tmp_path, text, asked):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(zoo.UsageError, match="two readings"):
        zoo.data.rows(tmp_path / "t.csv", asked)


def test_bytes_are_text_and_nan_is_empty(tmp_path):
    row = {"text": "Ärger".encode(), "tags": [b"a"], "score": float("nan")}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "t.parquet")
    expected = {"text": "Ärger", "tags": ["a"], "score": None}
    assert list(zoo.data.rows(tmp_path / "t.parquet")) == [expected]


def test_a_split_is_the_same_each_time_and_shares_no_row(tmp_path):
    rows = zoo.data.rows(json_lines(tmp_path / "t.jsonl", [{"id": i} for i in range(50)]))
    train, held_out = ([row["id"] for row in part] for part in rows.split())
    assert sorted(train + held_out) == list(range(50)) and len(held_out) == 5
    assert held_out == [row["id"] for row in rows.split()[1]] != list(range(45, 50))


def test_memory_does_not_hold_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr("zoo.data._spool.IN_MEMORY", 2**16)
    path = json_lines(tmp_path / "t.jsonl", ({"text": f"{i:9999}"} for i in range(2000)))
    tracemalloc.start()
    rows = zoo.data.rows(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert int(rows[1234]["text"]) == 1234 and peak < path.stat().st_size / 8


@pytest.mark.parametrize(
    ("body", "texts"),
    [
        ('"Up" is long\t0\nfine\t1\n', ['"Up" is long', "fine"]),
        ('"It opens\t0\n"fine"\t1\n\nand shuts"\t1\n', ['"It opens', '"fine"', 'and shuts"']),
        ('"""Up"" is long"\t0\n"two\nlines"\t1\n', ['"Up" is long', "two\nlines"]),
    ],
)
def test_tabs_with_or_without_quoting(tmp_path, body, texts):
    rows = zoo.data.rows(write(tmp_path / "t.tsv", "text\tlabel\n" + body))
    assert [row["text"] for row in rows] == texts


def test_a_folder_of_parquet_parts_with_nanoseconds(tmp_path):
    import pyarrow.parquet

    when = pyarrow.array([1_700_000_000_123_456_789], pyarrow.timestamp("ns"))
    nested = pyarrow.ListArray.from_arrays([0, 1], pyarrow.StructArray.from_arrays([when], ["at"]))
    for label in ("a b", "c"):
        table = pyarrow.table({"label": [label], "when": when, "log": nested})
        pyarrow.parquet.write_to_dataset(table, tmp_path, partition_cols=["label"])
    write(tmp_path / "_SUCCESS", "")
    time = "2023-11-14 22:13:20.123456789"
    expected = [{"when": time, "log": [{"at": time}], "label": label} for label in ("a b", "c")]
    assert list(zoo.data.rows(tmp_path)) == expected


def test_a_folder_of_several_splits_is_not_one_table(tmp_path):
    for name in ("train-00000-of-00001", "test-00000-of-00001"):
        write(tmp_path / f"{name}.jsonl", '{"text": "a"}')
    with pytest.raises(zoo.UsageError, match="several splits"):
        zoo.data.rows(tmp_path)


def test_copies_of_a_row_stay_on_one_side(tmp_path):
    texts = [f"came {i}" for i in range(50)] + [f"lost {i}" for i in range(10)] * 5
    lines = ["id,text", *(f"{i},{text}" for i, text in enumerate(texts))]
    train, held_out = zoo.data.rows(write(tmp_path / "t.csv", "\n".join(lines))).split()
    assert not {row["text"] for row in train} & {row["text"] for row in held_out}
    assert (len(train), len(held_out)) == (90, 10)


def test_a_parquet_field_that_is_null_in_every_row(tmp_path):
    messages = [{"content": "a", "refusal": None}, {"content": "b", "refusal": None}]
    pyarrow.parquet.write_table(pyarrow.table({"messages": [messages]}), tmp_path / "m.parquet")
    (row,) = zoo.data.rows(tmp_path / "m.parquet")
    assert [message["content"] for message in row["messages"]] == ["a", "b"]


def test_a_tsv_file_of_one_column_keeps_its_commas(tmp_path):
    texts = ["Hello, world", "Yes, please", "No, thanks"]
    write(tmp_path / "y.tsv", "\n".join(["text", *texts]))
    assert [row["text"] for row in zoo.data.rows(tmp_path / "y.tsv")] == texts
