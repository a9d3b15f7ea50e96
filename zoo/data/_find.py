"""Recognising what a name or path holds, and its splits."""

import functools
import glob
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from zoo._base import UsageError, readable
from zoo.data._files import files_under, without_notices
from zoo.data._former import is_former
from zoo.data._images import arrays, folders, listed, tfds, tfrecords
from zoo.data._images.layout import Layout, split_folders
from zoo.data._images.pixel_csv import read_csv
from zoo.data._images.source import Records
from zoo.data._split_names import split_name, split_of_folder, splits_of_files
from zoo.data._tables.formats import CSV, is_table, suffix_of
from zoo.data._text.documents import has_texts, read_texts
from zoo.data._text.passages import TextSource

Reader = Callable[[], Records | TextSource]


def _kind(file: str) -> str:
    """What is nothing else is text."""
    suffix = suffix_of(file)
    if arrays.IDX_IMAGES.fullmatch(Path(file).name.lower()) or suffix in (".idx", ".idx3-ubyte"):
        return "idx"
    if suffix.startswith(tfrecords.SUFFIXES):
        return "tfrecord"
    if folders.photos_in([file]):
        return "photo"
    if suffix in CSV and (is_former() or not has_texts(Path(file))):
        return "csv"
    return "npz" if suffix == ".npz" else "text"


def find_splits(name: str | os.PathLike[str], layout: Layout = None) -> dict[str, Reader]:
    """A reader for each split. What has no splits of its own is all "train"."""
    if layout not in (None, "classes", "splits"):
        raise UsageError(f'layout is {layout!r}; use "classes" or "splits".')
    if name == "mnist":
        return _in_folder(Path(__file__).parent / "mnist", None)
    if isinstance(name, str) and name.startswith("tfds:"):
        return _in_tfds(name.removeprefix("tfds:"))
    path = readable(name)
    if path.is_dir():
        return _in_folder(path, layout)
    if path.exists():
        return _in_files([str(path)], str(path))
    if not (files := sorted(filter(os.path.isfile, glob.glob(str(path), recursive=True)))):
        raise UsageError(
            f'There is nothing at {name}. Give a path or a glob; for images also "mnist" or '
            '"tfds:NAME".'
        )
    return _in_files(files, str(name))


def _in_tfds(source: str | Path) -> dict[str, Reader]:
    builder = tfds.builder_for(source)
    splits = builder.info.splits
    return {split_name(s): functools.partial(tfds.TFDSRecords, builder, s) for s in splits}


def _in_folder(folder: Path, layout: Layout) -> dict[str, Reader]:
    for pattern in ("", "*.*.*/", "*/*.*.*/"):  # TFDS keeps [config/]version/
        if found := list(folder.glob(pattern + "dataset_info.json")):
            if len(found) > 1:
                raise UsageError(f"Name one of {', '.join(sorted(str(p.parent) for p in found))}.")
            return _in_tfds(found[0].parent)
    is_listed = layout != "classes" and not is_former()
    return _in_layout(folder, layout, listed.tables_among(files_under(folder)) if is_listed else [])


def _in_layout(folder: Path, layout: Layout, tables: list[str]) -> dict[str, Reader]:
    """`tables` label the photographs, if there are any."""
    splits = split_folders(folder, layout)
    if not splits and layout != "classes" and (inner := folders.wrapped(folder)):
        return _in_layout(inner, layout, tables)
    if splits:
        while (train := splits.get("train")) and folders.wrapped(train):
            splits = {split: folders.wrapped(path) or path for split, path in splits.items()}
        return {
            split: functools.partial(_read_split, path, train, tables)
            for split, path in splits.items()
        }
    files = files_under(folder)
    if _kind_of(files, str(folder), folder) == "photo":
        return {"train": functools.partial(_read_split, folder, None, tables)}
    return _in_files(files, str(folder), folder)


def _read_split(folder: Path, train: Path | None, tables: list[str]) -> Records | TextSource:
    files = files_under(folder)
    if folders.photos_in(files):
        return (
            listed.read_listed(folder, train, tables)
            if tables
            else folders.read_folder(folder, train)
        )
    kind = _kind_of(files, str(folder), None)
    return _read(kind, _of_kind(kind, files))


def _kind_of(files: list[str], name: str, root: Path | None) -> str:
    """That of the files in the folders of splits, if there are any."""
    in_splits = [file for file in files if root is not None and split_of_folder(file, root)]
    kinds = set(map(_kind, files if is_former() else in_splits or files))
    # In this order, since data comes with notes and lists beside it.
    for kind in ("tfrecord", "idx", "photo", "npz", "csv", "text"):
        if kind in kinds:
            return kind
    raise UsageError(f"{name} holds no examples: it has no files.")


def _of_kind(kind: str, files: list[str]) -> list[str]:
    """Among texts, every file is read, or else is refused."""
    if kind != "text":
        return [file for file in files if _kind(file) == kind]
    if is_former():
        return [file for file in files if suffix_of(file) in (".txt", ".md")] or files
    return without_notices(files) if any(map(is_table, files)) else files


def _in_files(files: list[str], name: str, root: Path | None = None) -> dict[str, Reader]:
    kind = _kind_of(files, name, root)
    files = _of_kind(kind, files)
    if kind == "npz" and len(files) == 1:
        path = Path(files[0])
        read = functools.partial(functools.partial, arrays.read_npz, path)
        return {split_name(split): read(split) for split in arrays.npz_splits(path)}
    groups: dict[str | None, list[str]] = {}
    for file, split in splits_of_files(files, root, have_titles=kind == "text").items():
        groups.setdefault(split, []).append(file)
    loose = groups.pop(None, [])
    named = {str(split): group for split, group in groups.items()}
    if kind == "text" and named.keys() > {"train"}:
        loose = without_notices(loose)
    if (
        kind == "photo"
        or len(named) + bool(loose) == 1
        or (kind == "text" and [*named] == ["train"])
    ):
        named = {"train": files}
    elif loose and "train" not in named:
        named["train"] = loose
    elif loose and kind in ("text", "tfrecord"):  # beside a CSV, there are often others
        raise UsageError(
            f"{loose[0]} names no split, but {named['train'][0]} does. Put the files into "
            "folders train and val, or name only some of them with a glob."
        )
    return {split: functools.partial(_read, kind, group) for split, group in named.items()}


def _read(kind: str, files: Sequence[str]) -> Records | TextSource:
    if kind == "tfrecord":
        return tfrecords.TFRecords(files)
    if kind == "photo":
        return folders.Photos(list(files))
    if kind == "text":
        return read_texts([Path(file) for file in files])
    # The same file may lie there both gzipped and not, or under both spellings.
    copies = {re.sub(r"[-.]|gz$", "", Path(file).name) for file in files}
    if len(files) > 1 and (kind != "idx" or len(copies) > 1):
        raise UsageError(f"There are several {kind} files: {', '.join(files[:4])}. Name one.")
    path = min(map(Path, files), key=lambda path: len(path.parts))
    if kind == "npz":
        return arrays.read_npz(path, arrays.npz_splits(path)[0])
    return read_csv(path) if kind == "csv" else arrays.read_idx(path)
