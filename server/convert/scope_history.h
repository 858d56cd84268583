#pragma once

#include <cstdint>
#include <deque>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "proto/xplane/chunk.h"
#include "server/convert/paged_file.h"
#include "server/convert/selection.h"

namespace planetrace {

// Which scopes were open on each thread at each time, for device events that arrive late. All but
// the newest few megabytes wait on disk, and past a gigabyte the oldest are forgotten, unless
// they are still open.
class ScopeHistory {
 public:
  // A stack of scopes, or a lone step or collective. 0 is the empty stack.
  using Context = uint64_t;
  static constexpr size_t kMaxLevels = 64;  // Scopes inside this many others are not kept.

  struct Scope {
    LineKind kind = LineKind::kScopes;
    uint32_t thread_id = 0;
    absl::string_view name;
    std::vector<NamedStat> stats;
    Selection needs;
  };
  // Scopes, outermost first, and the text that they point into.
  struct Stack {
    std::deque<Scope> scopes;
    std::deque<std::string> storage;
  };

  explicit ScopeHistory(const std::filesystem::path& scratch_folder, size_t memory_bytes = 8 << 20,
                        uint64_t log_bytes = 1 << 30);

  // `key` tells the scope from the thread's other open ones, which need not nest with it.
  // A step returns its context.
  Context Open(const Scope& scope, uint32_t key, int64_t time_ns, bool is_step);
  void Close(uint32_t thread_id, uint32_t key, int64_t time_ns);
  void EndThread(uint32_t thread_id);

  // The collective owns what `scope.thread_id` launches between those times, less what an earlier
  // one owns. With no end, it lasts until the next. Thread 0 owns nothing.
  void AddCollective(const Scope& scope, int64_t from_ns, std::optional<int64_t> to_ns);

  Context ScopesAt(uint32_t thread_id, int64_t time_ns);
  Context StepAt(int64_t time_ns);  // On whichever thread.
  Context CollectiveAt(uint32_t thread_id, int64_t time_ns);

  // False if it has been forgotten.
  bool Load(Context context, Stack& stack);

 private:
  struct Change {
    int64_t time_ns;
    Context context;
  };
  struct Block {
    int64_t first_ns;
    uint64_t offset;
    uint32_t changes;
  };
  struct Changes {
    std::vector<Block> spilled;
    std::vector<Change> recent;
    int64_t last_ns = INT64_MIN;
  };
  struct Node {
    Context parent;
    uint64_t scope_at;
    uint64_t scope_bytes;
  };
  struct OpenScope {
    uint32_t key;
    Node node;
    Context context;
    Context step;
  };
  struct Thread {
    std::vector<OpenScope> open;
    Changes scopes;
    Changes collectives;
  };

  uint64_t Append(const void* data, size_t size);
  bool Holds(uint64_t offset) const { return offset != 0 && end_ - offset <= log_.capacity(); }
  Node Store(const Scope& scope);
  void Record(Changes& changes, int64_t time_ns, Context context);
  void Spill(Changes& changes);
  void StoreOpenScopesAgain(Thread& thread);
  void Renew();
  Context At(const Changes& changes, int64_t time_ns);

  PagedFile log_;
  uint64_t end_ = 1;
  uint64_t renewed_at_ = 0;
  absl::flat_hash_map<uint32_t, Thread> threads_;
  Changes steps_;
  Context current_step_ = 0;
  std::string scratch_;
};

}  // namespace planetrace
