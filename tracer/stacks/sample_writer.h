#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "tracer/stacks/python_stacks.h"
#include "tracer/stacks/record_sink.h"
#include "tracer/stacks/thread_table.h"

namespace planetrace::stacks {

// One thread at one moment.
struct Observation {
  ThreadState state;
  abi::Activity activity{};
  uint32_t gil_holder = 0;
  PythonStacks::Stack python;
  PythonStacks::Failure failure = PythonStacks::Failure::kNone;
  std::optional<std::string_view> native = "";  // Empty if it must wait for a later tick.
};

// Makes records of what a sampler has seen of a thread, and leaves out those that would repeat the
// thread's last. Python functions must be written through it too, since they give a sample's ids
// their meaning.
class SampleWriter final : public RecordSink {
 public:
  explicit SampleWriter(RecordSink& sink) : sink_(sink) {}

  bool Write(abi::RecordType type, std::initializer_list<std::string_view> parts) override;
  void Remark(const char* text) override { sink_.Remark(text); }
  void RemarkOnNow(const char* text) override { sink_.RemarkOnNow(text); }

  // These return false if a record found no room.
  bool WriteName(SampledThread& thread, std::string_view name);
  bool WriteSample(SampledThread& thread, const Observation& seen);
  bool WriteEnd(SampledThread& thread);

 private:
  RecordSink& sink_;
  uint64_t functions_ = 0;  // How many have been written.
};

}  // namespace planetrace::stacks
