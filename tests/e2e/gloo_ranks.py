"""Three ranks on gloo that know nothing of planetrace, forked after one import of PyTorch.

Each evaluates every line of stdin, and the answer is the list of their results.
"""

import ctypes
import datetime
import multiprocessing
import os
import signal
import sys

import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

RANKS = 3
PR_SET_PDEATHSIG = 1


class Rank:
    def __init__(self, rank, store):
        self.rank = rank
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
        self.ends = dist.new_group([0, 2])
        self.pair = dist.new_group([1, 2])
        self.model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 3))
        self.compiled = None
        self.graphs = []

    def sum(self, count=1):
        for _ in range(count):
            ones = torch.ones(5)
            dist.all_reduce(ones)
        return ones[0].item()

    def every_collective(self):
        def shares():
            return [torch.ones(2, dtype=torch.int64) for _ in range(RANKS)]

        is_root = self.rank == 0
        dist.all_reduce(torch.ones(5), async_op=True).wait()
        dist.broadcast(torch.ones(7, dtype=torch.uint8), 0)
        dist.reduce(torch.ones(3, dtype=torch.float64), 0)
        dist.all_gather(shares(), shares()[0])
        dist.gather(shares()[0], shares() if is_root else None)
        dist.scatter(shares()[0], shares() if is_root else None)
        dist.all_to_all_single(torch.ones(6).half(), torch.ones(6).half())
        dist.barrier()
        if self.rank != 1:
            dist.all_reduce(torch.ones(1), group=self.ends)

    def transfer(self):
        if self.rank == 0:
            dist.send(torch.ones(9), 2, group=self.ends)
        elif self.rank == 2:
            dist.recv(torch.ones(9), 0, group=self.ends)

    def train(self):
        self.model(torch.ones(2, 4)).sum().backward()

    def shard(self):
        dist.reduce_scatter_tensor(torch.ones(2), torch.ones(2 * RANKS))
        dist.all_gather_into_tensor(torch.ones(2 * RANKS), torch.ones(2))

    def run_compiled(self):
        """Returns the result, and how many graphs have been compiled so far."""

        def backend(graph, _inputs):
            self.graphs.append(graph)
            return graph

        def doubled_sum(x):
            return functional.all_reduce(x, "sum", dist.group.WORLD) * 2

        self.compiled = self.compiled or torch.compile(doubled_sum, backend=backend, fullgraph=True)
        return self.compiled(torch.ones(11))[0].item(), len(self.graphs)

    def refused(self):
        """gloo raises an exception from inside its method."""
        try:
            dist.group.WORLD.allreduce([torch.ones(2), torch.ones(3)])
        except (RuntimeError, ValueError):
            return True
        return False

    def time_out(self):
        """Rank 1 gives up on a collective that rank 2 never enters."""
        if self.rank != 1:
            return None
        options = dist.AllreduceOptions()
        options.timeout = datetime.timedelta(milliseconds=50)
        try:
            self.pair.allreduce([torch.ones(1)], options).wait()
        except RuntimeError:
            return True
        return False

    def start_again(self, store):
        """Makes a new world, whose first subgroup has the old name and other members."""
        dist.barrier()
        self.model = self.ends = self.pair = None
        dist.destroy_process_group()
        dist.init_process_group("gloo", f"file://{store}", rank=self.rank, world_size=RANKS)
        self.ends = dist.new_group([0, 1])


def serve(rank, store, connection):
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    os.dup2(2, 1)  # Some releases of gloo announce each connection on stdout.
    names = {"me": Rank(rank, store), "rank": rank, "torch": torch, "dist": dist}
    while True:
        connection.send(eval(connection.recv(), names))


def main():
    context = multiprocessing.get_context("fork")
    connections = []
    for rank in range(RANKS):
        ours, theirs = context.Pipe()
        context.Process(target=serve, args=(rank, sys.argv[1], theirs), daemon=True).start()
        theirs.close()
        connections.append(ours)
    for line in sys.stdin:
        for connection in connections:
            connection.send(line)
        print("ok", [connection.recv() for connection in connections], flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
