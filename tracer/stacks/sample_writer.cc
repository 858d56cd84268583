#include "tracer/stacks/sample_writer.h"

#include <algorithm>
#include <cstring>

#include "tracer/abi/shared_memory.h"

namespace planetrace::stacks {
namespace {

uint64_t HashOfSampleBytes(uint64_t hash, std::string_view bytes) {
  for (size_t at = 0; at < bytes.size(); at += sizeof(uint64_t)) {
    uint64_t word = 0;
    memcpy(&word, bytes.data() + at, std::min(sizeof word, bytes.size() - at));
    hash = (hash ^ word) * 0x9e3779b97f4a7c15;
    hash ^= hash >> 32;
  }
  return hash;
}

}  // namespace

bool SampleWriter::Write(abi::RecordType type, std::initializer_list<std::string_view> parts) {
  if (type == abi::RecordType::kPythonFunction) ++functions_;
  return sink_.Write(type, parts);
}

bool SampleWriter::WriteName(SampledThread& thread, std::string_view name) {
  const uint64_t hash = HashOfSampleBytes(0, name);
  if (name.empty() || hash == thread.name_hash) return true;
  const abi::SampledThreadName record{.thread_id = thread.handle.id,
                                      .name_bytes = static_cast<uint16_t>(name.size())};
  if (!sink_.Write(abi::RecordType::kSampledThreadName, {BytesOf(&record), name})) return false;
  thread.name_hash = hash;
  return true;
}

bool SampleWriter::WriteSample(SampledThread& thread, const Observation& seen) {
  using abi::Activity;
  if (seen.failure == PythonStacks::Failure::kNoRoom) return false;
  const bool is_torn = seen.failure == PythonStacks::Failure::kTorn;
  std::span<const abi::PythonFrame> frames =
      seen.python.frames.first(is_torn ? 0 : seen.python.frames.size());
  std::string_view native = seen.native.value_or("");
  abi::ThreadSample sample{
      .thread_id = thread.handle.id,
      .activity = is_torn ? Activity::kTorn : seen.activity,
      .flags = seen.python.lacks_outer_frames ? abi::ThreadSample::kLacksOuterFrames : uint8_t{0},
      .python_frames = static_cast<uint16_t>(frames.size()),
      .system_call = seen.activity == Activity::kBlocked ? seen.state.system_call : -1,
      .gil_holder = seen.gil_holder,
      .native_bytes = static_cast<uint32_t>(native.size())};
  const std::initializer_list<std::string_view> parts = {
      BytesOf(&sample), BytesOf(frames.data(), frames.size()), native};

  // A new function may have taken an old one's id, and the same bytes then mean another stack.
  uint64_t hash = functions_;
  for (const std::string_view part : parts) hash = HashOfSampleBytes(hash, part);
  if (hash != thread.sample_hash && !sink_.Write(abi::RecordType::kThreadSample, parts)) {
    // A buffer that has no large chunk to spare may still take the innermost Python frames.
    constexpr size_t kFewFrames = (abi::kSmallChunkBytes - sizeof sample) / sizeof(frames[0]);
    if (frames.size() > kFewFrames) sample.flags |= abi::ThreadSample::kLacksOuterFrames;
    frames = frames.first(std::min(frames.size(), kFewFrames));
    sample.python_frames = static_cast<uint16_t>(frames.size());
    // A native stack that is cut at its end still has its innermost frames.
    const size_t room = abi::kSmallChunkBytes - sizeof sample - frames.size_bytes();
    native = {native.data(), room < sizeof(abi::NativeStack) ? 0 : std::min(native.size(), room)};
    sample.native_bytes = static_cast<uint32_t>(native.size());
    if (!sink_.Write(abi::RecordType::kThreadSample,
                     {BytesOf(&sample), BytesOf(frames.data(), frames.size()), native})) {
      return false;
    }
  }
  thread.sample_hash = hash;
  thread.activity = sample.activity;
  return true;
}

bool SampleWriter::WriteEnd(SampledThread& thread) {
  using abi::Activity;
  if (thread.activity == Activity{} || thread.activity == Activity::kEnded) return true;
  const abi::ThreadSample sample{
      .thread_id = thread.handle.id, .activity = Activity::kEnded, .system_call = -1};
  if (!sink_.Write(abi::RecordType::kThreadSample, {BytesOf(&sample)})) return false;
  thread.activity = Activity::kEnded;
  return true;
}

}  // namespace planetrace::stacks
