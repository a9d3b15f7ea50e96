"""IDX and npz files."""

import contextlib
import itertools
import math
import re
import shutil
import tempfile
import tokenize
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from zoo._base import UsageError, naming_damage, open_bytes
from zoo.data._former import is_former
from zoo.data._images.decoding import MAX_PIXELS
from zoo.data._images.source import ArrayRecords
from zoo.data._spool import collect

IDX_IMAGES = re.compile(r"(.*)images[-.]idx[34]-ubyte(\.gz)?", re.I)
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}


def image_shape(shape: tuple[int, ...]) -> tuple[int, int, int] | None:
    """(height, width, channels) of a stored example. A flat one must be square."""
    if len(shape) == 1:
        squares = ((math.isqrt(shape[0] // channels), channels) for channels in (1, 3))
        return next(((n, n, c) for n, c in squares if n and n * n * c == shape[0]), None)
    if len(shape) == 2 or (len(shape) == 3 and shape[2] in (1, 3, 4)):
        return shape[0], shape[1], (*shape, 1)[2]
    return (shape[1], shape[2], shape[0]) if len(shape) == 3 and shape[0] in (1, 3) else None


def refuse_flat_colours(name: object) -> None:
    if not is_former():
        raise UsageError(
            f"{name} has flat colour images, and so two readings: red, green and blue for one "
            "pixel after another; or one whole channel after another, as in CIFAR. Save it with "
            "the shape (count, height, width, 3) or (count, 3, height, width), or name a CSV's "
            "columns r0, g0, b0, r1, ..."
        )


def _checked_blocks(stored: np.ndarray, name: str, most: int, what: str) -> Iterator[np.ndarray]:
    if not stored.ndim or not stored.size:
        raise UsageError(f"{name} holds no examples: its shape is {stored.shape}.")
    if stored.dtype.kind not in "uifb":
        raise UsageError(f"{name} holds {stored.dtype}, not numbers.")
    if stored[0].size > MAX_PIXELS:
        raise UsageError(f"{name} has images past the limit of {MAX_PIXELS:,} pixels.")
    rows = max(2**20 // stored[0].nbytes, 1)
    for start in range(0, len(stored), rows):
        block = np.asarray(stored[start : start + rows])
        if stored.dtype != np.uint8 and stored.dtype.kind != "b":
            with np.errstate(all="ignore"):
                bad = ~((block >= 0) & (block <= np.int64(most)) & (block == np.floor(block)))
            if bad.any():
                at = np.argwhere(bad)[0]
                raise UsageError(
                    f"{name}, record {start + at[0]}, has the {what} {block[tuple(at)]}, "
                    f"but {what}s must be whole numbers from 0 to {most}."
                )
        yield block


def _images(stored: np.ndarray, name: str) -> np.ndarray:
    blocks = _checked_blocks(stored, name, 255, "pixel")
    if (shape := image_shape(stored.shape[1:])) is None:
        raise UsageError(f"{name} has shape {stored.shape}, not (count, height, width[, 3]).")
    if stored.ndim == 2 and shape[2] == 3:
        refuse_flat_colours(name)
    if stored.ndim == 4 and stored.shape[1:] != shape:
        blocks = (block.transpose(0, 2, 3, 1) for block in blocks)
    return collect(blocks, shape, np.uint8)


def _labels(stored: np.ndarray, name: str) -> np.ndarray:
    blocks = list(_checked_blocks(stored, name, 2**31 - 1, "label"))
    labels = np.concatenate(blocks).reshape(len(stored), -1)
    if labels.shape[1] == 1:
        return labels[:, 0].astype(np.int64)
    if stored.ndim > 2 or (labels.sum(1) != 1).any():
        raise UsageError(f"{name} has shape {stored.shape}: neither labels nor one-hot rows.")
    return labels.argmax(1)


def _idx(path: Path) -> np.ndarray:
    """Nothing is allocated on the header's word alone."""
    with open_bytes(path) as file:
        magic = file.read(4)
        if len(magic) < 4 or any(magic[:2]) or magic[2] not in _IDX_TYPES or magic[3] > 4:
            raise UsageError(f"{path} is empty or not an IDX file: it starts with {magic!r}.")
        if len(sizes := file.read(4 * magic[3])) < 4 * magic[3]:
            raise EOFError("it ends inside its header")
        shape, dtype = tuple(np.frombuffer(sizes, ">u4").tolist()), np.dtype(_IDX_TYPES[magic[2]])
        size = math.prod(shape) * dtype.itemsize
        parts = (file.read(2**20) for _ in range(size // 2**20 + 1))
        data = collect(
            (np.frombuffer(x, np.uint8) for x in itertools.takewhile(len, parts)), (), "u1"
        )
    if len(data) < size:
        record = len(data) // (math.prod(shape[1:]) * dtype.itemsize)
        raise UsageError(
            f"{path} is truncated or corrupt: its header claims the shape {shape}, but it ends by "
            f"record {record}. Fetch it again."
        )
    if len(data) > size or not size:
        raise UsageError(f"{path} holds more than its header's shape, {shape}, or no examples.")
    return data.view(dtype).reshape(shape)


def read_idx(path: Path) -> ArrayRecords:
    """The labels are in the file beside it, if there is one."""
    images = _images(_idx(path), str(path))
    prefix = re.escape(match[1]) if (match := IDX_IMAGES.fullmatch(path.name)) else "(?!)"
    for other in sorted(path.parent.iterdir()):
        is_labels = re.fullmatch(prefix + r"labels[-.]idx1-ubyte(\.gz)?", other.name, re.I)
        if is_labels and other.is_file():
            return ArrayRecords(other, images, _labels(_idx(other), str(other)))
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


def _mapped(archive: zipfile.ZipFile, member: str, name: str) -> np.ndarray:
    """From an unpacked copy. Inside an archive, NumPy would allocate what the header claims."""
    with archive.open(member) as packed, tempfile.NamedTemporaryFile(suffix=".npy") as copy:
        shutil.copyfileobj(packed, copy)
        copy.flush()
        try:
            return np.load(copy.name, mmap_mode="r", allow_pickle=False)
        except (ValueError, OverflowError, EOFError) as error:
            raise UsageError(
                f"{name} does not hold the numbers that its header claims ({error}). Pickles are "
                "never opened."
            ) from error


def read_npz(path: Path, split: str) -> ArrayRecords:
    def read(member: str, convert: Callable[[np.ndarray, str], np.ndarray]) -> np.ndarray:
        name = f"{member} in {path}"
        with _archive(path) as archive:
            stored = _mapped(archive, member, name)
        return convert(stored, name)

    with _archive(path) as archive:
        members = _members(archive)[split]
    images = read(members["x"], _images)
    return ArrayRecords(path, images, read(members["y"], _labels) if "y" in members else None)
