#include "server/convert/name_table.h"

#include <cstring>

#include "tracer/abi/shared_memory.h"

namespace planetrace {

std::optional<absl::string_view> NameTable::Find(uint32_t id) {
  if (const auto found = names_.find(id); found != names_.end()) return found->second;
  uint32_t size = 0;
  const size_t text_at = size_t{id} * abi::kNameAlignment + sizeof size;
  if (id == 0 || text_at > untrusted_.size()) return std::nullopt;
  memcpy(&size, untrusted_.data() + text_at - sizeof size, sizeof size);
  // Honest entries do not overlap, so together they are no larger than the table.
  if (size > untrusted_.size() - text_at || size > untrusted_.size() - copied_bytes_) {
    return std::nullopt;
  }
  copied_bytes_ += size;
  return names_.try_emplace(id, untrusted_.data() + text_at, size).first->second;
}

void NameTable::Forget(uint32_t period) {
  const size_t first_id_of_second_half = untrusted_.size() / 2 / abi::kNameAlignment;
  for (auto entry = names_.begin(); entry != names_.end();) {
    const auto current = entry++;
    if ((current->first >= first_id_of_second_half) != (period % 2 == 1)) continue;
    copied_bytes_ -= current->second.size();
    names_.erase(current);
  }
}

}  // namespace planetrace
