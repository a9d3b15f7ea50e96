"""Input past a stated limit is refused by name, quickly and in little memory."""

import gzip
import json
import shutil

import pytest

import zoo
from tests.files import MEANINGS, edit_json, letters, talk, write
from tests.helpers import KEY, TINY, script

# Each case runs in a process that may grow by 512 MiB, and use 10 s of a processor's time for it.
CAPPED = """
import json, re, resource, signal, sys, zoo

readers = {
    "rows": zoo.data.rows,
    "model": zoo.from_pretrained,
    "chat": lambda name: zoo.data.Tokenizer.from_pretrained(name).apply_chat_template(
        [{"role": "user", "content": "w6"}]
    ),
}
zoo.from_pretrained(sys.argv[2])  # which starts JAX
if sys.platform == "linux":
    used = int(re.search(r"VmData:\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024
    resource.setrlimit(resource.RLIMIT_DATA, (used + 2**29, used + 2**29))
for reader, name in json.loads(sys.argv[1]):
    signal.setitimer(signal.ITIMER_PROF, 10)
    try:
        readers[reader](name)
        print("accepted")
    except zoo.UsageError as error:
        print(repr(str(error)))
"""
DEEP = "[" * 100_000 + "]" * 100_000
ROWS = {
    "deep.jsonl": ('{"text": "a"}\n{"a": ' + DEEP + "}", "line 2, nests"),
    "over.jsonl": ('{"a": ' + "[" * 100 + "]" * 100 + "}", "line 1, nests .* than 100 deep"),
    "deep.json": ('[\n{"text": "[["},\n{"a": ' + DEEP + "}]", "line 3, nests"),
    "digits.jsonl": ('{"a": ' + "9" * 5000 + "}", "line 1, has a number"),
    "cell.csv": ("text,label\n" + "a" * (2**24 + 1) + ",1\n", "line 2, has more than 16,777,216"),
    "quoted.csv": ('text,label\n"' + ("a" * 2**20 + "\n") * 17, "line 2, .*has more than"),
    "item.json": ('[{"text": "' + "a" * (2**24 + 1) + '"}]', "item 1, has more than"),
}
CONFIGS = [
    ("llama", {"num_hidden_layers": 10**7}, "num_hidden_layers=10000000.*limit is 2,000"),
    ("mistral", {"num_hidden_layers": 1e9}, "num_hidden_layers"),
    ("llama", {"num_hidden_layers": 1999}, "implies 1,999 layers, but there are 35 tensors"),
    ("llama", {"vocab_size": 10**12}, "vocab_size=1000000000000"),
    ("llama", {"vocab_size": 10**9}, "embed_tokens.weight has shape"),
    ("mixtral", {"num_local_experts": 10**9}, "implies 2,000,000,000 tensors like"),
    ("resnet", {"depths": [10**8, 1]}, "depths"),
    ("gemma3", {"layer_types": None, "sliding_window_pattern": 10**10}, "sliding_window_pattern"),
    ("bert-classifier", {"id2label": None, "num_labels": 10**9}, "num_labels=1000000000"),
    ("clip", {"text_config": {"num_hidden_layers": 10**7}}, "num_hidden_layers"),
]
TEMPLATES = {
    "\n{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}": (
        "in line 2: it takes more than 1 s"
    ),
    "{{ 9 ** (messages | length * 9 ** 9) }}": "it takes more than 1 s",
    "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}": "in line 1: maximum recursion",
    "{{ messages[0].content | center(10 ** 10) }}": "needs more than 256 MiB",
    "{{ messages[0].content * 10 ** 7 }}": "writes 20,000,000 characters",
    "{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}": "maximum recursion",
}


@pytest.mark.slow
def test_under_a_cap_on_time_and_memory(tmp_path):
    cases = [
        ("rows", write(tmp_path / name, text), f"{name}, {message}")
        for name, (text, message) in ROWS.items()
    ]
    endless = write(tmp_path / "endless.jsonl.gz", gzip.compress(b"a" * 2**24, 1) * 64)
    cases.append(("rows", endless, "line 1, has more than"))
    for i, (name, changes, message) in enumerate(CONFIGS):
        folder = shutil.copytree(TINY / name, tmp_path / f"model{i}")
        edit_json(folder / "config.json", **changes)
        cases.append(("model", folder, message))
    deep = write(tmp_path / "deep/config.json", '{\n"a": ' + DEEP + "}")
    cases.append(("model", deep.parent, "config.json in .*, line 2, nests"))
    for i, (template, message) in enumerate(TEMPLATES.items()):
        folder = shutil.copytree(MEANINGS / "llama", tmp_path / f"chat{i}")
        write(folder / "chat_template.jinja", template)
        cases.append(("chat", folder, f"chat{i}/chat_template.jinja fails.*{message}"))
    listed = json.dumps([(reader, str(path)) for reader, path, _ in cases])
    for said, (*_, message) in zip(
        script(CAPPED, listed, TINY / "llama").splitlines(), cases, strict=True
    ):
        with pytest.raises(ValueError, match=message):
            raise ValueError(said)


def test_what_is_within_the_limits_is_read(tmp_path):
    nested = "[" * 99 + "]" * 99
    long = "é" * (2**24 - 300)
    path = write(tmp_path / "a.jsonl", f'{{"a": {nested}, "text": "{long}"}}\n{{"text": "b"}}')
    assert [row["text"] for row in zoo.data.rows(path)] == [long, "b"]
    assert letters().apply_chat_template(talk(*["a" * 100] * 2000)).count(1) == 2000


def test_a_template_works_after_another_has_failed():
    with pytest.raises(zoo.UsageError, match=r"in line 1: .*by zero"):
        letters("{{ messages | length // 0 }}").apply_chat_template(talk("a"))
    assert letters("<|end|>").apply_chat_template(talk("a")) == [1]


@pytest.mark.parametrize("column", ["messages", "label"])
def test_json_inside_a_cell(column):
    row = {"text": "a", column: DEEP}
    with pytest.raises(zoo.UsageError, match="Row 1 nests"):
        if column == "messages":
            zoo.data.conversations([row], letters(), 8)
        zoo.data.TextFormat(task="multi-label").classes_in([row])


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config.json", {"num_hidden_layers": None}, "num_layers must be a whole number"),
        ("config.json", {"tie_word_embeddings": "false"}, "must be true or false"),
        ("config.json", {"attention_bias": "no"}, "must be true or false"),
        ("config.json", {"rms_norm_eps": [1]}, "norm_eps must be a finite number"),
        ("config.json", {"rms_norm_eps": -1}, "norm_eps must not be negative"),
        ("config.json", {"rope_parameters": "yarn"}, 'has rope_parameters="yarn"'),
        ("config.json", {"hidden_act": ["silu"]}, "activation"),
        ("generation_config.json", {"eos_token_id": "</s>"}, "eos_id must be a token's number"),
        ("tokenizer_config.json", {"model_max_length": "long"}, "model_max_length"),
        ("tokenizer_config.json", {"chat_template": [1]}, "tokenizer_config.json lacks a value"),
        ("tokenizer.json", {"added_tokens": [1]}, "tokenizer.json cannot be read"),
    ],
)
def test_a_value_of_the_wrong_kind_is_named(tmp_path, file, changes, message):
    edit_json(shutil.copytree(MEANINGS / "llama", folder := tmp_path / "model") / file, **changes)
    with pytest.raises(zoo.UsageError, match=message):
        zoo.from_pretrained(folder)
        zoo.data.Tokenizer.from_pretrained(folder).apply_chat_template(talk("w6"))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (zoo.data.ImageFormat, {"size": "large"}),
        (zoo.data.ImageFormat, {"size": 10**6}),
        (zoo.data.ImageFormat, {"image_mean": ["a"]}),
        (zoo.data.ImageFormat, {"rescale_factor": 0}),
        (zoo.data.ImageFormat, {"image_std": [0, 1, 1]}),
        (zoo.data.SoundFormat, {"hop_length": None}),
        (zoo.data.SoundFormat, {"chunk_length": 10**9}),
    ],
)
def test_so_is_one_of_a_processor(tmp_path, kind, settings):
    write(tmp_path / "preprocessor_config.json", json.dumps(settings))
    with pytest.raises(zoo.UsageError, match=r"preprocessor_config\.json|std"):
        kind.from_pretrained(tmp_path)


def test_and_one_of_an_adapter_or_an_index(tmp_path):
    base = zoo.from_pretrained(TINY / "llama")
    model = zoo.lora.apply(base, "**.query", 2, key=KEY)
    for i, changes in enumerate(
        [{"r": "2"}, {"lora_alpha": None}, {"rank_pattern": [1]}, {"alpha_pattern": {"(.*)*x": 1}}]
    ):
        zoo.save_pretrained(model, folder := tmp_path / str(i), adapter=True)
        edit_json(folder / "adapter_config.json", **changes)
        with pytest.raises(zoo.UsageError, match=r"adapter_config\.json"):
            zoo.from_pretrained(folder)
    folder = shutil.copytree(TINY / "llama", tmp_path / "index")
    edit_json(folder / "model.safetensors.index.json", weight_map=["a"])
    with pytest.raises(zoo.UsageError, match="must have a weight_map"):
        zoo.from_pretrained(folder)
