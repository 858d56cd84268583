"""A Python job with the stand-in CUDA and XLA, which turns PGLE on when a line of stdin says so."""

import ctypes
import os
import sys
import tempfile
import time
import types

fakes, which_jax = sys.argv[1:]
if which_jax == "real":
    import jax
else:
    config = sys.modules["jax._src.config"] = types.SimpleNamespace()
    config.enable_pgle = types.SimpleNamespace(value=False)

ctypes.CDLL(f"{fakes}/libcuda.so.1").cuInit(0)
ctypes.CDLL(f"{fakes}/cupti/libcupti.so.13")
xla = ctypes.CDLL(f"{fakes}/frameworks/old/xla_cuda_plugin.so")

for line in sys.stdin:
    answer = ""
    if line == "enable-pgle\n" and which_jax == "real":
        jax.config.update("jax_enable_pgle", True)
    elif line == "enable-pgle\n":
        config.enable_pgle.value = True
    elif line == "compile\n":
        time.sleep(0.5)
    elif line == "profile\n":
        answer = xla.StartProfiler(b"")
    elif line == "trace\n":
        # The real profiler finds no GPU here, so the stand-in takes its place at CUPTI.
        with jax.profiler.trace(tempfile.mkdtemp(dir=os.environ["TRACE_FOLDER"])):
            answer = xla.StartProfiler(b"")
    print("ok", answer, flush=True)
