"""Writes the traces of a data-parallel GPU job in the layout of PyTorch's profiler, with shapes."""

from __future__ import annotations

import json
import random
from collections.abc import Iterator
from pathlib import Path

LAYERS = 24
ELEMENTWISE = (
    "void at::native::vectorized_elementwise_kernel<4, at::native::{0}<c10::BFloat16>, "
    "std::array<char*, 3ul> >(int, at::native::{0}<c10::BFloat16>, std::array<char*, 3ul>)"
)
GEMM = "sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n_tilesize128x128x64_warpgroupsize1x1x1_cublas"
# A layer's calls: the operators from the outermost in, the kernel, and its microseconds.
CALLS = [
    (["aten::layer_norm", "aten::native_layer_norm"], ELEMENTWISE.format("LayerNormFunctor"), 30),
    (["aten::linear", "aten::matmul", "aten::mm"], GEMM, 220),
    (["aten::transpose", "aten::as_strided"], None, 0),
    (["aten::scaled_dot_product_attention", "aten::_flash_attention"], "flash_fwd_kernel", 300),
    (["aten::reshape", "aten::view"], None, 0),
    (["aten::add"], ELEMENTWISE.format("CUDAFunctor_add"), 15),
    (["aten::linear", "aten::addmm"], GEMM, 400),
    (["aten::gelu"], ELEMENTWISE.format("GeluCUDAKernelImpl"), 25),
    (["aten::to", "aten::_to_copy", "aten::copy_"], ELEMENTWISE.format("direct_copy_kernel"), 12),
]


class RankTrace:
    def __init__(self, rank: int, world_size: int) -> None:
        self.rank, self.world_size, self.pid = rank, world_size, 4000 + rank
        self.random = random.Random(rank)
        self.now = self.stream_free = 7_359_521_781_000.0
        self.ids = self.correlations = self.collectives = 0
        self.host: list[str] = []
        self.device: list[str] = []

    @staticmethod
    def span(category: str, name: str, pid: int, tid: int, ts: float, dur: float, args: str) -> str:
        return (
            f'  {{\n    "ph": "X", "cat": "{category}", "name": "{name}", "pid": {pid}, '
            f'"tid": {tid},\n    "ts": {ts:.3f}, "dur": {dur:.3f},\n'
            f'    "args": {{\n      {args}\n    }}\n  }},\n'
        )

    def flow(self, phase: str, pid: int, tid: int, ts: float) -> str:
        binding = ', "bp": "e"' if phase == "f" else ""
        return (
            f'  {{\n    "ph": "{phase}", "id": {self.correlations}, "pid": {pid}, "tid": {tid}, '
            f'"ts": {ts:.3f},\n    "cat": "ac2g", "name": "ac2g"{binding}\n  }},\n'
        )

    def scope(self, category: str, name: str, tid: int, start: float, args: str = "") -> None:
        self.ids += 1
        self.now += self.random.uniform(1, 4)
        args = f'"External id": {self.ids},"Record function id": 0, {args}"Ev Idx": {self.ids}'
        self.host.append(self.span(category, name, self.pid, tid, start, self.now - start, args))

    def launch(self, tid: int, name: str, dur: float, stream: int = 7, args: str = "") -> None:
        self.correlations += self.random.randint(5, 14)
        ids = f'"External id": {self.ids + 1}, "correlation": {self.correlations}'
        start, self.now = self.now + 1, self.now + self.random.uniform(5, 9)
        ts = max(self.now + 3, self.stream_free + 1)
        dur *= self.random.uniform(0.97, 1.03)
        self.stream_free = ts + (dur if stream == 7 else 0)
        args = f'{ids}, "device": {self.rank}, "context": 1, "stream": {stream}, {args}'
        if name.startswith("Memcpy"):
            category, call = "gpu_memcpy", "cudaMemcpyAsync"
            args += f'"bytes": 8388608, "memory bandwidth (GB/s)": {8388.608 / dur}'
        else:
            category, call = "kernel", "cudaLaunchKernel"
            args += (
                '"queued": 0, "registers per thread": 32, "shared memory": 0, '
                '"blocks per SM": 15.515152, "warps per SM": 62.060608, "grid": [2048, 1, 1], '
                '"block": [128, 1, 1], "est. achieved occupancy %": 97'
            )
        call_args = f'{ids}, "cbid": 211'
        self.device += [
            self.span(category, name, self.rank, stream, ts, dur, args),
            self.flow("f", self.rank, stream, ts),
            self.span("cuda_runtime", call, self.pid, tid, start, self.now - start, call_args),
            self.flow("s", self.pid, tid, start),
        ]

    def call(self, tid: int, operators: list[str], kernel: str | None, dur: float) -> None:
        start, self.now = self.now + 1, self.now + 1 + len(operators)
        width = self.random.choice([1024, 3072, 4096])
        args = (
            f'"Sequence number": {self.ids}, "Fwd thread id": {int(tid != self.pid)}, '
            '"Concrete Inputs": ["", ""], "Input type": ["c10::BFloat16", "c10::BFloat16"], '
            f'"Input Strides": [[1024, 1], [{width}, 1]], '
            f'"Input Dims": [[8192, 1024], [1024, {width}]], '
        )
        if kernel:
            self.launch(tid, kernel, dur)
        for depth in reversed(range(len(operators))):
            self.scope("cpu_op", operators[depth], tid, start + depth, args)

    def all_reduce(self, tid: int) -> None:
        self.collectives += 1
        start = self.now + 1
        args = (
            '"Collective name": "allreduce", "In msg nelems": 13107200, '
            f'"Out msg nelems": 13107200, "Group size": {self.world_size}, "dtype": "BFloat16", '
            f'"Process Group Name": "0", "Process Group Ranks": "{list(range(self.world_size))}", '
            f'"Seq": {self.collectives}, '
        )
        self.now += 2
        self.launch(tid, "ncclDevKernel_AllReduce_Sum_bf16_RING_LL(ncclDevComm*)", 900, 20, args)
        self.scope("cpu_op", "record_param_comms", tid, start, args)

    def step(self, number: int) -> None:
        start, autograd = self.now, self.pid + 100
        self.now += 2000
        self.scope("user_annotation", "enumerate(DataLoader)#_Iter.__next__", self.pid, start + 1)
        self.call(self.pid, ["aten::to", "aten::copy_"], "Memcpy HtoD (Pinned -> Device)", 300)
        for _ in range(LAYERS):
            for operators, kernel, dur in CALLS:
                self.call(self.pid, operators, kernel, dur)
        for _ in range(LAYERS):
            for operators, kernel, dur in reversed(CALLS):
                node = operators[-1].removeprefix("aten::").title() + "Backward0"
                engine = f"autograd::engine::evaluate_function: {node}"
                self.call(autograd, [engine, node, operators[-1]], kernel, 2 * dur)
            self.all_reduce(autograd)
        before = self.now + 1
        self.now += 2
        self.call(self.pid, ["aten::_fused_adamw_"], "multi_tensor_apply_kernel", 4000)
        self.scope("user_annotation", "Optimizer.step#AdamW.step", self.pid, before)
        self.now = max(self.now, self.stream_free + 1000)
        self.scope("user_annotation", f"ProfilerStep#{number}", self.pid, start)
        self.now += 1

    def pieces(self, steps: int) -> Iterator[str]:
        info = dict(backend="nccl", rank=self.rank, world_size=self.world_size)
        card = dict(id=self.rank, name="NVIDIA H100 80GB HBM3", computeMajor=9, numSms=132)
        yield (
            f'{{\n  "schemaVersion": 1,\n  "deviceProperties": [{json.dumps(card)}],\n'
            f'  "distributedInfo": {json.dumps(info)},\n'
            '  "baseTimeNanoseconds": 1790857026000000000,\n  "traceEvents": [\n'
        )
        for number in range(steps):
            self.step(number)
        # All operators come first, and then each launch beside its GPU work.
        yield from self.host
        yield from self.device
        name = dict(name="process_name", ph="M", ts=0, pid=self.pid, tid=0, args={"name": "python"})
        yield json.dumps(name) + "\n  ]\n}\n"


def write_job(folder: Path, ranks: int, steps: int) -> None:
    folder.mkdir()
    for rank in range(ranks):
        with (folder / f"rank-{rank}.json").open("w") as file:
            file.writelines(RankTrace(rank, ranks).pieces(steps))
