"""JSON from anyone's files."""

import json
import re
import sys
from pathlib import Path
from typing import Any

from zoo._base.errors import UsageError
from zoo._base.text import read_text

DEEPEST = 100  # levels of lists and objects
_LONGEST_SETTINGS = 2**26  # characters


class BeyondLimitsError(ValueError):
    """Its text follows the name of a file and a line."""

    def line_in(self, text: str) -> int:
        """Where `text` first goes past a limit. Python's parser does not say."""
        depth, digits = 0, sys.get_int_max_str_digits()
        for found in re.finditer(r'"(?:[^"\\]++|\\.)*+"|[\[\]{}]|\d++', text):
            depth += (found[0] in ("[", "{")) - (found[0] in ("]", "}"))
            if depth > DEEPEST or (found[0].isdigit() and len(found[0]) > digits > 0):
                return text.count("\n", 0, found.start()) + 1
        return 1


def parse_json(text: str) -> Any:
    """As `json.loads`, but with the same limits on every Python."""
    too_deep = BeyondLimitsError(f"nests lists and objects more than {DEEPEST} deep")
    try:
        value = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except json.JSONDecodeError:
        raise
    except ValueError:
        most = sys.get_int_max_str_digits()
        raise BeyondLimitsError(f"has a number of more than {most:,} digits") from None
    if text.count("[") + text.count("{") > DEEPEST and _is_too_deep(value):
        raise too_deep
    return value


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(DEEPEST + 1):
        containers = [x for x in level if isinstance(x, dict | list)]
        if not containers:
            return False
        level = [item for x in containers for item in (x.values() if isinstance(x, dict) else x)]
    return True


def read_json(path: Path, named: str | None = None) -> dict[str, Any]:
    """A file of settings. `named` is what errors call it, if not by its path."""
    named = named or str(path)
    text = read_text(path, _LONGEST_SETTINGS)
    try:
        found = parse_json(text)
    except json.JSONDecodeError as error:
        raise UsageError(f"{named} is not valid JSON: {error}") from error
    except BeyondLimitsError as error:
        line = error.line_in(text)
        raise UsageError(
            f"{named}, line {line}, {error}. Correct it, or fetch it again."
        ) from error
    if not isinstance(found, dict):
        raise UsageError(f"{named} must hold a JSON object.")
    return found
