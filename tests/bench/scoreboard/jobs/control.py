"""What the scoreboard's jobs share: how they are started, and told to strike or to mend.

Usage of each: JOB.py FOLDER FAULT RANKS. The scoreboard speaks through files in FOLDER.
"""

import os
import resource
import signal
import sys
import time
from pathlib import Path

FOLDER, FAULT, RANKS = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
LONGEST_LIFE_S = 1800


def has(fault):
    return fault == FAULT and not (FOLDER / "mend").exists()


def strikes(fault):
    """For a fault that comes once, when the job is told to strike."""
    return fault == FAULT and (FOLDER / "strike").exists()


def burn(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        sum(range(300))


def note_step():
    with open(FOLDER / "steps", "a") as file:
        print(time.monotonic(), file=file)


def run(main):
    """Forks the ranks, so that PyTorch is imported once. Under torchrun this is one of them."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if "RANK" not in os.environ and RANKS > 1:
        os.environ["WORLD_SIZE"] = str(RANKS)
        for rank in range(RANKS):
            if os.fork() == 0:
                os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
                break
        else:
            for _ in range(RANKS):
                os.wait()
            return
    signal.alarm(LONGEST_LIFE_S)
    main(int(os.environ.get("RANK", 0)))
