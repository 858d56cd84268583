// The arguments that NCCL attaches to its NVTX ranges. An export has them only if it was made with
// --include-blobs=true, or as JSON.
#pragma once

#include <map>

#include "client/import/json/json_object.h"
#include "client/import/nsight/nsight_trace.h"

namespace planetrace {

struct NcclArguments {
  std::optional<int64_t> communicator;
  std::optional<int64_t> bytes;
  std::optional<int64_t> peer;
  // These two are given where a communicator is made.
  std::optional<int64_t> rank;
  std::optional<int64_t> size;
};

class NcclPayloads {
 public:
  explicit NcclPayloads(SqliteFile& file);

  // Either may be empty.
  NcclArguments Read(absl::string_view blob, absl::string_view json);

 private:
  using Member = std::optional<int64_t> NcclArguments::*;
  struct Entry {
    Member member = nullptr;
    uint64_t offset = 0;
    size_t size = 0;
  };

  void ReadBlob(absl::string_view blob, NcclArguments& arguments) const;

  // By domain and schema, and then by index.
  std::map<std::pair<uint64_t, uint64_t>, std::map<int64_t, Entry>> schemas_;
  JsonObjectParser parser_;
};

}  // namespace planetrace
