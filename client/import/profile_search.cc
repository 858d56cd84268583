#include "client/import/profile_search.h"

#include <map>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "absl/time/time.h"
#include "client/import/input_file.h"
#include "client/session/manifest.h"
#include "proto/base/status.h"
#include "proto/base/units.h"
#include "re2/re2.h"

namespace planetrace {
namespace {

namespace fs = std::filesystem;

constexpr int kMaxSearchDepth = 4;  // LOGDIR/train/plugins/profile/RUN.
constexpr size_t kMaxSearchEntries = 200'000;

bool HasExtension(const fs::path& path, absl::string_view extension) {
  const std::string name = path.filename();
  // macOS leaves "._NAME" beside each file that it copies to another file system.
  return !absl::StartsWith(name, ".") && absl::EndsWith(absl::StripSuffix(name, ".gz"), extension);
}

// Kineto writes NAME.json.tmp, and renames it when it is whole. A killed job leaves it behind.
bool IsJsonFile(const fs::path& path) {
  return path.filename() != kManifestName &&
         (HasExtension(path, ".json") || HasExtension(path, ".json.tmp"));
}

// PyTorch names a dump by a prefix and the rank, with no extension.
bool MayBeFlightDump(const fs::path& path) {
  static const LazyRE2 kName = {R"((?s)[^.].*(\d|\.pkl|\.pickle)(\.gz)?|[^.]+(\.gz)?)",
                                RE2::Latin1};
  return RE2::FullMatch(path.filename().string(), *kName);
}

// An empty or damaged file that is named like the dumps beside it is one too, and is reported.
void AddFlightDumps(const std::set<fs::path>& candidates, FoundProfiles& found) {
  const auto pattern_of = [](const fs::path& path) {
    std::string name = path.filename();
    RE2::GlobalReplace(&name, R"(\d+)", "0");
    return path.parent_path() / name;
  };
  std::set<fs::path> patterns;
  for (const fs::path& path : candidates) {
    if (!patterns.contains(pattern_of(path)) && HoldsFlightDump(path))
      patterns.insert(pattern_of(path));
  }
  for (const fs::path& path : candidates) {
    if (patterns.contains(pattern_of(path))) found.hosts.push_back({path});
  }
}

// Those of Nsight Systems and py-spy, by their paths without ".gz", so that a copy counts once.
struct OtherProfiles {
  void Consider(const fs::path& path) {
    const auto is_one_of = [&](std::initializer_list<absl::string_view> extensions) {
      return std::any_of(extensions.begin(), extensions.end(), [&](absl::string_view extension) {
        return HasExtension(path, extension);
      });
    };
    if (IsNamedLikeNsightReport(path)) nsight_reports.insert(path);
    if (is_one_of({".sqlite", ".sqlite3", ".speedscope", ".folded", ".collapsed"}) ||
        ((is_one_of({".txt", ".raw"}) || MayBeFlightDump(path)) && HoldsPySpyStacks(path))) {
      fs::path& chosen = files[std::string(absl::StripSuffix(path.string(), ".gz"))];
      if (chosen.empty() || path < chosen) chosen = path;
    }
  }

  // Empty if each report has its export beside it.
  std::string DescribeUnexported() const {
    std::vector<fs::path> lone;
    for (const fs::path& report : nsight_reports) {
      if (!files.contains(fs::path(report).replace_extension(".sqlite"))) lone.push_back(report);
    }
    if (lone.empty()) return "";
    return absl::StrCat(Plural(lone.size(), "Nsight Systems report"),
                        " with no SQLite export. Make one with: ", NsightExportCommand(lone[0]));
  }

  std::map<std::string, fs::path> files;
  std::set<fs::path> nsight_reports;
};

// The profiles in one folder, by stem, so that a gzipped copy counts once.
struct RunFolder {
  fs::file_time_type written = fs::file_time_type::min();
  std::map<std::string, fs::path> files;  // XSpaces.
  std::map<std::string, fs::path> traces;
};

// JAX and TensorFlow write the same events as JSON beside their XSpaces, and JAX can write them a
// third time for Perfetto. SGLang writes "merged-ID" beside the traces "ID-TP-0" and so on.
bool RetellsRun(const std::string& stem, const RunFolder& run) {
  if (stem == "perfetto_trace") return run.files.size() + run.traces.size() > 1;
  if (absl::string_view id = stem; absl::ConsumePrefix(&id, "merged-")) {
    return std::any_of(run.traces.begin(), run.traces.end(), [&](const auto& trace) {
      return absl::StrContains(trace.first, absl::StrCat(id, "-TP-"));
    });
  }
  return std::any_of(run.files.begin(), run.files.end(), [&](const auto& file) {
    return stem == file.first || absl::StartsWith(stem, file.first + ".");
  });
}

void AddRun(const RunFolder& run, FoundProfiles& found) {
  std::map<std::string, std::map<int, fs::path>> hosts;
  for (const auto& [stem, path] : run.files) {
    std::string first;
    int part = 0;
    if (RE2::FullMatch(stem, R"((.*)-part(\d+))", &first, &part) && run.files.contains(first)) {
      hosts[first][part] = path;
    } else {
      hosts[stem][-1] = path;
    }
  }
  for (const auto& [name, parts] : hosts) {
    std::vector<fs::path>& paths = found.hosts.emplace_back();
    for (const auto& [part, path] : parts) paths.push_back(path);
  }
  for (const auto& [stem, path] : run.traces) {
    if (!RetellsRun(stem, run)) found.hosts.push_back({path});
  }
}

// Each host of a JAX job names its run after the second in which it stopped, so one profile can lie
// in several folders. They have no host in common.
bool IsPartOfRun(const fs::path& path, const RunFolder& run, const fs::path& newest,
                 const std::set<std::string>& hosts) {
  const auto time_of = [](const fs::path& folder) {
    absl::Time time;
    return absl::ParseTime("%Y_%m_%d_%H_%M_%S", folder.filename().string(), &time, nullptr)
               ? std::optional(time)
               : std::nullopt;
  };
  const std::optional<absl::Time> time = time_of(path);
  const std::optional<absl::Time> newest_time = time_of(newest);
  return time && newest_time && absl::AbsDuration(*time - *newest_time) <= absl::Minutes(1) &&
         !run.files.empty() && std::none_of(run.files.begin(), run.files.end(), [&](auto& file) {
           return hosts.contains(file.first);
         });
}

void AddNewestRuns(const std::map<fs::path, RunFolder>& runs, FoundProfiles& found) {
  std::map<fs::path, std::map<std::pair<fs::file_time_type, fs::path>, const RunFolder*>> logdirs;
  for (const auto& [path, run] : runs) {
    // A folder that is merely called "profile" may hold a folder of PyTorch traces for each rank.
    const bool is_in_logdir =
        path.parent_path().filename() == "profile" &&
        (!run.files.empty() || path.parent_path().parent_path().filename() == "plugins");
    logdirs[is_in_logdir ? path.parent_path() : path][{run.written, path}] = &run;
  }
  for (const auto& [logdir, by_age] : logdirs) {
    const fs::path& newest = by_age.rbegin()->first.second;
    std::set<std::string> hosts;
    size_t older_runs = 0;
    for (auto entry = by_age.rbegin(); entry != by_age.rend(); ++entry) {
      const fs::path& path = entry->first.second;
      const RunFolder& run = *entry->second;
      if (path != newest && !IsPartOfRun(path, run, newest, hosts)) {
        ++older_runs;
        continue;
      }
      AddRun(run, found);
      for (const auto& [stem, file] : run.files) hosts.insert(stem);
    }
    if (older_runs == 0) continue;
    found.notes.push_back(absl::StrCat("this is the newest of ", older_runs + 1, " runs, ",
                                       newest.string(), ": name a run's folder to choose"));
  }
}

}  // namespace

absl::StatusOr<FoundProfiles> FindProfiles(const fs::path& folder) {
  std::map<fs::path, RunFolder> runs;
  std::set<fs::path> dumps;
  OtherProfiles others;
  std::error_code error;
  std::error_code ignored;
  size_t count = 0;
  for (fs::recursive_directory_iterator entry(folder, fs::directory_options::skip_permission_denied,
                                              error);
       !error && entry != fs::recursive_directory_iterator(); entry.increment(error)) {
    if (++count > kMaxSearchEntries) {
      return absl::OutOfRangeError(absl::StrCat(folder.string(), " holds over ",
                                                Plural(kMaxSearchEntries, "file"),
                                                ": name the folder that has the profiles"));
    }
    const fs::path& path = entry->path();
    // Editors keep copies in hidden folders such as .ipynb_checkpoints.
    if (entry.depth() >= kMaxSearchDepth || absl::StartsWith(path.filename().string(), ".")) {
      entry.disable_recursion_pending();
    }
    if (entry->is_regular_file(ignored)) {
      if (MayBeFlightDump(path)) dumps.insert(path);
      others.Consider(path);
    }
    const bool is_xspace = HasExtension(path, ".xplane.pb");
    if ((!is_xspace && !IsJsonFile(path)) || entry->is_directory(ignored)) continue;
    RunFolder& run = runs[path.parent_path()];
    if (is_xspace || run.files.empty()) {
      const bool is_first_xspace = is_xspace && run.files.empty();
      run.written = std::max(is_first_xspace ? fs::file_time_type::min() : run.written,
                             entry->last_write_time(ignored));
    }
    fs::path& chosen = (is_xspace ? run.files : run.traces)[ProfileStem(path)];
    if (chosen.empty() || path < chosen) chosen = path;
  }
  if (error) return ErrnoError("cannot read " + folder.string(), error.value());

  FoundProfiles found;
  AddNewestRuns(runs, found);
  AddFlightDumps(dumps, found);
  for (const auto& [name, path] : others.files) found.hosts.push_back({path});
  if (const std::string unexported = others.DescribeUnexported(); !unexported.empty()) {
    if (found.hosts.empty())
      return absl::InvalidArgumentError(folder.string() + " has " + unexported);
    found.notes.push_back("passed over " + unexported);
  }
  if (found.hosts.empty()) {
    return absl::NotFoundError(
        absl::StrCat(folder.string(), count == 0 ? " is an empty folder" : " is a folder",
                     " with no session.json, no .xplane.pb file, no .json trace, no .sqlite "
                     "export, no stacks from py-spy and no flight-recorder dump"));
  }
  return found;
}

}  // namespace planetrace
