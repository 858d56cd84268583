#include "client/import/xspace/xspace_import.h"

#include <google/protobuf/stubs/logging.h>

#include "absl/strings/strip.h"
#include "client/import/imported_host.h"
#include "client/import/xspace/stored_plane.h"
#include "client/import/xspace/xspace_salvage.h"
#include "proto/base/outcome.h"
#include "proto/base/status.h"
#include "proto/base/text.h"
#include "proto/base/units.h"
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

  absl::Status Add(const File& file, const std::filesystem::path& path) {
    Progress progress("Converting " + path.string(), file.size());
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
      // A plane is not read from front to back, so its share is estimated from the events so far.
      constexpr uint64_t kUsualEventBytes = 24;
      uint64_t done = extent.begin;
      RETURN_IF_ERROR(plane.Split(start_ns_, [&](const Chunk& chunk) {
        done = std::min(done + chunk.RowCount() * kUsualEventBytes, extent.end);
        progress.AdvanceTo(done);
        return imported_.AddChunk(chunk);
      }));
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
    } else if (field == XSpace::kWarningsFieldNumber && absl::StartsWith(text, kShortfallMark)) {
      imported_.AddExportedShortfall(absl::StripPrefix(text, kShortfallMark));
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

struct XSpacePart {
  const InputFile* input = nullptr;
  File file;
  absl::Status fault;  // If there is one, `file` is what could be salvaged.
  XSpaceSalvage salvage;
};

// On failure, `at_fault` is the part that could not be read.
absl::StatusOr<ImportedHost> ConvertParts(std::vector<XSpacePart>& parts, const std::string& name,
                                          XSpacePart*& at_fault) {
  ASSIGN_OR_RETURN(ImportedHost imported, ImportedHost::Create());
  XSpaceImporter importer(imported);
  v1::Process& process = imported.process();
  for (XSpacePart& part : parts) {
    const std::filesystem::path& path = part.input->path();
    if (const absl::Status status = importer.Add(part.file, path); !status.ok()) {
      at_fault = &part;
      return absl::Status(status.code(), absl::StrCat(path.string(), " seems to be an XSpace, but ",
                                                      status.message()));
    }
    const absl::Status& fault = part.input->damage().ok() ? part.fault : part.input->damage();
    if (fault.ok()) continue;
    process.set_dropped(process.dropped() + part.salvage.dropped);
    Degrade(process, kPartial, ValidUtf8(fault.message()));
    if (part.salvage.lost_names == 0) continue;
    Degrade(process, kPartial, "the names of some events and stats are lost");
  }
  const std::string stem = ProfileStem(parts[0].input->path());
  const std::string recorded = importer.host_name().empty() ? stem : importer.host_name();
  imported.clues().job_name = kXlaJobName;
  imported.clues().machine = importer.host_name();
  imported.clues().path = parts[0].input->path();
  RETURN_IF_ERROR(imported.Close(name.empty() ? recorded : name));
  return imported;
}

}  // namespace

absl::StatusOr<ImportedHost> ConvertXSpace(std::vector<InputFile>& parts, const std::string& name) {
  const google::protobuf::LogSilencer errors_are_returned;
  ASSIGN_OR_RETURN(const TemporaryFolder scratch, TemporaryFolder::Create());
  std::vector<XSpacePart> opened;
  for (InputFile& part : parts) {
    ASSIGN_OR_RETURN(File file, part.ForRandomAccess(scratch.path()));
    RETURN_IF_ERROR(CheckStartsAsXSpace(file, part.path()));
    opened.push_back({&part, std::move(file)});
  }
  // Each round salvages one more part, so a sound file pays nothing for it.
  while (true) {
    XSpacePart* part = nullptr;
    absl::StatusOr<ImportedHost> host = ConvertParts(opened, name, part);
    if (host.ok() && (host->process().events() > 0 || host->process().status() == kComplete)) {
      return host;
    }
    if (host.ok()) return absl::DataLossError(host->process().reason());
    if (part == nullptr) return host;
    if (!part->fault.ok()) return part->fault;
    if (!absl::IsDataLoss(host.status()) && !absl::IsOutOfRange(host.status())) return host;
    ASSIGN_OR_RETURN(File sound, File::Scratch(scratch.path()));
    ASSIGN_OR_RETURN(part->salvage, SalvageXSpace(part->file, sound));
    part->file = std::move(sound);
    part->fault = host.status();
  }
}

absl::StatusOr<Session> ImportXSpace(std::vector<InputFile>& parts, const std::string& name) {
  ASSIGN_OR_RETURN(ImportedHost imported, ConvertXSpace(parts, name));
  if (imported.process().status() != kComplete) {
    return absl::DataLossError(imported.process().reason());
  }
  return std::move(imported).Finish();
}

}  // namespace planetrace
