"""One of two DDP ranks that accumulate gradients, and have two optimizers of one class.

Usage: accumulate.py FOLDER EVEN_STEPS UNEVEN_STEPS

In the uneven steps, which come last, rank 1 is slow. Then rank 0 saves while rank 1 waits.
"""

import os
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

RANK = int(os.environ["RANK"])
EVEN_STEPS, UNEVEN_STEPS = map(int, sys.argv[2:])


def augment(is_slow):
    with torch.profiler.record_function("augment"):
        time.sleep(0.05 if is_slow else 0.005)


def main():
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{sys.argv[1]}/store", rank=RANK, world_size=2)
    layers = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 1))
    model = nn.parallel.DistributedDataParallel(layers)
    optimizers = [torch.optim.SGD(layer.parameters(), lr=0.01) for layer in layers]
    batches = iter(torch.utils.data.DataLoader(torch.randn(1000, 8), batch_size=4))
    for step in range(EVEN_STEPS + UNEVEN_STEPS):
        augment(is_slow=RANK == 1 and step >= EVEN_STEPS)
        with model.no_sync():
            model(next(batches)).sum().backward()
        time.sleep(0.08)  # In place of a GPU's work.
        model(next(batches)).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    if RANK == 0:
        time.sleep(1)
    dist.barrier()
    dist.destroy_process_group()


main()
