#include <memory>

#include "client/commands/command.h"
#include "client/commands/terminal.h"
#include "client/import/inputs.h"
#include "client/session/manifest.h"
#include "proto/base/status.h"
#include "proto/base/units.h"

namespace planetrace {
namespace {

struct MergeFlags {
  std::vector<std::string> inputs;
  std::string output;
};

int Merge(const MergeFlags& flags) {
  // The output is checked first, since importing the inputs can take minutes.
  if (const absl::Status free = SessionFolder::CheckFree(flags.output); !free.ok())
    return Failure(free);
  absl::StatusOr<Session> session = OpenInputs(flags.inputs);
  if (!session.ok()) return Failure(session.status());
  session->Verify();
  if (const absl::Status saved = session->SaveAs(flags.output); !saved.ok()) return Failure(saved);
  PrintResult(
      absl::StrCat("Wrote ", flags.output, " with ", Plural(session->host_count(), "host")));
  return ReportShortfalls(*session);
}

}  // namespace

void AddMergeCommand(Program& program) {
  auto flags = std::make_shared<MergeFlags>();
  Command(program, "merge", "Join sessions and other tools' profiles into one session",
          "  planetrace merge rack1 rack2 -o both\n"
          "  planetrace merge xprof_logdir node.xplane.pb rank0.pt.trace.json.gz -o all")
      .Operands("INPUT...", flags->inputs)
      .Option("-o,--output", flags->output, "The new session's folder")
      .Placeholder("DIR")
      .Required()
      .Run([flags] { return Merge(*flags); });
}

}  // namespace planetrace
