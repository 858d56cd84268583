#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <string_view>

namespace planetrace::stacks {

// For noticing that some bytes have changed without keeping them. It takes a word at a time.
inline uint64_t ChangeChecksum(std::string_view bytes) {
  constexpr uint64_t kOddMultiplier = 0x9e3779b97f4a7c15;
  uint64_t sum = bytes.size() + 1;
  for (size_t at = 0; at < bytes.size(); at += sizeof sum) {
    uint64_t word = 0;
    memcpy(&word, bytes.data() + at, std::min(sizeof word, bytes.size() - at));
    sum = (sum ^ word) * kOddMultiplier;
    sum ^= sum >> 32;
  }
  return sum;
}

}  // namespace planetrace::stacks
