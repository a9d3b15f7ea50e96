"""Photographs whose labels stand in a table beside them, as Hugging Face's datasets saves them."""

import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from zoo._base import UsageError
from zoo.data._files import files_under
from zoo.data._images.folders import Photos, photos_in
from zoo.data._tables.label_cells import (
    classes_among,
    index_of,
    indices_of,
    is_unlabelled,
    names_in,
)
from zoo.data._tables.row import Row, is_empty, missing_column
from zoo.data._tables.rows import rows

_TO_IGNORE_IT = "To take the folders for the classes instead, add --layout classes."


def tables_among(files: Sequence[str]) -> list[str]:
    pattern = r"metadata\.(csv|jsonl|parquet)"
    return [file for file in files if re.fullmatch(pattern, os.path.basename(file).lower())]


def _key(path: str | Path) -> str:
    return unicodedata.normalize("NFC", os.path.normpath(path))  # macOS stores accents apart


def _rows_by_file(tables: Sequence[str]) -> dict[str, Row]:
    found: dict[str, Row] = {}
    for table in tables:
        for row in rows(table, ["file_name", "label"]):
            if "file_name" not in row:
                raise missing_column(row, "'file_name'", f"Rename one. {_TO_IGNORE_IT}")
            path = Path(table).parent / str(row["file_name"]).replace("\\", "/")
            if (other := found.setdefault(_key(path), row)).get("label") != row.get("label"):
                raise UsageError(f"{row.place} and {other.place} give {path} two labels. Keep one.")
    return found


def _photos_and_rows(folder: Path, listed: dict[str, Row]) -> list[tuple[str, Row | None]]:
    photos = photos_in(files_under(folder))
    there = set(map(_key, photos))
    for path, row in listed.items():
        if path not in there and Path(path).is_relative_to(_key(folder)):
            raise UsageError(f"{row.place} names {path}, which is no picture. Correct the row.")
    return [(file, listed.get(_key(file))) for file in photos]


def _has_label(row: Row | None) -> bool:
    return row is not None and not is_empty(row.get("label")) and not is_unlabelled(row, "label")


def _labelled(found: list[tuple[str, Row | None]], table: str) -> list[tuple[Row, list[str]]]:
    labelled = []
    for file, row in found:
        if row is None:
            raise UsageError(f"{file} has no row in {table}. Add one, or remove the picture.")
        if "label" not in row:
            raise missing_column(row, "'label'", f"Rename one. {_TO_IGNORE_IT}")
        labelled.append((row, names_in(row, "label", several=False)))
    return labelled


def read_listed(folder: Path, train: Path | None, tables: Sequence[str]) -> Photos:
    """`train`'s pictures fix the classes. Another split may have no labels."""
    listed, train = _rows_by_file(tables), train or folder
    found = _photos_and_rows(folder, listed)
    files = [file for file, _ in found]
    if folder != train and not any(_has_label(row) for _, row in found):
        return Photos(files)
    classes = classes_among(_labelled(_photos_and_rows(train, listed), tables[0]), "label")
    indices = indices_of(classes)
    labels = [index_of(name, indices, row) for row, [name] in _labelled(found, tables[0])]
    return Photos(files, labels, classes)
