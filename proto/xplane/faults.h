// The machine's faults: the events of LineKind::kFaults lines, on the host's plane.
//
// A fault of a cgroup belongs to each captured process in that cgroup, and any other to process 0.
// Faults are not among a process's `events`. An error is an instant, at the time that the daemon
// read it, which can be a sampling period after it happened. A condition that lasts is a span.
#pragma once

#include "absl/strings/string_view.h"

namespace planetrace::fault {

// The line of the instants. Spans may overlap, so each condition has a line whose name begins so.
inline constexpr absl::string_view kLine = "Faults";

// Instants, which have kCount.
inline constexpr absl::string_view kXid = "GPU Xid error";  // kReason says what the number means.
inline constexpr absl::string_view kEccError = "GPU ECC error";    // kCorrected or kUncorrected.
inline constexpr absl::string_view kNvlinkError = "NVLink error";  // kReason names the counter.
inline constexpr absl::string_view kInfinibandError = "InfiniBand error";  // Likewise.
inline constexpr absl::string_view kInfinibandFlap = "InfiniBand link flap";
// The kernel killed some process of kSource, which need not be the one that has the event.
inline constexpr absl::string_view kOutOfMemoryKill = "out-of-memory kill";
// There were more sources than the daemon follows. kCount is how many readings it left out.
inline constexpr absl::string_view kUnwatched = "faults not watched";

// Spans.
inline constexpr absl::string_view kGpuLost = "GPU fell off the bus";
inline constexpr absl::string_view kGpuThrottled = "GPU throttled";  // kReason says by what.
inline constexpr absl::string_view kNvlinkDown = "NVLink down";
inline constexpr absl::string_view kInfinibandDown = "InfiniBand link down";
// Spans in which at least kStallThresholdPercent of the time was lost. They have kStalledPercent.
inline constexpr absl::string_view kMemoryPressure = "memory pressure";
inline constexpr absl::string_view kIoPressure = "I/O pressure";
inline constexpr absl::string_view kCpuThrottled = "CPU throttled";
inline constexpr double kStallThresholdPercent = 10;

// Stats. All have kSource: "host", "GPU 3", "GPU 3 link 7", "mlx5_0/1" or "cgroup /job/step". A
// card that NVML does not show is named by its address, as "PCI 0000:3b:00".
inline constexpr absl::string_view kSource = "source";
inline constexpr absl::string_view kReason = "reason";
inline constexpr absl::string_view kCount = "count";  // How many errors the event stands for.
inline constexpr absl::string_view kStalledPercent = "stalled_percent";  // The span's mean.
// A long span is written in pieces. Each piece but the first has this, with the value 1.
inline constexpr absl::string_view kContinued = "continued";
// A card's faults have its number, as nvidia-smi gives it, and its stat::kGpuUuid. kGpuInUse is 1
// if a captured process is known to use the card. Otherwise the fault may be another job's.
inline constexpr absl::string_view kGpu = "gpu";
inline constexpr absl::string_view kGpuInUse = "gpu_in_use";
inline constexpr absl::string_view kXidNumber = "xid";
inline constexpr absl::string_view kXidOrigin = "origin";

// Values of kXidOrigin: where the cause usually lies.
inline constexpr absl::string_view kFromProgram = "program";
inline constexpr absl::string_view kFromHardware = "hardware";  // Or its firmware or driver.
inline constexpr absl::string_view kFromUnknown = "unknown";

// Values of kReason for kEccError.
inline constexpr absl::string_view kCorrected = "corrected";
inline constexpr absl::string_view kUncorrected = "uncorrected";

// Values of kReason for kGpuThrottled. A healthy card under full load often meets its power cap,
// and the next two are an administrator's settings. The rest mean trouble with cooling or power.
inline constexpr absl::string_view kPowerCap = "power cap";
inline constexpr absl::string_view kClockSetting = "clock setting";
inline constexpr absl::string_view kSyncBoost = "sync boost";
inline constexpr absl::string_view kTemperature = "temperature";
inline constexpr absl::string_view kHardwareSlowdown = "hardware slowdown";
inline constexpr absl::string_view kHardwareThermalLimit = "hardware thermal limit";
inline constexpr absl::string_view kPowerBrake = "power brake";

}  // namespace planetrace::fault
