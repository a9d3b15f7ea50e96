"""Replacing several files of a folder so that it holds the old ones or the new, and never a mix.

One file, such as config.json, stands for the whole. The new files are written into a hidden
folder, with a plan. Then the old key file is removed, the others change places, and the new key
file comes last. While the key file is absent, `current` reads by the plan, and the next writer
carries it out.
"""

import contextlib
import dataclasses
import itertools
import json
import os
import re
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from zoo._base.errors import UsageError, interpreting
from zoo._base.json import read_json
from zoo._base.lock import only_writer
from zoo._base.storage import (
    files_in,
    forget_listings,
    in_bucket,
    is_link,
    remove,
    upload,
    write_whole,
)

_STAGE, _PLAN = ".partial-zoo", ".plan.json"
_POOLING = "1_Pooling/config.json"
# The names that zoo writes into a stage, or safetensors for it. No other file is ever deleted.
_WRITTEN = (
    r"\d+|\.tmp\w+|(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|"
    r"((adapter|generation|head|preprocessor|tokenizer)_)?config\.json|chat_template\.jinja|"
    r"(tokenizer|special_tokens_map|added_tokens|tensor_names)\.json|vocab\.txt|"
    r"(modules|sentence_bert_config|config_sentence_transformers|1_Pooling/config)\.json"
)


@dataclasses.dataclass
class Plan:
    key: str
    new: list[str] = dataclasses.field(default_factory=list)
    deleted: list[str] = dataclasses.field(default_factory=list)
    set_aside: list[str] = dataclasses.field(default_factory=list)
    aside: str = ""  # the folder for those


@contextlib.contextmanager
def staged(directory: Path, key: str) -> Iterator[tuple[Path, Plan]]:
    """A local folder to write into, and a plan in which to list the old files that must go.

    An old file that is not listed there is never overwritten.
    """
    with only_writer(directory, "model"), contextlib.ExitStack() as stack:
        _settle(directory)
        _remove_leftovers(directory)
        stack.callback(_settle, directory)  # which also finishes what Ctrl-C has cut short
        stage = folder = directory / _STAGE
        if in_bucket(directory):
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="zoo-")))
        folder.mkdir(exist_ok=True)
        plan = Plan(key)
        yield folder, plan
        plan.new = sorted(
            x.relative_to(folder).as_posix() for x in folder.rglob("*") if x.is_file()
        )
        _check_room(directory, plan)
        for name in plan.new:
            upload(folder / name, stage / name) if in_bucket(stage) else _flush(stage / name)
        names = (f"former-{number}" for number in itertools.count(1))
        plan.aside = next(name for name in names if not (directory / name).exists())
        write_whole(stage / _PLAN, json.dumps(dataclasses.asdict(plan)))
        _retire(directory, key, plan)
        _settle(directory)


def current(directory: Path, name: str) -> Path | None:
    """The folder's file of this name, also in the middle of a replacement."""
    path = directory / name
    if (plan := plan_in_force(directory)) is not None:
        if name in plan.new and (directory / _STAGE / name).is_file():
            path = directory / _STAGE / name
        elif name not in plan.new and name in plan.deleted + plan.set_aside:
            return None
    return path if path.is_file() else None


def plan_in_force(directory: Path) -> Plan | None:
    forget_listings(directory)
    path = directory / _STAGE / _PLAN
    if is_link(path.parent) or not path.is_file():
        return None
    with interpreting(str(path)):
        plan = Plan(**read_json(path))
        names = [plan.key, plan.aside, *plan.new, *plan.deleted, *plan.set_aside]
        if not all(_is_inside(directory, name) for name in names):
            raise UsageError(f"{path} names files outside its folder. Delete it.")
        if plan.key not in plan.new or is_link(directory / plan.aside):
            return None
    return None if (directory / plan.key).exists() else plan


def _is_inside(directory: Path, name: str) -> bool:
    """sentence-transformers has one file in a folder."""
    if name == _POOLING:
        return not any(is_link((x / name).parent) for x in (directory, directory / _STAGE))
    return re.fullmatch(r"\w[\w.-]*", name) is not None


def _check_room(directory: Path, plan: Plan) -> None:
    for name in plan.new:
        if (directory / name).exists() and name not in plan.deleted + plan.set_aside:
            raise UsageError(
                f"{directory / name} is in the way, and is no part of a checkpoint. Nothing is "
                "overwritten: move it, or choose another folder."
            )


def _settle(directory: Path) -> None:
    """Carries out a plan that is in force, from wherever that stopped, and removes the stage."""
    stage = directory / _STAGE
    if (plan := plan_in_force(directory)) is not None:
        waiting = [name for name in plan.new if (stage / name).exists()]
        arrived = set(plan.new) - set(waiting)
        for name in plan.deleted + plan.set_aside:
            if name not in arrived:
                _retire(directory, name, plan)
        for name in sorted(waiting, key=lambda name: name == plan.key):
            if "/" in name:
                (directory / name).parent.mkdir(exist_ok=True)
            (stage / name).replace(directory / name)
    remove(stage)


def _retire(directory: Path, name: str, plan: Plan) -> None:
    """A plan may have come with a downloaded folder, so its word is not enough to delete a file."""
    file, aside = directory / name, directory / plan.aside / name
    if not file.is_file():
        return
    if name not in plan.set_aside and re.fullmatch(_WRITTEN, name):
        remove(file)
    elif in_bucket(file):  # where etils renames only into a folder that holds something
        upload(file, aside)
        remove(file)
    else:
        aside.parent.mkdir(exist_ok=True)
        file.replace(aside)


def _remove_leftovers(directory: Path) -> None:
    for path in filter(_is_an_earlier_stage, list(directory.iterdir())):
        if all(re.fullmatch(_WRITTEN, file.name) for file in files_in(path)):
            remove(path)


def _is_an_earlier_stage(path: Path) -> bool:
    """As the releases of formats 1 and 2 named theirs. Locally, `tempfile` drew the ending."""
    if in_bucket(path):
        return path.name == ".partial" and path.is_dir()
    found = re.fullmatch(r"\.partial-([a-z0-9_]{8})", path.name)
    if found is None or not path.is_dir() or is_link(path):
        return False
    is_private = stat.S_IMODE(path.stat().st_mode) == 0o700  # as it makes them, until copied
    return is_private or not (found[1].isalpha() or found[1].isdecimal())


def _flush(path: Path) -> None:
    """To the disk, before the old file goes."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
