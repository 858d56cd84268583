#include "client/import/flight/flight_import.h"

#include <sys/stat.h>

#include <set>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/time/time.h"
#include "client/import/flight/flight_runs.h"
#include "client/import/flight/flight_summary.h"
#include "client/import/flight/flight_writer.h"
#include "client/import/flight/pickle_reader.h"
#include "client/import/torch_names.h"
#include "proto/base/outcome.h"
#include "proto/base/status.h"
#include "proto/base/units.h"

namespace planetrace {
namespace {

constexpr size_t kMaxFlightDumpBytes = 256 << 20;
// No valid UTF-8 has it.
constexpr absl::string_view kFlightTextSeparator = "\xff";

// A cut dump is of no use: its newest entries come last, and without them its rank would seem never
// to have entered what the others wait in.
absl::StatusOr<FlightDump> ReadFlightFile(InputFile& input, FlightMemberLists& lists) {
  std::string bytes;
  std::string block(1 << 16, '\0');
  while (bytes.size() <= kMaxFlightDumpBytes) {
    ASSIGN_OR_RETURN(const size_t count, input.Read(block.data(), block.size()));
    if (count == 0) break;
    bytes.append(block, 0, count);
  }
  RETURN_IF_ERROR(input.damage());
  const auto read = [&]() -> absl::StatusOr<FlightDump> {
    if (bytes.size() > kMaxFlightDumpBytes) {
      return absl::OutOfRangeError("past a dump's limit of " + FormatBytes(kMaxFlightDumpBytes));
    }
    ASSIGN_OR_RETURN(const DataTree tree,
                     StartsAsPickle(bytes) ? ReadPickle(bytes) : ReadJsonTree(bytes));
    return ReadFlightDump(tree, lists);
  };
  absl::StatusOr<FlightDump> dump = read();
  if (dump.ok()) return dump;
  return absl::Status(dump.status().code(),
                      absl::StrCat(input.path().string(), " is ", dump.status().message()));
}

// 0 unless it is a regular file with a time that can be a job's.
int64_t TimeOfFile(const std::filesystem::path& path) {
  struct stat info = {};
  if (::stat(path.c_str(), &info) != 0 || !S_ISREG(info.st_mode)) return 0;
  const int64_t time_ns = absl::ToUnixNanos(absl::TimeFromTimespec(info.st_mtim));
  return time_ns < 0 || time_ns > kLatestImportNs ? 0 : time_ns;
}

// Empty if none is missing.
std::string MissingDumpsNote(FlightRun run, int32_t world_size) {
  std::set<int> present;
  for (const FlightDump* dump : run) present.insert(dump->rank);
  std::vector<int> missing;
  for (int rank = 0; rank < world_size; ++rank) {
    if (!present.contains(rank)) missing.push_back(rank);
  }
  if (missing.empty()) return "";
  constexpr size_t kMostListed = 200;
  std::string list = GroupRanksText(missing);
  if (list.size() > kMostListed) list = list.substr(0, list.rfind(',', kMostListed)) + ",...";
  return absl::StrCat("there is no dump of ", missing.size() == 1 ? "rank " : "ranks ", list,
                      " of ", world_size, ": a rank that has died or lost its host writes none");
}

}  // namespace

absl::Status FlightImport::Add(InputFile& input, size_t origin) {
  Staged staged;
  ASSIGN_OR_RETURN(static_cast<FlightDump&>(staged), ReadFlightFile(input, lists_));
  staged.origin = origin;
  staged.path = input.path();
  staged.file_ns = TimeOfFile(input.path());
  SummarizeFlightDump(staged);
  RETURN_IF_ERROR(Stash(staged));
  dumps_.push_back(std::move(staged));
  return absl::OkStatus();
}

absl::Status FlightImport::Stash(Staged& dump) {
  static_assert(std::is_trivially_copyable_v<FlightEntry>);
  if (!scratch_.is_open()) {
    ASSIGN_OR_RETURN(const TemporaryFolder folder, TemporaryFolder::Create());
    ASSIGN_OR_RETURN(scratch_, File::Scratch(folder.path()));
  }
  const std::vector<FlightEntry> entries = std::exchange(dump.entries, {});
  const std::string texts = absl::StrJoin(std::exchange(dump.texts, {}), kFlightTextSeparator);
  dump.offset = scratch_.size();
  dump.entry_count = entries.size();
  dump.text_bytes = texts.size();
  RETURN_IF_ERROR(scratch_.Append(
      {reinterpret_cast<const char*>(entries.data()), entries.size() * sizeof(FlightEntry)}));
  return scratch_.Append(texts);
}

absl::StatusOr<FlightDump> FlightImport::Restore(const Staged& staged) const {
  FlightDump dump = static_cast<const FlightDump&>(staged);
  dump.entries.resize(staged.entry_count);
  const size_t bytes = staged.entry_count * sizeof(FlightEntry);
  RETURN_IF_ERROR(
      scratch_.ReadAt(staged.offset, bytes, reinterpret_cast<char*>(dump.entries.data())));
  ASSIGN_OR_RETURN(const std::string texts,
                   scratch_.ReadAt(staged.offset + bytes, staged.text_bytes));
  dump.texts = absl::StrSplit(texts, kFlightTextSeparator);
  return dump;
}

void FlightImport::Convert(absl::FunctionRef<void(size_t, absl::StatusOr<ImportedHost>)> take) {
  std::vector<FlightDump*> all;
  // A dump that is named twice, or is there both as a pickle and as JSON, counts once.
  std::set<std::tuple<int32_t, int64_t, int64_t, size_t, std::string>> seen;
  for (Staged& dump : dumps_) {
    const bool has_identity = dump.rank != kNoRank && dump.entry_count > 0;
    const std::string file = has_identity ? "" : (dump.path.parent_path() / ProfileStem(dump.path));
    if (seen.emplace(dump.rank, dump.start_ns, dump.deadline_ns, dump.entry_count, file).second) {
      all.push_back(&dump);
    }
  }
  int number = 0;
  for (const std::vector<FlightDump*>& run : DivideFlightRuns(all)) {
    const int32_t world_size = CompleteFlightGroups(run);
    const FlightEnding ending = EndingOfFlightRun(run);
    const std::string job = ++number == 1 ? "dumped" : absl::StrCat("dumped-", number);
    for (const FlightDump* member : run) {
      const auto& staged = static_cast<const Staged&>(*member);
      const absl::StatusOr<FlightDump> dump = Restore(staged);
      absl::StatusOr<ImportedHost> host =
          dump.ok() ? WriteFlightDump(*dump, ending, world_size) : dump.status();
      if (host.ok()) host->clues().job_name = job;
      if (host.ok() && member == run[0]) {
        for (const std::string& note : {MissingDumpsNote(run, world_size), ending.note}) {
          if (!note.empty()) AddNote(host->host(), note);
        }
      }
      take(staged.origin, std::move(host));
    }
  }
}

}  // namespace planetrace
