"""pyarrow, or an error that says how to get it."""

import os
import sys

# With -m, Python imports the package before its __main__ could set or catch anything.
_is_command = sys.argv[:1] == ["-m"] and "planetrace.tables" in sys.orig_argv
if _is_command:
    # Arrow's own pool takes huge pages, which cost memory and are slow to clear.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")

try:
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.parquet as pq
except ModuleNotFoundError as error:
    _message = "planetrace.tables needs pyarrow: pip install pyarrow, or install planetrace[tables]"
    if _is_command:
        sys.exit(_message)
    raise ModuleNotFoundError(_message, name=error.name) from None

__all__ = ["pa", "pc", "pq"]
