#include "server/stacks/stack_resolver.h"

#include <cstring>

#include "server/stacks/record_parts.h"

namespace planetrace {
namespace {

// Only a job that writes nonsense comes near it. Later functions are then shown as unknown.
constexpr size_t kMaxCodeBytes = 64 << 20;
constexpr size_t kMaxFunctionTextBytes = 1024;

ResolvedFrame UnknownFrame(const char* what) {
  return {std::make_shared<SampledFunction>(SampledFunction{FrameKind::kUnknown, what})};
}

}  // namespace

void StackResolver::ForgetFunctions() {
  codes_.clear();
  splicer_ = {};
}

bool StackResolver::AddFunction(absl::string_view record) {
  abi::PythonFunction head;
  if (!TakePart(record, head)) return false;
  const size_t text_bytes = size_t{head.file_bytes} + head.name_bytes;
  if (head.id >= abi::kMaxPythonFunctions || text_bytes + head.line_table_bytes > record.size()) {
    return false;
  }
  if (codes_.erase(head.id) != 0) splicer_ = {};  // It knows functions by their ids.
  if (*code_bytes_ >= kMaxCodeBytes) return true;

  const auto text_at = [record](size_t at, size_t bytes) {
    return std::string(record.substr(at, std::min(bytes, kMaxFunctionTextBytes)));
  };
  Code& code = codes_[head.id];
  code.lines = LineTable(head.python_minor, head.first_line,
                         record.substr(text_bytes, head.line_table_bytes));
  const size_t bytes = sizeof(SampledFunction) + text_bytes + code.lines.bytes();
  *code_bytes_ += bytes;
  code.function.reset(
      new SampledFunction{FrameKind::kPython, text_at(head.file_bytes, head.name_bytes),
                          text_at(0, head.file_bytes), head.first_line},
      [all = code_bytes_, bytes](const SampledFunction* function) {
        *all -= bytes;
        delete function;
      });
  return true;
}

ResolvedFrame StackResolver::ResolvePython(const abi::PythonFrame& frame) const {
  static const auto& unknown = *new ResolvedFrame(UnknownFrame("(unknown function)"));
  const auto code = codes_.find(frame.function);
  if (code == codes_.end()) return unknown;
  return {code->second.function, code->second.lines.LineAt(frame.offset)};
}

std::optional<std::vector<ResolvedFrame>> StackResolver::Resolve(
    const abi::ThreadSample& sample, absl::string_view rest,
    const std::optional<UnwoundStack>& native) {
  static const auto& left_out = *new ResolvedFrame(UnknownFrame("(more frames)"));
  const size_t python_bytes = sample.python_frames * sizeof(abi::PythonFrame);
  if (sample.python_frames > abi::kMaxPythonFrames ||
      python_bytes + sample.native_bytes > rest.size()) {
    return std::nullopt;
  }
  std::vector<abi::PythonFrame> python(sample.python_frames);
  rest.copy(reinterpret_cast<char*>(python.data()), python_bytes);
  std::vector<ResolvedFrame> resolved;
  resolved.reserve(python.size());
  for (const abi::PythonFrame& frame : python) resolved.push_back(ResolvePython(frame));
  std::vector<ResolvedFrame> frames = splicer_.Splice(sample, python, resolved, native);
  if ((sample.flags & abi::ThreadSample::kLacksOuterFrames) != 0) {
    frames.insert(frames.begin(), left_out);
  }
  return frames;
}

}  // namespace planetrace
