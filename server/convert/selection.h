#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <optional>

#include "proto/xplane/chunk.h"
#include "proto/xplane/vocabulary.h"
#include "tracer/abi/records.h"

namespace planetrace {

// A level of detail and a set of tracers. It says what a subscriber asks for, and also what a row
// needs to be asked for: a subscriber gets the rows whose needs its selection covers.
struct Selection {
  // The bits of `tracers`. The tracing API has none, since everyone gets it.
  static constexpr uint16_t BitOf(abi::Source source) {
    return source == abi::Source::kScopes ? 0 : 1U << static_cast<int>(source);
  }
  static constexpr uint16_t BitOf(abi::Track track) {
    const bool is_nvtx = track == abi::Track::kNvtx || track >= abi::Track::kFirstNvtxDomain;
    return is_nvtx ? kNvtx : BitOf(abi::SourceOf(track));
  }
  static constexpr uint16_t kCupti = 1U << static_cast<int>(abi::Source::kCupti);
  static constexpr uint16_t kNccl = 1U << static_cast<int>(abi::Source::kNccl);
  static constexpr uint16_t kPython = 1U << static_cast<int>(abi::Source::kPython);
  static constexpr uint16_t kTorch = 1U << static_cast<int>(abi::Source::kTorch);
  static constexpr uint16_t kSamples = 1U << static_cast<int>(abi::Source::kSamples);
  static constexpr uint16_t kTraining = 1U << static_cast<int>(abi::Source::kTraining);
  static constexpr uint16_t kDistributed = 1U << static_cast<int>(abi::Source::kDistributed);
  // No tracer of its own: NVTX's events, which only the history leaves out.
  static constexpr uint16_t kNvtx = 1U << 14;
  // No tracer of its own: it is the stat `kTensorShapes` of PyTorch's operators.
  static constexpr uint16_t kTorchShapes = 1U << 15;

  static Selection NeedsOf(const Row& row) { return std::bit_cast<Selection>(row.tag); }
  uint32_t AsTag() const { return std::bit_cast<uint32_t>(*this); }

  bool Has(uint16_t bits) const { return (tracers & bits) == bits; }
  bool Covers(Selection needs) const { return level >= needs.level && Has(needs.tracers); }
  // The stat that must be left out of a row that it covers.
  std::optional<absl::string_view> OmittedStat(Selection needs) const {
    return needs.Has(kTorch) && !Has(kTorchShapes)
               ? std::optional<absl::string_view>(stat::kTensorShapes)
               : std::nullopt;
  }

  Selection operator|(Selection other) const {
    return {std::max(level, other.level), static_cast<uint16_t>(tracers | other.tracers)};
  }
  Selection operator&(Selection other) const {
    return {std::min(level, other.level), static_cast<uint16_t>(tracers & other.tracers)};
  }
  bool operator==(const Selection&) const = default;

  uint16_t level = 0;
  uint16_t tracers = 0;
};

}  // namespace planetrace
