"""Lets a Python job put a seccomp filter on itself."""

import platform

CALLS = {
    "x86_64": dict(process_vm_readv=310, perf_event_open=298, sched_setattr=314, wait4=61, mmap=9),
    "aarch64": dict(
        process_vm_readv=270, perf_event_open=241, sched_setattr=274, wait4=260, mmap=222
    ),
}[platform.machine()]
KILL, TRAP = 0x80000000, 0x30000
RESTRICTIONS = f"""
    import ctypes, os, signal, struct, time
    libc = ctypes.CDLL(None)
    signals = []
    signal.signal(signal.SIGCHLD, lambda *_: signals.append(1))

    def forbid(action, *calls):
        rules = [(0x20, 0, 0, 0)]
        for call in calls:
            rules += [(0x15, 0, 1, call), (0x06, 0, 0, action)]
        rules.append((0x06, 0, 0, 0x7FFF0000))
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
        libc.prctl(38, 1, 0, 0, 0)
        program = struct.pack("HP", len(rules), ctypes.addressof(code))
        return libc.syscall({317 if platform.machine() == "x86_64" else 277}, 1, 1, program)

    def naps():
        time.sleep(0.2)
"""


def refusal(error):
    """The action that makes a call fail with that errno."""
    return 0x50000 + error
