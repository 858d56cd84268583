// Bus bandwidth, as nccl-tests define it: what each member's link carries, so that collectives of
// any kind and group size can be compared with each other and with the hardware.
#pragma once

#include <cmath>
#include <cstdint>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/string_view.h"

namespace planetrace::report {

// How many times the buffer crosses a member's link. NaN for a kind that moves no data or is not
// known. The name may be spelled "all_reduce", "AllReduce" or "ncclDevKernel_AllReduce_Sum".
inline double BusFactor(absl::string_view collective_name, int members) {
  const std::string name = absl::StrReplaceAll(absl::AsciiStrToLower(collective_name), {{"_", ""}});
  const auto has = [&](absl::string_view part) { return absl::StrContains(name, part); };
  const double others = members - 1.0;
  if (has("allreduce")) return 2 * others / members;
  if (has("allgather") || has("reducescatter") || has("alltoall")) return others / members;
  // The size of these two is one member's share, and the root's link carries those of all others.
  if (has("gather") || has("scatter")) return others;
  if (has("broadcast") || has("bcast") || has("reduce") || has("send") || has("recv")) return 1;
  return NAN;
}

// `bytes` is as in the stat `collective_bytes`: the whole buffer, such as an all-gather's output.
// NaN if the kind, the size or the time is not known.
inline double BusBytesPerSecond(absl::string_view collective_name, int64_t bytes, int members,
                                double ns) {
  if (bytes <= 0 || members < 2 || !(ns > 0)) return NAN;
  return BusFactor(collective_name, members) * static_cast<double>(bytes) * 1e9 / ns;
}

}  // namespace planetrace::report
