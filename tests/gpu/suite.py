"""Tests release binaries on a real GPU. See docs/gpu-testing.md."""

import argparse
import collections
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path

import bundle
import cuda_cases
import feature_cases
import framework_cases
import overhead_cases
import why_cases
from harness import Rig
from machine import HERE, Machine, Skip, StandIn

# What the rest depends on comes first, in case the time on the GPU runs out.
GROUPS = {
    "exact counts": [cuda_cases.counts, cuda_cases.record, cuda_cases.fixtures],
    "graphs and teardown": [cuda_cases.graph, cuda_cases.teardown_graph, cuda_cases.teardown],
    "launch rates": [
        overhead_cases.launch_rate,
        overhead_cases.graph_launch_rate,
        overhead_cases.torch_launch_rate,
    ],
    "awkward moments": [
        cuda_cases.long_kernel,
        cuda_cases.stop_in_kernel,
        cuda_cases.building_graph,
        cuda_cases.overlap,
    ],
    "NCCL": [
        feature_cases.nccl,
        feature_cases.nccl_ends,
        feature_cases.nccl_torch_groups,
        feature_cases.nccl_crossed_order,
    ],
    "frameworks and their profilers": [
        framework_cases.jax_op_names,
        framework_cases.jax_training,
        framework_cases.jax_profiler_before_after,
        framework_cases.jax_profiler_after,
        framework_cases.jax_profiler_around,
        framework_cases.jax_profiler_inside,
        framework_cases.jax_pgle,
        framework_cases.torch_training,
        framework_cases.torch_profiler_before,
        framework_cases.torch_profiler_after,
        framework_cases.torch_profiler_around,
        framework_cases.torch_profiler_inside,
    ],
    "why": [
        why_cases.why_healthy,
        why_cases.why_ahead,
        why_cases.why_healthy_ranks,
        why_cases.why_loader,
        why_cases.why_small_kernels,
        why_cases.why_copies,
        why_cases.why_slow_rank,
        why_cases.why_absent_rank,
        why_cases.why_killed_rank,
        why_cases.why_endless_kernel,
        why_cases.why_out_of_memory,
        why_cases.why_bad_index,
    ],
    "streams, devices and memory": [
        cuda_cases.stream_ids,
        cuda_cases.visible_devices,
        cuda_cases.peer_copy,
        cuda_cases.full_memory,
    ],
    "the other features": [
        feature_cases.nvml,
        feature_cases.gpm,
        feature_cases.faults,
        framework_cases.torch_operators,
        framework_cases.torch_compiled,
        feature_cases.python_calls,
        feature_cases.report,
    ],
}
CASES = {case.__name__: case for cases in GROUPS.values() for case in cases}
CLEAN_UP_SECONDS = 20
CASE_SECONDS = 150


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="tests/gpu/run",
        description=__doc__,
        epilog="\n".join(
            f"{group}:\n" + "".join(f"  {case.__name__:26} {case.__doc__}\n" for case in cases)
            for group, cases in GROUPS.items()
        ),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help="default: all")
    parser.add_argument(
        "--bin",
        type=Path,
        default=HERE.parent.parent / "build/bin",
        metavar="DIR",
        help="planetrace and planetraced, with libplanetrace.so in ../lib (default: build/bin)",
    )
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: a new temporary folder")
    parser.add_argument("--stand-in", type=Path, metavar="DIR", help="use build/tests/fakes")
    parser.add_argument("--minutes", type=float, default=20, help="stop by then (default: 20)")
    parser.add_argument(
        "--bundle",
        type=Path,
        metavar="FILE",
        help="only write the suite and the binaries to a .tar.gz, for another machine",
    )
    args = parser.parse_args()
    if unknown := [name for name in args.cases if name not in CASES]:
        parser.error(f"unknown cases: {' '.join(unknown)}")
    for program in ("planetrace", "planetraced"):
        if not (args.bin / program).exists():
            parser.error(f"no {program} in {args.bin}: build it, or pass --bin")
        result = subprocess.run([args.bin / program, "--version"], capture_output=True, text=True)
        if result.returncode != 0:
            parser.error(f"{program} does not run here: {result.stderr.strip()}")
    if args.out and any((args.out / name).exists() for name in args.cases or CASES):
        parser.error(f"{args.out} holds an earlier run")
    return args


def on_alarm(*_: object) -> None:
    raise AssertionError("out of time")


def run_case(case: Callable, rig: Rig, seconds: int) -> tuple[str, str]:
    """Returns the outcome and a note."""
    if seconds <= 0:
        return "FAIL", "no time was left; run it by name"
    rig.folder.mkdir(parents=True)
    signal.alarm(seconds)
    try:
        return "PASS", case(rig) or ""
    except Skip as reason:
        return "SKIP", str(reason)
    except Exception as error:  # One broken case must not cost the others their turn.
        (rig.folder / "failure.txt").write_text(traceback.format_exc())
        return "FAIL", f"{error} (logs in {rig.folder})"
    finally:
        signal.alarm(0)
        rig.close()


def main() -> int:
    args = parse_arguments()
    if args.bundle:
        bundle.write(args.bundle, args.bin.resolve())
        print(f"Unpack {args.bundle} on the GPU's machine, and run {bundle.FOLDER}/tests/gpu/run")
        return 0
    out = (args.out or Path(tempfile.mkdtemp(prefix="planetrace-gpu-"))).resolve()
    print(f"Results go to {out}", flush=True)
    signal.signal(signal.SIGALRM, on_alarm)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # So that the case's processes are ended.
    deadline = time.monotonic() + args.minutes * 60 - CLEAN_UP_SECONDS
    tally = collections.Counter()
    out.mkdir(parents=True, exist_ok=True)

    def say(line: str) -> None:
        print(line, flush=True)
        with open(out / "summary.txt", "a") as summary:
            print(line, file=summary)

    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        machine = StandIn(scratch, args.stand_in.resolve()) if args.stand_in else Machine(scratch)
        (out / "machine.txt").write_text(machine.describe())
        for case in (case for case in CASES if case in args.cases or not args.cases):
            start = time.monotonic()
            rig = Rig(machine, args.bin.resolve(), out / case)
            outcome, note = run_case(CASES[case], rig, min(CASE_SECONDS, int(deadline - start)))
            tally[outcome] += 1
            say(f"{outcome} {case:26} {time.monotonic() - start:5.1f}s  {note}")
    say(f"{tally['PASS']} passed, {tally['FAIL']} failed, {tally['SKIP']} skipped")
    print(f"All results are in {shutil.make_archive(str(out), 'gztar', out.parent, out.name)}")
    return 0 if tally["PASS"] and not tally["FAIL"] else 1


if __name__ == "__main__":
    sys.exit(main())
