"""Has Spark convert a session, a few hosts to a task, and then runs queries on the tables.

    spark-submit spark_tables.py SESSION DIR QUERY.sql...

Every worker needs planetrace[tables], and must see SESSION and DIR under the same paths.
"""

import sys
from pathlib import Path

import planetrace.tables
from pyspark.sql import SparkSession


def load_tables(spark: SparkSession, session: Path, folder: Path) -> list[str]:
    """Makes each table a view of that name, and returns what the tables lack."""

    def convert(hosts: list[str]) -> list[str]:
        return planetrace.tables.write(session, folder, hosts=hosts, jobs=1) if hosts else []

    hosts = spark.sparkContext.parallelize(planetrace.tables.hosts(session))
    missing: list[str] = hosts.glom().flatMap(convert).distinct().collect()
    for table in ("events", "samples", "steps", "collectives", "counters", "processes"):
        spark.read.parquet(f"file://{folder / table}").createOrReplaceTempView(table)
    return missing


if __name__ == "__main__":
    session, folder, *queries = (Path(word).resolve() for word in sys.argv[1:])
    spark = SparkSession.builder.getOrCreate()
    for line in load_tables(spark, session, folder):
        print("warning:", line, file=sys.stderr)
    for query in queries:
        spark.sql(query.read_text()).show(truncate=60)
