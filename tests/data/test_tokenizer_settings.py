"""tokenizer_config.json and its class apply on top of tokenizer.json, as in transformers."""

import itertools
import json

import pytest

import zoo
from tests.files import write
from tests.helpers import in_peft, needs_transformers

FLAGS = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
SPACES = [
    {"type": "Prepend", "prepend": "▁"},
    {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
]
PARTS = {
    "Ġ": {"pre_tokenizer": BYTES, "normalizer": None},
    "▁": {"pre_tokenizer": None, "normalizer": {"type": "Sequence", "normalizers": SPACES}},
}
TEMPLATE = "{% for m in messages %}<s>{{ m.content }}{{ eos_token }}{% endfor %}"


def checkpoint(folder, model_type, space, **settings):
    special = ["<unk>", "<s>", "</s>", "<|endoftext|>"]
    ids = {token: i for i, token in enumerate([*special, space, "a", space + "a", *"b<>"])}
    definition = {
        "version": "1.0",
        "added_tokens": [{"id": ids[x], "content": x, "special": True, **FLAGS} for x in special],
        **PARTS[space],
        "post_processor": None,
        "decoder": None,
        "model": {"type": "BPE", "vocab": ids, "merges": [[space, "a"]]},
    }
    write(folder / "tokenizer.json", json.dumps(definition))
    write(folder / "tokenizer_config.json", json.dumps({"chat_template": TEMPLATE} | settings))
    write(folder / "config.json", json.dumps({"model_type": model_type}))
    return folder


def chat(folder, text="a", **options):
    tokenizer = zoo.data.Tokenizer.from_pretrained(folder, **options)
    return tokenizer.apply_chat_template([{"role": "user", "content": text}])


@pytest.mark.parametrize(("legacy", "expected"), [(False, [1, 5, 2]), (True, [1, 6, 2])])
def test_only_a_legacy_llama_has_a_space_after_a_special_token(tmp_path, legacy, expected):
    settings = {"tokenizer_class": "LlamaTokenizer", "legacy": legacy}
    assert chat(checkpoint(tmp_path, "llama", "▁", **settings)) == expected


def test_a_class_gives_its_end_token_and_takes_a_prefix_space(tmp_path):
    assert chat(checkpoint(tmp_path, "gpt2", "Ġ", add_prefix_space=True)) == [1, 6, 3]


def test_a_token_that_only_the_settings_list(tmp_path):
    listed = {"10": {"content": "<a>", "special": True}, "11": {"content": "<b>"}}
    checkpoint(tmp_path, "gpt2", "Ġ", added_tokens_decoder=listed)
    assert chat(tmp_path, "<a><b>", read_special_tokens=True) == [1, 10, 11, 3]
    assert chat(tmp_path, "<a><b>") == [1, 8, 5, 9, 11, 3]


def test_a_tokenizer_that_cuts_on_the_left_and_takes_one_text(tmp_path):
    checkpoint(tmp_path, "gpt2", "Ġ", truncation_side="left")
    tokenizer = zoo.data.Tokenizer.from_pretrained(tmp_path)
    assert tokenizer.encode_pair("aab", None, 2)[0] == [5, 7]
    with pytest.raises(zoo.UsageError, match="one text"):
        tokenizer.encode(["a", "b"])


@pytest.mark.slow
@needs_transformers
def test_the_tokens_are_those_of_transformers(tmp_path):
    sentencepiece = itertools.product(
        ["llama", "mistral", "mixtral", "phi3", "deepseek_v3"],
        ["▁"],
        [None, "LlamaTokenizer", "LlamaTokenizerFast", "PreTrainedTokenizerFast"],
    )
    byte_level = itertools.product(
        ["llama", "gpt2", "gpt_neox", "qwen2", "qwen3", "olmo2", "roberta", "bart", "modernbert"],
        ["Ġ"],
        [None, "GPT2Tokenizer", "PreTrainedTokenizerFast"],
    )
    added = {"added_tokens_decoder": {"10": {"content": "<a>", "special": False, "lstrip": True}}}
    for number, token in (("1", "<s>"), ("2", "</s>"), ("3", "<|endoftext|>")):
        added["added_tokens_decoder"][number] = {"content": token, "special": True, **FLAGS}
    options = [{}, {"legacy": True}, {"add_prefix_space": True}, {"add_prefix_space": False}, added]
    cases, text = {}, "a b <a>a"
    for (kind, space, named), more in itertools.product([*sentencepiece, *byte_level], options):
        if kind.startswith("qwen") and more.get("add_prefix_space"):
            continue  # that depends on the pattern in a real one's tokenizer.json
        settings = more | ({"tokenizer_class": named} if named else {})
        folder = checkpoint(tmp_path / str(len(cases)), kind, space, **settings)
        cases[f"{kind} {settings}", space] = folder
    messages = [{"role": "user", "content": text}]
    listed = [{"name": str(folder), "conversation": messages} for folder in cases.values()]
    theirs = in_peft("templates", write(tmp_path / "cases.json", json.dumps(listed)))
    ours = {name: chat(folder, text) for name, folder in cases.items()}
    assert {x: (ours[x], ids) for x, ids in zip(cases, theirs, strict=True) if ours[x] != ids} == {}
