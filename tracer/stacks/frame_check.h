// For `planetrace doctor`: finds which frames a process's samples would lack, by taking the
// sampler's own first steps. It takes no sample, and may run beside a sampler.
#pragma once

#include <cstdint>

#include "tracer/stacks/python_layout.h"
#include "tracer/stacks/record_sink.h"

namespace planetrace::stacks {

// A sink that keeps no records.
class RemarkSink : public RecordSink {
 public:
  bool Write(abi::RecordType /*type*/, std::initializer_list<std::string_view> /*parts*/) final {
    return false;
  }

 protected:
  ~RemarkSink() = default;
};

// Both give `sink` the remarks that a capture would have.
PythonSupport CheckPythonFrames(ProcessMemory memory, const SymbolSource& symbols,
                                RemarkSink& sink);
// `thread_id` is any of the process's, as the caller sees it, or 0 for the calling thread.
void CheckNativeFrames(ProcessMemory memory, int32_t thread_id, RemarkSink& sink);

}  // namespace planetrace::stacks
