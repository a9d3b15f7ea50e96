"""Labelled images, whatever they are stored in."""

import abc
import dataclasses
import functools
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from zoo._base import UsageError, first_few, plural
from zoo.data._held_out import digest
from zoo.data._images.decoding import Resizing, decode
from zoo.data._source import AbstractSource, blocks_of, checksum, evenly_spaced

MAX_CLASSES = 100_000


class Record(NamedTuple):
    image: Path | bytes | np.ndarray
    label: int | None
    id: str


class Records(abc.ABC):
    """One split of one format. Reading a record must be safe from several threads."""

    class_names: tuple[str, ...] | None = None
    shape: tuple[int, ...] | None = None  # of every image, if the format fixes it

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def read(self, index: int) -> Record: ...

    @abc.abstractmethod
    def where(self, index: int) -> str:
        """The file and the record, for a message."""

    @functools.cached_property
    def labels(self) -> np.ndarray | None:
        if self.read(0).label is None:
            return None
        found = (self.read(i).label for i in range(len(self)))
        return np.fromiter((-1 if label is None else label for label in found), np.int64, len(self))

    def fingerprint(self) -> int:
        """Of 256 records, spread evenly."""
        records = (self.read(index) for index in evenly_spaced(len(self), 256))
        parts = (
            (r.image.read_bytes() if isinstance(r.image, Path) else r.image, r.label)
            for r in records
        )
        return checksum(part for pair in parts for part in pair)

    def identities(self) -> Iterator[Hashable]:
        """For each record, what only its copies share."""
        for index in range(len(self)):
            yield digest(bytes(self.read(index).image))

    def check_labels(self, limit: int) -> None:
        if self.labels is None:
            return
        if len(bad := np.flatnonzero((self.labels < 0) | (self.labels >= limit))):
            first = int(bad[0])
            raise label_error(self.where(first), self.read(first).label, limit)


def label_error(where: str, label: int | None, limit: int) -> UsageError:
    if label is None:
        return UsageError(f"{where} has no label, though the first record has one.")
    return UsageError(f"{where} has the label {label}, but labels must be from 0 to {limit - 1}.")


class ArrayRecords(Records):
    """Decoded pixels. `lines` numbers the records of a text file as an editor would."""

    def __init__(
        self,
        path: Path,
        images: np.ndarray,
        labels: np.ndarray | None,
        ids: list[str] | None = None,
        lines: np.ndarray | None = None,
    ):
        if labels is not None and len(labels) != len(images):
            raise UsageError(f"{path} has {len(images)} images, but {len(labels)} labels.")
        self.path, self.images, self.ids, self.lines = path, images, ids, lines
        self.labels, self.shape = labels, images.shape[1:]
        self.check_labels(MAX_CLASSES)

    def __len__(self) -> int:
        return len(self.images)

    def read(self, index: int) -> Record:
        label = None if self.labels is None else int(self.labels[index])
        return Record(self.images[index], label, self.ids[index] if self.ids else str(index))

    def fingerprint(self) -> int:
        return checksum([checksum(blocks_of(self.images)), self.labels])

    def where(self, index: int) -> str:
        at = f"record {index}" if self.lines is None else f"line {self.lines[index]}"
        return f"{self.path}, {at},"


@dataclasses.dataclass(frozen=True, eq=False)
class ImageSource(AbstractSource):
    """What `load` gives for images: examples `{"image", "label"}`, or else `{"image", "id"}`.

    Attributes:
        classes: the name of each label.
        shape: `(height, width, channels)`, or None where each photograph keeps its own size.
        records: the stored pictures and their labels, each decoded when it is asked for.
        size: the `(height, width)` that pictures are brought to, if any.
        channels: 1 or 3 to convert them to; None keeps what is stored.
        num_classes: the number that was asked for, if any. A label beyond it is refused.
        rows: the records that belong to this part of a split; None for all.
        resizing: how a picture is scaled and cropped to `size`.
        origin: where they were read from, for messages.
    """

    records: Records
    size: tuple[int, int] | None = None
    channels: int | None = None
    num_classes: int | None = None
    rows: np.ndarray | None = None
    resizing: Resizing = Resizing()  # noqa: RUF009
    origin: str = ""

    def __len__(self) -> int:
        return len(self.records if self.rows is None else self.rows)

    def __str__(self) -> str:
        classes = f"{plural(len(self.classes), 'class', 'es')} ({first_few(self.classes, 10)})"
        return f"{plural(len(self), 'image')} from {self.origin}, in {classes}"

    def fingerprint(self) -> int:
        return self.records.fingerprint()

    @functools.cached_property
    def labelled(self) -> bool:
        return self.records.read(0).label is not None

    @functools.cached_property
    def classes(self) -> tuple[str, ...]:
        """The name of each label. Where the format has none, this reads every record's label."""
        if self.records.class_names is not None:
            return self.records.class_names
        if self.num_classes is not None:
            return tuple(map(str, range(self.num_classes)))
        self.records.check_labels(MAX_CLASSES)
        labels = self.records.labels
        return () if labels is None else tuple(map(str, range(labels.max() + 1)))

    @property
    def shape(self) -> tuple[int, ...] | None:
        """Of every image; None where each photograph keeps its own size."""
        size = self.size or (self.records.shape and self.records.shape[:2])
        return (*size, self._channels) if size else None

    @property
    def _channels(self) -> int:
        return self.channels or (1 if self.records.shape and self.records.shape[2] == 1 else 3)

    @property
    def in_memory(self) -> bool:
        records = self.records
        ready = isinstance(records, ArrayRecords)
        return (
            ready and self.labelled and self.shape == records.shape and self.resizing.crop_pct == 1
        )

    def __getitem__(self, index: Any) -> dict[str, Any]:
        index = np.arange(len(self))[index] if isinstance(index, slice) else index
        if not np.ndim(index):
            example = self._with_id(index)
            del example["id" if self.labelled else "label"]
            return example
        if not self.in_memory:
            examples = [self[i] for i in index]
            return {name: np.stack([example[name] for example in examples]) for name in examples[0]}
        records: Any = self.records
        index = index if self.rows is None else self.rows[index]
        return {"image": records.images[index], "label": records.labels[index].astype(np.int32)}

    def _with_id(self, index: int) -> dict[str, Any]:
        index = range(len(self))[index]
        index = index if self.rows is None else int(self.rows[index])
        image, label, name = self.records.read(index)
        limit = self.num_classes or len(self.records.class_names or ()) or MAX_CLASSES
        if self.labelled and (label is None or not 0 <= label < limit):
            raise label_error(self.records.where(index), label, limit)
        if (
            not isinstance(image, np.ndarray)
            or image.shape != self.shape
            or self.resizing.crop_pct != 1
        ):
            image = decode(
                image, self.records.where(index), self.size, self._channels, self.resizing
            )
        return {"image": image, "label": label, "id": name}
