"""Recognising what a name or path holds, and its splits."""

import functools
import glob
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from zoo._base import UsageError, readable
from zoo.data._images import arrays, folders, tfds, tfrecords
from zoo.data._images.pixel_csv import read_csv
from zoo.data._images.source import Records
from zoo.data._splits import Layout, split_folders, split_name, splits_of_files
from zoo.data._text.passages import TextSource, read_texts

Reader = Callable[[], Records | TextSource]
_RECORDS = (".json", ".jsonl", ".ndjson", ".parquet", ".arrow")


def _kind(file: str) -> str | None:
    name = os.path.basename(file).lower()
    suffix = os.path.splitext(name.removesuffix(".gz"))[1]
    if arrays.IDX_IMAGES.fullmatch(name) or suffix in (".idx", ".idx3-ubyte"):
        return "idx"
    if suffix.startswith(tfrecords.SUFFIXES):
        return "tfrecord"
    if folders.photos_in([file]):
        return "photo"
    if suffix in _RECORDS:
        return "records"
    return {".npz": "npz", ".csv": "csv", ".tsv": "csv", ".txt": "text", ".md": "text"}.get(suffix)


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
        return _in_files([str(path)], str(path), default="text")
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
    splits = split_folders(folder, layout)
    if not splits and layout != "classes" and (inner := folders.wrapped(folder)):
        return _in_folder(inner, layout)
    if splits:
        while (train := splits.get("train")) and folders.wrapped(train):
            splits = {split: folders.wrapped(path) or path for split, path in splits.items()}
        return {
            split: functools.partial(_read_split, path, train) for split, path in splits.items()
        }
    return _in_files(folders.files_under(folder), str(folder), folder=folder)


def _read_split(folder: Path, train: Path | None) -> Records | TextSource:
    files = folders.files_under(folder)
    if folders.photos_in(files):
        return folders.read_folder(folder, train)
    kind, files = _of_one_kind(files, str(folder))
    return _read(kind, files)


def _of_one_kind(files: list[str], name: str, default: str | None = None) -> tuple[str, list[str]]:
    kinds = {file: _kind(file) or default for file in files}
    # In this order, since data comes with notes and lists beside it.
    for kind in ("tfrecord", "idx", "photo", "npz", "csv", "text"):
        if chosen := [file for file in files if kinds[file] == kind]:
            return kind, chosen
    if records := [file for file in files if kinds[file] == "records"]:
        raise UsageError(
            f"{records[0]} holds records, such as chats in JSON. Read as text, its brackets and "
            "keys would be learned too. Use the recipe chat or classify, or zoo.data.rows; to "
            "learn this file as it is, rename it to end in .txt."
        )
    raise UsageError(
        f"{name} holds no examples: no images, TFRecords, IDX, npz, CSV or text files."
    )


def _in_files(
    files: list[str], name: str, folder: Path | None = None, default: str | None = None
) -> dict[str, Reader]:
    kind, files = _of_one_kind(files, name, default)
    if kind == "photo" and folder is not None:
        return {"train": lambda: folders.read_folder(folder, None)}
    if kind == "npz" and len(files) == 1:
        path = Path(files[0])
        read = functools.partial(functools.partial, arrays.read_npz, path)
        return {split_name(split): read(split) for split in arrays.npz_splits(path)}
    groups: dict[str | None, list[str]] = {}
    for file, split in splits_of_files(files, kind).items():
        groups.setdefault(split, []).append(file)
    named = {split: group for split, group in groups.items() if split is not None}
    if kind == "photo" or len(groups) == 1:
        named = {"train": files}
    elif None in groups and "train" not in groups:
        named["train"] = groups[None]
    elif None in groups and kind in ("text", "tfrecord"):  # beside a CSV, there are often others
        raise UsageError(
            f"{groups[None][0]} names no split, but {named['train'][0]} does. Put the files into "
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
