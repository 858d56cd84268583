#include "client/commands/export_command.h"

#include <memory>

#include "client/commands/command.h"
#include "client/commands/progress_line.h"
#include "client/commands/terminal.h"
#include "client/export/chrome_export.h"
#include "client/export/freed_memory.h"
#include "client/export/output_file.h"
#include "client/export/perfetto_export.h"
#include "client/export/timeline.h"
#include "client/export/xspace_export.h"
#include "client/import/inputs.h"
#include "client/report/pprof.h"
#include "proto/base/status.h"
#include "proto/base/text.h"
#include "proto/base/units.h"

namespace planetrace {
namespace {

struct ExportFlags {
  std::vector<std::string> inputs;
  std::string format = "xprof";
  std::string output;
  bool per_rank = false;
  bool idle = false;
  uint64_t max_file_bytes = kMaxXSpaceBytes;
};

void ExplainSplit(const XSpaceFiles& files) {
  if (!files.was_split) return;
  PrintDiagnostic(absl::StrCat("The profile is too large for one XSpace, so it is split by time: ",
                               "each file named -partN continues the one before it (",
                               Plural(files.paths.size(), "file"), " in all)."));
}

// `bytes` is one file's size before compression, since that is what a viewer has to hold.
void NoteIfHuge(const ExportFlags& flags, uint64_t bytes) {
  // chrome://tracing reads a trace into one string, and Perfetto's UI into a tab's memory.
  constexpr uint64_t kMaxJsonBytes = 256 << 20;
  constexpr uint64_t kMaxPerfettoBytes = 512 << 20;
  const bool is_json = flags.format == "chrome";
  if (bytes < (is_json ? kMaxJsonBytes : kMaxPerfettoBytes)) return;
  PrintDiagnostic(absl::StrCat(
      "planetrace: note: this trace is large (", FormatBytes(bytes),
      " uncompressed), and a viewer in a browser may not load all of it. Open it with Perfetto's "
      "`trace_processor --httpd`, ",
      is_json ? "use the smaller --format perfetto, " : "",
      is_json && !flags.per_rank ? "split it with --per-rank, " : "",
      "or capture less: a shorter -d, fewer ranks with --rank, or fewer tracers."));
}

absl::Status WriteLogdir(Session& session, const std::string& logdir, uint64_t max_file_bytes) {
  ASSIGN_OR_RETURN(const XSpaceFiles files, ExportXProf(session, logdir, max_file_bytes));
  ExplainSplit(files);
  PrintResult("Wrote " + files.paths[0].parent_path().string());
  PrintResult("Open it with: xprof --logdir " + ShellWord(logdir));
  return absl::OkStatus();
}

absl::Status WriteXSpace(Session& session, const ExportFlags& flags, uint64_t max_file_bytes) {
  ASSIGN_OR_RETURN(const XSpaceFiles files, ExportXSpace(session, flags.output, max_file_bytes));
  ExplainSplit(files);
  if (flags.output == "-") return absl::OkStatus();
  for (const auto& path : files.paths) PrintResult("Wrote " + path.string());
  return absl::OkStatus();
}

absl::Status WriteRanks(Session& session, const ExportFlags& flags) {
  ASSIGN_OR_RETURN(const std::vector<RankFile> files, ExportChromePerRank(session, flags.output));
  uint64_t largest = 0;
  for (const RankFile& file : files) {
    PrintResult(
        absl::StrCat("Wrote ", file.path.string(), file.note.empty() ? "" : " for ", file.note));
    largest = std::max(largest, file.bytes);
  }
  NoteIfHuge(flags, largest);
  return absl::OkStatus();
}

absl::Status WriteTimeline(Session& session, const ExportFlags& flags) {
  if (flags.per_rank) return WriteRanks(session, flags);
  ASSIGN_OR_RETURN(const uint64_t uncompressed, flags.format == "chrome"
                                                    ? ExportChrome(session, flags.output)
                                                    : ExportPerfetto(session, flags.output));
  std::error_code not_a_file;
  const uint64_t bytes = std::filesystem::file_size(flags.output, not_a_file);
  if (flags.output != "-" && !not_a_file) {
    PrintResult(absl::StrCat("Wrote ", flags.output, " (", FormatBytes(bytes), ")"));
    PrintResult("Open it at https://ui.perfetto.dev");
  }
  NoteIfHuge(flags, uncompressed);
  return absl::OkStatus();
}

absl::Status WritePprof(Session& session, const std::string& output, bool idle_threads) {
  RETURN_IF_ERROR(HostsWithData(session).status());
  ASSIGN_OR_RETURN(const std::vector<std::string> notes,
                   report::ExportPprof(session, output, idle_threads));
  for (const std::string& note : notes) PrintDiagnostic(note);
  if (output == "-") return absl::OkStatus();
  PrintResult("Wrote " + output);
  PrintResult("Open it with: go tool pprof -http=: " + ShellWord(output));
  return absl::OkStatus();
}

absl::Status Write(Session& session, const ExportFlags& flags) {
  if (flags.format == "pprof") return WritePprof(session, flags.output, flags.idle);
  if (flags.format == "perfetto" || flags.format == "chrome") return WriteTimeline(session, flags);
  const uint64_t max_file_bytes = std::min(flags.max_file_bytes, kMaxXSpaceBytes);
  if (flags.format == "xspace") return WriteXSpace(session, flags, max_file_bytes);
  return WriteLogdir(session, flags.output, max_file_bytes);
}

int Export(ExportFlags flags) {
  if (IsStandardOutput(flags.output)) flags.output = "-";
  if (flags.format == "xprof" && flags.output == "-") {
    return UsageError("a logdir is a folder: give -o its name, or use --format xspace");
  }
  if (flags.per_rank && (flags.format != "chrome" || flags.output == "-")) {
    return UsageError("--per-rank needs --format chrome, and a folder or file name for -o");
  }
  absl::StatusOr<Session> session = OpenInputs(flags.inputs);
  if (!session.ok()) return Failure(session.status());
  if (flags.output == "-" && isatty(STDOUT_FILENO) != 0) ShowProgress(false);
  ReuseFreedMemory();
  const absl::Status status = Write(*session, flags);
  if (absl::IsInvalidArgument(status)) return UsageError(status.message());
  return status.ok() ? ReportShortfalls(*session) : Failure(status);
}

}  // namespace

absl::Status ExportToLogdir(Session& session, const std::string& logdir) {
  return WriteLogdir(session, logdir, kMaxXSpaceBytes);
}

void AddExportCommand(Program& program) {
  auto flags = std::make_shared<ExportFlags>();
  Command(program, "export", "Write a session in a viewer's format",
          "  planetrace export run1 --format xprof -o logs && xprof --logdir logs\n"
          "  planetrace export run1 --format xspace -o all.xplane.pb\n"
          "  planetrace export run1 --format perfetto -o run1.pftrace.gz\n"
          "  planetrace export run1 --format chrome --per-rank -o traces")
      .Operands("INPUT...", flags->inputs)
      .Option("-f,--format", flags->format,
              "xprof (the default): a logdir with a file per host; xspace: one file for all hosts; "
              "perfetto: its native trace; chrome: trace JSON; pprof: the code view")
      .OneOf({"xprof", "xspace", "perfetto", "chrome", "pprof"})
      .Option("-o,--output", flags->output, "The logdir or file to write")
      .Placeholder("PATH")
      .Required()
      .Flag("--per-rank", flags->per_rank,
            "With chrome: a file for each rank, which Holistic Trace Analysis loads")
      .Flag("--idle", flags->idle, "With pprof: also the threads that only idle, as timelines have")
      .Bytes("--max-file-size", flags->max_file_bytes,
             "Split an XSpace into parts of about this size, if below the limit of XProf")
      .Run([flags] { return Export(*flags); });
}

}  // namespace planetrace
