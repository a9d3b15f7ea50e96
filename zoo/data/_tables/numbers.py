"""A column of numbers, which has one decimal mark."""

import math
import re
from collections.abc import Iterable

from zoo._base import UsageError
from zoo.data._former import is_former
from zoo.data._tables.row import Row


def readings_of(text: str) -> dict[str, float]:
    """Its value with each decimal mark that it can have. The other one then marks thousands."""
    found = {}
    for mark, other in (".,", ",."):
        grouping = f"[{other} '\xa0\u202f]"
        is_grouped = re.fullmatch(rf"[-+]?[1-9]\d{{0,2}}({grouping}\d{{3}})+([{mark}]\d*)?", text)
        plain = re.sub(grouping, "", text) if is_grouped else text
        try:
            if other not in plain and math.isfinite(value := float(plain.replace(mark, "."))):
                found[mark] = value
        except ValueError:
            continue
    return found


def _readings(row: Row, column: str) -> dict[str, float]:
    """A number that the file stores as one needs no mark."""
    cell = row.get(column)
    found = readings_of(str(cell).strip())
    return found if isinstance(cell, str) or not found else dict.fromkeys(".,", found["."])


def decimal_marks(rows: Iterable[Row], column: str) -> set[str]:
    """Those of the cells that can be read only one way."""
    readings = (_readings(row, column) for row in rows)
    return {mark for found in readings if len(found) == 1 for mark in found}


def number_in(row: Row, column: str, marks: set[str]) -> float:
    found, cell = _readings(row, column), row[column]
    if not found:
        raise UsageError(
            f"{row.place} has the {column} {cell!r}, but regression needs a number. Write it as "
            "1234.5, or delete the row."
        )
    if len(set(found.values())) == 1:
        return next(iter(found.values()))
    # Where decimal commas are the custom, cells are separated by semicolons.
    if is_former() or (not marks and "." in cell and row.schema.separator != ";"):
        return found["."]
    if len(marks) != 1:
        raise UsageError(
            f"{row.place} has the {column} {cell}, whose {'comma' if ',' in cell else 'point'} "
            "could mark thousands or decimals, and its column does not settle which. Write "
            "numbers as 1234.5."
        )
    return found[min(marks)]
