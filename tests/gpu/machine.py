"""What this machine offers to the cases: GPUs, frameworks, and programs built with nvcc."""

from __future__ import annotations

import functools
import importlib.metadata
import importlib.util
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent


class Skip(Exception):  # noqa: N818 - not an error
    """The machine lacks what the case needs."""


class Machine:
    """A machine with real GPUs."""

    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch
        self.spin_seconds = 20
        self.daemon_environment: dict[str, str] = {}
        self.environment = {
            "NO_GCE_CHECK": "true",
            "TPU_SKIP_MDS_QUERY": "1",
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        }

    @functools.cached_property
    def gpus(self) -> list[str]:
        """Values for CUDA_VISIBLE_DEVICES, one a GPU."""
        if shutil.which("nvidia-smi") is None:
            return []
        query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        result = subprocess.run(query, capture_output=True, text=True, check=False)
        uuids = result.stdout.split() if result.returncode == 0 else []
        allowed = os.environ.get("CUDA_VISIBLE_DEVICES")
        return uuids if allowed is None or not uuids else [g for g in allowed.split(",") if g]

    def describe(self) -> str:
        """What a reader of the results needs to know of this machine."""
        lines = [platform.platform(), f"Python {platform.python_version()}"]
        packages = {f"{d.name} {d.version}" for d in importlib.metadata.distributions()}
        lines += sorted(p for p in packages if p.lower().startswith(("torch", "jax", "nvidia")))
        for command in (["nvidia-smi"], ["nvcc", "--version"]):
            if shutil.which(command[0]):
                lines.append(subprocess.run(command, capture_output=True, text=True).stdout)
        return "\n".join(lines)

    def need_gpus(self, count: int = 1) -> None:
        if len(self.gpus) < count:
            raise Skip(f"needs {count} GPU{'s' * (count > 1)}, found {len(self.gpus)}")

    def framework_job(self, module: str, script: str = "") -> list[str]:
        self.need_gpus()
        if importlib.util.find_spec(module) is None:
            raise Skip(f"{sys.executable} has no {module}")
        return [sys.executable, str(HERE / f"{script or module}_job.py")]

    def python_job(self) -> list[str]:
        self.need_gpus()
        return [sys.executable, str(HERE / "python_job.py"), "libcuda.so.1"]

    @functools.cached_property
    def workload(self) -> Path:
        self.need_gpus()
        return self.build_workload("native")

    def build_workload(self, architecture: str) -> Path:
        # A shared runtime, since the agent looks for CUPTI beside it.
        folder = self._toolkit_library("libcudart.so.*").parent
        flags = [
            f"-arch={architecture}",
            "-cudart=shared",
            f"-L{folder}",
            f"-Xlinker=-rpath={folder}",
        ]
        return self._compile("workload.cu", "workload", flags)

    @functools.cached_property
    def recorder(self) -> Path:
        headers = self._toolkit / "extras/CUPTI/include"
        flags = ["-shared", "-Xcompiler=-fPIC", "-cudart=none", f"-I{headers}"]
        return self._compile("recorder.cc", "librecorder.so", flags)

    @property
    def cupti(self) -> Path:
        return self._toolkit_library("libcupti.so.*")

    @property
    def nccl(self) -> str:
        """The NCCL of this interpreter's wheels, or else whichever the loader finds."""
        wheels = (Path(folder) / "nvidia/nccl/lib/libnccl.so.2" for folder in sys.path)
        return str(next((path for path in wheels if path.exists()), "libnccl.so.2"))

    @property
    def _toolkit(self) -> Path:
        nvcc = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
        if nvcc is None:
            raise Skip("no nvcc")
        return Path(nvcc).resolve().parent.parent

    def _toolkit_library(self, pattern: str) -> Path:
        for folder in ("lib64", "lib", "extras/CUPTI/lib64", f"lib/{os.uname().machine}-linux-gnu"):
            if found := sorted((self._toolkit / folder).glob(pattern)):
                return found[0]
        raise Skip(f"no {pattern} under {self._toolkit}")

    def _compile(self, source: str, name: str, flags: list[str]) -> Path:
        output = self.scratch / name
        command = [self._toolkit / "bin/nvcc", "-O2", "-std=c++17", *flags, HERE / source]
        subprocess.run([*command, "-o", output, "-ldl"], check=True)
        return output


class StandIn(Machine):
    """The stand-in CUDA stack. It checks the cases, and says nothing of a real GPU."""

    def __init__(self, scratch: Path, fakes: Path) -> None:
        super().__init__(scratch)
        self.gpus = ["0", "1"]
        self.spin_seconds = 4
        self.daemon_environment = {"LD_LIBRARY_PATH": str(fakes / "nvml"), "FAKE_NVML_GPM": "1"}
        self.workload = fakes / "fake_cuda_job"
        self.recorder = fakes / "librecorder.so"
        shutil.copy(fakes / "cupti/libcupti.so.13", scratch)
        self.environment["FAKE_CUDA_RUNTIME"] = shutil.copy(fakes / "libcudart.so.13", scratch)

    @property
    def cupti(self) -> Path:
        return self.scratch / "libcupti.so.13"

    def framework_job(self, module: str, script: str = "") -> list[str]:
        raise Skip(f"{module} does not run on the stand-in")

    def python_job(self) -> list[str]:
        driver = self.workload.parent / "libcuda.so.1"
        return [
            "env",
            f"PLANETRACE_CUPTI={self.cupti}",
            sys.executable,
            str(HERE / "python_job.py"),
            str(driver),
        ]
