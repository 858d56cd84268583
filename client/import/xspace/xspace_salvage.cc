#include "client/import/xspace/xspace_salvage.h"

#include <google/protobuf/io/coded_stream.h>

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "absl/functional/function_ref.h"
#include "client/import/imported_host.h"
#include "client/import/xspace/wire_reader.h"
#include "proto/base/status.h"
#include "proto/xplane.pb.h"
#include "proto/xplane/chunk_codec.h"

namespace planetrace {
namespace {

using tensorflow::profiler::XEvent;
using tensorflow::profiler::XLine;
using tensorflow::profiler::XPlane;
using tensorflow::profiler::XSpace;
using tensorflow::profiler::XStat;

constexpr size_t kMaxLostNames = 1 << 20;
// An event must lie this close to its line's timestamp, and last no longer, to fit in a chunk.
constexpr int64_t kMaxSalvagedPs = int64_t{1} << 59;

// Writes nested messages to a file without knowing their sizes beforehand.
class NestedWriter {
 public:
  explicit NestedWriter(File& file) : file_(file) {}

  void Write(absl::string_view bytes) {
    buffer_.append(bytes.data(), bytes.size());
    if (buffer_.size() >= 1 << 20) Flush();
  }

  // A varint may have more bytes than it needs, so the size gets five, which are filled in later.
  void WriteMessage(int field, absl::FunctionRef<void()> write_content) {
    constexpr size_t kSizeBytes = 5;
    Write(std::string(1, static_cast<char>(field << 3 | 2)));
    const uint64_t at = offset();
    std::string varint(kSizeBytes, '\0');
    Write(varint);
    write_content();
    const uint64_t size = offset() - at - kSizeBytes;
    for (size_t i = 0; i < kSizeBytes; ++i) {
      varint[i] = static_cast<char>((size >> 7 * i & 0x7f) | (i + 1 < kSizeBytes ? 0x80 : 0));
    }
    if (at >= flushed_) {
      buffer_.replace(at - flushed_, kSizeBytes, varint);
    } else {
      status_.Update(file_.WriteAt(at, varint));
    }
  }

  absl::Status Finish() {
    Flush();
    return status_;
  }

 private:
  uint64_t offset() const { return flushed_ + buffer_.size(); }
  void Flush() {
    if (status_.ok()) status_ = file_.Append(buffer_);
    flushed_ += buffer_.size();
    buffer_.clear();
  }

  File& file_;
  std::string buffer_;
  uint64_t flushed_ = 0;
  absl::Status status_;
};

class XSpaceSalvager {
 public:
  XSpaceSalvager(const File& damaged, File& sound) : file_(damaged), output_(sound) {}

  absl::StatusOr<XSpaceSalvage> Salvage() {
    XSpace space;
    ForEachField({0, file_.size()}, [&](WireReader& reader, const Field& field, bool is_whole) {
      if (field.number == XSpace::kPlanesFieldNumber && field.is_sized) {
        output_.WriteMessage(field.number, [&] { CopyPlane(field.content); });
      } else if (is_whole && Parse(reader, field, space)) {
        Copy(reader, field);
      }
    });
    RETURN_IF_ERROR(output_.Finish());
    return result_;
  }

 private:
  using Field = WireReader::Field;
  using Ids = absl::flat_hash_set<int64_t>;

  // Also visits the field that the message ends in, as far as it goes.
  void ForEachField(WireReader::Extent message,
                    absl::FunctionRef<void(WireReader&, const Field&, bool is_whole)> visit) {
    WireReader reader(file_, message);
    Field field;
    while (reader.Next(field)) visit(reader, field, true);
    if (reader.state() != WireReader::State::kCut || field.offset != reader.offset()) return;
    field.content = {field.content.begin == 0 ? message.end : field.content.begin, message.end};
    visit(reader, field, false);
  }

  // Reads one field as a message with only that field. Fails for one that the message does not
  // have.
  static bool Parse(WireReader& reader, const Field& field, google::protobuf::Message& message) {
    if (field.content.end - field.offset > kMaxChunkBytes) return false;
    const absl::string_view bytes = reader.Read({field.offset, field.content.end});
    return !bytes.empty() && ParseRepairingText(bytes, message) &&
           message.GetReflection()->GetUnknownFields(message).empty();
  }

  void Copy(WireReader& reader, const Field& field) {
    output_.Write(reader.Read({field.offset, field.content.end}));
  }

  static void Remember(Ids& ids, int64_t id) {
    if (ids.size() < kMaxLostNames) ids.insert(id);
  }

  void CopyPlane(WireReader::Extent extent) {
    unnamed_types_.clear();
    unnamed_stats_.clear();
    XPlane plane;
    ForEachField(extent, [&](WireReader& /*reader*/, const Field& field, bool /*is_whole*/) {
      if (field.number != XPlane::kLinesFieldNumber || !field.is_sized) return;
      output_.WriteMessage(field.number, [&] { CopyLine(field.content); });
    });
    ForEachField(extent, [&](WireReader& reader, const Field& field, bool is_whole) {
      if (field.number == XPlane::kLinesFieldNumber || !is_whole) return;
      if (!Parse(reader, field, plane)) return;
      for (const auto& [id, metadata] : plane.event_metadata()) unnamed_types_.erase(id);
      for (const auto& [id, metadata] : plane.stat_metadata()) unnamed_stats_.erase(id);
      // Written anew, since protobuf's own parser forgives more than the importer does.
      output_.Write(plane.SerializeAsString());
    });
    plane.Clear();
    for (const int64_t id : unnamed_types_)
      (*plane.mutable_event_metadata())[id].set_name(LostName(id));
    for (const int64_t id : unnamed_stats_)
      (*plane.mutable_stat_metadata())[id].set_name(LostName(id));
    result_.lost_names += unnamed_types_.size() + unnamed_stats_.size();
    output_.Write(plane.SerializeAsString());
  }

  static std::string LostName(int64_t id) { return absl::StrCat("(lost name ", id, ")"); }

  void CopyLine(WireReader::Extent extent) {
    XLine line;
    ForEachField(extent, [&](WireReader& reader, const Field& field, bool is_whole) {
      const bool is_sound = is_whole && Parse(reader, field, line) && IsPlausible(line);
      if (field.number == XLine::kEventsFieldNumber && !is_sound) ++result_.dropped;
      if (!is_sound) return;
      Copy(reader, field);
      for (const XEvent& event : line.events()) {
        Remember(unnamed_types_, event.metadata_id());
        for (const XStat& stat : event.stats()) {
          Remember(unnamed_stats_, stat.metadata_id());
          if (stat.has_ref_value())
            Remember(unnamed_stats_, static_cast<int64_t>(stat.ref_value()));
        }
      }
    });
  }

  static bool IsPlausible(const XLine& line) {
    const auto is_within = [](int64_t value, int64_t limit) {
      return value > -limit && value < limit;
    };
    return is_within(line.timestamp_ns(), kLatestImportNs) &&
           std::all_of(line.events().begin(), line.events().end(), [&](const XEvent& event) {
             return is_within(event.offset_ps(), kMaxSalvagedPs) &&
                    is_within(event.duration_ps(), kMaxSalvagedPs);
           });
  }

  const File& file_;
  NestedWriter output_;
  XSpaceSalvage result_;
  Ids unnamed_types_;
  Ids unnamed_stats_;
};

}  // namespace

absl::StatusOr<XSpaceSalvage> SalvageXSpace(const File& damaged, File& sound) {
  return XSpaceSalvager(damaged, sound).Salvage();
}

}  // namespace planetrace
