"""Answers `WORKLOAD STEPS` with `ok` and the mean CPU and wall nanoseconds of a step."""

import ast
import contextlib
import functools
import inspect
import sys
import time

import planetrace


def nothing():
    pass


def function_calls():
    for _ in range(5_000):
        nothing(), nothing(), nothing(), nothing(), nothing()


@functools.cache
def syntax_tree():
    return ast.parse(inspect.getsource(contextlib))


def library_code():
    ast.unparse(syntax_tree())


def arithmetic():
    """Bytecode without a call, beside a little of a library, as a real job has."""
    total = 0
    for i in range(200_000):
        total += i * i % 7
    __import__("zlib").compress(bytes(1_000_000))
    ast.dump(syntax_tree().body[-1])


@functools.cache
def small_model():
    import torch

    torch.set_num_threads(1)
    layers = [torch.nn.Linear(16, 16) if i % 2 == 0 else torch.nn.ReLU() for i in range(16)]
    return torch.nn.Sequential(*layers), torch.ones(4, 16)


def operators():
    _, x = small_model()
    for _ in range(3_000):
        x.neg()


def model():
    network, x = small_model()
    for _ in range(15):
        network(x).sum().backward()


def tokenize(_):
    return len("".join(letter.lower() for letter in "x" * 40_000))


@functools.cache
def batches():
    import torch

    return iter(torch.utils.data.DataLoader(range(10**6), num_workers=1, collate_fn=tokenize))


def loader():
    """Without the tracer, the worker's time is about that of the sleep."""
    next(batches())
    time.sleep(0.005)


for line in sys.stdin:
    name, count = line.split()
    cpu_ns = wall_ns = 0
    for number in range(int(count)):
        cpu_ns -= time.thread_time_ns()
        wall_ns -= time.monotonic_ns()
        with planetrace.step(number):
            globals()[name]()
        cpu_ns += time.thread_time_ns()
        wall_ns += time.monotonic_ns()
    print("ok", cpu_ns / int(count), wall_ns / int(count), flush=True)
