"""A PyTorch job that knows nothing of planetrace. It answers each line of stdin with `ok`."""

import math
import sys

import torch


class Trainer:
    def __init__(self) -> None:
        torch.manual_seed(0)
        layers = [torch.nn.Linear(512, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 1)]
        self.model = torch.nn.Sequential(*layers).cuda()
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.counter = torch.zeros(1, device="cuda")
        self.profiler = None
        self.compiled = None

    def init(self) -> None:
        self.train("3")

    def train(self, steps: str) -> None:
        for _ in range(int(steps)):
            inputs = torch.randn(256, 512).cuda()
            loss = (self.model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            if not math.isfinite(loss.item()):
                raise ValueError("the loss is not finite")

    def run_compiled(self) -> int:
        """Returns how many graphs have been compiled so far."""
        self.compiled = self.compiled or torch.compile(lambda x: (x.sin() * 2).sum())
        self.compiled(torch.ones(4096, device="cuda")).item()
        return torch._dynamo.utils.counters["stats"]["unique_graphs"]

    def flood(self, _name: str, count: str) -> None:
        for _ in range(int(count)):
            self.counter.add_(1)

    def sync(self) -> None:
        torch.cuda.synchronize()

    def profiler_start(self) -> None:
        activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
        self.profiler = torch.profiler.profile(activities=activities)
        self.profiler.start()

    def profiler_stop(self) -> None:
        self.profiler.stop()

    def profiler_count(self) -> int:
        return sum(e.device_type == torch.autograd.DeviceType.CUDA for e in self.profiler.events())


def main() -> None:
    if not torch.cuda.is_available():
        print("skip PyTorch sees no GPU", flush=True)
        return
    trainer = Trainer()
    for line in sys.stdin:
        command, *arguments = line.split()
        result = getattr(trainer, command.replace("-", "_"))(*arguments)
        print("ok" if result is None else f"ok {result}", flush=True)


if __name__ == "__main__":
    main()
