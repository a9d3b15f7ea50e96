"""Which split a file belongs to, by its name or its folder's."""

import collections
import re
from collections.abc import Sequence
from pathlib import Path

from zoo._base import UsageError
from zoo.data._former import is_former

SPLITS = dict.fromkeys(("train", "training"), "train")
SPLITS |= dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "val")
SPLITS |= dict.fromkeys(("test", "testing", "t10k"), "test")


def split_name(name: str) -> str:
    return SPLITS.get(name.lower(), name)


def split_in(name: str) -> str | None:
    """The split that a word of the name means."""
    return next((SPLITS[word] for word in _words(name) if word in SPLITS), None)


def _words(name: str) -> list[str]:
    return re.findall(r"t10k|[a-z]+", name.lower())


def split_of_folder(file: str, root: Path | None) -> str | None:
    """A folder is a split if that is its whole name. Without a `root`, only the file's own is."""
    folders = (
        Path(file).parent.parts[-1:] if root is None else Path(file).parent.relative_to(root).parts
    )
    return next((SPLITS[name.lower()] for name in folders if name.lower() in SPLITS), None)


def splits_of_files(
    files: Sequence[str], root: Path | None, have_titles: bool = True
) -> dict[str, str | None]:
    """Each file's split: that of its folder, or else that of its name, which may be a title."""
    root = None if is_former() else root
    by_folder: dict[str, str | None] = dict.fromkeys(files)
    if root is not None or len({Path(file).parent for file in files}) > 1:
        by_folder = {file: split_of_folder(file, root) for file in files}
    rest = [file for file in files if by_folder[file] is None]
    if have_titles:
        return by_folder | _splits_of_titles(rest)
    return by_folder | {file: split_in(Path(file).name) for file in rest}


def _splits_of_titles(files: Sequence[str]) -> dict[str, str | None]:
    """A split's word is the whole of a text's name, or all that sets it apart from another's."""
    stems = {file: Path(file.removesuffix(".gz")).stem for file in files}
    rests = {
        file: tuple(w for w in _words(stem) if w not in SPLITS) for file, stem in stems.items()
    }
    splits_by_rest = collections.defaultdict(set)
    for file, stem in stems.items():
        splits_by_rest[rests[file]].add(split_in(stem))
    are_unlike = len(set(map(split_in, stems.values()))) > 1
    found: dict[str, str | None] = {}
    for file, stem in stems.items():
        split = split_in(stem)
        if not rests[file] or len(splits_by_rest[rests[file]]) > 1:
            found[file] = split
        elif split and " " not in stem and are_unlike:
            raise UsageError(
                f"{file} has two readings: it may be the {split} split, or one more text. Put the "
                "files into folders train and val, or name only some of them with a glob."
            )
        else:
            found[file] = None
    return found
