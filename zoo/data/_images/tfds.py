"""TensorFlow Datasets, in TFRecord or ArrayRecord files."""

import threading
from pathlib import Path
from typing import Any

import numpy as np

from zoo._base import UsageError
from zoo.data._images.source import Record, Records
from zoo.data._images.tfrecords import Frames, parse_example

_MISSING = 'TensorFlow Datasets needs the extra tfds. In a clone of zoo: pip install ".[tfds]"'
_MISSING += "\n(that is, shardzoo[tfds])."


def _tfds() -> Any:
    try:
        import tensorflow_datasets
    except ImportError as error:
        raise UsageError(_MISSING) from error
    return tensorflow_datasets


def _hide_accelerators() -> None:
    """TensorFlow would otherwise reserve the memory that JAX needs."""
    try:
        import tensorflow as tf
    except ImportError as error:
        raise UsageError(_MISSING) from error
    for kind in ("GPU", "TPU"):
        try:
            tf.config.set_visible_devices([], kind)
        except RuntimeError:  # the caller has already started TensorFlow, with its own settings
            return


def builder_for(source: str | Path) -> Any:
    """A prepared folder; or a name, from TFDS's data directory and else downloaded to it."""
    tfds = _tfds()
    if isinstance(source, Path):
        return tfds.builder_from_directory(source)
    from tensorflow_datasets.core import read_only_builder

    try:
        try:  # unlike tfds.builder, this asks no server about data that is already here
            return read_only_builder.builder_from_files(source)
        except tfds.core.DatasetNotFoundError:
            _hide_accelerators()
            builder = tfds.builder(source)
            builder.download_and_prepare()
            return builder
    except UsageError:
        raise
    except Exception as error:  # each data set's own code may raise anything
        raise UsageError(
            f"TFDS could not provide {source}: {str(error).strip()[:200]}\nCheck the name and the "
            "network, or set TFDS_DATA_DIR to where it is prepared."
        ) from error


class TFDSRecords(Records):
    def __init__(self, builder: Any, split: str):
        kinds, info = _tfds().features, builder.info
        self.name, self.features, self.lock = (
            f"{builder.data_dir}, split {split}",
            info.features,
            threading.Lock(),
        )

        supervised = info.supervised_keys or (None, None)

        def key_of(name: str, kind: type, chosen: Any) -> str | None:
            # The features come in another order in each process, so never take the first.
            keys = sorted(key for key in self.features if isinstance(self.features[key], kind))
            if chosen in keys or name in self.features:
                return chosen if chosen in keys else name
            if len(keys) > 1:
                raise UsageError(
                    f"In {info.name}, the {name} could be any of {', '.join(keys)}. Name it in "
                    "supervisedKeys in the data set's dataset_info.json."
                )
            return keys[0] if keys else None

        self.image = key_of("image", kinds.Image, supervised[0])
        self.label = key_of("label", kinds.ClassLabel, supervised[1])
        if self.image is None:
            raise UsageError(f"{info.name} has {list(self.features)}, but no image.")
        self.encoded = isinstance(self.features[self.image], kinds.Image)
        shape = (*self.features[self.image].shape, 1)[:3]
        self.shape = None if None in shape else shape
        if self.label and isinstance(self.features[self.label], kinds.ClassLabel):
            self.class_names = tuple(self.features[self.label].names or ()) or None
        files, self.frames = [str(path) for path in info.splits[split].filepaths], None
        if missing := [file for file in files if not Path(file).is_file()]:
            raise UsageError(f"{missing[0]} is missing. Prepare the data set again.")
        if (kind := getattr(info.file_format, "value", "tfrecord")) == "tfrecord":
            self.records = self.frames = Frames(files)
        elif kind == "array_record":
            from array_record.python.array_record_data_source import ArrayRecordDataSource

            self.records = ArrayRecordDataSource(files)
        else:
            raise UsageError(f"{self.name} is in {kind}. Prepare it as tfrecord or array_record.")
        if len(self) != (count := info.splits[split].num_examples):
            raise UsageError(f"{self.name} is truncated: it has {len(self)} of {count} records.")

    def __len__(self) -> int:
        return len(self.records)

    def where(self, index: int) -> str:
        return f"{self.name}, record {index}," if self.frames is None else self.frames.where(index)

    def read(self, index: int) -> Record:
        try:
            with self.lock:  # ArrayRecord's reader keeps a position
                data = self.records[index]
        except RuntimeError as error:
            raise UsageError(f"{self.where(index)} is corrupt: {error}") from error
        features = parse_example(data, self.where(index))
        if self.encoded:
            image = features[self.image or ""][0]
        else:
            image = np.atleast_3d(self.features.deserialize_example_np(data)[self.image])
            if image.dtype != np.uint8:
                raise UsageError(f"{self.name} has {image.dtype} images; zoo reads uint8.")
        label = features[self.label][0] if self.label else -1  # TFDS's mark of a hidden label
        return Record(image, None if label == -1 else label, str(index))
