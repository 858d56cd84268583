#include "server/convert/gpu_details.h"

#include <cxxabi.h>

#include <algorithm>
#include <memory>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "proto/xplane/op_name.h"
#include "proto/xplane/vocabulary.h"

namespace planetrace {
namespace {

uint64_t RoundUpTo(uint64_t value, uint64_t unit) { return (value + unit - 1) / unit * unit; }

absl::string_view MemoryKindName(uint8_t kind) {
  constexpr absl::string_view kNames[] = {"unknown", "pageable", "pinned",        "device",
                                          "array",   "managed",  "device_static", "managed_static"};
  return kNames[kind < std::size(kNames) ? kind : 0];
}

}  // namespace

std::string Demangle(absl::string_view kernel_name) {
  std::string name(kernel_name);
  // Without the prefix, a kernel called "f" would come back as "float".
  if (!absl::StartsWith(name, "_Z")) return name;
  const std::unique_ptr<char, decltype(&free)> readable(
      ::__cxxabiv1::__cxa_demangle(name.c_str(), nullptr, nullptr, nullptr), free);
  return readable != nullptr ? readable.get() : name;
}

double TheoreticalOccupancy(const abi::GpuActivity& kernel, const abi::GpuDevice& device) {
  constexpr uint64_t kWarpThreads = 32;
  constexpr uint64_t kRegisterUnit = 256;
  const uint64_t threads = uint64_t{kernel.block[0]} * kernel.block[1] * kernel.block[2];
  const uint64_t warps = RoundUpTo(threads, kWarpThreads) / kWarpThreads;
  if (warps == 0 || device.max_warps == 0) return 0;
  uint64_t blocks = std::min<uint64_t>(device.max_blocks, device.max_warps / warps);
  if (kernel.registers > 0) {
    // A warp's registers all come from one of the multiprocessor's partitions.
    const uint64_t partitions = device.compute_major == 6 && device.compute_minor == 0 ? 2 : 4;
    const uint64_t per_warp = RoundUpTo(kernel.registers * kWarpThreads, kRegisterUnit);
    blocks = std::min(blocks, device.max_registers / partitions / per_warp * partitions / warps);
  }
  // From Ampere on the driver takes a kilobyte of each block for itself.
  const bool is_ampere_or_later = device.compute_major >= 8;
  const uint64_t shared = RoundUpTo(
      uint64_t{kernel.static_shared} + kernel.dynamic_shared + (is_ampere_or_later ? 1024 : 0),
      is_ampere_or_later ? 128 : 256);
  if (shared > 0) blocks = std::min(blocks, device.max_shared_bytes / shared);
  return 100.0 * static_cast<double>(blocks * warps) / device.max_warps;
}

absl::string_view DetailsKey(abi::GpuKind kind) {
  switch (kind) {
    case abi::GpuKind::kKernel:
      return stat::kKernelDetails;
    case abi::GpuKind::kCopy:
      return stat::kMemcpyDetails;
    case abi::GpuKind::kMemset:
      return stat::kMemsetDetails;
    case abi::GpuKind::kAllocation:
      return stat::kMemallocDetails;
    case abi::GpuKind::kFree:
      return stat::kMemfreeDetails;
    default:
      return "";
  }
}

std::string DetailsOf(const abi::GpuActivity& work, const abi::GpuDevice& device) {
  const int is_async = work.is_async != 0 ? 1 : 0;
  if (work.kind == abi::GpuKind::kKernel) {
    return absl::StrCat(
        "regs:", work.registers, " static_shared:", work.static_shared,
        " dynamic_shared:", work.dynamic_shared, " grid:", absl::StrJoin(work.grid, ","),
        " block:", absl::StrJoin(work.block, ","), " occ_pct:", TheoreticalOccupancy(work, device));
  }
  if (work.kind == abi::GpuKind::kCopy) {
    return absl::StrCat("kind_src:", MemoryKindName(work.source_memory),
                        " kind_dst:", MemoryKindName(work.target_memory), " size:", work.bytes,
                        " dest:", work.other, " async:", is_async);
  }
  std::string details =
      absl::StrCat("kind:", MemoryKindName(work.target_memory), " num_bytes:", work.bytes);
  if (work.kind == abi::GpuKind::kMemset) absl::StrAppend(&details, " async:", is_async);
  return details;
}

std::string OwnOpOf(abi::GpuKind kind, absl::string_view name, absl::string_view outer_op) {
  if (kind == abi::GpuKind::kCopy && ParseOpName(name).kind == OpKind::kCopy)
    return std::string(name);
  const absl::string_view function = FunctionOfKernel(name);
  const absl::string_view outer = outer_op.substr(0, outer_op.rfind(':'));
  const std::string path = absl::StrCat(outer, outer.empty() ? "" : "/", function);
  return OpName{OpKind::kUnknown, path, WithoutNumber(function)}.ForXProf();
}

std::string UuidOf(const abi::GpuDevice& device) {
  const std::string hex =
      absl::BytesToHexString({reinterpret_cast<const char*>(device.uuid), sizeof device.uuid});
  return absl::StrCat((device.head.depth & abi::kDeviceIsMigInstance) != 0 ? "MIG-" : "GPU-",
                      hex.substr(0, 8), "-", hex.substr(8, 4), "-", hex.substr(12, 4), "-",
                      hex.substr(16, 4), "-", hex.substr(20));
}

void AddCapabilities(const abi::GpuDevice& device, absl::string_view name, ChunkBuilder& plane) {
  plane.AddPlaneStat({stat::kGpuUuid, {StatKind::kString, 0, UuidOf(device)}});
  plane.AddPlaneStat({stat::kDeviceVendor, {StatKind::kString, 0, "Nvidia"}});
  plane.AddPlaneStat({stat::kGpuName, {StatKind::kString, 0, name}});
  plane.AddPlaneStat({stat::kClockRateKhz, StatValue::Int(device.clock_khz)});
  plane.AddPlaneStat({stat::kCoreCount, StatValue::Int(device.multiprocessors)});
  plane.AddPlaneStat(
      {stat::kMemoryBandwidth, StatValue::Uint(device.memory_kilobytes_per_second * 1000)});
  plane.AddPlaneStat({stat::kMemorySize, StatValue::Uint(device.memory_bytes)});
  plane.AddPlaneStat({stat::kComputeMajor, StatValue::Int(device.compute_major)});
  plane.AddPlaneStat({stat::kComputeMinor, StatValue::Int(device.compute_minor)});
}

}  // namespace planetrace
