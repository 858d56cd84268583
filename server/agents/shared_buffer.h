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
  // What one pass found.
  struct Drained {
    size_t pieces = 0;
    size_t freed_chunks = 0;
    bool has_stranded_chunks = false;  // It passed over one whose predecessor was not finished.
  };

  // The accounts come after the buffer's `bytes`, and take memory only once they are opened.
  static absl::StatusOr<std::unique_ptr<SharedBuffer>> Create(uint32_t bytes, abi::ClockKind clock,
                                                              uint32_t accounts = 0);
  ~SharedBuffer();

  // From now on the job uses only as many chunks as a buffer of `bytes` has, and the kernel takes
  // back the memory of the others. One that a thread is filling goes once it is full.
  void Allow(uint32_t bytes);
  bool is_resizable() const { return is_resizable_; }  // Allow has been called.
  uint32_t allowed_bytes() const { return allowed_.total_bytes; }

  // Has the kernel allocate the next `bytes` of what is allowed. A page is charged to whoever
  // touches it first, which should not be the job.
  void Populate(uint32_t bytes);
  bool is_populated() const { return populated_bytes_ >= layout_.total_bytes; }
  uint32_t bytes() const { return layout_.total_bytes; }

  // For the agent, once. It is sealed, so the agent cannot shrink it under the daemon.
  UniqueFd TakeFd() { return std::move(fd_); }
  abi::Header& untrusted_header() const { return *reinterpret_cast<abi::Header*>(memory_); }
  std::span<const char> untrusted_names() const {
    return {memory_ + layout_.names_at, layout_.names_bytes};
  }

  // Clears an account, which the agent must have finished with. Its window has not begun.
  abi::Header& OpenAccount(uint32_t index) const;

  // Passes on what has been written since the last call, each thread's in order, and frees the
  // chunks that are finished.
  absl::StatusOr<Drained> Drain(const std::function<absl::Status(const Piece&)>& take);

 private:
  struct Found {
    uint32_t writer;
    uint32_t sequence;
    uint32_t chunk;
    auto operator<=>(const Found&) const =
        default;  // NOLINT(modernize-use-nullptr): there is no 0.
  };

  SharedBuffer(UniqueFd fd, char* memory, uint32_t bytes, size_t mapped_bytes);
  abi::ChunkHeader& HeaderOf(uint32_t chunk) const {
    return abi::Layout::ChunkHeadersOf(&untrusted_header())[chunk];
  }
  bool IsAllowed(uint32_t chunk) const;
  bool IsAllowedByte(uint32_t offset) const;
  void Withhold(uint32_t chunk);
  absl::Status FindChunks();
  absl::Status DrainChunk(const Found& found, Drained& drained,
                          const std::function<absl::Status(const Piece&)>& take);

  UniqueFd fd_;
  char* memory_;
  size_t mapped_bytes_;
  abi::Layout layout_;
  abi::Layout allowed_;
  bool is_resizable_ = false;
  std::vector<bool> is_withheld_;  // Of each chunk.
  uint32_t populated_bytes_ = 0;
  std::vector<uint32_t> read_bytes_;  // Of each chunk.
  absl::flat_hash_map<uint32_t, uint32_t> next_sequence_;
  std::vector<Found> found_;
  std::string copy_;
};

}  // namespace planetrace
