#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "proto/base/file.h"
#include "tracer/abi/shared_memory.h"

namespace planetrace {

// The daemon's side of one process's shared memory. The agent can write to all of it at any time.
class SharedBuffer {
 public:
  // Some whole records of one thread, copied out.
  struct Piece {
    uint32_t writer;
    uint32_t thread_id;
    absl::string_view records;
    bool is_last;  // The thread has ended.
  };
  struct Note {
    bool is_loss;
    std::string text;
  };

  static absl::StatusOr<std::unique_ptr<SharedBuffer>> Create(uint32_t bytes, abi::ClockKind clock);
  ~SharedBuffer();

  // Has the kernel allocate the next `bytes` of it. A page is charged to whoever touches it first,
  // which should not be the job.
  void Populate(uint32_t bytes);

  // For the agent. It is sealed, so the agent cannot shrink it under the daemon.
  UniqueFd TakeFd() { return std::move(fd_); }
  abi::Header& untrusted_header() const { return *reinterpret_cast<abi::Header*>(memory_); }
  std::span<const char> untrusted_names() const {
    return {memory_ + layout_.names_at, layout_.names_bytes};
  }

  // Passes on what has been written since the last call, each thread's in order, and frees the
  // chunks that are finished. Returns how many pieces there were.
  absl::StatusOr<size_t> Drain(const std::function<absl::Status(const Piece&)>& take);
  // Whether the last Drain passed over a chunk whose predecessor had not been finished.
  bool has_stranded_chunks() const { return has_stranded_chunks_; }

  std::vector<Note> CopyNotes() const;

 private:
  struct Found {
    uint32_t writer;
    uint32_t sequence;
    uint32_t chunk;
    auto operator<=>(const Found&) const =
        default;  // NOLINT(modernize-use-nullptr): there is no 0.
  };

  SharedBuffer(UniqueFd fd, char* memory, uint32_t bytes);
  abi::ChunkHeader& HeaderOf(uint32_t chunk) const {
    return abi::Layout::ChunkHeadersOf(&untrusted_header())[chunk];
  }
  absl::Status FindChunks();
  absl::Status DrainChunk(const Found& found,
                          const std::function<absl::Status(const Piece&)>& take);

  UniqueFd fd_;
  char* memory_;
  abi::Layout layout_;
  uint32_t populated_bytes_ = 0;
  std::vector<uint32_t> read_bytes_;  // Of each chunk.
  absl::flat_hash_map<uint32_t, uint32_t> next_sequence_;
  std::vector<Found> found_;
  std::string copy_;
  bool has_stranded_chunks_ = false;
};

}  // namespace planetrace
