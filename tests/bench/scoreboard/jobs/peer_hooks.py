"""What each of the other tools needs a job to do. With none of them, it does nothing."""

import contextlib
import os
import threading
import time

import torch
from control import FOLDER

PEER = os.environ.get("SCOREBOARD_PEER")
STEPS = {"traceml": 110, "hta": 12}


def dump_when_told(rank):
    while not (FOLDER / "dump").exists():
        time.sleep(0.1)
    unfinished = FOLDER / f"unfinished_{rank}"
    unfinished.write_bytes(torch._C._distributed_c10d._dump_fr_trace())
    unfinished.rename(FOLDER / f"traces/rank_{rank}")


class PeerHooks:
    def __init__(self, rank):
        self.step = lambda model: contextlib.nullcontext()
        if PEER == "traceml":
            import traceml_ai

            traceml_ai.init(mode="auto")
            self.step = traceml_ai.trace_step
        elif PEER == "fr_trace":
            threading.Thread(target=dump_when_told, args=(rank,), daemon=True).start()
        elif PEER == "hta":
            self.profiler = torch.profiler.profile(
                schedule=torch.profiler.schedule(wait=1, warmup=1, active=8, repeat=1),
                on_trace_ready=lambda p: p.export_chrome_trace(f"{FOLDER}/traces/{rank}.json"),
            )
            self.profiler.start()

    def has_seen_enough(self, step):
        if PEER == "hta":
            self.profiler.step()
        return step == STEPS.get(PEER)
