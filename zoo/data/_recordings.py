"""A table of sound files and what is said in them."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from zoo._base import Repository, UsageError, interpreting, path_of, plural
from zoo.data._held_out import held_out_among
from zoo.data._padded import padded
from zoo.data._sound import SoundFormat, read_sound
from zoo.data._source import AbstractSource, checksum
from zoo.data._tables.row import Row, is_empty, missing_column, whole_text
from zoo.data._tables.rows import rows
from zoo.data._text.tokenizer import Tokenizer
from zoo.data._text.transcripts import opening_of, writes_transcripts

_GENERATION = "generation_config.json"
_FILE = ("file_name", "audio", "path", "file", "prompt")
_TEXT = ("text", "transcription", "transcript", "sentence", "completion")


class Recording(NamedTuple):
    file: Path
    text: str


def recordings_in(table: str) -> list[Recording]:
    """A file's name counts from the table's folder. A folder stands for its metadata file."""
    path = path_of(table)
    if path.is_dir() and (listed := sorted(path.glob("metadata.*"))):
        path = listed[0]
    found = []
    for row in rows(path, [*_FILE, *_TEXT]):
        name, text = (_column(row, names) for names in (_FILE, _TEXT))
        if not isinstance(name, str) or not (file := path.parent / name).is_file():
            raise UsageError(
                f"{row.place} names {str(name)[:80]}, which is no file in {path.parent}. Give the "
                "path of a sound file."
            )
        found.append(Recording(file, "" if is_empty(text) else whole_text(str(text), row)))
    return found


@dataclasses.dataclass(frozen=True, eq=False)
class Transcripts(AbstractSource):
    """What `transcripts` gives. Its `languages` are those to choose from, if none was named."""

    files: Sequence[Path]
    targets: np.ndarray
    contents: np.ndarray  # a checksum of each recording's samples
    sound: SoundFormat
    languages: tuple[int, ...]

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        return {"inputs": self.sound.read(self.files[index])[0], "targets": self.targets[index]}

    def fingerprint(self) -> int:
        return checksum([self.contents, self.targets])

    def __str__(self) -> str:
        detected = "; each is in the language that the model hears, unless --language names one"
        return plural(len(self), "recording") + (detected if self.languages else "")

    def split(self) -> tuple[Self, Self]:
        """Those to train on, and a tenth to evaluate on. Copies of one stay on one side."""
        order = np.random.RandomState(0).permutation(len(self))
        is_held = held_out_among(self.contents.tolist(), order, max(round(len(self) / 10), 1))
        return self._only(np.flatnonzero(~is_held)), self._only(np.flatnonzero(is_held))

    def _only(self, kept: np.ndarray) -> Self:
        arrays = {"targets": self.targets[kept], "contents": self.contents[kept]}
        return dataclasses.replace(self, files=[self.files[i] for i in kept], **arrays)


def transcripts(
    table: str | os.PathLike[str],
    pretrained: str,
    tokenizer: Tokenizer,
    language: str | None = None,
) -> Transcripts:
    """Examples `{"inputs", "targets"}` for `zoo.losses.sequence_to_sequence` of a Whisper.

    Args:
        table: with a `file_name` and a `text` in each row, or a folder with such a metadata file.
        pretrained: the checkpoint, which says how sound is read and how a transcript starts.
        tokenizer: its tokenizer.
        language: such as "en"; by default the checkpoint's. If there is none, the first target
            only holds the place of one of the source's `languages`.
    """
    checkpoint, sound = Repository(pretrained), SoundFormat.from_pretrained(pretrained)
    config, languages = checkpoint.json("config.json"), list[int]()
    stored = checkpoint.json(_GENERATION) if checkpoint.find(_GENERATION, is_decisive=True) else {}
    if not writes_transcripts(stored):
        raise UsageError(
            f"{pretrained} does not say how a transcript starts. Give it the {_GENERATION} of the "
            "Whisper that it was tuned from."
        )

    def undecided(tokens: list[int]) -> int:
        languages.extend(tokens)
        return tokens[0]

    with interpreting(f"The {_GENERATION} of {pretrained}"):
        settings: dict[str, Any] = (
            dict.fromkeys(("forced_decoder_ids", "language", "task")) | stored
        )
        settings["language"] = language or settings["language"]
        opening = np.array(opening_of(settings, 0, 1, undecided))[0, 1:].tolist()
        end = np.ravel(stored.get("eos_token_id") or config["eos_token_id"])[0]
    found, limit = recordings_in(str(table)), config.get("max_target_positions", 448)
    targets, contents = [], []
    for file, text in found:
        rate, samples = read_sound(file)
        targets.append([*opening, *tokenizer.encode(text, special_tokens=False), end])
        if len(samples) > sound.seconds * rate or len(targets[-1]) > limit:
            raise UsageError(
                f"{file} has {len(samples) / rate:.1f} seconds and {len(targets[-1])} tokens, but "
                f"the model takes {sound.seconds} and {limit}. Cut it and its text into parts."
            )
        contents.append(checksum([samples]))
    files = [recording.file for recording in found]
    return Transcripts(files, padded(targets, limit), np.array(contents), sound, tuple(languages))


def _column(row: Row, names: tuple[str, ...]) -> object:
    if (name := next((name for name in names if name in row), None)) is None:
        raise missing_column(row, " or ".join(map(repr, names[:2])), "Rename one.")
    return row[name]
