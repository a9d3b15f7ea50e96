"""Which folders and files are splits, by their names."""

import collections
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from zoo._base import UsageError, first_few, warn
from zoo.data._images.folders import children, has_photos, loose_photos

Layout = Literal["classes", "splits"] | None

_SPLITS = dict.fromkeys(("train", "training"), "train")
_SPLITS |= dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "val")
_SPLITS |= dict.fromkeys(("test", "testing", "t10k"), "test")


def split_name(name: str) -> str:
    return _SPLITS.get(name.lower(), name)


def split_in(name: str) -> str | None:
    """The split that a word of the name means."""
    return next((_SPLITS[word] for word in _words(name) if word in _SPLITS), None)


def _words(name: str) -> list[str]:
    return re.findall(r"t10k|[a-z]+", name.lower())


def split_folders(folder: Path, layout: Layout) -> dict[str, Path]:
    """The subfolders that are splits. Empty if they are classes, or something else."""
    inside = [path for path in children(folder) if path.is_dir()]
    named = [(split, path) for path in inside if (split := split_in(path.name))]
    # Of "train" and "train_old", the exact name comes last and wins.
    splits = dict(sorted(named, key=lambda pair: pair[1].name.lower() in _SPLITS))
    others = [path for path in inside if not split_in(path.name) and has_photos(path)]
    if layout is None and splits:
        layout = _layout_of(folder, splits, others, len(inside))
    if layout != "splits":
        return {}
    if not splits:
        raise UsageError(f"{folder} has no subfolder named train, val or test.")
    if twice := [path for _, path in named if path not in splits.values()]:
        raise UsageError(f"{twice[0]} and a folder beside it name the same split. Merge them.")
    if others:
        warn(f"{first_few(map(str, others))} names no split, and is not read.", stacklevel=5)
    return splits


def _layout_of(folder: Path, splits: dict[str, Path], others: list[Path], count: int) -> Layout:
    exact = [path for path in splits.values() if path.name.lower() in _SPLITS]
    if all(map(loose_photos, splits.values())):  # as a class has them
        if not exact or (len(exact) == 1 and count > 1):  # such as "train" beside "bus"
            return "classes"
        unclear = bool(others)
    elif any(has_photos(path) for path in splits.values()):
        unclear = len(splits) == 1 and not all(map(loose_photos, others))
    else:  # files of records or text
        return "splits" if len(splits) > 1 or count == 1 or _only_folders(splits) else "classes"
    if unclear:
        raise UsageError(
            f"{folder} has two readings. {first_few(path.name for path in splits.values())} could "
            f"name splits, which leaves out {first_few(path.name for path in others)}; or they "
            'could all be classes. Choose with --layout splits or --layout classes (layout="...").'
        )
    return "splits"


def _only_folders(splits: dict[str, Path]) -> bool:
    return any(all(map(Path.is_dir, children(path))) for path in splits.values())


def splits_of_files(files: Sequence[str], kind: str) -> dict[str, str | None]:
    """Each file's split: that of its folder, or else that of its name."""
    by_folder: dict[str, str | None] = dict.fromkeys(files)
    if len({Path(file).parent for file in files}) > 1:
        by_folder = {file: _SPLITS.get(Path(file).parent.name.lower()) for file in files}
    rest = [file for file in files if by_folder[file] is None]
    if kind == "text":
        found = _splits_of_texts(rest)
    else:
        found = {file: split_in(Path(file).name) for file in rest}
    return by_folder | found


def _splits_of_texts(files: Sequence[str]) -> dict[str, str | None]:
    """A split's word is the whole of a text's name, or all that sets it apart from another's."""
    stems = {file: Path(file).name.removesuffix(".gz").rpartition(".")[0] for file in files}
    rests = {
        file: tuple(w for w in _words(stem) if w not in _SPLITS) for file, stem in stems.items()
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
