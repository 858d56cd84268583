#pragma once

#include <filesystem>
#include <optional>

#include "proto/base/recent_map.h"
#include "server/convert/paged_file.h"
#include "server/convert/timeline.h"
#include "tracer/abi/gpu_records.h"

namespace planetrace {

struct Launch {
  uint32_t thread_id;
  // The middle of the call, which is furthest from the scopes' edges, and so from the clocks'
  // error.
  int64_t time_ns;
  int64_t return_ns;
};

// Finds the call that launched a piece of device work, by its correlation id.
//
// Before 13.1 Update 1, CUPTI gives graph launches wrong ids after its first session. So a graph's
// node is matched only with a call that launches a graph, and only if no other such call had that
// id. Nor can a graph launch take the place of an ordinary call.
class LaunchIndex {
 public:
  explicit LaunchIndex(const std::filesystem::path& scratch_folder);

  Launch Add(const abi::ApiCall& call, absl::string_view name, Span span);
  std::optional<Launch> Find(const abi::GpuActivity& work);

 private:
  struct GraphLaunch {
    Launch launch;
    Span span;
    bool is_ambiguous;
  };

  PagedFile calls_;
  RecentMap<GraphLaunch> graph_launches_;
};

}  // namespace planetrace
