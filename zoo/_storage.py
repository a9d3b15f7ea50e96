"""Paths, and the bytes of files."""

import contextlib
import gzip
import os
import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from zoo._errors import UsageError


def local_path(name: str | os.PathLike[str]) -> Path:
    """Refuses a URL, which would otherwise become a local folder of that name."""
    if re.match(r"[a-zA-Z][a-zA-Z0-9+]+:/", os.fspath(name)):
        raise UsageError(f"{name} is a URL. Mount the bucket, and give the path to it.")
    return Path(name).expanduser()


def write_whole(path: Path, text: str) -> None:
    """A kill or a full disk leaves the old file, never a part of the new one."""
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def check_readable(folder: Path) -> None:
    """Reads every file. Raises the system's own error for one that is there but cannot be read."""

    def fail(error: OSError) -> None:
        raise error

    for parent, _, names in os.walk(folder, onerror=fail):
        for name in names:
            with open(os.path.join(parent, name), "rb") as file:
                while file.read(2**24):
                    pass


def is_gzipped(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(3) == b"\x1f\x8b\x08"


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    """The file's contents, gzipped or not."""
    with naming_damage(path), gzip.open(path) if is_gzipped(path) else path.open("rb") as file:
        yield file


@contextlib.contextmanager
def naming_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (EOFError, zlib.error, gzip.BadGzipFile, zipfile.BadZipFile) as error:
        raise UsageError(f"{path} is truncated or corrupt ({error}). Fetch it again.") from error
