// GPU work and GPUs, in the words that XProf reads.
#pragma once

#include <string>

#include "proto/xplane/chunk_builder.h"
#include "tracer/abi/gpu_records.h"

namespace planetrace {

std::string Demangle(absl::string_view kernel_name);

// The share of a multiprocessor's warps that the kernel's blocks can occupy, from 0 to 100.
double TheoreticalOccupancy(const abi::GpuActivity& kernel, const abi::GpuDevice& device);

// The name of the stat that describes this kind of work, or nothing, and its value.
absl::string_view DetailsKey(abi::GpuKind kind);
std::string DetailsOf(const abi::GpuActivity& work, const abi::GpuDevice& device);

// The op of work that no scope describes: its own name, below `outer_op` if there is one. XProf
// counts a GPU as idle while it runs work that has no op.
std::string OwnOpOf(abi::GpuKind kind, absl::string_view name, absl::string_view outer_op);

// "GPU-fa4ec0da-0000-4000-8000-000000000001" or "MIG-...", as nvidia-smi prints it.
std::string UuidOf(const abi::GpuDevice& device);
void AddCapabilities(const abi::GpuDevice& device, absl::string_view name, ChunkBuilder& plane);

}  // namespace planetrace
