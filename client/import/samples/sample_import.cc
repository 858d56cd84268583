#include "client/import/samples/sample_import.h"

#include <cmath>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "client/import/input_file.h"
#include "proto/base/command_line.h"
#include "proto/base/outcome.h"
#include "proto/base/status.h"
#include "proto/base/text.h"
#include "proto/base/units.h"
#include "proto/xplane/sample.h"
#include "re2/re2.h"

namespace planetrace {
namespace {

constexpr size_t kMaxSampledProcesses = 2048;
constexpr size_t kMaxSampledThreads = 1 << 18;
constexpr size_t kMaxWaitingSampleBytes = 2 << 20;
constexpr size_t kLongestFrameText = 1024;
constexpr int kMaxSampledDays = 20;

}  // namespace

bool ReadProcessFrame(absl::string_view text, SampledThread& thread) {
  static const LazyRE2 kProcess = {R"re((?s)process (\d{1,9}):"(.*)")re", RE2::Latin1};
  std::string command;
  if (!absl::StartsWith(text, "process ") ||
      !RE2::FullMatch({text.data(), text.size()}, *kProcess, &thread.pid, &command)) {
    return false;
  }
  thread.command = ValidUtf8(ProgramAndScriptOfText(command).substr(0, kLongestFrameText));
  return true;
}

bool ReadThreadFrame(absl::string_view text, SampledThread& thread) {
  // Where py-spy cannot learn the kernel's id, it gives the address of the pthread.
  static const LazyRE2 kThread = {R"((?s)thread \((0x[[:xdigit:]]{1,15}|\d{1,18})\)(?:: (.*))?)",
                                  RE2::Latin1};
  return absl::StartsWith(text, "thread (") &&
         RE2::FullMatch({text.data(), text.size()}, *kThread, RE2::CRadix(&thread.tid),
                        &thread.name);
}

StackFrame SampledFrame(absl::string_view function, absl::string_view file, int64_t line) {
  // A Python script may have any name, so it is the native files that are listed.
  static const LazyRE2 kNative = {
      R"(^\??$|\.(so[.0-9]*|dylib|dll|pyd|exe|[ch](c|pp|xx)?|cuh?|inl|rs|S)$|(^|/)python[.0-9]*t?$)",
      RE2::Latin1};
  const bool is_address = absl::StartsWith(function, "0x");
  const bool is_native = is_address || (!absl::EndsWith(file, ".py") &&
                                        RE2::PartialMatch({file.data(), file.size()}, *kNative));
  // Each instruction of a function with no symbol would be a function of its own.
  return {.kind = is_native ? FrameKind::kNative : FrameKind::kPython,
          .function = is_address ? "(no symbol)" : function.substr(0, kLongestFrameText),
          .file = file.substr(0, kLongestFrameText),
          .line = line > 0 && line <= INT32_MAX ? static_cast<int32_t>(line) : 0};
}

absl::StatusOr<SampleImport::Process*> SampleImport::ProcessOf(const SampledThread& thread) {
  auto found = processes_.find(thread.pid);
  if (found == processes_.end()) {
    if (processes_.size() == kMaxSampledProcesses) {
      return absl::OutOfRangeError(absl::StrCat(path_.string(), " is past the limit of ",
                                                FormatCount(kMaxSampledProcesses), " processes"));
    }
    ASSIGN_OR_RETURN(ImportedHost host, ImportedHost::Create());
    host.process().set_pid(thread.pid);
    found = processes_.emplace(thread.pid, Process{std::move(host)}).first;
  }
  v1::Process& process = found->second.host.process();
  if (process.command().empty()) process.set_command(thread.command);
  // On Linux the main thread's id is the pid.
  if (process.pid() == 0 && thread.name == "MainThread" && thread.tid > 0 &&
      thread.tid <= INT32_MAX) {
    process.set_pid(static_cast<int32_t>(thread.tid));
  }
  return &found->second;
}

absl::Status SampleImport::Add(const SampledThread& thread, std::span<const StackFrame> frames,
                               uint64_t count, double duration_ns) {
  if (count == 0) return absl::OkStatus();
  ASSIGN_OR_RETURN(Process* const process, ProcessOf(thread));
  const int64_t tid = thread.tid == 0 ? thread.pid : thread.tid;
  const auto [entry, is_new] = process->ends_ns.try_emplace(tid, 0);
  if (is_new && ++threads_ > kMaxSampledThreads) {
    return absl::OutOfRangeError(absl::StrCat(path_.string(), " is past the limit of ",
                                              FormatCount(kMaxSampledThreads), " threads"));
  }
  int64_t& end_ns = entry->second;
  if (!(static_cast<double>(end_ns) + duration_ns < kMaxSampledDays * 86400e9)) {
    return absl::OutOfRangeError(absl::StrCat(
        "the samples of one thread in ", path_.string(), " add up to over ", kMaxSampledDays,
        " days, so its numbers are neither counts of samples nor times"));
  }
  ChunkBuilder& rows = process->rows;
  const uint32_t run = rows.RunOf({.id = tid, .kind = LineKind::kSamples});
  // py-spy does not yet know a thread's name in its first samples.
  if (std::string& name = rows.chunk().runs[run].line.name; name.empty()) {
    name = ValidUtf8(absl::string_view(thread.name).substr(0, kLongestFrameText));
  }
  const size_t bytes_before = process->stacks.bytes();
  const Sample sample{
      .stack = process->stacks.StackOf(frames.first(std::min(frames.size(), kMaxSampledDepth))),
      .count = count};
  const int64_t length_ns = std::llround(duration_ns);
  rows.Add(run, end_ns * 1000, length_ns * 1000, NameOf(sample.activity), StatsOf(sample));
  end_ns += length_ns;
  waiting_bytes_ += process->stacks.bytes() - bytes_before + 2 * sizeof(Row);
  return waiting_bytes_ > kMaxWaitingSampleBytes ? Flush() : absl::OkStatus();
}

absl::Status SampleImport::Flush() {
  waiting_bytes_ = 0;
  for (auto& [pid, process] : processes_) {
    if (process.rows.row_count() == 0) continue;
    Chunk chunk = process.rows.Finish();
    chunk.stacks = process.stacks.Finish();
    RETURN_IF_ERROR(process.host.AddChunk(chunk));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<ImportedHost>> SampleImport::Finish() && {
  RETURN_IF_ERROR(Flush());
  Note(
      "its samples have no times and no thread states, so they give no findings and all count as "
      "running: see report --view code");
  std::vector<ImportedHost> hosts;
  hosts.reserve(processes_.size());
  for (auto& [pid, process] : processes_) {
    ImportedHost& host = hosts.emplace_back(std::move(process.host));
    if (hosts.size() == 1) {
      for (const std::string& note : notes_) AddNote(host.host(), note);
    }
    for (const std::string& loss : losses_) Degrade(host.process(), kPartial, ValidUtf8(loss));
    host.clues() = {.job_name = kSampledJobName, .path = path_};
    RETURN_IF_ERROR(host.Close(
        absl::StrCat(ProfileStem(path_), processes_.size() > 1 ? absl::StrCat("-pid", pid) : "")));
  }
  return hosts;
}

}  // namespace planetrace
