"""The files in a folder."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from zoo._base import first_few, warn

# What systems and programs leave beside one's files.
_LITTER = r"\..*|__MACOSX|@eaDir|__pycache__|Thumbs\.db|desktop\.ini|_SUCCESS|_(common_)?metadata"
_NOTICE = r"(readme|licen[cs]e)(\.\w+)?"


def is_visible(name: str) -> bool:
    return not re.fullmatch(_LITTER, name, re.DOTALL)


def children(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if is_visible(path.name))


def files_under(folder: Path) -> list[str]:
    found = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = filter(is_visible, folders)
        found += [os.path.join(parent, name) for name in names if is_visible(name)]
    return sorted(found)


def without_notices(files: Iterable[str]) -> list[str]:
    """A data set's README and LICENSE are no part of it."""
    notices: list[str] = []
    others: list[str] = []
    for file in files:
        is_notice = re.fullmatch(_NOTICE, os.path.basename(file), re.IGNORECASE)
        (notices if is_notice else others).append(file)
    if notices:
        warn(f"Not read as data: {first_few(notices)}.", stacklevel=1)
    return others
