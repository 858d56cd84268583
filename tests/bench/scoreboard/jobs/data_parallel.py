"""DDP on gloo, with one of many faults. Sleeps stand in for the time on a GPU."""

import ctypes
import gc
import os
import queue
import random
import threading
import time

import torch
import torch._dynamo  # An optimizer imports it, and here that happens once for all ranks.
import torch.distributed as dist
from control import FAULT, FOLDER, RANKS, burn, has, note_step, run, strikes
from peer_hooks import PeerHooks
from torch import nn

kept = []


def decode_record(rank):
    if has("slow_loaders") or (rank == 0 and has("slow_loader")):
        time.sleep(0.055)


class Records(torch.utils.data.Dataset):
    def __init__(self, rank):
        self.rank = rank

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        decode_record(self.rank)
        return torch.randint(100, (12,))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(100, 24)
        self.classify = nn.Linear(24, 5)

    def forward(self, tokens, length):
        time.sleep(0.02 * length)
        if FAULT in ("busy_core", "computing"):
            burn(0.012)
        if FAULT == "busy_core_apart":  # The ranks take turns, as if each had a core of its own.
            time.sleep(0.013 * (turn := dist.get_rank() % 3))
            burn(0.012)
            time.sleep(0.013 * (2 - turn))
        hidden = self.embed(tokens)
        hidden.register_hook(lambda _: time.sleep(0.035 * length))
        return self.classify(hidden)


def normalize_text():
    end = time.thread_time() + 0.03
    while time.thread_time() < end:
        " ".join(word.lower() for word in ["Some", "Text"] * 50)


def compress_logs():
    while has("gil"):
        for number in range(200_000):
            str(number)


def export_weights():
    time.sleep(0.4)


def renew_lease():
    time.sleep(2.5)


def keep_activations():
    kept.append(b"x" * (3 << 19))


def await_upload():
    queue.Queue().get()


def look_up_label():
    return {}["B-LOC"]


def prepare(rank):
    if FAULT == "gil" and rank == 2:
        threading.Thread(target=compress_logs, daemon=True).start()
    if FAULT == "gc":
        gc.disable()
        kept.extend([] for _ in range(700_000))
    if FAULT.startswith("busy_core"):
        first, *others = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, [first] if rank == 3 else others)


def misbehave(rank, step, dice):
    if rank == 1 and has("slow_code"):
        normalize_text()
    if has("gc") and dice.random() < 0.04:
        gc.collect()
    if rank == 2 and step % 12 == 11 and has("periodic_stall"):
        export_weights()
    if rank == 1 and strikes("past_stall"):
        (FOLDER / "strike").unlink()
        renew_lease()
    if rank == 2 and has("leak"):
        keep_activations()
    if rank == 0 and (strikes("absent") or strikes("standstill")):
        await_upload()
    if rank == 1 and strikes("exception"):
        look_up_label()
    if rank == 3 and strikes("crash"):
        ctypes.string_at(0)


def share_metrics(rank, pairs):
    count = torch.ones(3)
    if rank == 3 and strikes("mismatch"):
        dist.broadcast(count, src=1)
    else:
        dist.all_reduce(count)
    for pair in pairs[::-1] if rank == 0 and strikes("deadlock") else pairs:
        dist.all_reduce(count, group=pair)


def train(rank):
    model, pairs = Tagger(), []
    if RANKS > 1:
        dist.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
    if FAULT == "deadlock":
        groups = {members: dist.new_group(list(members)) for members in ((0, 1), (1, 2), (0, 2))}
        pairs = [group for members, group in groups.items() if rank in members]
    optimizer = torch.optim.RMSprop(model.parameters(), lr=1e-4)
    workers = int(FAULT in ("slow_loader", "slow_loaders", "with_workers"))
    batches = torch.utils.data.DataLoader(Records(rank), batch_size=2, num_workers=workers)
    dice = random.Random(rank)
    prepare(rank)
    peer = PeerHooks(rank)
    for step, tokens in enumerate(batches):
        with peer.step(model):
            misbehave(rank, step, dice)
            length = dice.uniform(0.3, 1.7) if has("uneven_lengths") else 1
            optimizer.zero_grad()
            model(tokens, length).logsumexp(-1).mean().backward()
            optimizer.step()
            if RANKS > 1:
                share_metrics(rank, pairs)
        if rank == 0:
            note_step()
        if peer.has_seen_enough(step):
            return dist.destroy_process_group()


run(train)
