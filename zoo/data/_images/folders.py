"""Folders of photographs."""

import collections
import os
import unicodedata
from collections.abc import Hashable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from zoo._base import UsageError
from zoo.data._files import children, files_under
from zoo.data._held_out import digest
from zoo.data._images.decoding import SUFFIXES
from zoo.data._images.source import Record, Records
from zoo.data._source import checksum

_UNREAD = {".heic", ".heif", ".dng", ".cr2", ".nef", ".arw"}


def photos_in(files: Iterable[str]) -> list[str]:
    photos = []
    for file in files:
        if (suffix := os.path.splitext(file)[1].lower()) in _UNREAD:
            raise UsageError(f"{file} is in a format that zoo cannot decode. Convert it to JPEG.")
        if suffix in SUFFIXES:
            photos.append(file)
    return photos


def has_photos(folder: Path) -> bool:
    return bool(photos_in(files_under(folder)))


def loose_photos(folder: Path) -> list[str]:
    return photos_in(str(path) for path in children(folder) if path.is_file())


def wrapped(folder: Path) -> Path | None:
    """The only subfolder with photographs, if it has them all in subfolders of its own.

    Archives unpack so. Taken for a class, it would be the only one.
    """
    inside = [path for path in children(folder) if path.is_dir() and has_photos(path)]
    if len(inside) != 1 or loose_photos(folder) or loose_photos(inside[0]):
        return None
    return inside[0]


def _class_name(folder: Path) -> str:
    return unicodedata.normalize("NFC", folder.name)  # macOS stores accents apart


class Photos(Records):
    def __init__(
        self,
        files: list[str],
        labels: Sequence[int] | None = None,
        names: tuple[str, ...] | None = None,
    ):
        self.files, self.class_names = files, names
        self.labels = None if labels is None else np.array(labels)

    def __len__(self) -> int:
        return len(self.files)

    def read(self, index: int) -> Record:
        label = None if self.labels is None else int(self.labels[index])
        return Record(Path(self.files[index]), label, self.files[index])

    def fingerprint(self) -> int:
        sizes = [os.path.getsize(file) for file in self.files]
        return checksum([super().fingerprint(), sizes, self.labels])

    def identities(self) -> Iterator[Hashable]:
        """Only files of the same size are read."""
        sizes = [os.path.getsize(file) for file in self.files]
        counts = collections.Counter(sizes)
        for file, size in zip(self.files, sizes, strict=True):
            yield size if counts[size] == 1 else digest(Path(file).read_bytes())

    def where(self, index: int) -> str:
        return self.files[index]


def read_folder(folder: Path, train: Path | None) -> Photos:
    """A subfolder per class, or loose unlabelled files. `train`'s subfolders fix the labels."""
    loose = loose_photos(folder)
    inside = {path: photos_in(files_under(path)) for path in children(folder) if path.is_dir()}
    if not any(inside.values()):
        return Photos(loose)
    if loose:
        raise UsageError(f"{loose[0]} lies beside the class folders, so it has no class. Move it.")
    names = tuple(sorted(_class_name(p) for p in children(train or folder) if p.is_dir()))
    files, labels = [], []
    for path, photos in inside.items():
        if photos and _class_name(path) not in names:
            raise UsageError(f"{path} is a class that {train} lacks. Add it there, or remove it.")
        files += photos
        labels += [names.index(_class_name(path))] * len(photos) if photos else []
    return Photos(files, labels, names)
