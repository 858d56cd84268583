#include "tracer/sampler/buffer_sink.h"

#include <algorithm>
#include <cstring>

#include "tracer/agent/mapped_files.h"
#include "tracer/agent/notes.h"
#include "tracer/agent/system.h"
#include "tracer/agent/writer.h"

namespace planetrace::agent {
namespace {

// Whether half of the chunks from `first` up to `end` would still be free with one more taken.
// Those that the daemon withholds do not count.
bool HasChunkToSpare(const Region& region, uint32_t first, uint32_t end) {
  uint32_t free = 0;
  uint32_t usable = 0;
  for (uint32_t chunk = first; chunk < end; ++chunk) {
    const abi::ChunkState state = region.chunk_header(chunk).state.load(std::memory_order_relaxed);
    free += state == abi::ChunkState::kFree;
    usable += state != abi::ChunkState::kClaimed;
  }
  return free > (usable + 1) / 2;
}

}  // namespace

bool BufferSink::Write(abi::RecordType type, std::initializer_list<std::string_view> parts) {
  // The daemon is woken for each full chunk, so small ones are not for a sampler that writes much.
  constexpr int64_t kQuicklyFilledMs = 100;
  size_t bytes = 0;
  for (const std::string_view part : parts) bytes += part.size();
  const size_t size = abi::Padded(bytes);
  const Writer writer;
  if (!writer || size > abi::kMaxRecordBytes) return false;

  bool is_borrowed = false;
  if (!writer.Fits(size)) {
    const Region& region = writer.region();
    const abi::Layout& layout = region.layout();
    const ThreadState& thread = writer.thread();
    const bool small_will_do =
        size <= abi::kSmallChunkBytes && HasChunkToSpare(region, 0, layout.small_chunks);
    const bool writes_much = thread.chunk != nullptr && thread.used > 0 &&
                             NowMs() - thread.chunk_taken_ms <
                                 kQuicklyFilledMs * (thread.capacity / abi::kSmallChunkBytes);
    const bool takes_large = (!small_will_do || writes_much) &&
                             HasChunkToSpare(region, layout.small_chunks, layout.chunks);
    // The smallest buffers never have a large chunk to spare. A sample can be cut to fit a small
    // one. Other records are rare and cannot, so they borrow a large one and hand it back at once.
    is_borrowed = !takes_large && size > abi::kSmallChunkBytes &&
                  type != abi::RecordType::kThreadSample &&
                  HasChunkToSpare(region, 0, layout.chunks);
    if (!small_will_do && !takes_large && !is_borrowed) return false;
    writer.HandOverChunk(/*next_is_large=*/takes_large);
  }

  char* const record = writer.Reserve(size);
  if (record == nullptr) return false;
  char* to = record;
  for (const std::string_view part : parts) to = std::ranges::copy(part, to).out;
  memset(to, 0, size - bytes);
  const abi::RecordHead head{.type = type, .value = static_cast<uint32_t>(size), .ticks = Ticks()};
  memcpy(record, &head, sizeof head);
  writer.Commit(size);
  if (is_borrowed) writer.HandOverChunk(/*next_is_large=*/false);
  return true;
}

void BufferSink::Remark(const char* text) { LastingRemark(Source::kSamples, "%s", text); }

void BufferSink::RemarkOnNow(const char* text) { agent::Remark(Source::kSamples, "%s", text); }

bool BufferSink::PassFile(const abi::Mapping& mapping, std::string_view path) {
  return PassMappedFile(mapping, path);
}

}  // namespace planetrace::agent
