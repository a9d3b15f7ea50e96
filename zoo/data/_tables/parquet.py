"""Parquet files."""

import json
import urllib.parse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from zoo._base import MALFORMED, UsageError
from zoo.data._former import is_former
from zoo.data._tables.row import Schema
from zoo.data._tables.structure import column_name


def parquet_rows(path: Path) -> Iterator[tuple[str, dict[str, Any], Schema]]:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise UsageError("Parquet needs pyarrow: install shardzoo's extra `parquet`.") from error
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            stored = file.schema_arrow
            schema = Schema({} if is_former() else _class_names(stored), pads_objects=True)
            found = (row for batch in file.iter_batches(1024) for row in _as_python(batch))
            for number, row in enumerate(found, start=1):
                yield f"row {number}", row, schema
    except pyarrow.ArrowException as error:
        raise UsageError(f"{path} is not a whole Parquet file ({error}). Save it again.") from error


def partitions_of(path: Path, folder: Path) -> dict[str, str | None]:
    """Spark and pandas keep some columns in the names of folders, as in label=spam/."""
    pairs = (name.partition("=") for name in path.relative_to(folder).parent.parts)
    return {
        name: None if value == "__HIVE_DEFAULT_PARTITION__" else urllib.parse.unquote(value)
        for name, equals, value in pairs
        if equals
    }


def _as_python(batch: Any) -> list[dict[str, Any]]:
    """Other columns are not cast, since Arrow's cast damages a list with a field of all nulls."""
    for index, field in enumerate(batch.schema):
        if (plain := _without_nanoseconds(field.type)) != field.type:
            batch = batch.set_column(index, field.name, batch.column(index).cast(plain))
    return list(batch.to_pylist())


def _without_nanoseconds(kind: Any) -> Any:
    """Python's times cannot hold them, so they become texts."""
    import pyarrow

    if getattr(kind, "unit", None) == "ns":
        return pyarrow.string()
    fields = [kind.field(i) for i in range(kind.num_fields)]
    plain = [field.with_type(_without_nanoseconds(field.type)) for field in fields]
    if plain == fields:
        return kind
    return pyarrow.struct(plain) if pyarrow.types.is_struct(kind) else pyarrow.large_list(*plain)


def _class_names(stored: Any) -> dict[str, tuple[str, ...]]:
    """Of the columns that Hugging Face's datasets has saved as a ClassLabel, or a list of them."""
    found = {}
    try:
        features = json.loads(stored.metadata[b"huggingface"])["info"]["features"]
        for name, feature in features.items():
            inner = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            if inner.get("_type") == "ClassLabel" and inner.get("names"):
                found[column_name(name)] = tuple(map(str, inner["names"]))
    except MALFORMED:
        pass  # it was saved by something else
    return found
