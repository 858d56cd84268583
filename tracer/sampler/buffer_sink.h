#pragma once

#include "tracer/stacks/record_sink.h"

#pragma GCC visibility push(hidden)

namespace planetrace::agent {

// Writes a sampler's records into the shared buffer. Events come first: it takes a chunk only while
// plenty are free, and what it cannot write is no dropped event.
class BufferSink final : public stacks::RecordSink {
 public:
  bool Write(abi::RecordType type, std::initializer_list<std::string_view> parts) override;
  void Remark(const char* text) override;
  void RemarkOnNow(const char* text) override;
  bool PassFile(const abi::Mapping& mapping, std::string_view path) override;
};

}  // namespace planetrace::agent

#pragma GCC visibility pop
