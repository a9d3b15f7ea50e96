"""Keeping text as text in a CSV that a spreadsheet will open."""

import re

_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_CONVERTED = re.compile(
    rf"[\s']*[=+\-@].*|[\t\r'].*|true|false|(?=.*\d)([\d\s.,:/()%$€£+\-et]|[ap]m|{_MONTH})+",
    re.I | re.S,
)


def as_text(cell: str) -> str:
    """An apostrophe keeps a spreadsheet from reading a formula, a date or a changed number."""
    unchanged = re.fullmatch(r"0|[1-9]\d{0,10}", cell)
    return f"'{cell}" if _CONVERTED.fullmatch(cell) and not unchanged else cell
