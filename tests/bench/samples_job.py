"""Evaluates each line that it is given, and answers with `ok` and the result."""

import contextlib
import functools
import random
import sys
import threading
import time
import zlib

NOISE = random.randbytes(50_000)


def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


def python():
    fibonacci(15)
    sum(i * i for i in range(1000))


@functools.cache
def tensors():
    import torch

    torch.set_num_threads(1)
    return torch.ones(8, 8), torch.nn.Linear(8, 8)


def operators():
    x, layer = tensors()
    for _ in range(10):
        (layer(x).relu() + x).sum()


@functools.cache
def training_parts():
    import torch

    x, layer = tensors()
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x), batch_size=8)
    return loader, layer, torch.optim.SGD(layer.parameters(), 1e-3)


def training():
    """The shortest step there can be, so what is paid for each step weighs the most."""
    loader, layer, optimizer = training_parts()
    for (batch,) in loader:
        layer(batch).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def seconds_each(work, duration):
    start, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < duration:
        work()
        count += 1
    return elapsed / count


def start_idle_threads(count, depth):
    def descend(frames):
        return descend(frames - 1) if frames else threading.Event().wait()

    for _ in range(count):
        threading.Thread(target=descend, args=[depth], daemon=True).start()


profilers = contextlib.ExitStack()


def start_torch_profiler():
    from torch.profiler import ProfilerActivity, profile

    profilers.enter_context(profile(activities=[ProfilerActivity.CPU]))


def share_of_calls():
    fibonacci(random.randint(15, 21))


def share_of_loop():
    for _ in range(random.randrange(100_000)):
        pass


def share_of_sleep():
    time.sleep(0.002)


def share_of_native():
    zlib.compress(NOISE)


def true_shares(duration):
    """Runs four kinds of work in turn, and gives each one's part of the time."""
    seconds = dict.fromkeys([share_of_calls, share_of_loop, share_of_sleep, share_of_native], 0)
    while sum(seconds.values()) < duration:
        for work in seconds:
            start = time.perf_counter()
            work()
            seconds[work] += time.perf_counter() - start
    return {work.__name__: spent / sum(seconds.values()) for work, spent in seconds.items()}


for line in sys.stdin:
    print("ok", eval(line), flush=True)
