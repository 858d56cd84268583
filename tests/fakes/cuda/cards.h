// The cards of the simulated host, on which the driver, CUPTI and NVML agree.

#ifndef TESTS_FAKES_CUDA_CARDS_H_
#define TESTS_FAKES_CUDA_CARDS_H_

#include <array>
#include <cstdint>

#include "tests/fakes/knobs.h"

namespace fakes {

inline constexpr char kCardName[] = "NVIDIA H100 80GB HBM3";
inline constexpr uint64_t kCardMemoryBytes = 85'017'493'504;

inline int CardCount() { return static_cast<int>(NumberKnob("FAKE_CUDA_CARDS", 2)); }

// Reads as GPU-fa4ec0da-0000-4000-8000-00000000HHCC, for host HH and card CC.
inline std::array<uint8_t, 16> CardUuid(int card) {
  std::array<uint8_t, 16> uuid = {0xfa, 0x4e, 0xc0, 0xda, 0, 0, 0x40, 0, 0x80};
  uuid[14] = static_cast<uint8_t>(NumberKnob("FAKE_CUDA_HOST"));
  uuid[15] = static_cast<uint8_t>(card);
  return uuid;
}

// Under MIG each card is cut in two, and a job gets the second instance of its card.
inline bool UsesMig() { return NumberKnob("FAKE_CUDA_MIG") != 0; }
inline constexpr int kMigInstances = 2;

inline std::array<uint8_t, 16> InstanceUuid(int card, int instance) {
  std::array<uint8_t, 16> uuid = CardUuid(card);
  uuid[13] = static_cast<uint8_t>(1 + instance);
  return uuid;
}

}  // namespace fakes

#endif  // TESTS_FAKES_CUDA_CARDS_H_
