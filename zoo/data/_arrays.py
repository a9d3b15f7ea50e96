"""IDX and npz files."""

import contextlib
import io
import math
import re
import tokenize
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from zoo._errors import UsageError, warn
from zoo._storage import is_gzipped, naming_damage, open_bytes
from zoo.data._images import ArrayRecords
from zoo.data._photos import MAX_PIXELS
from zoo.data._spool import IN_MEMORY, FileRows, Rows, collect

IDX_IMAGES = re.compile(r"(.*)images[-.]idx[34]-ubyte(\.gz)?", re.I)
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_MOST_DEFLATED = 1032  # no deflate stream expands by more


def image_shape(shape: tuple[int, ...]) -> tuple[int, int, int] | None:
    """(height, width, channels) of a stored example. A flat one must be square."""
    if len(shape) == 1:
        squares = ((math.isqrt(shape[0] // channels), channels) for channels in (1, 3))
        return next(((n, n, c) for n, c in squares if n and n * n * c == shape[0]), None)
    if len(shape) == 2 or (len(shape) == 3 and shape[2] in (1, 3, 4)):
        return shape[0], shape[1], (*shape, 1)[2]
    return (shape[1], shape[2], shape[0]) if len(shape) == 3 and shape[0] in (1, 3) else None


def warn_of_interleaving(name: object) -> None:
    warn(
        f"{name} has flat colour images, which are read as red, green and blue for one pixel after "
        "another. If it holds one whole channel after another, as CIFAR does, save it with the "
        "shape (count, 3, height, width), or name a CSV's columns r0, r1, ..., g0, ..., b0, ...",
        stacklevel=2,
    )


class _Stream:
    """An array whose header has been read. Nothing is allocated on the header's word alone."""

    def __init__(self, file: Any, name: str, shape: tuple[int, ...], dtype: Any, room: int):
        self.file, self.name, self.shape, self.dtype = file, name, shape, np.dtype(dtype)
        if not shape or min(shape) < 1:
            raise UsageError(f"{name} holds no examples: its shape is {shape}.")
        if self.dtype.kind not in "uifb":
            raise UsageError(f"{name} holds {self.dtype}, not numbers. Pickles are never opened.")
        self.row_bytes = math.prod(shape[1:]) * self.dtype.itemsize
        if shape[0] * self.row_bytes > room:
            raise self._truncated(room // self.row_bytes)
        if math.prod(shape[1:]) > MAX_PIXELS:
            raise UsageError(f"{name} has images past the limit of {MAX_PIXELS:,} pixels.")

    def _truncated(self, record: int) -> UsageError:
        return UsageError(
            f"{self.name} is truncated or corrupt: its header claims the shape {self.shape}, but "
            f"it ends by record {record}. Fetch it again."
        )

    def blocks(self, most: int, what: str) -> Iterator[np.ndarray]:
        rows = max(2**20 // self.row_bytes, 1)
        for start in range(0, self.shape[0], rows):
            data = self.file.read(size := min(rows, self.shape[0] - start) * self.row_bytes)
            if len(data) < size:
                raise self._truncated(start + len(data) // self.row_bytes)
            block = np.frombuffer(data, self.dtype).reshape(-1, *self.shape[1:])
            if self.dtype != np.uint8 and self.dtype.kind != "b":
                with np.errstate(all="ignore"):
                    bad = ~((block >= 0) & (block <= np.int64(most)) & (block == np.floor(block)))
                if bad.any():
                    at = np.argwhere(bad)[0]
                    raise UsageError(
                        f"{self.name}, record {start + at[0]}, has the {what} {block[tuple(at)]}, "
                        f"but {what}s must be whole numbers from 0 to {most}."
                    )
            yield block
        if self.file.read(1):  # reaching the end also checks a compressed file's checksum
            raise UsageError(f"{self.name} holds more than its header's shape, {self.shape}.")

    def image_shape(self) -> tuple[int, int, int]:
        if (shape := image_shape(self.shape[1:])) is None:
            raise UsageError(
                f"{self.name} has shape {self.shape}, not (count, height, width[, 3])."
            )
        return shape

    def images(self) -> Rows:
        shape, blocks = self.image_shape(), self.blocks(255, "pixel")
        if len(self.shape) == 2 and shape[2] == 3:
            warn_of_interleaving(self.name)
        if len(self.shape) == 4 and self.shape[1:] != shape:
            blocks = (block.transpose(0, 2, 3, 1) for block in blocks)
        return collect(blocks, shape, np.uint8)

    def labels(self) -> np.ndarray:
        labels = np.concatenate(list(self.blocks(2**31 - 1, "label"))).reshape(self.shape[0], -1)
        if labels.shape[1] == 1:
            return labels[:, 0].astype(np.int64)
        if len(self.shape) > 2 or (labels.sum(1) != 1).any():
            raise UsageError(
                f"{self.name} has shape {self.shape}: neither labels nor one-hot rows."
            )
        return labels.argmax(1)


@contextlib.contextmanager
def _idx(path: Path) -> Iterator[_Stream]:
    with open_bytes(path) as file:
        magic = file.read(4)
        if len(magic) < 4 or any(magic[:2]) or magic[2] not in _IDX_TYPES:
            raise UsageError(f"{path} is empty or not an IDX file: it starts with {magic!r}.")
        if len(sizes := file.read(4 * magic[3])) < 4 * magic[3]:
            raise EOFError("it ends inside its header")
        size = path.stat().st_size
        room = size * _MOST_DEFLATED if is_gzipped(path) else size - file.tell()
        shape = tuple(np.frombuffer(sizes, ">u4").tolist())
        yield _Stream(file, str(path), shape, _IDX_TYPES[magic[2]], room)


def read_idx(path: Path) -> ArrayRecords:
    """The labels are in the file beside it, if there is one."""
    with _idx(path) as stream:
        shape, start = (stream.shape[0], *stream.image_shape()), stream.file.tell()
        direct = stream.dtype == np.uint8 and len(stream.shape) == 3 and not is_gzipped(path)
        if direct and IN_MEMORY < math.prod(shape) == path.stat().st_size - start:
            images: Rows = FileRows(path.open("rb"), start, shape, np.uint8)
        else:
            images = stream.images()
    prefix = re.escape(match[1]) if (match := IDX_IMAGES.fullmatch(path.name)) else "(?!)"
    for other in sorted(path.parent.iterdir()):
        if (
            re.fullmatch(prefix + r"labels[-.]idx1-ubyte(\.gz)?", other.name, re.I)
            and other.is_file()
        ):
            with _idx(other) as stream:
                labels = stream.labels()
            return ArrayRecords(other, images, labels)
    return ArrayRecords(path, images, None)


def _members(archive: zipfile.ZipFile) -> dict[str, dict[str, str]]:
    """The arrays by split and role: x_train is the "x" of "train"."""
    roles = dict.fromkeys(("x", "image", "images", "data"), "x")
    roles |= dict.fromkeys(("y", "label", "labels", "target", "targets"), "y")
    found: dict[str, dict[str, str]] = {}
    for member in archive.namelist():
        words = member.lower().removesuffix(".npy").split("_")
        for role in (roles[word] for word in words if word in roles):
            split = "_".join(word for word in words if word not in roles) or "train"
            found.setdefault(split, {})[role] = member
    return {split: members for split, members in found.items() if "x" in members}


@contextlib.contextmanager
def _archive(path: Path) -> Iterator[zipfile.ZipFile]:
    with naming_damage(path):
        try:
            with zipfile.ZipFile(path) as archive:
                yield archive
        except UsageError:
            raise
        except (ValueError, RuntimeError, OSError, SyntaxError, tokenize.TokenError) as error:
            raise zipfile.BadZipFile(error) from error


def npz_splits(path: Path) -> list[str]:
    with _archive(path) as archive:
        if not (splits := list(_members(archive))):
            raise UsageError(f"{path} has {archive.namelist()}, but no x_train, x or images.")
    return splits


def read_npz(path: Path, split: str) -> ArrayRecords:
    def stream(member: str) -> _Stream:
        file = stack.enter_context(archive.open(member))
        formats = np.lib.format
        old = formats.read_magic(file) == (1, 0)
        header = formats.read_array_header_1_0 if old else formats.read_array_header_2_0
        shape, fortran, dtype = header(file)
        room = min(archive.getinfo(member).file_size, path.stat().st_size * _MOST_DEFLATED)
        found = _Stream(file, f"{member} in {path}", shape, dtype, room - file.tell())
        if fortran:  # a row's values lie far apart, so the array is read whole
            whole = np.frombuffer(file.read(), dtype).reshape(shape, order="F")
            found.file = io.BytesIO(whole.tobytes())
        return found

    with _archive(path) as archive, contextlib.ExitStack() as stack:
        members = _members(archive)[split]
        images = stream(members["x"]).images()
        return ArrayRecords(path, images, stream(members["y"]).labels() if "y" in members else None)
