#pragma once

#include <deque>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "client/export/spill.h"
#include "proto/xplane.pb.h"
#include "proto/xplane/chunk.h"
#include "proto/xplane/string_interner.h"

namespace planetrace {

// Writes one XSpace of any size in bounded memory. Events and metadata are serialized as they
// come; the message around them is put together at the end, when its lengths are known.
class XSpaceWriter {
 public:
  struct Line {
    tensorflow::profiler::XLine header;  // All but the events.
    Spill::Buffer* events = nullptr;
  };

  class Plane {
   public:
    explicit Plane(Spill& spill) : spill_(spill), metadata_(spill.NewBuffer()) {}

    // Get-or-create by name. Once the table is large it starts over, so a name may get two ids.
    int64_t StatId(absl::string_view name, absl::string_view description = "");
    int64_t TypeId(absl::string_view name, absl::string_view display_name = "");
    // Keeps the metadata's id unless different metadata has it.
    int64_t ImportType(tensorflow::profiler::XEventMetadata metadata);

    Line& AddLine() { return lines_.emplace_back(Line{{}, spill_.NewBuffer()}); }

    tensorflow::profiler::XPlane header;  // Its id, name and stats.

   private:
    friend class XSpaceWriter;
    int64_t DefineType(tensorflow::profiler::XEventMetadata& metadata, int64_t id);
    int64_t NewTypeId();
    uint32_t& HashAt(int64_t id);  // 0 if no imported metadata has the id.

    Spill& spill_;
    Spill::Buffer* metadata_;
    std::deque<Line> lines_;
    StringInterner stats_;
    StringInterner types_;
    uint32_t last_stat_id_ = 0;
    uint32_t last_type_id_ = 0;
    // Hashes of the imported metadata that kept its id. Ids are nearly always dense.
    std::vector<uint32_t> dense_hashes_;
    absl::flat_hash_map<int64_t, uint32_t> sparse_hashes_;
    absl::flat_hash_map<size_t, int64_t> renumbered_;  // The rest, by hash.
  };

  explicit XSpaceWriter(std::filesystem::path scratch_folder) : spill_(std::move(scratch_folder)) {}

  Plane& AddPlane() { return planes_.emplace_back(spill_); }
  // The event is in the line's buffer, as Spill::Reserve gave room for it.
  void CommitEvent(Line& line, size_t size) { spill_.Commit(*line.events, size); }

  void Overwrite(Line& line, uint64_t offset, absl::string_view data) {
    spill_.Overwrite(*line.events, offset, data);
  }

  // After metadata that no event follows.
  void Trim() { spill_.Trim(); }

  // Of the events and the metadata so far, which is nearly all of the file.
  uint64_t size() const { return spill_.size(); }
  const absl::Status& status() const { return spill_.status(); }

  // `header` holds the host names, errors and warnings.
  absl::Status WriteTo(const tensorflow::profiler::XSpace& header, OutputFile& output);

 private:
  Spill spill_;
  std::deque<Plane> planes_;
};

}  // namespace planetrace
