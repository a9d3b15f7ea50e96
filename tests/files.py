"""Writers of small data files, sharing no code with the readers."""

import io
import itertools
import json
import shutil
import string
import struct
from pathlib import Path

import google_crc32c
import numpy as np
from PIL import Image

import zoo

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 6, 6), np.uint8)
PIXELS[:, 0, 0] = PIXELS[:, -1, -1] = 0
LABELS = np.arange(12) % 3


def idx(x):
    return bytes([0, 0, 8, x.ndim]) + np.array(x.shape, ">u4").tobytes() + np.uint8(x).tobytes()


def csv(delimiter=",", header=True, label_last=False):
    rows = [["label", *(f"pixel{i}" for i in range(36))]] * header
    rows += [[label, *image.ravel()] for label, image in zip(LABELS, PIXELS, strict=True)]
    rows = [row[1:] + row[:1] if label_last else row for row in rows]
    return "".join(delimiter.join(map(str, row)) + "\n" for row in rows)


def encoded(image, kind="PNG", **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def _varint(n):
    return bytes([n]) if n < 128 else bytes([n & 127 | 128]) + _varint(n >> 7)


def _field(number, data):
    return bytes([number << 3 | 2]) + _varint(len(data)) + data


def example(features):
    def feature(x):
        return (
            _field(1, _field(1, x))
            if isinstance(x, bytes)
            else _field(3, _field(1, _varint(x % 2**64)))
        )

    entries = (
        _field(1, _field(1, k.encode()) + _field(2, feature(x))) for k, x in features.items()
    )
    return _field(1, b"".join(entries))


def framed(records):
    def with_checksum(data):
        crc = google_crc32c.value(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    return b"".join(with_checksum(struct.pack("<Q", len(r))) + with_checksum(r) for r in records)


def tfrecords(labels=LABELS, key="class"):
    pairs = zip(PIXELS, labels, strict=False)
    return framed(
        example({"image": encoded(image), key: label if key == "id" else int(label)})
        for image, label in pairs
    )


def write(path, contents):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return path


def coloured_photos(folder, names=("blue", "green", "red"), count=6):
    """Each class is noise with one bright channel."""
    random = np.random.default_rng(0)
    for label, name in enumerate(names):
        for i in range(count):
            image = random.integers(0, 100, (20 + i, 24, 3), np.uint8)
            image[..., 2 - label] += 150
            write(folder / name / f"{i}.JPG", encoded(image, "JPEG"))
    return folder


def assert_clean(source, labels=LABELS):
    assert [example["label"] for example in source] == list(labels)
    np.testing.assert_array_equal(
        [example["image"][..., 0] for example in source], PIXELS[: len(labels)]
    )
    assert source[0]["image"].dtype == np.uint8


MEANINGS = Path(__file__).parent / "fixtures/meanings"
# In the words of the tiny Llama: w3 starts the user's turn, w4 the assistant's, w9 any other.
TEMPLATE = """<s>
{% for message in messages %}
    {{ {"user": "w3", "assistant": "w4"}.get(message.role, "w9") }} {{ message.content }}
    <end_of_turn> w5
{% endfor %}
{% if add_generation_prompt %}    w4{% endif %}"""


def chat_model(folder, template=TEMPLATE):
    shutil.copytree(MEANINGS / "llama", folder)
    (folder / "chat_template.jinja").write_text(template)
    return folder


def json_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def talk(*contents):
    roles = itertools.cycle(["user", "assistant"])
    return [{"role": next(roles), "content": content} for content in contents]


TURNS = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def letters(template=TURNS, special=True, start=False, settings=(), **options):
    """A chat tokenizer with a token for each character. Token 0 starts a turn, and 1 ends it."""
    marks = ["<|start|>", "<|end|>"]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    each = {"pattern": {"Regex": r"[\s\S]"}, "behavior": "Isolated", "invert": False}
    vocabulary = {text: i for i, text in enumerate([*marks, *string.printable])}
    added = [{"id": i, "content": t, "special": special, **flags} for i, t in enumerate(marks)]
    definition = {
        "version": "1.0",
        "added_tokens": added,
        "normalizer": None,
        "pre_tokenizer": {"type": "Split", **each},
        "post_processor": None,
        "decoder": {"type": "Fuse"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "?"},
    }
    if start:
        first = {"SpecialToken": {"id": "<|start|>", "type_id": 0}}
        a, b = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
        tokens = {"<|start|>": {"id": "<|start|>", "ids": [0], "tokens": ["<|start|>"]}}
        frames = {"single": [first, a], "pair": [first, a, b], "special_tokens": tokens}
        definition["post_processor"] = {"type": "TemplateProcessing", **frames}
    settings = {"chat_template": template, **dict(settings)}
    return zoo.data.Tokenizer(json.dumps(definition), settings, **options)


def in_letters(tokens):
    """What `letters` spells with these tokens. Targets of -1 are left out."""
    return "".join(["<|start|>", "<|end|>", *string.printable][i] for i in tokens if i >= 0)


def contents_of(folder):
    """Of every file, by its path from there."""
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
