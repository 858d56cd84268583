#include "client/import/xspace/stored_plane.h"

#include <algorithm>
#include <queue>

#include "absl/strings/match.h"
#include "client/import/imported_host.h"
#include "client/session/overview_line.h"
#include "proto/base/status.h"
#include "proto/base/units.h"
#include "proto/xplane/chunk_codec.h"

namespace planetrace {
namespace {

using tensorflow::profiler::XLine;
using tensorflow::profiler::XPlane;

constexpr size_t kMaxMetadataEntries = 1 << 24;
constexpr size_t kMaxPlaneLines = 1 << 18;
constexpr size_t kLineBufferBytes = 16 << 20;  // For all lines together.
constexpr int kMapKeyField = 1;
constexpr int kMapValueField = 2;

}  // namespace

struct StoredPlane::LineCursor {
  WireReader reader;
  int64_t timestamp_ns = 0;
  tensorflow::profiler::XEvent event;

  int64_t time_ns() const { return timestamp_ns + event.offset_ps() / 1000; }
};

StoredPlane::StoredPlane(const File& file, WireReader::Extent extent)
    : file_(file), extent_(extent), reader_(file, extent), entries_(file, extent, 4096) {}

void StoredPlane::Damaged(uint64_t offset) {
  status_.Update(absl::DataLossError("it is damaged near byte " + FormatCount(offset)));
}

void StoredPlane::Check(const WireReader& reader) {
  if (reader.state() != WireReader::State::kGood) Damaged(reader.offset());
}

void StoredPlane::Parse(WireReader& reader, WireReader::Extent extent,
                        google::protobuf::Message& message) {
  if (extent.end - extent.begin > kMaxChunkBytes) {
    return status_.Update(
        absl::OutOfRangeError("one of its events or metadata entries is past the limit of " +
                              FormatBytes(kMaxChunkBytes)));
  }
  if (!ParseRepairingText(reader.Read(extent), message)) Damaged(extent.begin);
  Check(reader);
}

absl::Status StoredPlane::Index() {
  for (WireReader::Field field; status_.ok() && reader_.Next(field);) {
    if (field.number == XPlane::kLinesFieldNumber) {
      lines_.push_back(field.content);
    } else if (field.number == XPlane::kEventMetadataFieldNumber) {
      IndexEntry(field, types_);
    } else if (field.number == XPlane::kStatMetadataFieldNumber) {
      IndexEntry(field, stats_);
    } else if (field.number <= XPlane::kStatsFieldNumber) {
      XPlane part;
      Parse(reader_, {field.offset, field.content.end}, part);
      head_.MergeFrom(part);
    }
    if (lines_.size() > kMaxPlaneLines || types_.size() + stats_.size() > kMaxMetadataEntries) {
      return absl::OutOfRangeError(absl::StrCat("a plane is past the limit of ",
                                                FormatCount(kMaxPlaneLines), " lines or ",
                                                FormatCount(kMaxMetadataEntries), " names"));
    }
  }
  Check(reader_);
  std::sort(stats_.begin(), stats_.end());
  std::sort(types_.begin(), types_.end());
  return status_;
}

void StoredPlane::IndexEntry(const WireReader::Field& entry, Table& table) {
  int64_t id = 0;
  entries_.Seek(entry.content.begin);
  for (WireReader::Field field; entries_.offset() < entry.content.end && entries_.Next(field);) {
    if (field.number == kMapKeyField) id = static_cast<int64_t>(field.value);
  }
  if (entries_.offset() != entry.content.end) Damaged(entry.offset);
  table.emplace_back(id, entry.offset);
}

void StoredPlane::LookUp(const Table& table, int64_t id, google::protobuf::Message& metadata) {
  metadata.Clear();
  // Of entries that share a key, the last counts.
  const auto after = std::upper_bound(table.begin(), table.end(), std::pair{id, UINT64_MAX});
  if (after == table.begin() || after[-1].first != id) return;
  WireReader::Field entry;
  entries_.Seek(after[-1].second);
  entries_.Next(entry);
  entries_.Seek(entry.content.begin);
  for (WireReader::Field field; entries_.offset() < entry.content.end && entries_.Next(field);) {
    if (field.number == kMapValueField) Parse(entries_, field.content, metadata);
  }
  Check(entries_);
}

const tensorflow::profiler::XStatMetadata& StoredPlane::StatOf(int64_t id) {
  LookUp(stats_, id, stat_);
  return stat_;
}

const tensorflow::profiler::XEventMetadata& StoredPlane::TypeOf(int64_t id) {
  LookUp(types_, id, type_);
  return type_;
}

std::optional<int64_t> StoredPlane::FindIntegerStat(absl::string_view name) {
  for (const tensorflow::profiler::XStat& stat : head_.stats()) {
    if (StatOf(stat.metadata_id()).name() != name) continue;
    if (stat.has_int64_value()) return stat.int64_value();
    if (stat.has_uint64_value()) return static_cast<int64_t>(stat.uint64_value());
  }
  return std::nullopt;
}

XLine StoredPlane::ReadLineHead(WireReader::Extent line) {
  XLine head;
  WireReader reader(file_, line);
  for (WireReader::Field field; reader.Next(field);) {
    if (field.number != XLine::kEventsFieldNumber) {
      XLine part;
      Parse(reader, {field.offset, field.content.end}, part);
      head.MergeFrom(part);
    }
  }
  Check(reader);
  return head;
}

bool StoredPlane::Advance(LineCursor& cursor) {
  for (WireReader::Field field; cursor.reader.Next(field);) {
    if (field.number != XLine::kEventsFieldNumber) continue;
    Parse(cursor.reader, field.content, cursor.event);
    return status_.ok();
  }
  Check(cursor.reader);
  return false;
}

absl::Status StoredPlane::Split(int64_t start_ns, absl::FunctionRef<absl::Status(Chunk)> take) {
  PlaneSplitter splitter(head_, *this, take);
  for (const auto& entry : stats_) RETURN_IF_ERROR(splitter.KeepStat(entry.first));
  for (const auto& entry : types_) RETURN_IF_ERROR(splitter.KeepType(entry.first));

  const size_t buffer_bytes = std::min<size_t>(kLineBufferBytes / (lines_.size() + 1), 1 << 16);
  std::deque<LineCursor> cursors;
  using Turn = std::pair<int64_t, size_t>;
  std::priority_queue<Turn, std::vector<Turn>, std::greater<>> turns;
  for (const WireReader::Extent line : lines_) {
    XLine head = ReadLineHead(line);
    if (head.timestamp_ns() > kLatestImportNs || head.timestamp_ns() < -kLatestImportNs) {
      Damaged(line.begin);
    }
    RETURN_IF_ERROR(status_);
    if (absl::EndsWith(head.display_name(), kOverviewSuffix)) continue;
    // Before it had a Task Environment, TensorFlow gave lines calendar times.
    if (!IsCalendarTime(head.timestamp_ns())) head.set_timestamp_ns(start_ns + head.timestamp_ns());
    const size_t index = splitter.AddLine(head);
    cursors.push_back({WireReader(file_, line, buffer_bytes), head.timestamp_ns()});
    if (Advance(cursors.back())) turns.emplace(cursors.back().time_ns(), index);
  }
  while (!turns.empty()) {
    const size_t index = turns.top().second;
    turns.pop();
    LineCursor& cursor = cursors[index];
    bool has_more = true;
    do {
      RETURN_IF_ERROR(splitter.AddEvent(index, cursor.event));
      has_more = Advance(cursor);
    } while (has_more && (turns.empty() || cursor.time_ns() <= turns.top().first));
    if (has_more) turns.emplace(cursor.time_ns(), index);
  }
  RETURN_IF_ERROR(status_);
  return splitter.Finish();
}

}  // namespace planetrace
