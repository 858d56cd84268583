"""Small databases with the tables and columns of `nsys export --type sqlite`, made to order."""

import sqlite3
import struct

START_NS = 1_790_000_000_000_000_000
MS = 1_000_000
MARK, PUSH_POP, START_END, DOMAIN = 34, 59, 60, 75
ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgsStorage<4096ul>)"
STRING_COLUMNS = {"nameId", "textId", "demangledName", "shortName"}


def global_id(pid, tid=0):
    return 1 << 48 | pid << 24 | tid


class Export:
    """Like Nsight, it makes a table only when that has a row."""

    def __init__(self, host="node1", **environment):
        self.tables = {}
        self.strings = {}
        self.correlations = {}
        self.add("TARGET_INFO_SESSION_START_TIME", utcEpochNs=START_NS)
        self.add("TARGET_INFO_SYSTEM_ENV", name="Hostname", value=host)
        for name, value in environment.items():
            variable = f'{name}="{value}"'
            self.add("META_DATA_CAPTURE", name="PROCESS_0:ENVIRONMENT_VARIABLE", value=variable)

    def add(self, table, **row):
        for column in STRING_COLUMNS & row.keys():
            row[column] = self.strings.setdefault(row[column], len(self.strings) + 1)
        self.tables.setdefault(table, []).append(row)

    def range(self, pid, name, start, end, kind=PUSH_POP, **more):
        row = dict(start=start, end=end, eventType=kind, text=name, globalTid=global_id(pid, pid))
        self.add("NVTX_EVENTS", **row, **more)

    def launch(self, pid, at, table, start, end, call="cudaLaunchKernel_v7000", **work):
        """A call at `at`, and the GPU's work for it. Each process counts its calls from 1."""
        self.correlations[pid] = number = self.correlations.get(pid, 0) + 1
        thread = global_id(pid, pid)
        api = dict(start=at, end=at + 5000, globalTid=thread, correlationId=number, nameId=call)
        self.add("CUPTI_ACTIVITY_KIND_RUNTIME", **api)
        row = dict(start=start, end=end, deviceId=0, streamId=7, contextId=1) | work
        row.update(globalPid=global_id(pid), correlationId=number)
        self.add(f"CUPTI_ACTIVITY_KIND_{table}", **row)

    def kernel(self, pid, at, name, start, end, **more):
        self.launch(pid, at, "KERNEL", start, end, demangledName=name, shortName="k", **more)

    def train(self, pid, device=0, steps=12, work_ms=4, slowest_ms=4, name="step {}"):
        """Each step copies for 1 ms, computes, and all-reduces until 1 ms after the slowest."""
        on = dict(deviceId=device)
        self.add("PROCESSES", globalPid=global_id(pid), pid=pid, name="python3")
        for step in range(steps):
            t = (100 + step * (slowest_ms + 4)) * MS
            computed, end = t + (2 + work_ms) * MS, t + (3 + slowest_ms) * MS
            self.range(pid, name.format(step + 10), t, end + MS // 2)
            copy = dict(bytes=4096, copyKind=1, srcKind=1, dstKind=2, **on)
            self.launch(pid, t + 9, "MEMCPY", t + MS, t + 2 * MS, "cudaMemcpyAsync_v3020", **copy)
            self.range(pid, "forward", t + 100_000, t + 300_000)
            self.range(pid, f"aten::mm, seq = {step}, op_id = {step}", t + 110_000, t + 200_000)
            self.kernel(pid, t + 120_000, "gemm", t + 2 * MS, computed, gridX=8, **on)
            self.kernel(pid, t + 400_000, ALL_REDUCE, computed, end, streamId=20, **on)
        return self

    def nccl_range(self, pid, name, start, end, schema, fields):
        """With a payload, as --include-blobs=true keeps it. `fields` maps a name to its value."""
        for index, field in enumerate(fields):
            entry = dict(
                domainId=1, schemaId=schema, idx=index, name=field, offset=8 * index or None
            )
            self.add("NVTX_PAYLOAD_SCHEMA_ENTRIES", **entry)
        size = 8 * len(fields)
        blob = struct.pack(f"<{4 + len(fields)}Q", 1, schema, size, 32, *fields.values())
        self.range(pid, name, start, end, domainId=1, binaryData=blob)

    def write(self, path, without=()):
        """`without` names tables and columns to leave out, as other versions do."""
        database = sqlite3.connect(path)
        database.execute("CREATE TABLE StringIds (id INTEGER PRIMARY KEY, value TEXT)")
        database.executemany(
            "INSERT INTO StringIds (value, id) VALUES (?, ?)", self.strings.items()
        )
        for table, rows in self.tables.items():
            columns = sorted({column for row in rows for column in row} - set(without))
            if table in without:
                continue
            names = ", ".join(f'"{column}"' for column in columns)
            database.execute(f"CREATE TABLE {table} ({names})")
            database.executemany(
                f"INSERT INTO {table} VALUES ({', '.join('?' * len(columns))})",
                [[row.get(column) for column in columns] for row in rows],
            )
        database.commit()
        database.close()
        return path
