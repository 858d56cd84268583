"""Packs the suite and the binaries for a machine whose glibc may be older than the build's.

The two programs travel with their loader and libraries. The agent needs neither: it runs inside the
job, and is built for an old glibc.
"""

import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

from machine import HERE

FOLDER = "planetrace-gpu-suite"
# NVML asks for these. The other machine's own would not fit the libc that comes along.
PARTS_OF_LIBC = ["libdl.so.2", "libm.so.6", "libpthread.so.0", "librt.so.1"]
# The loader is in bin/, since `planetrace` looks for the rest beside the running program.
LAUNCHER = """#!/bin/sh
bin=$(dirname "$0")
libraries="$bin/../runtime${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}"
exec "$bin/ld.so" --library-path "$libraries" "$bin/../runtime/{program}" "$@"
"""


def _libraries_of(program: Path) -> list[Path]:
    listing = subprocess.run(["ldd", program], capture_output=True, text=True, check=True).stdout
    return [Path(word) for word in listing.split() if word.startswith("/")]


def write(archive: Path, bin_dir: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        shutil.copytree(HERE, root / "tests/gpu", ignore=shutil.ignore_patterns("__pycache__"))
        launchers, runtime, lib = (root / "build" / name for name in ("bin", "runtime", "lib"))
        for folder in (launchers, runtime, lib):
            folder.mkdir(parents=True)
        shutil.copy(bin_dir.parent / "lib/libplanetrace.so", lib)
        for program in ("planetrace", "planetraced"):
            shutil.copy(bin_dir / program, runtime)
            (launchers / program).write_text(LAUNCHER.format(program=program))
            (launchers / program).chmod(0o755)
            for library in _libraries_of(bin_dir / program):
                is_loader = library.name.startswith("ld-")
                shutil.copy(library, launchers / "ld.so" if is_loader else runtime)
                for part in PARTS_OF_LIBC if library.name == "libc.so.6" else []:
                    shutil.copy(library.with_name(part), runtime)
        with tarfile.open(archive, "w:gz", compresslevel=1) as file:
            file.add(root, FOLDER)
