"""python -m planetrace.tables INPUT... -o DIR"""

from __future__ import annotations

import argparse
import signal
import sys

from planetrace.tables import TablesError, hosts
from planetrace.tables._decoder import TABLES
from planetrace.tables._parquet import MAX_DEFAULT_JOBS, convert


class _Signalled(BaseException):
    """Unwinds as KeyboardInterrupt does, so that nothing is left behind."""


def _unwind(number: int, frame: object) -> None:
    for fatal in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(fatal, signal.SIG_IGN)  # A second one must not cut the cleanup short.
    raise _Signalled(number)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m planetrace.tables",
        description=f"Writes the tables {', '.join(TABLES)} as Parquet, for DuckDB and Spark.",
        epilog="Exit codes: 0 complete, 1 failed, 2 wrong usage, 3 partial.",
    )
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help="whatever `planetrace report` reads")
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("-o", "--output", metavar="DIR", help="a new or empty folder")
    action.add_argument("--list-hosts", action="store_true", help="print their names, one a line")
    add("--host", action="append", metavar="NAME", help="only this one; such calls may share DIR")
    cores = f"one for each core by default, up to {MAX_DEFAULT_JOBS}"
    add("-j", "--jobs", type=int, metavar="N", help=f"parts to convert at once; {cores}")
    return parser


def _run(flags: argparse.Namespace) -> int:
    if flags.list_hosts:
        print(*hosts(flags.inputs), sep="\n")
        return 0
    outcome = convert(flags.inputs, flags.output, flags.host, flags.jobs)
    print(f"Wrote {flags.output}, with these rows:")
    for table in TABLES:
        print(f"  {table:12}{outcome.rows[table]:>14,}")
    for kind, lines in (("note", outcome.notes), ("warning", outcome.missing)):
        for line in lines:
            print(f"planetrace: {kind}: {line}", file=sys.stderr)
    return 3 if outcome.missing else 0


def main() -> int:
    parser = _parser()
    flags = parser.parse_intermixed_args()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _unwind)
    try:
        return _run(flags)
    except ValueError as error:
        parser.error(str(error))
    except (TablesError, OSError) as error:
        print(f"planetrace: {error}", file=sys.stderr)
        return 1
    except _Signalled as signalled:
        signal.signal(signalled.args[0], signal.SIG_DFL)
        signal.raise_signal(signalled.args[0])
        raise


if __name__ == "__main__":
    sys.exit(main())
