"""Text to tokens and back."""

import functools
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

from zoo._base import Repository, UsageError, interpreting
from zoo.data._former import is_former
from zoo.data._text.chat_template import Messages, render
from zoo.data._text.spellings import Spellings, marks_of_turns
from zoo.data._text.token_bytes import bytes_of_tokens
from zoo.data._text.tokenizer_classes import NORMALIZER, configured, default_tokens
from zoo.data._text.tokenizer_files import SETTINGS, TEMPLATE, definition_and_settings
from zoo.data._text.wordpiece import VOCABULARY


def _compile(definition: dict[str, Any]) -> Any:
    import tokenizers

    loaded: Any = tokenizers.Tokenizer.from_str(json.dumps(definition))
    return loaded.compile() if hasattr(loaded, "compile") else loaded  # from 1.0 on


def _encoded(compiled: Any, texts: str | tuple[str, str], framed: bool) -> Any:
    try:
        if isinstance(texts, tuple):
            return compiled.encode_batch([texts], add_special_tokens=framed)[0]
        return compiled.encode(texts, add_special_tokens=framed)
    except Exception as error:  # tokenizers raises nothing narrower
        given = texts if isinstance(texts, tuple) else [texts]
        if re.search(r"[\ud800-\udfff]", "".join(map(str, given))):
            raise UsageError(
                "The text has half a character, or bytes that are not UTF-8. Give it as UTF-8."
            ) from error
        raise UsageError(f"The tokenizer fails on {repr(texts)[:80]}: {error}") from error


def _check_text(text: Any) -> None:
    if not isinstance(text, str):
        raise UsageError(
            f"A tokenizer takes one text, but was given a {type(text).__name__}. Call it for each "
            "text, or call encode_pair for a pair."
        )


class _ForChats:
    """A template's special tokens, and the tokenizer that knows them only by other names."""

    def __init__(self, parsed: Callable[[], dict[str, Any]], spellings: Spellings):
        self._parsed, self.spellings = parsed, spellings

    @functools.cached_property
    def renamed(self) -> Any:
        return _compile(self.spellings.renamed(self._parsed()))


class Tokenizer:
    """A Hugging Face tokenizer. It never pads, and cuts only where it is given a length.

    A text stays text: if it spells a special token, such as `[SEP]`, it gets the tokens of those
    characters. Special tokens come from the chat template, and from the frame around a text.

    Args:
        definition: the text of a `tokenizer.json`.
        settings: those of `tokenizer_config.json`. They apply on top, as in transformers.
        read_special_tokens: whether a text that spells one gets that token, as in transformers.
            It is for texts that you have prepared so, such as prompts with `[MASK]`.

    Attributes:
        vocab_size: the number of tokens.
        special_tokens: the id of each token that stands for no text, by its spelling.
    """

    def __init__(
        self,
        definition: str,
        settings: Mapping[str, Any] | None = None,
        *,
        read_special_tokens: bool = False,
    ):
        self.definition, self.settings = definition, dict(settings or {})
        self.read_special_tokens = read_special_tokens
        self._template_file: str | None = None
        self._for_texts: dict[int | None, Any] = {}  # by the length that they cut to
        self._for_chats: dict[str, _ForChats] = {}  # by template
        self._is_former = is_former()
        try:
            if not self._is_former:
                self._add_default_settings(json.loads(definition))
            parsed = self._parsed()
            self._compiled = _compile(parsed)
            model, added = parsed["model"], parsed.get("added_tokens") or []
            self.vocab_size: int = max([len(model["vocab"]), *(t["id"] + 1 for t in added)])
            self.special_tokens = {t["content"]: t["id"] for t in added if t.get("special")}
            self._added_ids = frozenset(t["id"] for t in added)
            ends = (t["id"] for t in added if t["content"] == self.settings.get("eos_token"))
            self._end_id: int | None = next(ends, None)
            unknown = model.get("unk_token")  # a Unigram model has its id instead
            self._unknown_id: int | None = (
                self._compiled.token_to_id(unknown) if unknown else model.get("unk_id")
            )
            self._other_added = [t["content"] for t in added if not t.get("special")]
            self._spellings = Spellings(parsed, () if read_special_tokens else self.special_tokens)
        except Exception as error:  # tokenizers raises nothing narrower
            raise UsageError(f"This tokenizer.json cannot be read: {error}") from error
        by_character = model.get("merges") == [] and not parsed.get("pre_tokenizer")
        self._characters = set(model["vocab"]) if by_character else None

    def _add_default_settings(self, parsed: dict[str, Any]) -> None:
        self.settings = default_tokens(parsed, self.settings) | self.settings
        if (parsed.get("truncation") or {}).get("direction") == "Left":
            self.settings.setdefault("truncation_side", "left")

    def _parsed(self) -> dict[str, Any]:
        """It is not kept, since a large vocabulary takes much memory as Python's objects."""
        parsed = json.loads(self.definition) | {"padding": None, "truncation": None}
        if (parsed.get("normalizer") or {}).get("type") == "BertNormalizer":
            given = NORMALIZER.keys() & self.settings.keys()
            parsed["normalizer"] |= {NORMALIZER[key][0]: self.settings[key] for key in given}
        return parsed if self._is_former else configured(parsed, self.settings)

    @functools.cached_property
    def _start_id(self) -> int | None:
        """The token that `encode` puts before a text."""
        frame = self.encode("")
        if len(frame) == 1 and self._characters is None:  # it may as well stand after the text
            return frame[0] if self.encode("a")[0] == frame[0] else None
        return frame[0] if frame else None

    @classmethod
    def from_pretrained(
        cls,
        name_or_dir: str | os.PathLike[str],
        revision: str | None = None,
        *,
        read_special_tokens: bool = False,
    ) -> Self:
        """A checkpoint's tokenizer, from its `tokenizer.json` or else its `vocab.txt`.

        Args:
            name_or_dir: a name on the hub, or a folder.
            revision: a branch, tag or commit on the hub.
            read_special_tokens: as for `Tokenizer`.
        """
        files = Repository(name_or_dir, revision).or_base("tokenizer.json", VOCABULARY)
        with interpreting(f"A file of the tokenizer of {files.name}"):
            definition, settings = definition_and_settings(files)
        tokenizer = cls(definition, settings, read_special_tokens=read_special_tokens)
        holder = TEMPLATE if files.find(TEMPLATE) else SETTINGS
        tokenizer._template_file = f"{files.name}/{holder}"
        return tokenizer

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
        _check_text(text)
        self._check_characters(text)
        return list(_encoded(self._for_text(None), text, special_tokens).ids)

    def _check_characters(self, text: str) -> None:
        if self._characters is not None and (unknown := set(text) - self._characters):
            raise UsageError(
                f"The tokenizer has no {min(unknown)!r}: it was not in the training text."
            )

    def _for_text(self, length: int | None) -> Any:
        if length is None and not self._spellings.ids:
            return self._compiled
        if length not in self._for_texts:
            definition = self._spellings.renamed(self._parsed())
            if length is not None:
                is_left = self.settings.get("truncation_side") == "left" and not self._is_former
                cut = {
                    "direction": "Left" if is_left else "Right",
                    "strategy": "LongestFirst",
                    "stride": 0,
                }
                definition["truncation"] = cut | {"max_length": length}
            self._for_texts[length] = _compile(definition)
        return self._for_texts[length]

    def encode_pair(
        self, first: str, second: str | None, length: int | None = None
    ) -> tuple[list[int], list[int]]:
        """The tokens of one text or two for an encoder, and the type of each token.

        Args:
            first: a text.
            second: another, or None.
            length: the most tokens, special ones included. The longer text loses its end, or its
                start if the checkpoint's `truncation_side` says so.
        """
        _check_text(first)
        _check_text("" if second is None else second)
        texts = first if second is None else (first, second)
        encoded = _encoded(self._for_text(length), texts, True)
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
        text = self._render(messages, add_generation_prompt, **variables)
        return self._encode_chat(text)[0]

    def _render(self, messages: Messages, add_generation_prompt: bool, **variables: Any) -> str:
        """With whatever special tokens the input spells in disguise."""
        own = {name: x for name, x in variables.items() if name.endswith("_token")}

        def render_it(given: dict[str, Any]) -> str:
            prompt = {"add_generation_prompt": add_generation_prompt}
            return render(self.settings, self._template_file, given | own | prompt)

        return self._chats().spellings.rendered(render_it, variables | {"messages": list(messages)})

    def _encode_chat(self, rendered: str) -> tuple[list[int], Callable[[str], list[int]]]:
        """The tokens of what `_render` gave, and a function that encodes its starts alike.

        An ordinary chat keeps transformers' ids.
        """
        chats = self._chats()

        def as_it_is(text: str) -> list[int]:
            return list(_encoded(self._compiled, text, False).ids)

        def by_other_names(text: str) -> list[int]:
            text = chats.spellings.for_renamed(text)
            return list(_encoded(chats.renamed, text, False).ids)

        self._check_characters(rendered)
        tokens = as_it_is(rendered)
        if chats.spellings.are_all_the_templates(rendered, tokens):
            return tokens, as_it_is
        return by_other_names(rendered), by_other_names

    def _chats(self) -> _ForChats:
        template = str(self.settings.get("chat_template"))
        if template not in self._for_chats:
            spellings = self._spellings
            if not self.read_special_tokens and (marks := self._marks_of_turns()):
                spellings = Spellings(self._parsed(), [*self.special_tokens, *marks])
            self._for_chats[template] = _ForChats(self._parsed, spellings)
        return self._for_chats[template]

    def _marks_of_turns(self) -> list[str]:
        def render_it(messages: Messages) -> str:
            given = {"messages": messages, "add_generation_prompt": False}
            return render(self.settings, self._template_file, given)

        return marks_of_turns(render_it, self._other_added)

    def decode(self, tokens: Sequence[int]) -> str:
        """The text of `tokens`, without special ones."""
        return self._compiled.decode([int(token) for token in tokens])

    @functools.cached_property
    def _bytes_of_tokens(self) -> list[bytes]:
        return bytes_of_tokens(self._parsed(), self.vocab_size, self.decode)

    def _decoding_step(self) -> Callable[[int], str | None]:
        """From each token of a text in turn to the characters that it completes."""
        from tokenizers.decoders import DecodeStream

        if hasattr(self._compiled, "decode_stream"):  # from 1.0 on
            return self._compiled.decode_stream(skip_special_tokens=True).step
        stream: Any = DecodeStream(skip_special_tokens=True)  # type: ignore[call-arg]
        return functools.partial(stream.step, self._compiled)
