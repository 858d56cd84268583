"""One rank of a small data-parallel job that needs no framework, with a fault of your choice.

Usage: RANK=R WORLD_SIZE=N [FAULT=slow|hang|crash|none] python3 train.py SOCKET STEPS
The ranks meet at the Unix socket SOCKET. With PyTorch, steps and collectives are found without the
two marks that this job sets.
"""

import os
import queue
import sys
import time
from multiprocessing.connection import Client, Connection, Listener

import planetrace

RANK = int(os.environ["RANK"])
WORLD_SIZE = int(os.environ["WORLD_SIZE"])
FAULT = os.environ.get("FAULT", "slow")
SLOW_READ_SECONDS = float(os.environ.get("SLOW_READ_SECONDS", "0.1"))
METRICS: queue.Queue[float] = queue.Queue(maxsize=20)  # Nobody empties it.


def connect(path: str) -> list[Connection]:
    """Rank 0 gets a link to each of the others, and they get one to rank 0."""
    if RANK == 0:
        with Listener(path, backlog=WORLD_SIZE) as listener:
            return [listener.accept() for _ in range(WORLD_SIZE - 1)]
    while True:
        try:
            return [Client(path)]
        except (FileNotFoundError, ConnectionRefusedError):
            time.sleep(0.05)


def read_shard(number: int) -> list[float]:
    time.sleep(SLOW_READ_SECONDS if FAULT == "slow" and RANK == 2 else 0.005)
    if FAULT == "crash" and RANK == 1 and number == 20:
        raise ValueError("the shard has a bad checksum")
    return [1.0, 2.0, 3.0]


def compute_gradient(batch: list[float]) -> float:
    time.sleep(0.1)  # The host waits for its GPU.
    return sum(batch) / len(batch)


def all_reduce(links: list[Connection], number: int, value: float) -> float:
    stats = {"collective": "all_reduce", "comm_id": 1, "collective_seq": number}
    with planetrace.scope("all_reduce", level=planetrace.COARSE, comm_size=WORLD_SIZE, **stats):
        if RANK != 0:
            links[0].send(value)
            return float(links[0].recv())
        total = value + sum(float(link.recv()) for link in links)
        for link in links:
            link.send(total)
        return total


def log_metrics(weight: float) -> None:
    if FAULT == "hang" and RANK == 3:
        METRICS.put(weight)


def train(links: list[Connection], steps: int) -> float:
    weight = 0.0
    for number in range(steps):
        if RANK == 0 and number % 10 == 0:
            print(f"step {number}", file=sys.stderr)
        with planetrace.step(number):
            gradient = compute_gradient(read_shard(number))
            weight -= 0.01 * all_reduce(links, number, gradient) / WORLD_SIZE
            log_metrics(weight)
    return weight


if __name__ == "__main__":
    train(connect(sys.argv[1]), int(sys.argv[2]))
