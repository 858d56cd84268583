"""Tables as Arrow streams."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Mapping

from planetrace.tables._arrow import pa
from planetrace.tables._columns import schema_of
from planetrace.tables._decoder import TABLES
from planetrace.tables._source import Hosts, Inputs, Source


class PartialDataWarning(UserWarning):
    """Something is missing from the tables. `report` exits with 3 for the same reasons."""


def warn_of(missing: list[str]) -> None:
    """Blames the caller of the function that calls it."""
    most = 10
    if missing:
        rest = [f"and {len(missing) - most} more"] if len(missing) > most else []
        warnings.warn("; ".join(missing[:most] + rest), PartialDataWarning, stacklevel=3)


class Tables(Mapping[str, pa.RecordBatchReader]):
    """The tables by name. A stream can be read once, so each look-up gives a new one.

    `missing` says what they lack, and grows if reading finds damage. `notes` is worth knowing.
    Closing is optional: it ends the readers now, and not when they are collected.
    """

    def __init__(self, source: Source) -> None:
        self._source = source
        self.missing = list(source.first.missing)
        self.notes = list(source.first.notes)

    def __getitem__(self, table: str) -> pa.RecordBatchReader:
        if table not in TABLES:
            raise KeyError(f"there is no table {table!r}: there are {', '.join(TABLES)}")
        if table in ("events", "samples", "counters") and (note := self._source.summary_note()):
            warn_of([note])
        schema = schema_of(self._source.first.columns[table], keep_dictionaries=False)
        return pa.RecordBatchReader.from_batches(schema, self._batches(table))

    def _batches(self, table: str) -> Iterator[pa.RecordBatch]:
        with contextlib.closing(self._source.open_decoder()) as decoder:
            for part in decoder.parts:
                lost: list[str] = []
                for _, batch in decoder.batches(part, [table], lost, keep_dictionaries=False):
                    yield batch
                lost = [line for line in lost if line not in self.missing]
                self.missing += lost
                warn_of(lost)

    def __contains__(self, table: object) -> bool:
        return table in TABLES

    def __iter__(self) -> Iterator[str]:
        return iter(TABLES)

    def __len__(self) -> int:
        return len(TABLES)

    def __repr__(self) -> str:
        return f"<tables of {', '.join(self._source.paths)}: {', '.join(TABLES)}>"

    def close(self) -> None:
        self._source.close()

    def __enter__(self) -> Tables:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def read(inputs: Inputs, *, hosts: Hosts = None) -> Tables:
    """Opens one or more inputs of `planetrace report`, or only those of their hosts."""
    source = Source(inputs, hosts)
    if not source.first.copy:  # It has nothing to keep for the readers.
        source.first.close()
    tables = Tables(source)
    warn_of(tables.missing)
    return tables


def hosts(inputs: Inputs) -> list[str]:
    """The names of the hosts, each of which can be read or written by itself."""
    with contextlib.closing(Source(inputs, None)) as source:
        return source.first.hosts
