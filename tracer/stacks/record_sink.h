#pragma once

#include <initializer_list>
#include <string_view>

#include "tracer/abi/native_stack.h"
#include "tracer/abi/records.h"

namespace planetrace::stacks {

// Where a sampler's records go: into the shared buffer in a job, and straight to the converter in
// the daemon. tracer/abi/stack_records.h describes them.
class RecordSink {
 public:
  // Writes `parts` one after another as one record, pads it, and fills in the RecordHead with which
  // the first part begins. False if there is no room for it now.
  virtual bool Write(abi::RecordType type, std::initializer_list<std::string_view> parts) = 0;
  // Tells the user of something that samples lack for as long as the sampler runs, and the cure.
  virtual void Remark(const char* text) = 0;
  // The same for what is so just now, which a capture that begins later need not hear of.
  virtual void RemarkOnNow(const char* text) { Remark(text); }
  // Comes before a file's kMappings, for a sink whose reader cannot open that file by itself. False
  // if the reader will not get it.
  virtual bool PassFile(const abi::Mapping& /*mapping*/, std::string_view /*path*/) { return true; }

 protected:
  ~RecordSink() = default;
};

template <typename Plain>
std::string_view BytesOf(const Plain* items, size_t count = 1) {
  return {reinterpret_cast<const char*>(items), sizeof(Plain) * count};
}

}  // namespace planetrace::stacks
