"""Which recipe.py files this user's own `zoo train` has written. Only those run unasked.

The marks lie outside the runs, so that no folder can bring its own.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from zoo._base import warn


def _mark(source: str, record: Mapping[str, Any]) -> Path:
    """It covers what the code is run with too: its config, and where its imports and data are."""
    run_with = [record.get(name) for name in ("recipe", "working_directory", "config")]
    digest = hashlib.sha256(json.dumps([source, *run_with], sort_keys=True).encode()).hexdigest()
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "shardzoo", "recipes", digest)


def note_as_own(source: str, record: Mapping[str, Any]) -> None:
    mark = _mark(source, record)
    try:
        mark.parent.mkdir(0o700, parents=True, exist_ok=True)
        mark.touch()
    except OSError as error:
        warn(f"Using this run may need --trust-code, since: {error}", stacklevel=1)


def is_own(source: str, record: Mapping[str, Any]) -> bool:
    mark = _mark(source, record)
    # A relative path could lead into the very folder that is in question.
    return mark.is_absolute() and os.path.isfile(mark)
