// Where a process has code. It tells the sink of each mapping before a stack first points into it.
//
// Libraries come and go, and the loader's own list cannot be read without its lock. Reading
// /proc/PID/maps takes a millisecond in a large job, so it is read again only on a sign of change:
// the amount of executable memory differs, or a mapping that is in use no longer begins with the
// bytes that it had, as when another library of the same size has taken its place.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "tracer/abi/native_stack.h"
#include "tracer/stacks/process_memory.h"
#include "tracer/stacks/record_sink.h"

namespace planetrace::stacks {

class NativeMappings {
 public:
  struct Entry {
    uint64_t start;
    uint64_t end;
    uint64_t offset;
    uint64_t inode;
    uint64_t header_address;  // Where the start of its file is mapped. 0 if nowhere.
    uint64_t first_bytes;     // The fingerprint of what was there when the mapping was first seen.
    uint32_t checked_tick;
    uint32_t path_at;
    uint16_t path_bytes;
    abi::Mapping::Kind kind;
    bool is_deleted;
    bool was_passed;
    bool is_announced;
  };

  NativeMappings(ProcessMemory memory, int proc_fd, RecordSink& sink);
  NativeMappings(const NativeMappings&) = delete;
  NativeMappings& operator=(const NativeMappings&) = delete;
  ~NativeMappings();

  // Call it before the first Find of each tick.
  void Refresh(uint32_t tick, int64_t now_ns);
  bool is_empty() const { return entries_.empty(); }
  // Null if there is no code at that address.
  Entry* Find(uint64_t address);
  // False if the sink has no room to be told of it, or it has been replaced.
  bool Announce(Entry& entry);
  bool may_have_changed() const { return may_have_changed_; }
  void SuspectChange() { may_have_changed_ = true; }

 private:
  static constexpr size_t kMaxEntries = 2048;
  static constexpr size_t kMaxPathBytes = 256 << 10;  // Of all entries.

  class Reader;

  std::string_view FirstBytesOf(const Entry& entry, std::span<char> buffer) const;
  bool CodeSizeHasChanged();
  void ReadMaps();
  int OpenInProc(const char* name) const;

  const ProcessMemory memory_;
  const int proc_fd_;
  RecordSink& sink_;
  int statm_fd_ = -1;
  uint64_t total_pages_ = 0;
  uint64_t code_kib_ = 0;
  bool may_have_changed_ = true;
  int64_t read_ns_ = 0;       // When the maps were last read.
  int64_t read_cost_ns_ = 0;  // How much CPU time that took.
  uint32_t tick_ = 0;
  std::span<Entry> entries_;  // Sorted, and in one of `tables_`.
  // These are left unset, so that they take memory only as far as they are used.
  Entry tables_[2][kMaxEntries];
  char paths_[kMaxPathBytes];
};

}  // namespace planetrace::stacks
