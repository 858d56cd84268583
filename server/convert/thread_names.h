#pragma once

#include <string>

#include "absl/container/flat_hash_map.h"
#include "proto/xplane/chunk.h"

namespace planetrace {

// The newest name of each of a process's threads.
class ThreadNames {
 public:
  // A name that the job gave on purpose outranks the kernel's.
  void Set(uint32_t thread_id, absl::string_view name, bool is_deliberate);
  // For a thread that is known to be alive. Its name stays even when there are too many.
  void Keep(uint32_t thread_id);
  void Forget(uint32_t thread_id) { entries_.erase(thread_id); }
  // Empty if none is known.
  absl::string_view Find(uint32_t thread_id) const;

  // Names the lines of a chunk of the host plane.
  void Apply(Chunk& chunk) const;

 private:
  struct Entry {
    std::string name;
    bool is_deliberate = false;
    bool is_kept = false;
  };

  absl::flat_hash_map<uint32_t, Entry> entries_;
};

}  // namespace planetrace
