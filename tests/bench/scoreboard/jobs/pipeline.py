"""A pipeline of three stages and two replicas on gloo, which runs all forward passes first."""

import time

import torch
import torch._dynamo  # An optimizer imports it, and here that happens once for all ranks.
import torch.distributed as dist
from control import RANKS, has, note_step, run

REPLICAS = 2
STAGES = RANKS // REPLICAS
MICROBATCHES = 4
SHAPE = (2, 16)


def run_layers(rank, seconds):
    """Mending the heavy stage shares its extra work among all three."""
    if has("heavy_stage"):
        seconds *= 1.6 if rank // REPLICAS == STAGES - 1 else 0.7
    time.sleep(seconds)


def verify_checksums():
    time.sleep(0.02)


def train(rank):
    dist.init_process_group("gloo")
    stage = rank // REPLICAS
    groups = [dist.new_group(range(s * REPLICAS, (s + 1) * REPLICAS)) for s in range(STAGES)]
    layer = torch.nn.Linear(SHAPE[1], SHAPE[1], bias=False)
    optimizer = torch.optim.SGD(layer.parameters(), lr=1e-5)
    while True:
        passes = []
        for _ in range(MICROBATCHES):
            given = torch.rand(SHAPE)
            if stage > 0:
                dist.recv(given, rank - REPLICAS)
            run_layers(rank, 0.01)
            if rank == 2 and has("slow_rank"):
                verify_checksums()
            made = layer(given.requires_grad_()).tanh()
            if stage < STAGES - 1:
                dist.send(made.detach(), rank + REPLICAS)
            passes.append((given, made))
        for given, made in reversed(passes):
            gradient = torch.ones(SHAPE)
            if stage < STAGES - 1:
                dist.recv(gradient, rank + REPLICAS)
            run_layers(rank, 0.02)
            made.backward(gradient)
            if stage > 0:
                dist.send(given.grad, rank - REPLICAS)
        dist.all_reduce(layer.weight.grad, group=groups[stage])
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0:
            note_step()


run(train)
