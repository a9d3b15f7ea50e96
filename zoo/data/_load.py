"""Opening data by name or path."""

import dataclasses
import os
from typing import Any

import numpy as np

from zoo._base import UsageError, check_count
from zoo.data._find import Reader, find_splits
from zoo.data._held_out import held_out_among
from zoo.data._images.decoding import Resizing
from zoo.data._images.format import ImageFormat
from zoo.data._images.layout import Layout
from zoo.data._images.source import ArrayRecords, ImageSource
from zoo.data._split_names import split_name
from zoo.data._text.passages import TextSource


def load(
    name: str | os.PathLike[str],
    split: str = "train",
    *,
    size: int | tuple[int, int] | ImageFormat | None = None,
    channels: int | None = None,
    num_classes: int | None = None,
    layout: Layout = None,
) -> Any:
    """One split of a data set, as an `ImageSource` or a `TextSource`.

    A path without splits is all "train", and that split's classes fix the labels of all. For
    pictures, a word in a folder's name makes it a split, as in `seg_train`. Of a folder of texts,
    every visible file is read, but for a README or LICENSE beside splits or tables.

    Args:
        name: "mnist", "tfds:NAME", or a file, folder or glob. docs/data.md lists the formats.
        split: "train", "val" or "test".
        size: scales each image's short side, and crops its centre to this `(height, width)`. An
            `ImageFormat` gives its size, its channels and its way of resizing.
        channels: makes images grey (1) or RGB (3).
        num_classes: a label from this up is an error.
        layout: whether a folder's subfolders are "classes" or "splits", where both could be meant.
    """
    splits = find_splits(name, layout)
    if split_name(split) not in splits:
        raise UsageError(f"{name} has no split {split!r}, only {', '.join(splits)}.")
    return open_source(splits[split_name(split)], f"{name} ({split})", size, channels, num_classes)


def open_source(
    read: Reader, name: str, size: Any, channels: int | None, num_classes: int | None
) -> Any:
    resizing = Resizing()
    if isinstance(size, ImageFormat):
        resizing = Resizing(size.resize, size.crop_pct, size.resample)
        size, channels = (size.height, size.width), channels or size.channels
    if size is not None:
        size = tuple(size) if isinstance(size, tuple | list) else (size, size)
        check_count("size", min(size))
    if channels not in (None, 1, 3):
        raise UsageError(f"channels is {channels}; use 1 for grey or 3 for RGB.")
    if not len(records := read()):
        raise UsageError(f"{name} holds no examples.")
    if isinstance(records, TextSource):
        return records
    if num_classes is not None and (isinstance(records, ArrayRecords) or records.class_names):
        records.check_labels(num_classes)  # the labels are at hand; others are checked when read
    return ImageSource(records, size, channels, num_classes, resizing=resizing, origin=name)


def load_splits(
    name: str | os.PathLike[str],
    held_out: float = 0.1,
    *,
    size: int | tuple[int, int] | ImageFormat | None = None,
    channels: int | None = None,
    num_classes: int | None = None,
    layout: Layout = None,
) -> tuple[Any, Any]:
    """Sources for training and for evaluation, as from `load`.

    Evaluation takes the validation split, else a labelled test split, else the share `held_out`
    of the training data: the end of a text, or a fixed random choice of images. Copies of a
    document or an image stay on one side.

    Args:
        name: as in `load`.
        held_out: that share.
        size: scales each image's short side, and crops its centre to this `(height, width)`. An
            `ImageFormat` gives its size, its channels and its way of resizing.
        channels: makes images grey (1) or RGB (3).
        num_classes: a label from this up is an error.
        layout: whether a folder's subfolders are "classes" or "splits", where both could be meant.
    """
    splits = find_splits(name, layout)
    if "train" not in splits:
        raise UsageError(f"{name} has no split 'train', only {', '.join(splits)}.")
    train = open_source(splits["train"], f"{name} (train)", size, channels, num_classes)
    if isinstance(train, ImageSource):
        if not train.labelled:
            raise UsageError(f"{name} has no labels. Photographs need a subfolder for each class.")
        if (shape := train.shape) and not isinstance(size, ImageFormat):
            size, channels = (shape[0], shape[1]), shape[2]
        num_classes = len(train.classes)
        if num_classes == 1:
            raise UsageError(
                f"{name} has only one class, {train.classes[0]}, so nothing can be learned. Give "
                "each class a subfolder, or a label, of its own."
            )
    for split in filter(splits.__contains__, ("val", "test")):
        other = open_source(splits[split], f"{name} ({split})", size, channels, num_classes)
        if not isinstance(other, ImageSource) or other.labelled:
            return train, other
    count = train._length if isinstance(train, TextSource) else len(train)
    if not 0 < (kept := int(count * (1 - held_out))) < count:
        raise UsageError(
            f"{name} is too small to hold out {held_out} of its {count} for evaluation."
        )
    if isinstance(train, TextSource):
        return train._cut_at(kept)
    order = np.random.RandomState(0).permutation(count)[::-1]
    is_held = held_out_among(train.records.identities(), order, count - kept)
    rest = dataclasses.replace(train, rows=np.flatnonzero(is_held), origin=f"{name} (held out)")
    return dataclasses.replace(train, rows=np.flatnonzero(~is_held)), rest
