#include "client/export/xspace_export.h"

#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "client/export/timeline.h"
#include "client/export/xspace_merger.h"
#include "client/session/import_marks.h"
#include "proto/base/status.h"
#include "proto/base/text.h"
#include "re2/re2.h"

namespace planetrace {
namespace {

namespace fs = std::filesystem;

constexpr char kExtension[] = ".xplane.pb";

fs::path PathOfPart(const fs::path& path, int part) {
  if (part == 1) return path;
  std::string name = path.filename();
  const size_t known = name.rfind(kExtension);
  const size_t extension = known != std::string::npos ? known : name.find('.', 1);
  name.insert(std::min(extension, name.size()), absl::StrCat("-part", part));
  return path.parent_path() / name;
}

// Writes some hosts to one file, and to further parts whenever that is full. With `for_overview`
// it adds what XProf's overview page needs: see overview_steps.h.
class PartWriter {
 public:
  PartWriter(Session& session, std::vector<int> hosts, fs::path path, uint64_t max_bytes,
             bool for_overview, OutputSet& set, XSpaceFiles& files)
      : session_(session),
        hosts_(std::move(hosts)),
        path_(std::move(path)),
        max_bytes_(max_bytes),
        for_overview_(for_overview),
        set_(set),
        files_(files) {}

  absl::Status Write() {
    RETURN_IF_ERROR(StartPart());
    for (const int host : hosts_) RETURN_IF_ERROR(AddHost(host));
    return FinishPart();
  }

 private:
  absl::Status AddHost(int host) {
    EventStream stream(session_, host);
    stream.TakeTurns();
    stream.DecodeAhead();
    std::optional<HostSteps> found_steps;
    // The lists of all processes share a limit, as they do in a report.
    constexpr size_t kMaxStepsOfHost = 1 << 19;
    const size_t max_steps = kMaxStepsOfHost / std::max(session_.host(host).processes_size(), 1);
    HostSteps* const steps =
        for_overview_ ? &found_steps.emplace(stream, std::min(max_steps, OverviewSteps::kMaxKept))
                      : nullptr;
    stream.OnChunk([this, steps](LoadedChunk& loaded) {
      merger_->AddChunk(loaded);
      if (steps != nullptr) steps->AddChunk(loaded);
    });
    merger_->BeginHost(stream, steps);
    host_names_.push_back(session_.host(host).name());
    for (uint64_t count = 0; const Event* event = stream.Next(); ++count) {
      if (count % 4096 == 0) RETURN_IF_ERROR(merger_->status());
      if (merger_->size() >= max_bytes_ && events_in_part_ > 0)
        RETURN_IF_ERROR(Split(stream, steps));
      merger_->AddEvent(*event);
      ++events_in_part_;
    }
    merger_->EndHost();
    return absl::OkStatus();
  }

  absl::Status Split(EventStream& stream, const HostSteps* steps) {
    if (std::error_code ignored;
        path_ == "-" || path_.parent_path() == "/dev" || fs::is_other(path_, ignored)) {
      return absl::OutOfRangeError("this XSpace must be split into parts: give -o a file name");
    }
    files_.was_split = true;
    merger_->EndHost();
    RETURN_IF_ERROR(FinishPart());
    const std::unique_ptr<XSpaceMerger> previous = std::move(merger_);
    RETURN_IF_ERROR(StartPart());
    host_names_.erase(host_names_.begin(), host_names_.end() - 1);
    merger_->BeginHost(stream, steps);
    merger_->ContinueFrom(*previous);
    stream.ClearMemos();
    return absl::OkStatus();
  }

  absl::Status StartPart() {
    ASSIGN_OR_RETURN(output_, OutputFile::Create(PathOfPart(path_, ++part_), set_));
    merger_ = std::make_unique<XSpaceMerger>(session_, hosts_.size() > 1, ScratchFolderFor(path_));
    events_in_part_ = 0;
    return absl::OkStatus();
  }

  absl::Status FinishPart() {
    constexpr size_t kMaxWarnings = 100;
    tensorflow::profiler::XSpace header;
    for (const std::string& name : host_names_) header.add_hostnames(name);
    auto [warnings, of_other_files] = ShortfallsOfFile(session_, {hosts_.begin(), hosts_.end()});
    for (std::string& warning : warnings) warning.insert(0, kShortfallMark);
    warnings.insert(warnings.end(), of_other_files.begin(), of_other_files.end());
    warnings.resize(std::min(warnings.size(), kMaxWarnings));
    for (const std::string& warning : warnings) header.add_warnings(ValidUtf8(warning));
    if (const std::string note = session_.ClockNote(); !note.empty()) header.add_warnings(note);
    for (const int host : hosts_) {
      for (absl::string_view note : session_.host(host).notes()) {
        if (absl::ConsumePrefix(&note, kProfilerErrorNote)) {
          header.add_errors(std::string(note));
        } else if (absl::ConsumePrefix(&note, kProfilerWarningNote)) {
          header.add_warnings(std::string(note));
        }
      }
    }
    RETURN_IF_ERROR(merger_->WriteTo(header, *output_));
    files_.paths.push_back(PathOfPart(path_, part_));
    return output_->Commit();
  }

  Session& session_;
  const std::vector<int> hosts_;
  const fs::path path_;
  const uint64_t max_bytes_;
  const bool for_overview_;
  OutputSet& set_;
  XSpaceFiles& files_;
  int part_ = 0;
  uint64_t events_in_part_ = 0;
  std::unique_ptr<OutputFile> output_;
  std::unique_ptr<XSpaceMerger> merger_;
  std::vector<std::string> host_names_;
};

// XProf caches what it has read beside the files, so a run is never written again.
absl::StatusOr<fs::path> CreateRunFolder(const fs::path& runs, const std::string& name) {
  for (int attempt = 1;; ++attempt) {
    const fs::path run = runs / (attempt == 1 ? name : absl::StrCat(name, "-", attempt));
    std::error_code error;
    if (fs::create_directory(run, error)) return run;
    if (error && error != std::errc::file_exists) {
      return ErrnoError("cannot create " + run.string(), error.value());
    }
  }
}

}  // namespace

absl::StatusOr<XSpaceFiles> ExportXSpace(Session& session, const fs::path& path,
                                         uint64_t max_bytes) {
  ASSIGN_OR_RETURN(const std::vector<int> hosts, HostsWithData(session));
  OutputSet set;
  XSpaceFiles files;
  RETURN_IF_ERROR(
      PartWriter(session, hosts, path, max_bytes, /*for_overview=*/false, set, files).Write());
  RETURN_IF_ERROR(set.Publish());
  return files;
}

absl::StatusOr<XSpaceFiles> ExportXProf(Session& session, const fs::path& logdir,
                                        uint64_t max_bytes) {
  ASSIGN_OR_RETURN(const std::vector<int> hosts, HostsWithData(session));
  const fs::path runs = logdir / "plugins" / "profile";
  OutputSet set;
  RETURN_IF_ERROR(set.pending().CreateFolders(runs));
  const auto create_run = [&] { return CreateRunFolder(runs, SafeFileName(session.name())); };
  ASSIGN_OR_RETURN(const fs::path run, set.pending().Add(create_run));
  XSpaceFiles files;
  std::set<std::string> taken;
  for (const int host : hosts) {
    std::string name = SafeFileName(session.host(host).name());
    // A laptop's file system may ignore letter case, and no host may pass for another's part.
    while (RE2::PartialMatch(name, R"(-part\d+$)") ||
           !taken.insert(absl::AsciiStrToLower(name)).second) {
      absl::StrAppend(&name, "-", host);
    }
    RETURN_IF_ERROR(PartWriter(session, {host}, run / (name + kExtension), max_bytes,
                               /*for_overview=*/true, set, files)
                        .Write());
  }
  RETURN_IF_ERROR(set.Publish());
  return files;
}

}  // namespace planetrace
