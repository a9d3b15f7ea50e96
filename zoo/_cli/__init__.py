"""The `zoo` command: it parses, calls and prints."""

from zoo._cli.app import main

__all__ = ["main"]
