"""Packs the suite and the binaries for another machine."""

import tarfile
from pathlib import Path

from machine import HERE

FOLDER = "planetrace-gpu-suite"


def write(archive: Path, bin_dir: Path) -> None:
    def without_caches(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        return None if "__pycache__" in member.name else member

    with tarfile.open(archive, "w:gz", compresslevel=1, dereference=True) as file:
        file.add(HERE, f"{FOLDER}/tests/gpu", filter=without_caches)
        file.add(bin_dir.parent / "lib/libplanetrace.so", f"{FOLDER}/build/lib/libplanetrace.so")
        for program in ("planetrace", "planetraced"):
            file.add(bin_dir / program, f"{FOLDER}/build/bin/{program}")
