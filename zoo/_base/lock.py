"""Keeping a second writer out of a directory."""

import contextlib
import json
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from zoo._base.errors import UsageError
from zoo._base.storage import check_can_write_to, forget_listings, in_bucket, write_whole

_RENEWED_EVERY, _LASTS = 4.0, 15.0  # seconds
_SETTLES = 1.0  # of two that start together, the later write stands


@contextlib.contextmanager
def only_writer(directory: Path, of: str) -> Iterator[None]:
    """Makes the directory, and keeps out other writers `of` this kind, until the process ends."""
    check_can_write_to(directory)
    path = directory / f".zoo-{of}.lock"
    if in_bucket(directory):
        lease = _Lease(path)
        lease.acquire()
        try:
            yield
        finally:
            lease.release()
        return
    from filelock import FileLock, Timeout

    directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path, blocking=False, thread_local=False)
    try:
        lock.acquire()
    except Timeout:
        raise _in_use(directory) from None
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            path.unlink()  # whoever has opened it meanwhile notices, and makes a new one
        lock.release()


def _in_use(directory: Path) -> UsageError:
    return UsageError(
        f"{directory} is in use by another live run. Stop that one, or choose another."
    )


class _Lease:
    """A bucket has no locks. So the holder rewrites a file, and one that stays as it is lapses."""

    def __init__(self, path: Path):
        self._path, self._holder = path, uuid.uuid4().hex
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._renew, daemon=True)

    def acquire(self) -> None:
        if (found := self._read()) is not None:
            lapses = time.time() + min(found["time"] + _LASTS - time.time(), _LASTS)
            while time.time() < lapses and (now := self._read()) is not None:
                if now != found:
                    raise _in_use(self._path.parent)
                time.sleep(1)
        self._write()
        time.sleep(_SETTLES)
        if (self._read() or {}).get("holder") != self._holder:
            raise _in_use(self._path.parent)
        self._renewer.start()

    def release(self) -> None:
        if self._renewer.is_alive():
            self._released.set()
            self._renewer.join()
            with contextlib.suppress(OSError):  # then it lapses
                self._path.unlink()

    def _read(self) -> dict[str, Any] | None:
        forget_listings(self._path)
        return json.loads(self._path.read_bytes()) if self._path.exists() else None

    def _write(self) -> None:
        write_whole(self._path, json.dumps({"holder": self._holder, "time": time.time()}))

    def _renew(self) -> None:
        while not self._released.wait(_RENEWED_EVERY):
            with contextlib.suppress(Exception):  # the next one may get through
                self._write()
