#include "server/outside/sampling_check.h"

#include "proto/base/text.h"
#include "server/outside/exported_symbols.h"
#include "server/outside/mapped_programs.h"
#include "tracer/stacks/frame_check.h"

namespace planetrace {
namespace {

struct RemarkList final : stacks::RemarkSink {
  void Remark(const char* text) override { texts.push_back(ValidUtf8(text)); }

  std::vector<std::string> texts;
};

}  // namespace

std::vector<std::string> CheckSamplingFromOutside(const OpenProcess& process, pid_t pid) {
  RemarkList remarks;
  const stacks::PythonSupport python =
      CheckPythonFrames(process.memory(), ExportedSymbols(process), remarks);
  if (python == stacks::PythonSupport::kAbsent && ReadProgramTraits(process.folder()).is_python) {
    remarks.Remark(
        "samples have no Python stacks, because this Python exports none of CPython's symbols, as "
        "after a fully static link: use a standard build");
  }
  CheckNativeFrames(process.memory(), pid, remarks);
  return std::move(remarks.texts);
}

}  // namespace planetrace
