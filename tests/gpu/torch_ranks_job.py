"""One rank of a PyTorch job on NCCL. It answers each line of stdin with `ok`."""

import sys
import time

import torch
import torch.distributed as dist


class Rank:
    def init(self) -> None:
        self.values = torch.ones(256, dtype=torch.bfloat16, device="cuda")
        self.others = self.values.clone()
        self.optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])

    def join(self, store: str, rank: str) -> None:
        dist.init_process_group("nccl", f"file://{store}", rank=int(rank), world_size=2)
        self.twin = dist.new_group([0, 1])

    def reduce(self) -> None:
        """Once in each of two groups that only their names tell apart."""
        for group in (dist.group.WORLD, self.twin):
            dist.all_reduce(self.values, group=group)
            torch.cuda.synchronize()

    def cross(self, steps: str) -> None:
        """Each rank starts with another group, like two stages that each post a receive first."""
        groups = [dist.group.WORLD, self.twin][:: 1 if dist.get_rank() == 0 else -1]
        for _ in range(int(steps)):
            first = dist.all_reduce(self.values, group=groups[0], async_op=True)
            time.sleep(0.3)
            second = dist.all_reduce(self.others, group=groups[1], async_op=True)
            first.wait()
            second.wait()
            self.optimizer.step()
        torch.cuda.synchronize()


def main() -> None:
    if not torch.cuda.is_available():
        print("skip PyTorch sees no GPU", flush=True)
        return
    rank = Rank()
    for line in sys.stdin:
        command, *arguments = line.split()
        getattr(rank, command)(*arguments)
        print("ok", flush=True)


if __name__ == "__main__":
    main()
