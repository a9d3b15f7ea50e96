"""What transformers does to a tokenizer.json: it applies tokenizer_config.json, and its class."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from zoo._base import UsageError

GENERIC = "PreTrainedTokenizerFast"  # the class that adds nothing
_BY_MODEL_TYPE = {
    "bart": "RobertaTokenizer",
    "bert": "BertTokenizer",
    "distilbert": "DistilBertTokenizer",
    "gemma2": "GemmaTokenizer",
    "gemma3": "GemmaTokenizer",
    "gemma3_text": "GemmaTokenizer",
    "gpt2": "GPT2Tokenizer",
    "gpt_neox": "GPTNeoXTokenizer",
    "mpnet": "MPNetTokenizer",
    "qwen2": "Qwen2Tokenizer",
    "qwen3": "Qwen2Tokenizer",
    "qwen3_moe": "Qwen2Tokenizer",
    "qwen3_next": "Qwen2Tokenizer",
    "roberta": "RobertaTokenizer",
    "t5": "T5Tokenizer",
    "whisper": "WhisperTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
}
# For these, transformers does not believe the class that a checkpoint names.
_ALWAYS_GENERIC = (
    "ministral3",
    "mistral",
    "mistral3",
    "mixtral",
    "modernbert",
    "olmo2",
    "olmo3",
    "phi3",
)

_BERT = {"unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "pad": "[PAD]", "mask": "[MASK]"}
_ENDS = {"bos": "<s>", "eos": "</s>", "unk": "<unk>"}
_ROBERTA = _ENDS | {"cls": "<s>", "sep": "</s>", "pad": "<pad>", "mask": "<mask>"}
_GPT2 = dict.fromkeys(("bos", "eos", "unk"), "<|endoftext|>")
SPECIAL_TOKENS = {
    "BartTokenizer": _ROBERTA,
    "BertTokenizer": _BERT,
    "DistilBertTokenizer": _BERT,
    "GemmaTokenizer": {kind: f"<{kind}>" for kind in ("bos", "eos", "unk", "pad", "mask")},
    "GPT2Tokenizer": _GPT2,
    "GPTNeoXTokenizer": _GPT2 | {"pad": "<|padding|>"},
    "LlamaTokenizer": _ENDS,
    "MPNetTokenizer": _ROBERTA | {"unk": "[UNK]"},
    "Qwen2Tokenizer": dict.fromkeys(("eos", "unk", "pad"), "<|endoftext|>"),
    "RobertaTokenizer": _ROBERTA,
    "T5Tokenizer": {"eos": "</s>", "unk": "<unk>", "pad": "<pad>"},
    "WhisperTokenizer": _GPT2,
    "XLMRobertaTokenizer": _ROBERTA,
}
# The settings of a BertNormalizer: its own names for them, and the classes' defaults.
NORMALIZER = {
    "do_lower_case": ("lowercase", True),
    "strip_accents": ("strip_accents", None),
    "tokenize_chinese_chars": ("handle_chinese_chars", True),
}
_FLAGS = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)


def class_for(settings: Mapping[str, Any], config: Mapping[str, Any]) -> str | None:
    """`config` is the model's."""
    model_type = str(config.get("model_type"))
    named = settings.get("tokenizer_class") or config.get("tokenizer_class")
    if model_type in _ALWAYS_GENERIC:
        return named and GENERIC
    if model_type == "qwen2" or not named:
        return _BY_MODEL_TYPE.get(model_type)
    return named


def class_in(settings: Mapping[str, Any]) -> str:
    return str(settings.get("tokenizer_class")).removesuffix("Fast")


def default_tokens(parsed: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, str]:
    """The class's special tokens, as far as the tokenizer has them."""
    ids, defaults = _ids_in(parsed), SPECIAL_TOKENS.get(class_in(settings), {})
    return {f"{kind}_token": text for kind, text in defaults.items() if text in ids}


def configured(parsed: dict[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Changes the contents of a tokenizer.json in place."""
    parsed["added_tokens"] = _added_tokens(parsed, settings)
    kind, prefix_space = class_in(settings), settings.get("add_prefix_space")
    if kind not in SPECIAL_TOKENS:
        return parsed
    for step in _steps(parsed.get("normalizer")):
        if step["type"] == "BertNormalizer":
            step.update((name, settings.get(key, x)) for key, (name, x) in NORMALIZER.items())
    steps = {step["type"]: step for step in _steps(parsed.get("pre_tokenizer"))}
    if "ByteLevel" in steps:
        if kind != "LlamaTokenizer":
            steps["ByteLevel"]["add_prefix_space"] = bool(prefix_space)
    elif kind == "LlamaTokenizer" and "▁" in parsed["model"]["vocab"]:
        _mark_spaces_as_llama(parsed, prefix_space is not False, bool(settings.get("legacy")))
    elif kind in ("T5Tokenizer", "XLMRobertaTokenizer") and "Metaspace" in steps:
        scheme = "never" if prefix_space is False and kind != "T5Tokenizer" else "always"
        words = [{"type": "WhitespaceSplit"}, _metaspace(scheme, split=True)]
        parsed["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": words}
    return parsed


def _steps(part: Any) -> Iterator[dict[str, Any]]:
    """Of a normalizer or a pre-tokenizer, which may be a sequence of others."""
    if part and part["type"] == "Sequence":
        for inner in part.get("normalizers") or part.get("pretokenizers") or ():
            yield from _steps(inner)
    elif part:
        yield part


def _metaspace(scheme: str, split: bool) -> dict[str, Any]:
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split}


def _mark_spaces_as_llama(parsed: dict[str, Any], prefix_space: bool, legacy: bool) -> None:
    """Older files put a space after every special token, and not only at the start."""
    scheme = "never" if not prefix_space else "always" if legacy else "first"
    parsed["normalizer"], parsed["pre_tokenizer"] = None, _metaspace(scheme, split=False)
    spaces = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    steps: list[dict[str, Any]] = [spaces, {"type": "ByteFallback"}, {"type": "Fuse"}]
    if prefix_space:
        steps.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    parsed["decoder"] = {"type": "Sequence", "decoders": steps}


def _ids_in(parsed: Mapping[str, Any]) -> dict[str, int]:
    vocabulary = parsed["model"]["vocab"]
    if not isinstance(vocabulary, dict):
        vocabulary = {piece: number for number, (piece, _) in enumerate(vocabulary)}
    return vocabulary | {
        token["content"]: token["id"] for token in parsed.get("added_tokens") or []
    }


def _added_tokens(parsed: Mapping[str, Any], settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The file's own, then those that the settings list, and then the special ones they name."""
    tokens = {token["content"]: token for token in parsed.get("added_tokens") or []}
    listed = settings.get("added_tokens_decoder") or {}
    for token in (listed[number] for number in sorted(listed, key=int)):
        flags = _FLAGS | {"normalized": not token.get("special")}
        tokens[token["content"]] = {name: token.get(name, x) for name, x in flags.items()}
    ids = _ids_in(parsed)
    for text in _named_tokens(settings):
        if len(text) > 1 or text not in ids:  # a character must stay text
            tokens.setdefault(text, _FLAGS | {"special": True})
    first = max(ids.values(), default=-1) + 1
    ids |= {text: first + i for i, text in enumerate(x for x in tokens if x not in ids)}
    added = (token | {"content": text, "id": ids[text]} for text, token in tokens.items())
    return sorted(added, key=lambda token: token["id"])


def _named_tokens(settings: Mapping[str, Any]) -> list[str]:
    kinds = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
    names = dict.fromkeys([*(f"{kind}_token" for kind in kinds), *settings])
    found = [settings.get(name) for name in names if name.endswith("_token")]
    for name in ("additional_special_tokens", "extra_special_tokens"):
        more = settings.get(name) or []
        if not isinstance(more, list | dict):
            raise UsageError(f"{name} must be a list, but is {json.dumps(more)[:40]}")
        found += more.values() if isinstance(more, dict) else more
    texts = (token.get("content") if isinstance(token, dict) else token for token in found)
    return [text for text in texts if isinstance(text, str) and text]
