"""Tables as Parquet files: a folder for each table, and in it a file for each part of a host."""

from __future__ import annotations

import collections
import concurrent.futures
import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from planetrace.tables._arrow import pq
from planetrace.tables._columns import Column, schema_of
from planetrace.tables._decoder import TABLES, Decoder, Part
from planetrace.tables._folder import OutputFolder, check_is_free, is_public
from planetrace.tables._reader import warn_of
from planetrace.tables._source import Hosts, Inputs, Source

# Each job keeps up to two cores busy. This many stay within 512 MiB.
MAX_DEFAULT_JOBS = 4
# Queries choose rows by these. The least and greatest of the others only take time to find.
_INDEXED = ("pid", "rank", "step", "start_ns", "time_ns", "duration_ns")


@dataclass
class Outcome:
    rows: collections.Counter[str] = field(default_factory=collections.Counter)
    missing: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def write(
    inputs: Inputs, folder: str | os.PathLike[str], *, hosts: Hosts = None, jobs: int | None = None
) -> list[str]:
    """Writes the tables into a new or empty folder. Returns, and warns of, what they lack.

    Calls that name `hosts` may share the folder, one after another or from many machines at once.
    """
    missing = convert(inputs, folder, hosts, jobs).missing
    warn_of(missing)
    return missing


def convert(
    inputs: Inputs, folder: str | os.PathLike[str], hosts: Hosts, jobs: int | None
) -> Outcome:
    if "://" in os.fspath(folder):
        raise ValueError(f"{folder} is no local path: write to a disk, and copy the files there")
    if jobs is not None and jobs < 1:
        raise ValueError(f"the number of jobs is {jobs}, and must be at least 1")
    if hosts is None:  # Said first, since importing the inputs can take minutes.
        check_is_free(Path(folder))
    with contextlib.closing(Source(inputs, hosts)) as source:
        jobs = jobs or min(source.first.cores, MAX_DEFAULT_JOBS)
        with OutputFolder(
            Path(folder),
            source.first.fingerprint,
            is_shared=hosts is not None,
            is_public=is_public(source.paths),
        ) as output:
            outcomes = _write_parts(source, output, jobs)
    total = Outcome(missing=source.first.missing, notes=source.first.notes)
    for outcome in outcomes:
        total.rows += outcome.rows
        total.missing += outcome.missing
    total.missing = list(dict.fromkeys(total.missing))
    if note := source.summary_note():
        total.notes.append(note)
    return total


def _write_parts(source: Source, output: OutputFolder, jobs: int) -> list[Outcome]:
    """Threads are enough, since both pyarrow and the wait for a decoder let go of the GIL."""
    waiting = collections.deque(source.first.parts)

    def work(number: int) -> Outcome:
        decoder = source.open_decoder() if number else source.first
        outcome = Outcome()
        while True:
            try:
                part = waiting.popleft()
            except IndexError:
                return outcome
            _write_part(decoder, part, output, outcome)

    jobs = min(jobs, len(waiting))
    with concurrent.futures.ThreadPoolExecutor(jobs) as pool:
        try:
            futures = [pool.submit(work, number) for number in range(jobs)]
            return [future.result() for future in concurrent.futures.as_completed(futures)]
        except BaseException:
            source.close()  # The other threads then stop at their next batch.
            raise


def _write_part(decoder: Decoder, part: Part, output: OutputFolder, outcome: Outcome) -> None:
    # The host's number keeps apart names that differ only in case, or in what a file's cannot hold.
    stem = f"{part.host:05}-{decoder.file_names[part.host]}-{part.number}"
    with contextlib.ExitStack() as open_files:
        writers: dict[str, pq.ParquetWriter] = {}

        def writer_of(table: str) -> pq.ParquetWriter:
            if table not in writers:
                writer = _open_writer(output.new_file(table, stem), decoder.columns[table])
                writers[table] = open_files.enter_context(writer)
            return writers[table]

        # A table with no rows needs a file too, or a query of it would fail.
        for table in TABLES if part.number == 0 else ():
            writer_of(table)
        for table, batch in decoder.batches(part, TABLES, outcome.missing, keep_dictionaries=True):
            writer_of(table).write_batch(batch)
            outcome.rows[table] += batch.num_rows


def _open_writer(path: Path, columns: Sequence[Column]) -> pq.ParquetWriter:
    leaves = {"list": [".list.element"], "map": [".key_value.key", ".key_value.value"]}
    paths = {c.name + leaf: c for c in columns for leaf in leaves.get(c.layout, [""])}
    # Their encodings leave next to nothing of runs.
    compressed = [path for path, column in paths.items() if column.layout != "runs"]
    integers = [column for column in columns if column.type.startswith("int")]
    return pq.ParquetWriter(
        str(path),
        schema_of(columns, keep_dictionaries=True),
        store_schema=False,  # Readers then see plain texts, and not our dictionaries.
        compression=dict.fromkeys(compressed, "zstd"),
        compression_level=dict.fromkeys(compressed, 1),
        use_dictionary=[path for path, column in paths.items() if column.type == "string"],
        column_encoding={column.name: "DELTA_BINARY_PACKED" for column in integers},
        write_statistics=[column.name for column in columns if column.name in _INDEXED],
        write_batch_size=1 << 14,
    )
