#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "absl/container/node_hash_map.h"
#include "absl/strings/string_view.h"

namespace planetrace {

// The names that an agent has put in shared memory, each copied out when it is first used.
class NameTable {
 public:
  explicit NameTable(std::span<const char> untrusted) : untrusted_(untrusted) {}

  // Nothing if the id, or what it leads to, is not a name. The text lives until Forget.
  std::optional<absl::string_view> Find(uint32_t id);
  // The agent is about to fill that period's half of the table with other names.
  void Forget(uint32_t period);

 private:
  std::span<const char> untrusted_;
  absl::node_hash_map<uint32_t, std::string> names_;
  size_t copied_bytes_ = 0;
};

}  // namespace planetrace
