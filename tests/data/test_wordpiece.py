"""Checkpoints that have only a vocab.txt."""

import json

import pytest
from huggingface_hub import hf_hub_download

import zoo

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "anna", "Anna", "goat", "##s", ".", "cafe"]


def tokenizer(folder, vocabulary, **settings):
    (folder / "vocab.txt").write_bytes(vocabulary)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return zoo.data.Tokenizer.from_pretrained(folder)


@pytest.mark.parametrize(
    "vocabulary",
    [
        "\n".join(WORDS).encode(),
        "\r\n".join([*WORDS, ""]).encode("utf-8-sig"),
        "\n".join(WORDS).encode("utf-16"),
        " \n".join(WORDS).encode(),
    ],
)
def test_a_vocabulary_however_it_was_saved(tmp_path, vocabulary):
    read = tokenizer(tmp_path, vocabulary)
    assert read.encode("Anna goats. Caf\xe9 [MASK] x") == [2, 5, 7, 8, 9, 10, 1, 1, 1, 1, 3]
    read = zoo.data.Tokenizer(read.definition, read.settings, read_special_tokens=True)
    assert read.encode("Anna goats. Caf\xe9 [MASK] x") == [2, 5, 7, 8, 9, 10, 4, 1, 3]
    assert read.decode([2, 5, 7, 8, 9, 3]) == "anna goats." and read.vocab_size == len(WORDS)


def test_its_settings(tmp_path):
    vocabulary = "\n".join(WORDS).encode()
    assert tokenizer(tmp_path, vocabulary, do_lower_case=False).encode("Anna") == [2, 6, 3]
    added = {"11": {"content": "[NEW]"}}
    assert tokenizer(tmp_path, vocabulary, added_tokens_decoder=added).encode("[NEW]") == [2, 11, 3]
    with pytest.raises(zoo.UsageError, match="is for a BertJapaneseTokenizer"):
        tokenizer(tmp_path, vocabulary, tokenizer_class="BertJapaneseTokenizer")
    with pytest.raises(zoo.UsageError, match=r"has no line \[UNK\]"):
        tokenizer(tmp_path, b"a,b,c")


@pytest.mark.hub
@pytest.mark.parametrize("name", ["all-MiniLM-L6-v2", "all-mpnet-base-v2"])
def test_real_vocabularies_give_the_tokens_of_their_tokenizer_json(tmp_path, name):
    name = f"sentence-transformers/{name}"
    for file in ("vocab.txt", "tokenizer_config.json", "config.json"):
        (tmp_path / file).symlink_to(hf_hub_download(name, file))
    text = "Na\xefve \u4e2d\u6587 goats\u2014don't\tcost $3.50, unbelievably!"
    built, given = map(zoo.data.Tokenizer.from_pretrained, (tmp_path, name))
    assert built.encode(text) == given.encode(text) and built.vocab_size == given.vocab_size
