"""PyTorch loops for test_found_steps.py, which has this job evaluate one line at a time."""

import os
import pickle
import sys
import threading
import time
import traceback
import warnings

import torch

PAUSE = 0.004
model = torch.nn.Linear(4, 4)
first, second = (torch.optim.SGD([weights], lr=0.01) for weights in model.parameters())
other_class = torch.optim.Adam(model.parameters())


class Wrapper(torch.optim.Optimizer):
    def __init__(self, *inner):
        super().__init__(model.parameters(), {})
        self.inner = inner

    def step(self):
        for optimizer in self.inner:
            optimizer.step()


wrapper = Wrapper(first, second)


def backward():
    model(torch.ones(4)).sum().backward()


def two_classes(i):
    backward(), first.step(), other_class.step()


def one_class(i):
    backward(), first.step(), first.zero_grad(), second.step()


def alternating(i):
    for optimizer in (first, second):
        backward(), optimizer.step()


def every_third(i):
    backward(), first.step()
    if i % 3 == 0:
        second.step()


def rare_one_first(i):
    backward()
    if i % 3 == 0:
        second.step()
    first.step()


def wrapped(i):
    backward(), wrapper.step()


def accumulating(i):
    backward(), backward(), backward(), first.step()


def in_a_mode(i):
    with torch.device("cpu"):
        backward(), first.step()


def run(iteration, count):
    for i in range(count):
        with torch.profiler.record_function("iteration"):
            pass
        iteration(i)


def on_thread(function, *arguments):
    """Each thread counts its steps from 0."""
    thread = threading.Thread(target=function, args=arguments)
    thread.start()
    thread.join()


class Batches(torch.utils.data.Dataset):
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        time.sleep(PAUSE)
        return torch.ones(4)


def passes(batch, in_backward=lambda: time.sleep(3 * PAUSE)):
    time.sleep(2 * PAUSE)
    loss = model(batch).sum()
    loss.register_hook(lambda gradient: in_backward() and None)
    loss.backward()


def train(count, closure=False):
    """With a closure, as Lightning does it, the passes run inside the optimizer's call."""
    for batch in torch.utils.data.DataLoader(Batches(count)):
        if closure:
            first.step(lambda batch=batch: passes(batch))
        else:
            passes(batch)
            first.step()


def infer(count):
    with torch.no_grad():
        for batch in torch.utils.data.DataLoader(Batches(count)):
            model(batch)


def marked(name, count):
    for i in range(count):
        with torch.profiler.record_function(name.format(100 + i)):
            backward()
            if "step_num" in name:
                first.step()


def profiled(count):
    schedule = torch.profiler.schedule(wait=count, warmup=1, active=1)
    with torch.profiler.profile(schedule=schedule) as profiler:
        for _ in range(count - 1):
            profiler.step()


hung, released = threading.Event(), threading.Event()


def hang():
    """Leaves a thread in the backward pass of its step 2, and returns the thread's id."""

    def loop():
        train(2)
        passes(torch.ones(4), lambda: (hung.set(), released.wait()))
        first.step()

    global hanging
    hanging = threading.Thread(target=loop, daemon=True)
    hanging.start()
    hung.wait()
    return hanging.native_id


def release():
    released.set()
    hanging.join()


def abandon_a_range():
    """As a KeyboardInterrupt at the wrong moment does."""
    torch.profiler.record_function("Optimizer.step#SGD.step").__enter__()
    run(one_class, 4)


graphs = []


def keep_graph(graph, inputs):
    graphs.append(graph)
    return graph.forward


def compiled(x):
    with torch.profiler.record_function("inside"):
        return model(x).sum()


def run_compiled(*sizes):
    function = torch.compile(compiled, backend=keep_graph, dynamic=False, fullgraph=True)
    for size in sizes:
        function(torch.ones(size, 4)).backward()
        first.step()
    return len(graphs)


def observe():
    """What a job could notice of a hook."""

    def fail(gradient):
        warnings.warn("in a hook", stacklevel=2)
        raise ValueError

    loss = model(torch.ones(4)).sum()
    loss.register_hook(fail)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            loss.backward()
        except ValueError as error:
            frames = traceback.extract_tb(error.__traceback__)
    engine = torch._C._ImperativeEngine.run_backward
    copy = pickle.loads(pickle.dumps(first))
    files = [frame.filename for frame in frames] + [warning.filename for warning in caught]
    return [*map(os.path.basename, files), repr(engine), type(copy).__name__]


if __name__ == "__main__":
    for line in sys.stdin:
        print("ok", eval(line), flush=True)
