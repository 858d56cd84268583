"""One training loop, as each launcher would have it written. It knows nothing of planetrace.

Usage: launched_job.py KIND FOLDER [SLOW_RANK]

It trains until it is killed. Each rank and loader worker says who it is in a file of FOLDER, by
what its framework tells it.
"""

import functools
import json
import os
import sys
import time
from pathlib import Path

RANKS = 2


def declare(folder, role, rank, local_rank, _worker_id=None):
    path = folder / f"{os.getpid()}.new"
    path.write_text(json.dumps([role, rank, local_rank, RANKS]))
    path.rename(path.with_suffix(".json"))


def new_loader(folder, rank, local_rank):
    import torch

    declare(folder, "rank", rank, local_rank)
    return torch.utils.data.DataLoader(
        torch.randn(100_000, 4),
        num_workers=1,
        multiprocessing_context="fork",
        worker_init_fn=functools.partial(declare, folder, "worker", rank, local_rank),
    )


def augment(is_slow):
    time.sleep(1 if is_slow else 0.1)


def train(model, loader, is_slow):
    import torch

    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for batch in loader:
        augment(is_slow)
        optimizer.zero_grad()
        model(batch).square().sum().backward()
        optimizer.step()


def train_ddp(folder, slow_rank, local_rank, **rendezvous):
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo", **rendezvous)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    train(model, new_loader(folder, dist.get_rank(), local_rank), dist.get_rank() == slow_rank)


def under_torchrun(folder, slow_rank):
    train_ddp(folder, slow_rank, int(os.environ["LOCAL_RANK"]))


def under_mpirun(folder, slow_rank):
    rank, local_rank = (int(os.environ[f"OMPI_COMM_WORLD_{n}"]) for n in ("RANK", "LOCAL_RANK"))
    store = f"file://{folder}/store"
    train_ddp(folder, slow_rank, local_rank, init_method=store, rank=rank, world_size=RANKS)


def under_accelerate(folder, slow_rank):
    import accelerate
    import torch

    accelerator = accelerate.Accelerator(cpu=True)
    rank = accelerator.process_index
    loader = new_loader(folder, rank, accelerator.local_process_index)
    train(*accelerator.prepare(torch.nn.Linear(4, 1), loader), rank == slow_rank)


def under_lightning(folder, slow_rank):
    import lightning
    import torch

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def train_dataloader(self):
            return new_loader(folder, self.global_rank, self.local_rank)

        def training_step(self, batch):
            augment(self.global_rank == slow_rank)
            return self.layer(batch).square().sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    trainer = lightning.Trainer(accelerator="cpu", devices=RANKS, strategy="ddp", barebones=True)
    trainer.fit(Module())


def under_ray_train(folder, slow_rank):
    import ray.train.torch
    import torch

    def work():
        context = ray.train.get_context()
        rank = context.get_world_rank()
        model = ray.train.torch.prepare_model(torch.nn.Linear(4, 1))
        train(model, new_loader(folder, rank, context.get_local_rank()), rank == slow_rank)

    ray.init(address="auto")
    ray.train.torch.TorchTrainer(
        work,
        scaling_config=ray.train.ScalingConfig(num_workers=RANKS),
        run_config=ray.train.RunConfig(name=folder.name, storage_path=str(folder / "results")),
    ).fit()


if __name__ == "__main__":
    kind, folder, *slow = sys.argv[1:]
    globals()[f"under_{kind}"](Path(folder), int(slow[0]) if slow else None)
