"""Paths, local or in a bucket, and the bytes of files."""

import contextlib
import functools
import glob
import gzip
import os
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from zoo._base.errors import UsageError


def in_bucket(name: str | os.PathLike[str]) -> bool:
    return os.fspath(name).startswith("gs://")


def path_of(name: str | os.PathLike[str]) -> Path:
    """A local path, or for a gs:// URL the kind of path that Orbax uses.

    Any other URL is refused, since it would become a local folder of that name.
    """
    if in_bucket(name):
        if not re.match(r"gs://[\w.-]+(/|$)", os.fspath(name)):
            raise UsageError(f"{name} names no bucket. Write it as gs://BUCKET/folder.")
        from etils import epath

        return epath.Path(os.fspath(name))  # type: ignore[return-value]
    if os.fspath(name).startswith("gs:/"):
        raise UsageError(f"{name} has lost a slash, as in a pathlib.Path. Give gs://... as a str.")
    if re.match(r"[a-zA-Z][a-zA-Z0-9+]+:/", os.fspath(name)):
        raise UsageError(
            f"{name} is a URL of a kind that zoo cannot use. Give a gs:// URL, or a local path."
        )
    return Path(name).expanduser()


def absolute(name: str | os.PathLike[str]) -> Path:
    """As `path_of`, but the same from any working directory."""
    return path_of(name) if in_bucket(name) else path_of(name).resolve()


def check_can_write_to(folder: Path) -> None:
    """The clients of a bucket read these characters as a glob or as a URL's, also in deleting."""
    if in_bucket(folder) and (found := re.search(r"[\[\]*?#\\]", str(folder))):
        raise UsageError(
            f"{folder} has a {found[0]} in it, with which a bucket's clients may reach other "
            "files. Choose a name without any of [ ] * ? # and \\."
        )


def is_link(path: Path) -> bool:
    return not in_bucket(path) and path.is_symlink()


def remove(path: Path) -> None:
    """A file, a link or a whole folder, if it is there."""
    forget_listings(path)
    if is_link(path) or path.is_file():
        path.unlink()
    elif path.is_dir():
        path.rmtree() if in_bucket(path) else shutil.rmtree(path)  # type: ignore[attr-defined]


def forget_listings(path: Path) -> None:
    """gcsfs remembers what a bucket's folders held, whatever others have written since."""
    if in_bucket(path):
        import gcsfs

        gcsfs.GCSFileSystem.current().invalidate_cache()


def files_in(folder: Path) -> Iterator[Path]:
    """At any depth."""
    for path in sorted(folder.iterdir()):
        if path.is_dir():
            yield from files_in(path)
        else:
            yield path


@functools.cache
def scratch() -> tempfile.TemporaryDirectory[str]:
    """A folder that lasts as long as the process."""
    return tempfile.TemporaryDirectory(prefix="zoo-")


def readable(name: str | os.PathLike[str]) -> Path:
    """A local path. A bucket's file, folder or glob is copied to this machine first."""
    path = path_of(name)
    if not in_bucket(path):
        return path

    def copy_of(remote: Path) -> Path:
        return Path(scratch().name, *remote.parts[1:])

    forget_listings(path)
    found = [path] if path.exists() else []
    if not found and glob.has_magic(str(path)):
        bucket = path_of(f"gs://{path.parts[2]}")
        found = list(bucket.glob("/".join(path.parts[3:])))
    for match in found:
        for file in files_in(match) if match.is_dir() else [match]:
            copy_of(file).parent.mkdir(parents=True, exist_ok=True)
            file.copy(copy_of(file), overwrite=True)  # type: ignore[attr-defined]
    return copy_of(path)


def as_named(text: str) -> str:
    """With the URLs of a bucket's files in the place of their local copies' paths."""
    return text.replace(f"{scratch().name}/gs/", "gs://")


def write_whole(path: Path, contents: str | bytes) -> None:
    """A kill or a full disk leaves the old file, never a part of the new one."""
    data = contents.encode() if isinstance(contents, str) else contents
    if in_bucket(path):  # where an object appears only once it is whole
        path.write_bytes(data)
        return
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def upload(file: Path, target: Path) -> None:
    from etils import epath

    epath.Path(file).copy(target, overwrite=True)


def is_occupied(directory: Path) -> bool:
    """Whether it holds anything but hidden files, such as a lock."""
    return directory.exists() and any(not p.name.startswith(".") for p in directory.iterdir())


def check_readable(folder: Path) -> None:
    """Reads every file. Raises the system's own error for one that is there but cannot be read."""
    for path in files_in(folder) if folder.is_dir() else ():
        with path.open("rb") as file:
            while file.read(2**24):
                pass


def is_gzipped(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(3) == b"\x1f\x8b\x08"


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    """The file's contents, gzipped or not."""
    with naming_damage(path), path.open("rb") as file:
        yield gzip.GzipFile(fileobj=file) if is_gzipped(path) else file


@contextlib.contextmanager
def naming_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (EOFError, zlib.error, gzip.BadGzipFile, zipfile.BadZipFile) as error:
        raise UsageError(f"{path} is truncated or corrupt ({error}). Fetch it again.") from error
