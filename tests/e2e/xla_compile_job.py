"""Compiles JAX for an H100, with no GPU, and prints the NVTX strings that the agent has kept."""

import ctypes
import json

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import topologies

H100 = """
platform_name: "CUDA"
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  memory_bandwidth: 3352320000000  l2_cache_size: 52428800  device_memory_size: 85017493504
}
"""
ENTRY_BYTES = 40


def step(x):
    with jax.named_scope("mlp"):
        return jnp.tanh(x).sum(0) * 2


def kept_strings():
    """An entry of the agent's starts with a pointer to its text, which comes right after it."""
    with open("/proc/self/maps") as file:
        mappings = [line.split() for line in file]
    for mapping in mappings:
        start, end = (int(address, 16) for address in mapping[0].split("-"))
        if mapping[1] != "rw-p" or len(mapping) > 5:
            continue
        with open("/proc/self/mem", "rb", buffering=0) as memory:
            memory.seek(start)
            try:
                words = np.frombuffer(memory.read(end - start), np.uint64)
            except OSError:  # It has been unmapped since.
                continue
        after = np.arange(len(words), dtype=np.uint64) * 8 + np.uint64(start + ENTRY_BYTES)
        for index in np.flatnonzero(words == after):
            yield ctypes.string_at(int(words[index])).decode(errors="replace")


(gpu,) = topologies.get_topology_desc("", "cuda", target_config=H100, topology="1x1x1").devices
inputs = jax.ShapeDtypeStruct(
    (256, 256), "float32", sharding=jax.sharding.SingleDeviceSharding(gpu)
)
program = jax.jit(step).lower(inputs).compile()
print(json.dumps(list(kept_strings())))
