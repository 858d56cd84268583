#pragma once

#include <cstdint>
#include <cstring>
#include <string_view>

namespace planetrace::agent {

// A library's hash would bring its runtime into the job.
inline uint32_t HashOf(std::string_view name) {
  constexpr uint64_t kOdd = 0x9e3779b97f4a7c15;
  uint64_t hash = name.size();
  uint64_t word = 0;
  for (size_t at = 0; at + sizeof word < name.size(); at += sizeof word) {
    memcpy(&word, name.data() + at, sizeof word);
    hash = (hash ^ word) * kOdd;
    hash ^= hash >> 32;
  }
  if (name.size() >= sizeof word) {
    // The last word may overlap the one before.
    memcpy(&word, name.data() + name.size() - sizeof word, sizeof word);
  } else {
    for (const char c : name) word = word << 8 | static_cast<uint8_t>(c);
  }
  // A product carries bits only upwards, and names tend to differ in their last, highest bytes.
  hash = (hash ^ word) * kOdd;
  return static_cast<uint32_t>((hash ^ hash >> 32) * kOdd >> 32);
}

}  // namespace planetrace::agent
