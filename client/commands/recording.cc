#include "client/commands/recording.h"

#include "absl/time/clock.h"
#include "client/commands/export_command.h"
#include "client/commands/outcome_table.h"
#include "client/commands/terminal.h"
#include "client/session/fold_lines.h"
#include "client/session/session.h"
#include "proto/base/outcome.h"
#include "proto/base/text.h"
#include "proto/base/units.h"

namespace planetrace {

void AddLogdirOption(Command& command, std::string& logdir) {
  command.Option("--logdir", logdir, "Also export the session into this XProf logdir")
      .Placeholder("LOGDIR");
}

void RecordingFlags::AddTo(Command& command) {
  command.Option("-o,--output", output, "The new session's folder (planetrace-DATE-TIME)")
      .Placeholder("DIR");
  AddLogdirOption(command, logdir);
  command.Group("What is recorded")
      .Flag("--python", python, "Python calls")
      .Flag("--torch", torch, "PyTorch operators")
      .Flag("--torch-shapes", torch_shapes, "PyTorch operators with their input shapes")
      .Option("--level", level, "Scopes up to this level of detail (2)")
      .Between(1, 255)
      .Flag("--no-gpu", no_gpu, "Leave CUPTI alone: no kernels, copies or CUDA calls")
      .Flag("--no-nccl", no_nccl, "Leave NCCL's profiler plugin off: no collectives")
      .Flag("--no-samples", no_samples, "No stack samples")
      .Flag("--no-steps", no_steps, "No steps, phases, gloo collectives, GC pauses or compilations")
      .Flag("--no-counters", no_counters, "No GPU, process or network counters")
      .Flag("--arguments", arguments, "Whole command lines, which may hold secrets")
      .Flag("--cupti-teardown", cupti_teardown, "Detach CUPTI fully afterwards")
      .Bytes("--buffer-size", buffer_bytes, "Shared memory for each process (up to 32MiB)");
}

v1::CaptureOptions RecordingFlags::Options() const {
  v1::CaptureOptions options;
  options.set_level(level);
  options.set_no_gpu(no_gpu);
  options.set_no_nccl(no_nccl);
  options.set_no_samples(no_samples);
  options.set_no_steps(no_steps);
  options.set_cupti_teardown(cupti_teardown);
  options.set_python(python);
  options.set_torch(torch || torch_shapes);
  options.set_torch_shapes(torch_shapes);
  options.set_buffer_bytes(buffer_bytes);
  options.set_no_counters(no_counters);
  options.set_arguments(arguments);
  return options;
}

absl::StatusOr<SessionFolder> RecordingFlags::CreateFolder() const {
  if (!output.empty()) return SessionFolder::Create(output);
  const std::string name =
      absl::FormatTime("planetrace-%Y%m%d-%H%M%S", absl::Now(), absl::LocalTimeZone());
  absl::StatusOr<SessionFolder> folder = SessionFolder::Create(name);
  for (int suffix = 2; absl::IsAlreadyExists(folder.status()); ++suffix) {
    folder = SessionFolder::Create(absl::StrCat(name, "-", suffix));
  }
  return folder;
}

int ConcludeSession(const v1::Manifest& manifest, const std::string& folder,
                    const std::string& logdir) {
  PrintOutcomes(manifest);
  PrintFolded(ReasonsAndNotesOf(manifest));
  PrintFolded({manifest.warnings().begin(), manifest.warnings().end()}, "planetrace: ");
  const int exit_code = ExitCodeOf(manifest);
  if (exit_code == kExitFailed) {
    const bool is_saved = manifest.start_ns() != 0;
    return Failure(absl::UnknownError("nothing was captured" +
                                      (is_saved ? "; " + folder + " holds only the reasons" : "")));
  }
  uint64_t bytes = 0;
  for (const v1::Host& host : manifest.hosts()) bytes += host.stream().bytes();
  PrintResult(absl::StrCat("Saved ", folder, " (",
                           FormatNanoseconds(manifest.stop_ns() - manifest.start_ns()), ", ",
                           FormatBytes(bytes), exit_code == kExitPartial ? ", partial)" : ")"));
  if (logdir.empty()) {
    PrintResult(absl::StrCat("Read it with: planetrace report ", ShellWord(folder),
                             "    # or view it: planetrace export ", ShellWord(folder),
                             " -o logs && xprof --logdir logs"));
    return exit_code;
  }
  absl::StatusOr<Session> session = Session::Open(folder);
  const absl::Status status = session.ok() ? ExportToLogdir(*session, logdir) : session.status();
  if (!status.ok()) return Failure(status);
  PrintResult(absl::StrCat("Read it with: planetrace report ", ShellWord(folder)));
  return session->manifest().warnings_size() == manifest.warnings_size()
             ? exit_code
             : ReportShortfalls(*session);
}

}  // namespace planetrace
