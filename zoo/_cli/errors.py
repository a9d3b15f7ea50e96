"""Telling a user's mistake from a fault of ours."""

import traceback
from pathlib import Path

from zoo._base import UsageError


def message_for(error: Exception, arguments: list[str]) -> str | None:
    """One message, or None if the error deserves its traceback."""
    own = {str(Path(word).resolve()) for word in arguments if word.endswith(".py")}
    if isinstance(error, SyntaxError):
        return f"{error.filename}, line {error.lineno}: {error.msg}"
    notes = [note for note in getattr(error, "__notes__", []) if "JAX has removed" not in note]
    text = "\n".join([str(error), *notes[:1]])
    frames = traceback.extract_tb(error.__traceback__)
    if theirs := [frame for frame in frames if frame.filename in own]:
        kind = "" if isinstance(error, UsageError) else f"{type(error).__name__}: "
        return f"{theirs[-1].filename}, line {theirs[-1].lineno}: {kind}{text}"
    # Our recipes use only the public API, and refuse a bad flag with a plain ValueError.
    refused = type(error) is ValueError and Path(frames[-1].filename).parent.name == "recipes"
    return text if refused or isinstance(error, UsageError | FloatingPointError | OSError) else None
