"""Any input of `planetrace report` as tables: Arrow streams, or Parquet files.

    events = planetrace.tables.read("run1")["events"]
    duckdb.sql("SELECT name, sum(duration_ns) FROM events GROUP BY name").show()

docs/tables.md describes the tables. They need pyarrow, which the rest of the package does not.
"""

from planetrace.tables._decoder import TablesError
from planetrace.tables._parquet import write
from planetrace.tables._reader import PartialDataWarning, Tables, hosts, read

__all__ = ["PartialDataWarning", "Tables", "TablesError", "hosts", "read", "write"]
