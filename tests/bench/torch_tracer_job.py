"""Answers `WORKLOAD OBSERVER` with `ok` and JSON: the CPU nanoseconds of an operator in each pair
of turns, first with PyTorch's callbacks switched off for this thread, and then with them on."""

import contextlib
import ctypes
import gc
import json
import sys
import time

import torch
from torch.profiler import ProfilerActivity, profile

PAIRS = 12
# Long enough to hold what a profiler does only now and then, such as taking more memory.
OPERATORS_A_TURN = 1200

torch.set_num_threads(1)
empty = ctypes.CDLL(sys.argv[1])
empty.add_empty_callback.argtypes = [ctypes.c_bool]
empty.add_empty_callback.restype = ctypes.c_uint64
empty.remove_callback.argtypes = [ctypes.c_uint64]

layers = [torch.nn.Linear(8, 8), torch.nn.LayerNorm(8), torch.nn.GELU(), torch.nn.Linear(8, 2)]
model, batch = torch.nn.Sequential(*layers), torch.ones(2, 4, 8)
optimizer = torch.optim.SGD(model.parameters(), lr=0)


def train():
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()


WORKLOADS = {
    "operator": torch.ones(4).neg,  # One operator, with no other inside it.
    "autograd": torch.ones(4, requires_grad=True).neg,
    "training": train,
}


def operators_in(work):
    work()
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        work()
    return sum(event.name != "[memory]" for event in profiler.events())


@contextlib.contextmanager
def empty_callback(needs_inputs):
    handle = empty.add_empty_callback(needs_inputs)
    yield
    empty.remove_callback(handle)


OBSERVERS = {
    "none": contextlib.nullcontext,
    "empty": lambda: empty_callback(False),
    "empty+inputs": lambda: empty_callback(True),
    "profiler": lambda: profile(activities=[ProfilerActivity.CPU]),
    "profiler+shapes": lambda: profile(activities=[ProfilerActivity.CPU], record_shapes=True),
}
OPERATORS = {name: operators_in(work) for name, work in WORKLOADS.items()}


def turn(workload, has_callbacks):
    work, calls = WORKLOADS[workload], OPERATORS_A_TURN // OPERATORS[workload]
    torch._C._autograd._enable_record_function(has_callbacks)
    work()
    start = time.thread_time_ns()
    for _ in range(calls):
        work()
    return (time.thread_time_ns() - start) / (calls * OPERATORS[workload])


gc.disable()
for line in sys.stdin:
    workload, observer = line.split()
    with OBSERVERS[observer]():
        pairs = [(turn(workload, False), turn(workload, True)) for _ in range(PAIRS)]
    gc.collect(0)
    print("ok", json.dumps(pairs), flush=True)
