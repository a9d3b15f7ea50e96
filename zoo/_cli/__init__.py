"""The `zoo` command: it parses, calls and prints."""

from zoo._cli.main import main

__all__ = ["main"]
