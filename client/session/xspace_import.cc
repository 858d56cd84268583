#include "client/session/xspace_import.h"

#include <google/protobuf/stubs/logging.h>

#include "client/session/imported_host.h"
#include "client/session/stored_plane.h"
#include "proto/common/outcome.h"
#include "proto/common/status.h"
#include "proto/common/text.h"
#include "proto/common/units.h"
#include "proto/xplane/vocabulary.h"

namespace planetrace {
namespace {

using tensorflow::profiler::XSpace;

constexpr size_t kMaxSpacePlanes = 1 << 16;
constexpr int kMaxProfilerNotes = 1000;
constexpr uint64_t kMaxNoteBytes = 1 << 14;

// Perfetto and pprof start with the same tag as an XSpace, and differ one level down.
absl::Status CheckStartsAsXSpace(const File& file, const std::filesystem::path& path) {
  using tensorflow::profiler::XPlane;
  WireReader space(file, {0, file.size()});
  WireReader::Field first;
  space.Next(first);
  absl::Status unknown = ForeignFileError(path, "binary data of some other kind");
  if (!first.is_sized || first.number == 0 || first.number > XSpace::kHostnamesFieldNumber ||
      space.state() == WireReader::State::kMalformed) {
    return unknown;
  }
  if (first.number != XSpace::kPlanesFieldNumber) {
    return space.state() == WireReader::State::kGood ? absl::OkStatus() : unknown;
  }
  const uint64_t end = std::clamp(first.content.end, first.content.begin, file.size());
  WireReader plane(file, {first.content.begin, end});
  WireReader::Field field;
  for (int i = 0; i < 4 && plane.Next(field); ++i) {
    if (field.number > XPlane::kStatsFieldNumber) return ForeignFileError(path, "a Perfetto trace");
    if (field.is_sized != (field.number == XPlane::kIdFieldNumber)) continue;
    return ForeignFileError(path, field.is_sized
                                      ? "a Perfetto trace or some other protobuf message"
                                      : "a pprof profile or some other protobuf message");
  }
  return plane.state() == WireReader::State::kMalformed ? unknown : absl::OkStatus();
}

class XSpaceImporter {
 public:
  explicit XSpaceImporter(ImportedHost& imported) : imported_(imported) {}

  absl::Status Add(const File& file) {
    ASSIGN_OR_RETURN(const std::vector<WireReader::Extent> planes, ReadTopLevel(file));
    // The start time is in the last plane, and is needed for the first.
    for (const WireReader::Extent extent : planes) {
      StoredPlane plane(file, extent);
      RETURN_IF_ERROR(plane.Index());
      ReadEnvironment(plane);
    }
    for (const WireReader::Extent extent : planes) {
      StoredPlane plane(file, extent);
      RETURN_IF_ERROR(plane.Index());
      RETURN_IF_ERROR(
          plane.Split(start_ns_, [&](const Chunk& chunk) { return imported_.AddChunk(chunk); }));
    }
    return absl::OkStatus();
  }

  // Empty unless the files name exactly one host.
  std::string host_name() const { return has_many_hosts_ ? "" : host_name_; }

 private:
  absl::StatusOr<std::vector<WireReader::Extent>> ReadTopLevel(const File& file) {
    std::vector<WireReader::Extent> planes;
    WireReader reader(file, {0, file.size()});
    for (WireReader::Field field; reader.Next(field);) {
      if (!field.is_sized) continue;
      if (field.number == XSpace::kPlanesFieldNumber) {
        planes.push_back(field.content);
      } else {
        field.content.end = std::min(field.content.end, field.content.begin + kMaxNoteBytes);
        AddText(field.number, ValidUtf8(reader.Read(field.content)));
      }
      if (planes.size() > kMaxSpacePlanes) {
        return absl::OutOfRangeError("it is past the limit of " + Plural(kMaxSpacePlanes, "plane"));
      }
    }
    if (reader.state() == WireReader::State::kCut) {
      return absl::DataLossError("it is cut short after " + Plural(file.size(), "byte"));
    }
    if (reader.state() != WireReader::State::kGood) {
      return absl::DataLossError("it is damaged near byte " + FormatCount(reader.offset()));
    }
    if (planes.empty()) return absl::NotFoundError("it has no planes");
    return planes;
  }

  void AddText(int field, const std::string& text) {
    v1::Host& host = imported_.host();
    if (field == XSpace::kHostnamesFieldNumber) {
      has_many_hosts_ = has_many_hosts_ || (!host_name_.empty() && host_name_ != text);
      host_name_ = text;
    } else if (host.notes_size() < kMaxProfilerNotes) {
      if (field == XSpace::kErrorsFieldNumber) AddNote(host, kProfilerErrorNote + text);
      if (field == XSpace::kWarningsFieldNumber) AddNote(host, kProfilerWarningNote + text);
    }
  }

  void ReadEnvironment(StoredPlane& plane) {
    const auto is_sane = [](int64_t time_ns) { return time_ns > 0 && time_ns < kLatestImportNs; };
    const int64_t start_ns = plane.FindIntegerStat(stat::kProfileStartTime).value_or(0);
    const int64_t stop_ns = plane.FindIntegerStat(stat::kProfileStopTime).value_or(0);
    if (is_sane(start_ns)) {
      imported_.Cover(start_ns_ = start_ns);
      if (is_sane(stop_ns) && stop_ns > start_ns) imported_.SetStop(stop_ns);
    }
    if (const auto pid = plane.FindIntegerStat("process_id")) {
      imported_.process().set_pid(static_cast<int32_t>(*pid));
    }
  }

  ImportedHost& imported_;
  int64_t start_ns_ = 0;
  std::string host_name_;
  bool has_many_hosts_ = false;
};

}  // namespace

absl::StatusOr<ImportedHost> ConvertXSpace(std::vector<InputFile>& parts, const std::string& name) {
  const google::protobuf::LogSilencer errors_are_returned;
  ASSIGN_OR_RETURN(ImportedHost imported, ImportedHost::Create());
  XSpaceImporter importer(imported);
  for (InputFile& part : parts) {
    ASSIGN_OR_RETURN(const File file, part.ForRandomAccess(imported.folder()));
    RETURN_IF_ERROR(CheckStartsAsXSpace(file, part.path()));
    if (const absl::Status status = importer.Add(file); !status.ok()) {
      return absl::Status(
          status.code(),
          absl::StrCat(part.path().string(), " seems to be an XSpace, but ", status.message()));
    }
  }
  const std::string stem = ProfileStem(parts[0].path());
  const std::string recorded = importer.host_name().empty() ? stem : importer.host_name();
  imported.clues().job_name = "imported-xla";
  imported.clues().path = parts[0].path();
  RETURN_IF_ERROR(imported.Close(name.empty() ? recorded : name));
  return imported;
}

absl::StatusOr<Session> ImportXSpace(std::vector<InputFile>& parts, const std::string& name) {
  ASSIGN_OR_RETURN(ImportedHost imported, ConvertXSpace(parts, name));
  return std::move(imported).Finish();
}

}  // namespace planetrace
