"""RANKS WORKERS MEETING_FILE: a DDP job with steps of 100 ms, which ends with its input.

A line of input is a fault for its last rank: raise, kill or hang.
"""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch._dynamo  # Each rank's optimizer would import it.
import torch.distributed as dist

ranks, workers, meeting = int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3])
fault_file = meeting.with_suffix(".fault")


class Noise(torch.utils.data.Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        return torch.randn(32)


def fail(fault):
    if fault == "raise":
        raise ValueError("planted")
    os.kill(os.getpid(), signal.SIGKILL) if fault == "kill" else time.sleep(3600)


def train(rank):
    dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=ranks)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(32, 32))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for step, batch in enumerate(torch.utils.data.DataLoader(Noise(), 4, num_workers=workers)):
        time.sleep(0.1)
        if rank == ranks - 1 and fault_file.exists():
            fail(fault_file.readlink().name)
        model(batch).square().mean().backward()
        optimizer.step()
        if (rank, step) == (0, 20):
            print("ok", flush=True)


os.environ["GLOO_SOCKET_IFNAME"] = "lo"
torch.set_num_threads(1)
os.setpgid(0, 0)
for rank in range(ranks):
    if os.fork() == 0:
        train(rank)
for line in sys.stdin:
    target = meeting.with_name(line.strip())
    target.touch()
    fault_file.symlink_to(target)
os.killpg(0, signal.SIGKILL)
