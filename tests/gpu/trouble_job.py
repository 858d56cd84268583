"""A PyTorch job with one known trouble. It knows nothing of planetrace.

`init` builds the model, `join STORE` adds it to a group of two, and `run` trains until it is ended.
"""

import itertools
import os
import signal
import sys
import time

import torch
import torch.distributed as dist

WIDTH = 2048
TROUBLE_STEP = 20


class Images(torch.utils.data.Dataset):
    def __len__(self) -> int:
        return 1_000_000

    def __getitem__(self, index: int) -> torch.Tensor:
        return decode_image()


def decode_image() -> torch.Tensor:
    spend(0.1)
    return torch.zeros(WIDTH)


def tokenize_on_one_rank() -> None:
    spend(0.15)


def wait_for_storage() -> None:
    time.sleep(3600)


def spend(seconds: float) -> None:
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass


class Trainer:
    def __init__(self, trouble: str) -> None:
        self.trouble = trouble
        self.rank = int(os.environ.get("RANK", 0))
        self.kept: list[torch.Tensor] = []

    def init(self) -> None:
        layers = [torch.nn.Linear(WIDTH, WIDTH) for _ in range(2)]
        self.model = torch.nn.Sequential(*layers).cuda().bfloat16()
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-6)
        rows = 64 if self.trouble == "small_kernels" else 1 << 18
        self.inputs = torch.randn(rows, WIDTH, device="cuda", dtype=torch.bfloat16)
        self.model(self.inputs).sum().backward()
        torch.cuda.synchronize()

    def join(self, store: str) -> None:
        dist.init_process_group("nccl", f"file://{store}", rank=self.rank, world_size=2)
        self.model = torch.nn.parallel.DistributedDataParallel(self.model)

    def run(self) -> None:
        print("ok", flush=True)
        loader = torch.utils.data.DataLoader(Images(), num_workers=1)
        batches = loader if self.trouble == "loader" else itertools.repeat(None)
        on_host = torch.zeros(1 << 28, dtype=torch.uint8) if self.trouble == "copies" else None
        for step, _ in enumerate(batches):
            if on_host is not None:
                on_host.cuda()
            self.cause_trouble(step)
            loss = self.model(self.inputs).square().mean()
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            # A job that never reads its loss queues work far ahead of its GPU.
            if self.trouble != "ahead":
                loss.item()

    def cause_trouble(self, step: int) -> None:
        is_due = step >= TROUBLE_STEP
        match self.trouble:
            case "small_kernels":
                for _ in range(5000):
                    self.inputs.mul_(1)
            case "out_of_memory" if is_due:
                self.kept.append(torch.empty(1 << 40, dtype=torch.uint8, device="cuda"))
            case "bad_index" if is_due:
                self.inputs[torch.tensor([1 << 30], device="cuda")]
            case "endless_kernel" if is_due:
                torch.cuda._sleep(10**12)
            case "slow_rank" if self.rank == 1:
                tokenize_on_one_rank()
            case "absent_rank" if self.rank == 1 and is_due:
                wait_for_storage()
            case "killed_rank" if self.rank == 1 and is_due:
                os.kill(os.getpid(), signal.SIGKILL)


def main() -> None:
    if not torch.cuda.is_available():
        print("skip PyTorch sees no GPU", flush=True)
        return
    trainer = Trainer(sys.argv[1])
    for line in sys.stdin:
        command, *arguments = line.split()
        getattr(trainer, command)(*arguments)
        print("ok", flush=True)


if __name__ == "__main__":
    main()
