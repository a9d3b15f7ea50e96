"""The tokenizer of a BERT-like checkpoint that has only a vocab.txt."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from zoo._base import UsageError, text_lines
from zoo.data._text.tokenizer_classes import SPECIAL_TOKENS

VOCABULARY = "vocab.txt"
# By transformers' class: how it puts its special tokens round a text or a pair.
_PROCESSING = {
    "BertTokenizer": "BertProcessing",
    "DistilBertTokenizer": "BertProcessing",
    "MPNetTokenizer": "RobertaProcessing",
}


def wordpiece(path: Path, settings: Mapping[str, Any], added: Mapping[str, int]) -> dict[str, Any]:
    """The contents of a tokenizer.json. `added` has the ids of further tokens."""
    named = settings.get("tokenizer_class", "BertTokenizer").removesuffix("Fast")
    if named not in _PROCESSING or settings.get("do_basic_tokenize") is False:
        raise UsageError(
            f"{path} is for a {named} with settings that zoo lacks. Load that in transformers and "
            "call save_pretrained, which writes a tokenizer.json."
        )
    defaults, processing = SPECIAL_TOKENS[named], _PROCESSING[named]
    special = {kind: settings.get(f"{kind}_token") or token for kind, token in defaults.items()}
    vocabulary = {line.rstrip(" \t\n"): i for i, line in enumerate(text_lines(path))}
    ids = vocabulary | dict(added)
    if absent := [special[kind] for kind in ("unk", "cls", "sep") if special[kind] not in ids]:
        raise UsageError(f"{path} has no line {absent[0]}. It must have one token on each line.")

    def entry(token: str, is_special: bool) -> dict[str, Any]:
        flags = dict.fromkeys(["single_word", "lstrip", "rstrip"], False)
        return {
            "id": ids[token],
            "content": token,
            "special": is_special,
            "normalized": not is_special,
        } | flags

    tokens = {token: entry(token, False) for token in added}
    specials = [*special.values(), *(settings.get("additional_special_tokens") or [])]
    tokens |= {token: entry(token, True) for token in specials if token in ids}
    ends = {kind: [special[kind], ids[special[kind]]] for kind in ("cls", "sep")}
    if processing == "RobertaProcessing":
        ends |= {"trim_offsets": True, "add_prefix_space": False}  # type: ignore[dict-item]
    return {
        "version": "1.0",
        "added_tokens": sorted(tokens.values(), key=lambda token: token["id"]),
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": settings.get("tokenize_chinese_chars", True),
            "strip_accents": settings.get("strip_accents"),
            "lowercase": settings.get("do_lower_case", True),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": processing, **ends},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece",
            "vocab": vocabulary,
            "unk_token": special["unk"],
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
    }
