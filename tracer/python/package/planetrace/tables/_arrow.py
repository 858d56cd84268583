"""pyarrow, or an error that says how to get it."""

import sys

try:
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.parquet as pq
except ModuleNotFoundError as error:
    _message = "planetrace.tables needs pyarrow: pip install pyarrow, or install planetrace[tables]"
    # With -m, Python imports the package before its __main__ could catch anything.
    if sys.argv[:1] == ["-m"] and "planetrace.tables" in sys.orig_argv:
        sys.exit(_message)
    raise ModuleNotFoundError(_message, name=error.name) from None

__all__ = ["pa", "pc", "pq"]
