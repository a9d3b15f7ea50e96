"""Whether the subfolders with photographs are classes or splits."""

from pathlib import Path
from typing import Literal

from zoo._base import UsageError, first_few, warn
from zoo.data._files import children
from zoo.data._former import is_former
from zoo.data._images.folders import has_photos, loose_photos
from zoo.data._split_names import SPLITS, split_in

Layout = Literal["classes", "splits"] | None


def split_folders(folder: Path, layout: Layout) -> dict[str, Path]:
    """The subfolders that are splits. Empty if they are classes, or something else."""
    inside = [path for path in children(folder) if path.is_dir()]
    named = [(split, path) for path in inside if (split := split_in(path.name))]
    if layout is None and not is_former() and not any(has_photos(path) for _, path in named):
        return {}
    # Of "train" and "train_old", the exact name comes last and wins.
    splits = dict(sorted(named, key=lambda pair: pair[1].name.lower() in SPLITS))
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
    exact = [path for path in splits.values() if path.name.lower() in SPLITS]
    if all(map(loose_photos, splits.values())):  # as a class has them
        if not exact or (len(exact) == 1 and count > 1):  # such as "train" beside "bus"
            return "classes"
        unclear = bool(others)
    elif any(has_photos(path) for path in splits.values()):
        unclear = bool(others)
        if is_former():
            unclear = len(splits) == 1 and not all(map(loose_photos, others))
    else:  # format 2 took the folders of any files by a word of their names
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
