"""Answers `WORKLOAD PROFILER` with `ok` and the CPU nanoseconds of one call."""

import ast
import contextlib
import cProfile
import functools
import gc
import inspect
import sys
import time


def nothing():
    pass


def function_calls():
    for _ in range(20_000):
        nothing(), nothing(), nothing(), nothing(), nothing()
    return 100_000


def builtin_calls():
    for _ in range(20_000):
        abs(1), abs(1), abs(1), abs(1), abs(1)
    return 100_000


@functools.cache
def library_work():
    tree = ast.parse(inspect.getsource(contextlib))
    with cProfile.Profile() as profile:
        ast.unparse(tree)
    return tree, sum(entry.callcount for entry in profile.getstats())


def library_code():
    """Many functions of both kinds, with work between the calls."""
    tree, calls = library_work()
    for _ in range(3):
        ast.unparse(tree)
    return 3 * calls


library_work()
gc.disable()
for line in sys.stdin:
    workload, name = line.split()
    with cProfile.Profile() if name == "cProfile" else contextlib.nullcontext():
        start = time.thread_time_ns()
        count = globals()[workload]()
        elapsed = time.thread_time_ns() - start
    gc.collect(0)
    print("ok", elapsed / count, flush=True)
