"""A table of sound files and what is said in them."""

from pathlib import Path
from typing import NamedTuple

from zoo._base import UsageError, path_of
from zoo.data._tables.row import Row, is_empty, missing_column, whole_text
from zoo.data._tables.rows import rows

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


def _column(row: Row, names: tuple[str, ...]) -> object:
    if (name := next((name for name in names if name in row), None)) is None:
        raise missing_column(row, " or ".join(map(repr, names[:2])), "Rename one.")
    return row[name]
