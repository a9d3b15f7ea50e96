"""Text to tokens and back."""

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from zoo._errors import UsageError
from zoo._hub import Repository
from zoo._text import read_text
from zoo.data._chat_template import render
from zoo.data._wordpiece import VOCABULARY, wordpiece

# Settings that name files of the checkpoint, which an export does not have.
_FILES = r"_?name_or_path|\w+_file"
# Where a checkpoint names no class, transformers takes its model's.
_CLASSES = {
    "bert": "BertTokenizer",
    "distilbert": "DistilBertTokenizer",
    "gpt2": "GPT2Tokenizer",
    "mpnet": "MPNetTokenizer",
}
# These settings override those of a BertNormalizer in tokenizer.json.
_NORMALIZER = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


def _compile(definition: dict[str, Any]) -> Any:
    import tokenizers

    loaded: Any = tokenizers.Tokenizer.from_str(json.dumps(definition))
    return loaded.compile() if hasattr(loaded, "compile") else loaded  # from 1.0 on


class Tokenizer:
    """A Hugging Face tokenizer. It never pads, and cuts only where it is given a length.

    Args:
        definition: the text of a `tokenizer.json`.
        settings: those of `tokenizer_config.json`, such as the special tokens, kept for export.

    Attributes:
        vocab_size: the number of tokens.
        special_tokens: the id of each token that stands for no text, by its spelling.
    """

    def __init__(self, definition: str, settings: Mapping[str, Any] | None = None):
        self.definition, self.settings = definition, dict(settings or {})
        try:
            parsed = json.loads(definition) | {"padding": None, "truncation": None}
            if (parsed.get("normalizer") or {}).get("type") == "BertNormalizer":
                given = _NORMALIZER.keys() & self.settings.keys()
                parsed["normalizer"] |= {_NORMALIZER[key]: self.settings[key] for key in given}
            self._compiled = _compile(parsed)
        except Exception as error:  # tokenizers raises nothing narrower
            raise UsageError(f"This tokenizer.json cannot be read: {error}") from error
        self._normalizer = parsed.get("normalizer")
        self._cutting: dict[int, Any] = {}
        model, added = parsed["model"], parsed.get("added_tokens") or []
        self.vocab_size: int = max([len(model["vocab"]), *(token["id"] + 1 for token in added)])
        self.special_tokens = {t["content"]: t["id"] for t in added if t.get("special")}
        by_character = model.get("merges") == [] and not parsed.get("pre_tokenizer")
        self._characters = set(model["vocab"]) if by_character else None

    @classmethod
    def from_pretrained(
        cls, name_or_dir: str | os.PathLike[str], revision: str | None = None
    ) -> Self:
        """A checkpoint's tokenizer, from its `tokenizer.json` or else its `vocab.txt`.

        Args:
            name_or_dir: a name on the hub, or a folder.
            revision: a branch, tag or commit on the hub.
        """
        files = Repository(name_or_dir, revision).or_base("tokenizer.json", VOCABULARY)
        found: dict[str, Any] = {}
        vocabulary = None if files.find("tokenizer.json") else files.find(VOCABULARY)
        path = vocabulary or files.need("tokenizer.json")
        for name in filter(files.find, ("special_tokens_map.json", "tokenizer_config.json")):
            found |= files.json(name)
        if template := files.find("chat_template.jinja"):
            found["chat_template"] = read_text(template)
        settings = {
            name: value.get("content", value) if isinstance(value, dict) else value
            for name, value in found.items()
            if not re.fullmatch(_FILES, name)
        }
        config = files.json("config.json") if files.find("config.json") else {}
        if named := config.get("tokenizer_class") or _CLASSES.get(config.get("model_type", "")):
            settings.setdefault("tokenizer_class", named)
        if vocabulary is None:
            return cls(read_text(path), settings)
        added = files.json("added_tokens.json") if files.find("added_tokens.json") else {}
        listed = settings.get("added_tokens_decoder") or {}
        added |= {token["content"]: int(number) for number, token in listed.items()}
        return cls(json.dumps(wordpiece(vocabulary, settings, added)), settings)

    @classmethod
    def of_characters(cls, characters: Iterable[str]) -> Self:
        """One token for each of the distinct `characters`, in sorted order."""
        vocab = {character: i for i, character in enumerate(sorted(set(characters)))}
        absent = dict.fromkeys(("normalizer", "pre_tokenizer", "post_processor"))
        parts = {
            "model": {"type": "BPE", "vocab": vocab, "merges": []},
            "decoder": {"type": "Fuse"},
        }
        return cls(json.dumps({"version": "1.0", "added_tokens": [], **absent, **parts}))

    def encode(self, text: str, *, special_tokens: bool = True) -> list[int]:
        """The tokens of `text`. `special_tokens` adds those that the model expects around it."""
        if self._characters is not None and (unknown := set(text) - self._characters):
            raise UsageError(
                f"The tokenizer has no {min(unknown)!r}: it was not in the training text."
            )
        return list(self._compiled.encode(text, add_special_tokens=special_tokens).ids)

    def encode_pair(
        self, first: str, second: str | None, length: int | None = None
    ) -> tuple[list[int], list[int]]:
        """The tokens of one text or two for an encoder, and the type of each token.

        Args:
            first: a text.
            second: another, or None.
            length: the most tokens, special ones included. The longer text loses its end.
        """
        if length is not None and length not in self._cutting:
            cut = {"direction": "Right", "strategy": "LongestFirst", "stride": 0}
            changes = {"padding": None, "truncation": cut | {"max_length": length}}
            definition = json.loads(self.definition) | {"normalizer": self._normalizer}
            self._cutting[length] = _compile(definition | changes)
        compiled = self._compiled if length is None else self._cutting[length]
        encoded = compiled.encode_batch([first if second is None else (first, second)])[0]
        return list(encoded.ids), list(encoded.type_ids)

    def apply_chat_template(
        self,
        messages: Sequence[Mapping[str, Any]],
        add_generation_prompt: bool = False,
        **variables: Any,
    ) -> list[int]:
        """The tokens of a conversation, by the checkpoint's own template.

        Args:
            messages: each has a "role", such as "user" or "assistant", and a "content".
            add_generation_prompt: whether to end with what starts the assistant's next answer.
            variables: further ones for the template, such as `tools`.
        """
        text = render(self.settings, messages, add_generation_prompt, **variables)
        return self.encode(text, special_tokens=False)

    def decode(self, tokens: Sequence[int]) -> str:
        """The text of `tokens`, without special ones."""
        return self._compiled.decode([int(token) for token in tokens])
