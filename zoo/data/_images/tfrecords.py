"""TFRecord files of `tf.train.Example`, read by index and without TensorFlow."""

import array
import bisect
import functools
import os
import struct
from collections.abc import Sequence
from typing import Any

from zoo._base import UsageError
from zoo.data._images.source import Record, Records

SUFFIXES = (".tfrec", ".tfrecord", ".tfrecords")
_HEADER = struct.Struct("<QI")  # a length and its checksum; then the data and its checksum
_IMAGE_KEYS = ("image", "image/encoded")
_LABEL_KEYS = ("class", "label", "image/class/label")


def _checksum(data: bytes) -> int:
    import google_crc32c

    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


class Frames:
    """The byte strings in some TFRecord files. Opening them reads only the records' headers."""

    def __init__(self, files: Sequence[str]):
        self.files, self.firsts, self.offsets = files, [], array.array("q")
        for path in files:
            self.firsts.append(len(self.offsets))
            with open(path, "rb", buffering=0) as file:
                self._index(file, path)

    def _index(self, file: Any, path: str) -> None:
        size, offset = os.path.getsize(path), 0
        while offset < size:
            header = os.pread(file.fileno(), _HEADER.size, offset)
            length, checksum = _HEADER.unpack(header.ljust(_HEADER.size, b"\0"))
            where = f"{path}, record {len(self.offsets) - self.firsts[-1]},"
            if len(header) == _HEADER.size and checksum != _checksum(header[:8]):
                if offset == 0 and header.startswith(b"\x1f\x8b"):
                    raise UsageError(f"{path} is gzipped, so it cannot be read by index. Unzip it.")
                raise UsageError(f"{where} has a corrupt header, or this is no TFRecord file.")
            if offset + length + 16 > size:
                raise UsageError(f"{where} is truncated: the file ends inside it. Fetch it again.")
            self.offsets.append(offset)
            offset += length + 16

    def __len__(self) -> int:
        return len(self.offsets)

    def _file(self, index: int) -> int:
        return bisect.bisect_right(self.firsts, index) - 1

    def where(self, index: int) -> str:
        file = self._file(index)
        return f"{self.files[file]}, record {index - self.firsts[file]},"

    def __getitem__(self, index: int) -> bytes:
        with open(self.files[self._file(index)], "rb") as file:
            file.seek(self.offsets[index])
            data = file.read(_HEADER.unpack(file.read(_HEADER.size))[0])
            if file.read(4) != struct.pack("<I", _checksum(data)):
                raise UsageError(f"{self.where(index)} fails its checksum. Fetch the file again.")
        return data


@functools.cache
def _example_class() -> Any:
    """The parts of `tf.train.Example` that we read, for protobuf to parse."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    messages: dict[str, list[tuple[str, int, Any, bool]]] = {
        "Bytes": [("value", 1, field.TYPE_BYTES, True)],
        "Integers": [("value", 1, field.TYPE_INT64, True)],
        "Feature": [("bytes", 1, "Bytes", False), ("integers", 3, "Integers", False)],
        "Entry": [("key", 1, field.TYPE_STRING, False), ("value", 2, "Feature", False)],
        "Features": [("entries", 1, "Entry", True)],
        "Example": [("features", 1, "Features", False)],
    }
    for message, fields in messages.items():
        added = file.message_type.add(name=message)
        for name, number, kind, repeated in fields:
            typed = {"type_name": f".{kind}"} if isinstance(kind, str) else {"type": kind}
            label = field.LABEL_REPEATED if repeated else field.LABEL_OPTIONAL
            added.field.add(name=name, number=number, label=label, **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


def parse_example(data: bytes, where: str) -> dict[str, list[Any]]:
    from google.protobuf.message import DecodeError

    try:
        entries = _example_class().FromString(data).features.entries
    except DecodeError as error:
        raise UsageError(f"{where} is not a tf.train.Example.") from error
    return {entry.key: [*entry.value.bytes.value, *entry.value.integers.value] for entry in entries}


class TFRecords(Records):
    def __init__(self, files: Sequence[str]):
        self.frames = Frames(files)

    def __len__(self) -> int:
        return len(self.frames)

    def where(self, index: int) -> str:
        return self.frames.where(index)

    def read(self, index: int) -> Record:
        features = parse_example(self.frames[index], where := self.where(index))
        image, label, name = (
            next((features[key] for key in keys if key in features), None)
            for keys in (_IMAGE_KEYS, _LABEL_KEYS, ("id",))
        )
        if not image or not isinstance(image[0], bytes):
            raise UsageError(f"{where} has {sorted(features)}, but no encoded picture in 'image'.")
        if label is not None and [type(x) for x in label] != [int]:
            raise UsageError(f"{where} has the label {label}, which is not one int64.")
        given = name[0] if name else index
        text = given.decode(errors="replace") if isinstance(given, bytes) else str(given)
        return Record(image[0], label[0] if label else None, text)
