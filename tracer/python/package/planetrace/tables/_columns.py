"""Wraps the decoder's buffers as Arrow arrays. client/tables/table.h has their layouts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from planetrace.tables._arrow import pa, pc


class Column(NamedTuple):
    name: str
    layout: str  # plain, runs, list or map.
    type: str  # Of its values, items, or keys and values, by Arrow's name.
    nulls: str = "nullable"  # Or required.


def schema_of(columns: Sequence[Column], *, keep_dictionaries: bool) -> pa.Schema:
    def type_of(column: Column) -> pa.DataType:
        value = pa.type_for_alias(column.type)
        if column.type == "string" and keep_dictionaries:
            value = pa.dictionary(pa.int32(), value)
        if column.layout == "list":
            return pa.list_(value)
        return pa.map_(value, value) if column.layout == "map" else value

    return pa.schema([pa.field(c.name, type_of(c), c.nulls != "required") for c in columns])


def batch_of(
    columns: Sequence[Column], buffers: Sequence[pa.Buffer], *, keep_dictionaries: bool
) -> pa.RecordBatch:
    """Texts arrive as indices into a dictionary, which Parquet's writer takes as they are.

    Other readers get plain texts: each batch has a dictionary of its own, which few can handle.
    """
    remaining = iter(buffers)
    arrays = [_array_of(column, remaining, keep_dictionaries) for column in columns]
    schema = schema_of(columns, keep_dictionaries=keep_dictionaries)
    return pa.RecordBatch.from_arrays(arrays, schema=schema)


def _array_of(column: Column, buffers: Iterator[pa.Buffer], keep_dictionaries: bool) -> pa.Array:
    # These are where each run ends, or where each list or map begins.
    bounds = None if column.layout == "plain" else _wrap(pa.int32(), next(buffers))

    def next_values() -> pa.Array:
        stored = {"string": "int32", "bool": "uint8"}.get(column.type, column.type)
        validity = next(buffers)
        values = _wrap(pa.type_for_alias(stored), next(buffers), validity)
        if column.layout == "runs":
            values = _expand_runs(bounds, values)
        if column.type != "string":
            return values.cast(pa.bool_()) if column.type == "bool" else values
        offsets = next(buffers)
        texts = pa.StringArray.from_buffers(offsets.size // 4 - 1, offsets, next(buffers))
        if keep_dictionaries:
            return pa.DictionaryArray.from_arrays(values, texts, safe=False)
        return texts.take(values)

    if column.layout == "list":
        return pa.ListArray.from_arrays(bounds, next_values())
    if column.layout == "map":
        return pa.MapArray.from_arrays(bounds, next_values(), next_values())
    return next_values()


def _expand_runs(ends: pa.Array, values: pa.Array) -> pa.Array:
    kind = pa.run_end_encoded(ends.type, values.type)
    runs = pa.Array.from_buffers(kind, ends[-1].as_py(), [None], children=[ends, values])
    return pc.run_end_decode(runs)


def _wrap(number: pa.DataType, values: pa.Buffer, validity: pa.Buffer | None = None) -> pa.Array:
    count = values.size // number.byte_width
    return pa.Array.from_buffers(number, count, [validity or None, values])
