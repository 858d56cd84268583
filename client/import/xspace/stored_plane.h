#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "client/import/xspace/wire_reader.h"
#include "proto/xplane/plane_splitter.h"

namespace planetrace {

// One XPlane in a file. Only an index of it is in memory.
class StoredPlane : public PlaneMetadata {
 public:
  StoredPlane(const File& file, WireReader::Extent extent);

  // Call this first. Errors say what is wrong, but do not name the file.
  absl::Status Index();

  std::optional<int64_t> FindIntegerStat(absl::string_view name);

  // Each chunk holds a stretch of time on all lines, so that a reader needs few at once.
  // `start_ns` is the time that the lines' timestamps count from.
  absl::Status Split(int64_t start_ns, absl::FunctionRef<absl::Status(Chunk)> take);

  const tensorflow::profiler::XStatMetadata& StatOf(int64_t id) override;
  const tensorflow::profiler::XEventMetadata& TypeOf(int64_t id) override;

 private:
  using Table = std::deque<std::pair<int64_t, uint64_t>>;  // Ids and their entries' offsets.
  struct LineCursor;

  void Check(const WireReader& reader);
  void Damaged(uint64_t offset);
  void Parse(WireReader& reader, WireReader::Extent extent, google::protobuf::Message& message);
  void IndexEntry(const WireReader::Field& entry, Table& table);
  void LookUp(const Table& table, int64_t id, google::protobuf::Message& metadata);
  tensorflow::profiler::XLine ReadLineHead(WireReader::Extent line);
  bool Advance(LineCursor& cursor);

  const File& file_;
  WireReader::Extent extent_;
  WireReader reader_;
  WireReader entries_;
  absl::Status status_;
  tensorflow::profiler::XPlane head_;
  std::vector<WireReader::Extent> lines_;
  Table stats_;
  Table types_;
  tensorflow::profiler::XStatMetadata stat_;
  tensorflow::profiler::XEventMetadata type_;
};

}  // namespace planetrace
