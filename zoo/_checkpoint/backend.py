"""Importing Orbax."""

from typing import Any

from zoo._errors import without_orbax_deprecations


def orbax() -> Any:
    with without_orbax_deprecations():
        import orbax.checkpoint

    return orbax.checkpoint
