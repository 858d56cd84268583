"""Runs in the interpreter under test: `stack_probe.py LIBRARY inside|outside TICKS PAUSE_US JOB`.

JOB is a file that defines `main(ready)`, which calls `ready(*thread_ids)` once there is something
to see. Those threads and the caller's are then read, by a thread of the job's process or by its
parent, and what stack_probe.cc counted is printed.
"""

import _thread
import ctypes
import os
import signal
import sys

library, place, ticks, pause_us, job = sys.argv[1:]
probe_stacks = ctypes.CDLL(library).probe_stacks
probe_stacks.restype = ctypes.c_char_p


def print_stacks(pid, thread_ids):
    ids = (ctypes.c_uint32 * len(thread_ids))(*thread_ids)
    counted = probe_stacks(pid, ids, len(ids), int(ticks), int(pause_us))
    sys.stdout.buffer.write(b"1\tcaller\t%d\t\n%s" % (thread_ids[0], counted))
    sys.stdout.flush()
    if pid:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    os._exit(0)


def ready(*thread_ids):
    thread_ids = (_thread.get_native_id(), *thread_ids)
    if place == "inside":
        _thread.start_new_thread(print_stacks, (0, thread_ids))
    else:
        os.write(to_parent, " ".join(map(str, thread_ids)).encode())


if place == "outside":
    from_child, to_parent = os.pipe()
    if child := os.fork():
        os.close(to_parent)
        print_stacks(child, [int(word) for word in os.read(from_child, 1 << 16).split()])

names = {"__name__": "job"}
with open(job, encoding="utf-8") as source:
    exec(compile(source.read(), job, "exec"), names)
names["main"](ready)
